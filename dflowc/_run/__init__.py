"""A started graph, as Python sees it. All scheduling is in the C runtime."""
