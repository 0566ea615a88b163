"""Writes the messages of a run as a dump. See docs/testing.md for the format."""
