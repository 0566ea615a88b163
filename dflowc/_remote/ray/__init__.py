"""Executors on other hosts, as Ray actors. Only `cluster.connect()` may be the first to import Ray."""
