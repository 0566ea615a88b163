"""Tells whether a function has changed anything that outlives its call.

Everything that the function can reach is recorded before it runs, and compared afterwards. A module or an object may
lead to the whole program, so an attribute or a global is followed only once running code mentions its name.
"""

import contextlib
import ctypes
import gc
import io
import operator
import random
import sys
import types
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range, *np.sctypeDict.values()})
_STATELESS = (np.ufunc, np.dtype, type(np.sum), types.CodeType, types.FrameType)
_CHECKED_ELEMENTS = 2**20
_MISSING = object()


class State:
    def __init__(self) -> None:
        self.names: set[str] = set()
        # By id: what to call it in a message, the object, what it refers to, and the rest of its contents.
        self._objects: dict[int, tuple[str, Any, list[Any], Any]] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._variables: list[tuple[Mapping[str, Any], str, Any]] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._objects

    def watch(self, name: str, value: Any) -> None:
        self._walk([(name, value)])

    def watch_globals(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        """Call it before code runs that has these globals and mentions these names."""
        new = set(names) - self.names
        self.names |= new
        found = [pair for each in self._namespaces.values() for pair in self._note_variables(each, new)]
        self._walk(found + self._note_namespace(namespace))

    def changed(self) -> str | None:
        """The name of something that differs from when it was first seen."""
        for namespace, name, before in self._variables:
            if not _is_same(before, namespace.get(name, _MISSING)):
                return name
        for name, value, parts, contents in self._objects.values():
            now = _parts(value)
            is_same = len(now) == len(parts) and (
                all(map(operator.is_, parts, now)) or all(map(_is_same, parts, now))
            )
            if not is_same or contents != _contents(value):
                return name
        return None

    def _note_variables(self, namespace: Mapping[str, Any], names: set[str]) -> list[tuple[str, Any]]:
        found = [(name, namespace.get(name, _MISSING)) for name in sorted(names)]
        self._variables += [(namespace, name, value) for name, value in found]
        return [pair for pair in found if pair[1] is not _MISSING]

    def _note_namespace(self, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
        if id(namespace) in self._namespaces:
            return []
        self._namespaces[id(namespace)] = namespace
        return self._note_variables(namespace, self.names)

    def _walk(self, pending: list[tuple[str, Any]]) -> None:
        while pending:
            name, value = pending.pop()
            kind = type(value)
            if kind is str and len(value) <= len("today"):
                self.names |= {value.lower()} & {"now", "today"}
            if kind in PLAIN_TYPES or issubclass(kind, _STATELESS) or value in self:
                continue
            # A dataclass's repr notes in this set that it is running, which may be just when the set is first seen.
            if name == "repr_running":
                continue
            if value is sys.stdout or value is sys.stderr or value is sys.modules:
                continue
            if (namespace := namespace_of(value)) is not None:
                pending += self._note_namespace(namespace)
            parts = _parts(value)
            self._objects[id(value)] = name, value, parts, _contents(value)
            if kind is types.FunctionType:
                pending += zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                name = f"a default argument of {value.__name__}"
            if len(parts) < 16 or not PLAIN_TYPES.issuperset(map(type, parts)):
                pending += [(name, each) for each in parts]


def _is_same(before: Any, now: Any) -> bool:
    """An equal constant in place of another is no change, as when a method stores its settings in each call."""
    kind = type(now)
    if before is now or type(before) is not kind:
        return before is now
    if kind in (list, tuple):
        is_flat = PLAIN_TYPES.issuperset(map(type, now))
        return is_flat and len(before) == len(now) and all(map(_is_same, before, now))
    if kind is np.ndarray:
        return (before.dtype, before.shape) == (now.dtype, now.shape) and before.tobytes() == now.tobytes()
    return kind in PLAIN_TYPES and bool(before == now)


def namespace_of(value: Any) -> Mapping[str, Any] | None:
    """Its attributes, found without running any of its code."""
    if issubclass(type(value), type):
        return vars(value) if value.__module__ not in ("builtins", "numpy") else None
    with contextlib.suppress(AttributeError):
        found: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
        return found
    return None


def _parts(value: Any) -> list[Any]:
    """The objects that it refers to, other than by an attribute."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, type):
        return list(value.__bases__)
    if issubclass(kind, types.ModuleType | io.IOBase):
        return []
    if issubclass(kind, dict):
        return [kind, *dict.keys(value), *dict.values(value)]
    if issubclass(kind, np.ndarray) and value.dtype == object:
        return list(value.flat)
    namespace = namespace_of(value)
    return [each for each in gc.get_referents(value) if each is not namespace]


def _contents(value: Any) -> Any:
    """The state that it keeps outside of Python objects."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        is_fixed = not value.flags.writeable or value.dtype.hasobject
        # Reading all of a large array, which may be a mapped file, would take seconds.
        plain = np.asarray(value)
        plain = plain if plain.size <= _CHECKED_ELEMENTS else plain.flat[:_CHECKED_ELEMENTS]
        return None if is_fixed else zlib.crc32(plain.tobytes())
    if issubclass(kind, bytearray | array):
        return zlib.crc32(value)
    if kind.__module__.startswith("numpy.random") and hasattr(kind, "__getstate__"):
        return repr(value.bit_generator.state if hasattr(kind, "bit_generator") else value.__getstate__())
    if kind is random.Random:
        return value.getstate()
    if issubclass(kind, Iterator):
        # Iterators have no common way to tell their position, and many cannot be pickled. It is in their C struct.
        header = object.__basicsize__
        return ctypes.string_at(id(value) + header, kind.__basicsize__ - header)
    return None
