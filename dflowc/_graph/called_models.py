"""Finds the models that UDFs on threads call from their own code, and loads them as the run starts.

Such a model would otherwise be read at its first call, when its file may have changed. An executor needs no such
search, since pickling its UDFs finds every model.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from dflowc._binding.plan import Plan
from dflowc._errors import DflowError
from dflowc._graph.code import ModelCode
from dflowc._graph.configured import Configured, parts_of
from dflowc._origins import is_installed

# The search must not make a start slow, so it does not go through large tables of data.
_MOST_ITEMS_EACH = 256
_MOST_OBJECTS = 10_000


def _is_users(module_name: str | None) -> bool:
    if not module_name or module_name.partition(".")[0] in ("dflowc", *sys.builtin_module_names):
        return False
    return not is_installed(getattr(sys.modules.get(module_name), "__file__", None) or "")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _used_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    if not _is_users(function.__module__):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    names = set(_names_in(function.__code__))
    for value in map(function.__globals__.get, names):
        yield value
        if type(value) is types.ModuleType and _is_users(value.__name__):
            yield from map(vars(value).get, names)


def _parts(value: Any) -> Iterable[Any]:
    """It goes by `type()`, since `isinstance` would wake a lazy proxy."""
    kind = type(value)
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


def load_called_models(plan: Plan) -> None:
    if not ModelCode.__subclasses__():
        return
    waiting: list[Any] = [tuple(node.python[:3]) for node in plan.nodes if node.python and not node.is_remote]
    for call in plan.calls:
        waiting += [] if plan.nodes[call.node].is_remote else [each.constant for each in call.arguments]
    seen: set[int] = set()
    for value in itertools.islice(waiting, _MOST_OBJECTS):
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is not Configured:
            waiting += _parts(value)
        elif isinstance(code := parts_of(value)[0], ModelCode):
            # If the UDF does call it, that call raises the same error.
            with contextlib.suppress(DflowError):
                code.load()
        else:
            waiting.append(code.target)
