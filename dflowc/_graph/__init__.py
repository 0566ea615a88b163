"""Runs a graph's function to record its wiring, and lowers the recording to IR."""
