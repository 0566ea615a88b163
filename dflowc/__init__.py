"""A compiler and runtime for streaming pipelines of Python, NumPy and C++ functions."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflowc import video, vision
    from dflowc._api.graphs import Graph, graph
    from dflowc._api.loading import load
    from dflowc._binding.queue import Queue
    from dflowc._models.model import Model
    from dflowc._models.npu import npu_model
    from dflowc._models.onnx import onnx_model
    from dflowc._run.run import Run
    from dflowc._udf.builtins import count_batch, gather, merge, time_batch
    from dflowc._udf.context import Context, context
    from dflowc._udf.cpp import cpp_udf, get_include
    from dflowc._udf.python import pyflow
    from dflowc._udf.recorder import Stream
    from dflowc.compiler.errors import DflowError
    from dflowc.compiler.specs import Spec
    from dflowc.compiler.values import SKIP, Align, Batch, Flag, Sample, Skip

__all__ = [
    "SKIP",
    "Align",
    "Batch",
    "Context",
    "DflowError",
    "Flag",
    "Graph",
    "Model",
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
    "npu_model",
    "onnx_model",
    "pyflow",
    "time_batch",
    "video",
    "vision",
]

# Each is imported on first use, so that an executor starts without the compiler.
_NAMES_BY_MODULE = {
    "_binding.queue": ("Queue",),
    "compiler.errors": ("DflowError",),
    "_udf.builtins": ("count_batch", "gather", "merge", "time_batch"),
    "_udf.cpp": ("cpp_udf", "get_include"),
    "_api.graphs": ("Graph", "graph"),
    "_api.loading": ("load",),
    "_udf.python": ("pyflow",),
    "_udf.recorder": ("Stream",),
    "_models.model": ("Model",),
    "_models.npu": ("npu_model",),
    "_models.onnx": ("onnx_model",),
    "_udf.context": ("Context", "context"),
    "_run.run": ("Run",),
    "compiler.specs": ("Spec",),
    "compiler.values": ("SKIP", "Align", "Batch", "Flag", "Sample", "Skip"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("video", "vision"):
            return importlib.import_module(f"dflowc.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"dflowc.{module}"), name)
                return value
        raise AttributeError(f"module 'dflowc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*(name for name in globals() if name.startswith("__")), *__all__})
