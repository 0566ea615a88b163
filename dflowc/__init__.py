"""A compiler and runtime for streaming pipelines of Python, NumPy and C++ functions."""

from dflowc._binding.queue import Queue
from dflowc._errors import DflowError
from dflowc._graph.builtins import count_batch, gather, merge, time_batch
from dflowc._graph.cpp import cpp_udf, get_include
from dflowc._graph.graphs import Graph, graph
from dflowc._graph.loading import load
from dflowc._graph.python import pyflow
from dflowc._graph.recorder import Stream
from dflowc._run import Context, Run, context
from dflowc._spec import Spec
from dflowc._values import SKIP, Align, Batch, Flag, Sample, Skip

__all__ = [
    "SKIP",
    "Align",
    "Batch",
    "Context",
    "DflowError",
    "Flag",
    "Graph",
    "Queue",
    "Run",
    "Sample",
    "Skip",
    "Spec",
    "Stream",
    "context",
    "count_batch",
    "cpp_udf",
    "gather",
    "get_include",
    "graph",
    "load",
    "merge",
    "pyflow",
    "time_batch",
]
