"""The Python side of bundles: saving a program, and restoring the objects that it stored."""
