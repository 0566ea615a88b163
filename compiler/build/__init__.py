"""Compiles projects into libraries, and keeps them."""
