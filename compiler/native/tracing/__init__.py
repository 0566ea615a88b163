"""Runs a function on symbolic arrays, and records what NumPy would have done. `trace` is the way in."""
