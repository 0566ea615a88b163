"""Any value as plain data that can be compared: JSON, with its larger arrays beside it."""

import dataclasses
import enum
import hashlib
import io
import json
import math
import types
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from dflowc.compiler.bundle.codec import Json
from dflowc.compiler.errors import DflowError, summarize
from dflowc.compiler.specs import layout_of

# JSON. An object always has a "type", and one of "items", "parts", "value", "values", "file" and "opaque".
Snapshot = Any

# Arrays of up to this size are written into the JSON, so that a change to a few numbers can be read in a diff.
_INLINE_ELEMENTS = 16
# Larger integers are written in hex, since some JSON tools round them and Python refuses the longest.
_LARGEST_NUMBER = 2**53
_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


class Arrays(Protocol):
    """The content of .npy files, by name."""

    def __getitem__(self, name: str, /) -> bytes: ...
    def __setitem__(self, name: str, content: bytes, /) -> None: ...


def name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.npy"


def opaque(kind: str, why: str) -> Json:
    return {"type": kind, "opaque": why}


def array_of(snapshot: Json, arrays: Arrays) -> np.ndarray:
    if "file" in snapshot:
        array: np.ndarray = np.load(io.BytesIO(arrays[snapshot["file"]]), allow_pickle=False)
        return array
    words = snapshot["values"].split()
    values = [word == "True" for word in words] if snapshot["dtype"] == "bool" else words
    return np.array(values, snapshot["dtype"]).reshape(snapshot["shape"])


def _without_padding(array: np.ndarray) -> np.ndarray:
    """An x86 long double has bytes that hold whatever was there."""
    if array.dtype.char not in "gG" or np.finfo(array.dtype).nmant != _X87_MANTISSA_BITS:
        return array
    clean = array.astype(array.dtype.newbyteorder("="), order="C")
    clean.reshape(-1).view(np.uint8).reshape(-1, np.dtype("g").itemsize)[:, _X87_BYTES:] = 0
    return clean


class _Taker:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._open: list[int] = []

    def take(self, value: Any) -> Snapshot:
        if value is None or type(value) in (bool, str):
            return value
        if type(value) is int:
            return value if abs(value) <= _LARGEST_NUMBER else {"type": "int", "value": hex(value)}
        if type(value) is float:
            return value if math.isfinite(value) else {"type": "float", "value": str(value)}
        if id(value) in self._open:
            return {"type": "cycle", "value": self._open.index(id(value))}
        self._open.append(id(value))
        try:
            if type(value) is list:
                return [self.take(item) for item in value]
            return {"type": type(value).__name__, **self._content(value)}
        except DflowError:
            raise
        except Exception as error:
            # The exception's own words may have an address in them.
            why = summarize(error).partition(":")[0]
            return opaque(type(value).__name__, f"a {type(value).__name__} cannot be taken apart ({why})")
        finally:
            self._open.pop()

    def _parts(self, parts: Iterable[tuple[str, Any]]) -> Json:
        return {"parts": {path: self.take(part) for path, part in parts}}

    def _key(self, key: Any) -> str:
        is_plain = key is None or type(key) in (bool, int, float, str, bytes)
        return f"[{repr(key) if is_plain else json.dumps(self.take(key))}]"

    def _content(self, value: Any) -> Json:
        if isinstance(value, np.ma.MaskedArray):
            return self._parts([(".mask", np.ma.getmaskarray(value)), (".data", value.filled())])
        if isinstance(value, np.ndarray | np.generic) or type(value) is complex:
            return self._array(np.asarray(value))
        if type(value) in (bytes, bytearray):
            return self._array(np.frombuffer(value, np.uint8))
        if (layout := layout_of(value)) is not None:
            tensor = value.detach().cpu().to_dense()
            array = (tensor.float() if isinstance(layout[0], str) else tensor).numpy(force=True)
            return {**self._array(array), "type": f"torch.{layout[0]}"}
        if isinstance(value, enum.Enum):
            return {"value": value.name or str(value.value)}
        if isinstance(value, type | types.BuiltinFunctionType):
            return {"value": value.__qualname__}
        if isinstance(value, types.FunctionType):
            return {"opaque": "a function cannot be compared"}
        if dataclasses.is_dataclass(value):
            return self._parts(
                (f".{each.name}", getattr(value, each.name)) for each in dataclasses.fields(value)
            )
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._parts((f".{name}", item) for name, item in zip(value._fields, value, strict=True))
        if type(value) is tuple:
            return {"items": [self.take(item) for item in value]}
        if isinstance(value, set | frozenset):
            return {"items": sorted(map(self.take, value), key=json.dumps)}
        if type(value) is dict:
            return self._parts(
                sorted(zip(map(self._key, value), value.values(), strict=True), key=lambda pair: pair[0])
            )
        return self._reduced(value)

    def _reduced(self, value: Any) -> Json:
        """A snapshot of an object, made from the parts that pickle would keep."""
        reduced: str | tuple[Any, ...] = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return {"value": reduced}
        padded: list[Any] = [*reduced, None, None, None]
        _, arguments, state, items, pairs = padded[:5]
        is_attributes = type(state) is dict and all(type(name) is str for name in state)
        parts = (
            [(f".{name}", state[name]) for name in sorted(state)] if is_attributes else [(".<state>", state)]
        )
        parts.append((".<arguments>", [each for each in arguments if each is not type(value)] or None))
        parts += [(".<items>", items and list(items)), (".<pairs>", pairs and dict(pairs))]
        return self._parts((path, part) for path, part in parts if part is not None or "<" not in path)

    def _array(self, array: np.ndarray) -> Json:
        layout = {"dtype": str(array.dtype), "shape": list(array.shape)}
        if array.dtype.names:
            return layout | self._parts((f"[{name!r}]", array[name]) for name in array.dtype.names)
        if array.dtype.hasobject:
            return layout | {"items": [self.take(item) for item in array.flat]}
        if array.size <= _INLINE_ELEMENTS and array.dtype.kind in "biuf" and array.itemsize <= 8:
            return layout | {"values": " ".join(map(repr, array.ravel().tolist()))}
        np.save(file := io.BytesIO(), np.asarray(_without_padding(array), order="C"), allow_pickle=False)
        content = file.getvalue()
        self._arrays[name := name_of(content)] = content
        return layout | {"file": name}


def take_snapshot(value: Any, arrays: Arrays) -> Snapshot:
    """The value as comparable JSON, with its larger arrays put in `arrays`. What cannot be inspected is marked opaque."""
    return _Taker(arrays).take(value)


def find(snapshot: Snapshot, key: str) -> Iterator[str]:
    """Every "file" or "opaque" in snapshots, however they are nested."""
    if isinstance(snapshot, dict) and "type" in snapshot and key in snapshot:
        yield snapshot[key]
    elif isinstance(snapshot, dict | list):
        for part in snapshot.values() if isinstance(snapshot, dict) else snapshot:
            yield from find(part, key)
