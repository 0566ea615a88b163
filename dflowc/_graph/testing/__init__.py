"""Dumps, replays and goldens. See docs/testing.md for the formats."""
