"""A started graph, as Python sees it. All scheduling is in the C runtime."""

from dflowc._run.context import Context, context
from dflowc._run.run import Run

__all__ = ["Context", "Run", "context"]
