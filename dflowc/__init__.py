"""A compiler and runtime for streaming pipelines of user-defined functions."""
