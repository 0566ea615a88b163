"""A compiler and runtime for streaming pipelines of Python, NumPy and C++ functions."""

from dflowc._errors import DflowError
from dflowc._graph.cpp import cpp_udf, get_include
from dflowc._graph.graphs import Graph, graph
from dflowc._graph.loading import load
from dflowc._graph.python import pyflow
from dflowc._graph.recorder import Stream
from dflowc._run import Context, Run, context
from dflowc._spec import Spec
from dflowc._values import SKIP, Flag, Sample, Skip

__all__ = [
    "SKIP",
    "Context",
    "DflowError",
    "Flag",
    "Graph",
    "Run",
    "Sample",
    "Skip",
    "Spec",
    "Stream",
    "context",
    "cpp_udf",
    "get_include",
    "graph",
    "load",
    "pyflow",
]
