"""Foresees whether a UDF may import torch in the middle of a call.

torch ignores an array's read-only flag, so in a program that uses torch each reader gets its own copy of a message.
Noticing the import when it happens would be too late: the inputs of that call would already be shared.
"""

import functools
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

from dflowc._base.bytecode import imports_of, names_of
from dflowc._base.introspection import closure_of, code_behind, is_project, walk


def _is_function(value: object) -> bool:
    return type(value) is types.FunctionType


def _names_torch(function: types.FunctionType) -> bool:
    return any(name.partition(".")[0] == "torch" for name in names_of(function.__code__))


def _imports_unloaded(function: types.FunctionType) -> bool:
    """What a module imports in its turn cannot be known before it is loaded."""
    modules = (statement.module for statement in imports_of(function.__code__))
    return any(
        name not in sys.modules and name.partition(".")[0] not in sys.stdlib_module_names for name in modules
    )


def _helpers(value: Any) -> list[Any]:
    """For a project function: what its names may stand for, in its closure, its globals and the project's modules."""
    if not (_is_function(value) and is_project(value.__module__)):
        return code_behind(value)
    names = names_of(value.__code__)

    def globals_of(module: Any) -> Iterable[Any]:
        is_own = type(module) is types.ModuleType and is_project(module.__name__)
        return map(vars(module).get, names) if is_own else ()

    imported = (sys.modules.get(statement.module) for statement in imports_of(value.__code__))
    named = (*imported, *map(value.__globals__.get, names), *closure_of(value).values())
    return [*code_behind(value), *walk(named, globals_of)]


def _reaches_torch(roots: Iterable[object]) -> bool:
    """A library's code counts only where it is the UDF itself: libraries name torch without ever importing it."""
    udf = list(walk(roots, functools.partial(code_behind, in_libraries=True)))
    helpers = (each for each in walk(udf, _helpers) if _is_function(each) and is_project(each.__module__))
    return any(map(_names_torch, filter(_is_function, udf))) or any(
        _names_torch(each) or _imports_unloaded(each) for each in helpers
    )


def may_import_torch(code_and_constants: Iterable[object]) -> bool:
    """Whether torch is yet to be imported, and these functions, classes and objects may do so."""
    return (
        "torch" not in sys.modules
        and _reaches_torch(code_and_constants)
        and importlib.util.find_spec("torch") is not None
    )
