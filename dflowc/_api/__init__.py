"""`df.Graph` and `df.load`, which tie recording, saving and launching together."""
