"""Foresees whether a UDF may import torch in the middle of a call.

torch writes to read-only arrays, so readers share none in a program that uses it. By the time that an import inside a
call has run, that call's inputs would be shared already.
"""

import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

from dflowc._base.bytecode import imports_of, nested
from dflowc.compiler.origins import is_installed


def _is_project(module_name: object) -> bool:
    if not isinstance(module_name, str) or module_name.partition(".")[0] == "dflowc":
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name.partition(".")[0] not in sys.stdlib_module_names and not (file and is_installed(file))


class _Search:
    """Follows the project's own code from a UDF to its helpers. Libraries name torch without ever importing it."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._is_project = functools.cache(_is_project)

    def reaches_torch(self, roots: Iterable[object]) -> bool:
        pending = [(root, True) for root in roots]
        while pending:
            value, is_root = pending.pop()
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if type(value) is not types.FunctionType:
                pending += [(part, is_root) for part in self._parts(value, is_root)]
                continue
            pending.append((getattr(value, "__wrapped__", None), is_root))
            names = {name for code in nested(value.__code__) for name in code.co_names}
            is_own = self._is_project(value.__module__)
            if (is_own or is_root) and any(name.partition(".")[0] == "torch" for name in names):
                return True
            if not is_own:
                continue
            imports = [statement.module for statement in imports_of(value.__code__)]
            # What a module imports in its turn cannot be known before it is loaded.
            if any(
                name not in sys.modules and name.partition(".")[0] not in sys.stdlib_module_names
                for name in imports
            ):
                return True
            pending += [(helper, False) for helper in self._helpers(value, names, imports)]
        return False

    def _parts(self, value: Any, is_root: bool) -> list[object]:
        """The code that a class or an object may run."""
        kind = type(value)
        if issubclass(kind, type):
            bases = [base for base in value.__mro__ if is_root or self._is_project(base.__module__)]
            return [member for base in bases for member in vars(base).values()]
        if kind in (types.MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if kind in (functools.partial, functools.cached_property):
            return [value.func]
        if kind is property:
            return [value.fget]
        own_class: list[object] = [kind] if self._is_project(kind.__module__) else []
        # Such as a function under functools.cache. Its own __getattr__, if it has one, must not run.
        with contextlib.suppress(AttributeError):
            return [*own_class, object.__getattribute__(value, "__wrapped__")]
        return own_class

    def _helpers(self, function: types.FunctionType, names: set[str], imports: list[str]) -> list[object]:
        """What the function's names stand for, in its closure, its globals and the project's modules that it names."""
        found: list[object] = [sys.modules.get(name) for name in imports]
        found += [function.__globals__.get(name) for name in names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                found.append(cell.cell_contents)
        modules = set()
        for value in found:
            if type(value) is types.ModuleType and value not in modules and self._is_project(value.__name__):
                modules.add(value)
                found += [vars(value).get(name) for name in names]
        return found


def may_import_torch(code_and_constants: Iterable[object]) -> bool:
    """Whether torch is yet to be imported, and these functions, classes and objects may do so."""
    return (
        "torch" not in sys.modules
        and _Search().reaches_torch(code_and_constants)
        and importlib.util.find_spec("torch") is not None
    )
