"""Prepares a recorded graph for launch: applies the deploy file, builds its libraries and makes the plan."""
