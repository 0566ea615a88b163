"""Checks and rewrites of the IR. Each pass is one function."""
