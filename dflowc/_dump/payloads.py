"""A message's value as the bytes of a dump, and back."""

import functools
import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dflowc._dump.records import Bytes, Kind
from dflowc._pickling import pickling
from dflowc._remote.packing import is_importable
from dflowc.compiler.values import SKIP

_CODE = (type, types.FunctionType, types.ModuleType)


@functools.lru_cache(maxsize=256)
def _layout(dtype: np.dtype[Any], char: str, shape: tuple[int, ...]) -> bytes:
    # A number goes by its character, since long and long long are equal dtypes with one `str`.
    name = dtype.str[0] + char if dtype.kind in "iu" else dtype.str
    return f"{' '.join([name, *map(str, shape)])}\n".encode()


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.metadata is None


class _Parts(list[Bytes]):
    """A file that keeps what is written to it, so that a large array is not copied."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class _Pickler(pickle.Pickler):
    refer: Callable[[Any], int | bytes | None]

    def persistent_id(self, value: Any) -> int | bytes | None:
        return self.refer(value) if isinstance(value, _CODE) else None


class Encoder:
    """Code that a later process could not import goes by value. A class goes once, to `define`, and then by number."""

    def __init__(self, define: Callable[[bytes], int]) -> None:
        self._define = define
        self._classes: dict[type, int | None] = {}

    def encode(self, value: Any) -> tuple[Kind, Sequence[Bytes]]:
        """The kind of the record, and its bytes in parts. Raises whatever pickling the value raises."""
        if value is SKIP:
            return Kind.EMPTY, ()
        if type(value) is bytes:
            return Kind.BYTES, (value,)
        if type(value) is np.ndarray and _is_plain(dtype := value.dtype):
            return Kind.ARRAY, (_layout(dtype, dtype.char, value.shape), value.ravel().view(np.uint8).data)
        if isinstance(value, np.number) and type(value) is (dtype := value.dtype).type:
            return Kind.SCALAR, (_layout(dtype, dtype.char, ()), value.tobytes())
        pickler = _Pickler(parts := _Parts(), protocol=5)
        pickler.refer = self._refer
        pickler.dump(value)
        return Kind.PICKLE, parts

    def _refer(self, code: Any) -> int | bytes | None:
        if not isinstance(code, type):
            return self._by_value(code)
        if code not in self._classes:
            pickled = self._by_value(code)
            name = f"{code.__module__}:{code.__qualname__}\n".encode()
            self._classes[code] = None if pickled is None else self._define(name + pickled)
        return self._classes[code]

    @staticmethod
    def _by_value(code: Any) -> bytes | None:
        if not is_importable(code):
            return pickling.copy(code)
        if getattr(code, "__module__", "").startswith(("dflowc._", "dflowc.compiler.")):
            raise pickle.PicklingError(f"{code.__qualname__} is private to dflowc")
        return None


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[int | bytes], Any]

    def persistent_load(self, reference: int | bytes) -> Any:
        return self.resolve(reference)


def decode(kind: Kind, payload: bytes, resolve: Callable[[int | bytes], Any]) -> Any:
    """`resolve` is given a class's number, or the pickle of other code."""
    if kind is Kind.BYTES:
        return payload
    if kind is Kind.PICKLE:
        unpickler = _Unpickler(io.BytesIO(payload))
        unpickler.resolve = resolve
        return unpickler.load()
    start = payload.index(b"\n") + 1
    dtype, *shape = payload[:start].decode().split()
    array = np.frombuffer(memoryview(payload)[start:], dtype).reshape([*map(int, shape)]).copy()
    return array[()] if kind is Kind.SCALAR else array
