"""The `dflowc` command."""

from dflowc._cli.app import main

__all__ = ["main"]
