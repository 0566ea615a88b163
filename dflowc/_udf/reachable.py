"""Finds the objects that UDFs on threads reach through their closures, globals and arguments."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from dflowc._base.bytecode import uses_of
from dflowc._binding.plan import Plan
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import Configured, parts_of
from dflowc.compiler.origins import is_installed

# The search must not make a start slow, so it does not go through large tables of data.
_MOST_ITEMS_EACH = 256
_MOST_OBJECTS = 10_000


def _is_users(module_name: str | None) -> bool:
    if not module_name or module_name.partition(".")[0] in ("dflowc", *sys.builtin_module_names):
        return False
    return not is_installed(getattr(sys.modules.get(module_name), "__file__", None) or "")


def _used_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    if not _is_users(function.__module__):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    uses = uses_of(function.__code__)
    for first, *attributes in uses.paths:
        yield (value := function.__globals__.get(first))
        if type(value) is types.ModuleType and _is_users(value.__name__):
            yield from map(vars(value).get, uses.names)
        while attributes and type(value) is types.ModuleType:
            yield (value := vars(value).get(attributes.pop(0)))
    for statement in uses.imports:
        if not statement.level and (module := sys.modules.get(statement.module)):
            yield from map(vars(module).get, uses.names)


def _parts(value: Any) -> Iterable[Any]:
    """It goes by `type()`, since `isinstance` would wake a lazy proxy."""
    kind = type(value)
    if kind is Configured:
        return () if isinstance(code := parts_of(value)[0], ModelCode) else (code.target,)
    if kind is types.FunctionType:
        return _used_by(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (dict, list, tuple):
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS_EACH))
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()
    if kind.__dictoffset__ and (kind is types.SimpleNamespace or _is_users(kind.__module__)):
        return kind, object.__getattribute__(value, "__dict__")
    return ()


def used_on_threads(plan: Plan) -> Iterator[Any]:
    waiting: list[Any] = [tuple(node.python[:3]) for node in plan.nodes if node.python and not node.is_remote]
    for call in plan.calls:
        waiting += [] if plan.nodes[call.node].is_remote else [each.constant for each in call.arguments]
    seen: set[int] = set()
    for value in itertools.islice(waiting, _MOST_OBJECTS):
        if id(value) not in seen:
            seen.add(id(value))
            waiting += _parts(value)
            yield value
