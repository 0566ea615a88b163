"""Finds the objects that UDFs on threads reach through their closures, globals and arguments."""

import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from dflowc._base.bytecode import uses_of
from dflowc._base.introspection import closure_of, code_behind, is_project, walk
from dflowc._binding.plan import Plan
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import Configured, parts_of

# The search must not make a start slow, so it does not go through large tables of data.
_MOST_ITEMS_EACH = 256
_MOST_OBJECTS = 10_000


def _used_by(function: types.FunctionType) -> Iterator[Any]:
    yield from closure_of(function).values()
    if not is_project(function.__module__):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    uses = uses_of(function.__code__)
    for first, *attributes in uses.paths:
        yield (value := function.__globals__.get(first))
        if type(value) is types.ModuleType and is_project(value.__name__):
            yield from map(vars(value).get, uses.names)
        while attributes and type(value) is types.ModuleType:
            yield (value := vars(value).get(attributes.pop(0)))
    for statement in uses.imports:
        if not statement.level and (module := sys.modules.get(statement.module)):
            yield from map(vars(module).get, uses.names)


def _data_in(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is Configured:
        return () if isinstance(code := parts_of(value)[0], ModelCode) else (code.target,)
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is functools.partial:
        return value.args, value.keywords
    if kind in (dict, list, tuple):
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS_EACH))
    has_attributes = kind.__dictoffset__ and not issubclass(kind, type)
    if has_attributes and (kind is types.SimpleNamespace or is_project(kind.__module__)):
        return (object.__getattribute__(value, "__dict__"),)
    return ()


def used_on_threads(plan: Plan) -> Iterator[Any]:
    roots: list[Any] = [tuple(node.python[:3]) for node in plan.nodes if node.python and not node.is_remote]
    for call in plan.calls:
        roots += [] if plan.nodes[call.node].is_remote else [each.constant for each in call.arguments]
    return walk(roots, lambda value: (*code_behind(value), *_data_in(value)), _MOST_OBJECTS)
