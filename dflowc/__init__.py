"""A compiler and runtime for streaming pipelines of Python, NumPy and C++ functions."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflowc import serving as serving
    from dflowc import video as video
    from dflowc import vision as vision
    from dflowc._api.graphs import Graph as Graph
    from dflowc._api.graphs import graph as graph
    from dflowc._api.loading import load as load
    from dflowc._binding.queue import Queue as Queue
    from dflowc._models.model import Model as Model
    from dflowc._models.npu import npu_model as npu_model
    from dflowc._models.onnx import onnx_model as onnx_model
    from dflowc._observe.health import Health as Health
    from dflowc._run.run import Run as Run
    from dflowc._udf.batching import batched as batched
    from dflowc._udf.builtins import count_batch as count_batch
    from dflowc._udf.builtins import gather as gather
    from dflowc._udf.builtins import merge as merge
    from dflowc._udf.builtins import select as select
    from dflowc._udf.builtins import time_batch as time_batch
    from dflowc._udf.context import Context as Context
    from dflowc._udf.context import context as context
    from dflowc._udf.cpp import cpp_udf as cpp_udf
    from dflowc._udf.cpp import get_include as get_include
    from dflowc._udf.python import pyflow as pyflow
    from dflowc._udf.recorder import Stream as Stream
    from dflowc.compiler.errors import DflowError as DflowError
    from dflowc.compiler.specs import Spec as Spec
    from dflowc.compiler.values import SKIP as SKIP
    from dflowc.compiler.values import Align as Align
    from dflowc.compiler.values import Batch as Batch
    from dflowc.compiler.values import Flag as Flag
    from dflowc.compiler.values import Sample as Sample
    from dflowc.compiler.values import Skip as Skip

# Each is imported on first use, so that an executor starts without the compiler.
_NAMES_BY_MODULE = {
    "_binding.queue": ("Queue",),
    "compiler.errors": ("DflowError",),
    "_udf.batching": ("batched",),
    "_udf.builtins": ("count_batch", "gather", "merge", "select", "time_batch"),
    "_udf.cpp": ("cpp_udf", "get_include"),
    "_api.graphs": ("Graph", "graph"),
    "_api.loading": ("load",),
    "_udf.python": ("pyflow",),
    "_udf.recorder": ("Stream",),
    "_models.model": ("Model",),
    "_models.npu": ("npu_model",),
    "_models.onnx": ("onnx_model",),
    "_udf.context": ("Context", "context"),
    "_observe.health": ("Health",),
    "_run.run": ("Run",),
    "compiler.specs": ("Spec",),
    "compiler.values": ("SKIP", "Align", "Batch", "Flag", "Sample", "Skip"),
}

if not TYPE_CHECKING:
    _PACKAGES = ("serving", "video", "vision")
    __all__ = sorted([*_PACKAGES, *(name for names in _NAMES_BY_MODULE.values() for name in names)])

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"dflowc.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"dflowc.{module}"), name)
                return value
        raise AttributeError(f"module 'dflowc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*(name for name in globals() if name.startswith("__")), *__all__})
