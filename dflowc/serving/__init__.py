"""Graphs behind HTTP: what `dflowc serve` runs, as an ASGI app."""

from dflowc.serving._app import App, app

__all__ = ["App", "app"]

App.__module__ = app.__module__ = __name__
