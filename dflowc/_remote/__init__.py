"""Executor processes: how the driver starts and watches them, and what crosses to them."""
