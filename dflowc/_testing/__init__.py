"""Reads dumps, replays nodes and compares goldens. See docs/testing.md for the formats."""
