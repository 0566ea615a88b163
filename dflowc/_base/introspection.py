"""Follows a UDF to the helpers that it may call, without running any of the user's code.

Values are told apart by `type()` throughout, since `isinstance` would wake a lazy proxy through its `__class__`.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dflowc.compiler.origins import is_installed


def is_project(module_name: object) -> bool:
    """Whether the module is the user's own, and not Python's, ours or an installed package's."""
    if not isinstance(module_name, str) or (package := module_name.partition(".")[0]) == "dflowc":
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return not is_installed(file) if file else package not in sys.stdlib_module_names


def closure_of(function: Any) -> dict[int, Any]:
    """What the cells of its closure hold, by position. A cell whose variable is not yet assigned is left out."""
    contents = {}
    for at, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):
            contents[at] = cell.cell_contents
    return contents


def closure_by_name(function: Any) -> dict[str, Any]:
    return {function.__code__.co_freevars[at]: value for at, value in closure_of(function).items()}


def code_behind(value: Any, *, in_libraries: bool = False) -> list[Any]:
    """What using it may run: a class's members, an object's class, or the function inside a method or a wrapper.

    The members that come from a library's classes are included only with `in_libraries`.
    """
    kind = type(value)
    if issubclass(kind, type):
        bases = [base for base in value.__mro__ if in_libraries or is_project(base.__module__)]
        return [member for base in bases for member in vars(base).values()]
    if kind in (types.MethodType, staticmethod, classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if kind in (functools.partial, functools.cached_property):
        return [value.func]
    if kind is property:
        return [value.fget]
    if kind is types.FunctionType:
        return [vars(value).get("__wrapped__")]
    if kind.__module__ == "builtins":
        return []
    found = [kind] if is_project(kind.__module__) else []
    # Such as a function under functools.cache. The object's own __getattr__, if it has one, must not run.
    with contextlib.suppress(AttributeError):
        found.append(object.__getattribute__(value, "__wrapped__"))
    return found


def walk(
    roots: Iterable[Any], parts: Callable[[Any], Iterable[Any]], limit: int | None = None
) -> Iterator[Any]:
    """The roots and all that `parts` leads to, breadth first and each once. It stops after `limit` references."""
    waiting, seen = list(roots), set()
    for value in itertools.islice(waiting, limit):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            waiting += parts(value)
