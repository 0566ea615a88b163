"""Bundles: a module's projects, graphs, libraries and pickles in one folder that can be moved."""
