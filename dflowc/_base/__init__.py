"""Helpers that every layer may use. They know nothing of graphs or runs."""
