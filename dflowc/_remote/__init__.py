"""Executors: the processes that run nodes for the driver. It has both sides, and what is sent between them."""
