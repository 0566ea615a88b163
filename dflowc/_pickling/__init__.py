"""Pickles UDFs, with the project modules and globals that they use, for executors, bundles and dumps."""
