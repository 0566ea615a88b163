"""Gives each replica on a thread its own copy of its constructor's plain data, as a replica in an executor has."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from dflowc._base.introspection import walk
from dflowc._binding import tensors
from dflowc._binding.plain_data import Kind, kind_of
from dflowc._binding.plan import NodePlan, PythonTarget


def _is_copied(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        # No replica can change a read-only array, and a mapped file is shared between processes too.
        return value.flags.writeable and not isinstance(value, np.memmap) and not value.dtype.hasobject
    kind = kind_of(type(value))
    if kind is Kind.ARRAY_LIKE:
        return tensors.is_tensor(value) and value.is_cpu and value.is_leaf
    # deepcopy asks for attributes that such a class, like a dict whose keys are attributes, may answer with any error.
    return kind is not Kind.OTHER and not hasattr(type(value), "__getattr__")


def _copied_contents(value: Any) -> list[Any]:
    return (
        gc.get_referents(value) if _is_copied(value) and kind_of(type(value)) is not Kind.ARRAY_LIKE else []
    )


def copier_of(python: PythonTarget) -> Callable[[], PythonTarget]:
    """A function that gives the class with a fresh copy of its arguments."""
    arguments = python.args, dict(python.kwargs)
    # Instances share whatever is not plain data.
    shared = {id(value): value for value in walk([arguments], _copied_contents) if not _is_copied(value)}
    # A lock says that they are meant to share their arguments. No executor could be given one.
    has_lock = any(type(value).__module__ in ("_thread", "threading") for value in shared.values())
    if has_lock or not any(map(_is_copied, (*python.args, *python.kwargs.values()))):
        return lambda: python

    def fresh_copy() -> PythonTarget:
        # deepcopy takes what is in its memo for a copy that it has made already.
        args, kwargs = copy.deepcopy(arguments, dict(shared))
        return python._replace(args=args, kwargs=kwargs)

    return fresh_copy


def replica_targets(node: NodePlan, count: int) -> list[PythonTarget]:
    """The class with its own copy of the arguments, for each of the node's `count` replicas in this process."""
    python = node.python
    assert python is not None
    # A node that is per stream makes a copy for each object.
    if count == 1 or node.language != "class" or node.is_per_stream:
        return [python] * count
    fresh_copy = copier_of(python)
    return [fresh_copy() for _ in range(count)]
