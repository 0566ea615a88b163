"""Image files as arrays. Only `reading` may be imported without the `images` extra."""
