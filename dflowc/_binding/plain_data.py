"""Which types are plain data, and how the rarer ones are copied. The walk itself is in the bridge's snapshot.c."""

import collections
import contextlib
import copy
import dataclasses
import enum
import itertools
import types
from typing import Any

import numpy as np

from dflowc._binding import tensors


class Kind(enum.IntEnum):
    """How a type is copied. It must match the enum `kind` in snapshot.c."""

    OTHER = 0
    DATACLASS = 1
    TUPLE = 2
    LIST = 3
    DICT = 4
    SET = 5
    BYTEARRAY = 6
    ARRAY_LIKE = 7


_CONTAINERS: dict[type, Kind] = {
    tuple: Kind.TUPLE,
    list: Kind.LIST,
    dict: Kind.DICT,
    collections.OrderedDict: Kind.DICT,
    collections.defaultdict: Kind.DICT,
    set: Kind.SET,
    bytearray: Kind.BYTEARRAY,
}
_IMMUTABLE_TYPE_FLAG = 1 << 8
_DLPACK_CPU = 1


def _native_base(cls: type) -> Any:
    """The nearest class that is written in C, which decides what an instance holds besides its attributes."""
    while not (
        cls.__flags__ & _IMMUTABLE_TYPE_FLAG
        or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    ):
        cls = cls.__base__ or object
    return cls


def kind_of(cls: type) -> Kind:
    if issubclass(cls, np.ndarray | np.void):
        return Kind.ARRAY_LIKE
    # A member of an enum is known by its identity. What has a finaliser owns something, which a copy would
    # release a second time.
    is_unique = issubclass(cls, enum.Enum) or hasattr(cls, "__del__")
    base = _native_base(cls)
    # A struct sequence, such as what torch.max() returns, unless it has fields that are not items.
    if base.__base__ is tuple and getattr(base, "n_fields", -1) == getattr(base, "n_sequence_fields", None):
        base = tuple
    if not is_unique and (kind := _CONTAINERS.get(base)):
        return kind
    if not is_unique and base is object and dataclasses.is_dataclass(cls):
        return Kind.DATACLASS
    return Kind.ARRAY_LIKE if hasattr(cls, "__dlpack__") and hasattr(cls, "__dlpack_device__") else Kind.OTHER


def _contents(container: Any, base: Any) -> list[Any]:
    """A dict's keys and values in turn, or the members of a set."""
    return list(
        itertools.chain.from_iterable(base.items(container))
        if issubclass(base, dict)
        else base.__iter__(container)
    )


def _fill(container: Any, base: Any, contents: list[Any]) -> None:
    if base is set:
        set.update(container, contents)
    else:
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)


def copy_contents(container: Any) -> Any:
    """A shallow copy without the attributes, made with no method that a subclass may have overridden."""
    base = _native_base(type(container))
    result = base.__new__(type(container))
    if base is list:
        list.extend(result, list.copy(container))
    elif base is bytearray:
        bytearray.extend(result, memoryview(container))
    else:
        _fill(result, base, _contents(container, base))
    if base is collections.defaultdict:
        factory = vars(base)["default_factory"]
        factory.__set__(result, factory.__get__(container))
    return result


def _object_fields(array: np.ndarray) -> list[np.ndarray]:
    """Plain views of the parts of an array that hold objects."""
    plain = np.asarray(array)
    if plain.dtype.names is None:
        return [plain] if plain.dtype == object else []
    return [field for name in plain.dtype.names for field in _object_fields(plain[name])]


def _fill_objects(array: np.ndarray, contents: list[Any]) -> None:
    items = iter(contents)
    for field in _object_fields(array):
        field[...] = np.fromiter(items, object, field.size).reshape(field.shape)


def list_contents(container: Any) -> tuple[Any, list[Any]]:
    if isinstance(container, np.ndarray):
        return container, [item for field in _object_fields(container) for item in field.flat]
    return container, _contents(container, _native_base(type(container)))


def refill(refills: list[tuple[Any, list[Any]]]) -> None:
    for container, contents in refills:
        if isinstance(container, np.ndarray):
            _fill_objects(container, contents)
        else:
            base = _native_base(type(container))
            base.clear(container)
            _fill(container, base, contents)


def _snapshot_dlpack(value: Any, is_own: bool) -> tuple[Any, int]:
    try:
        array = np.from_dlpack(value) if value.__dlpack_device__()[0] == _DLPACK_CPU else None
    except Exception:
        # It exports nothing that NumPy can read, as with an Arrow array of strings, so it is any other object.
        array = None
    if array is None or is_own:
        return value, 0 if array is None else array.nbytes
    with contextlib.suppress(Exception):
        result = copy.deepcopy(value)
        # An immutable array may give itself as its copy.
        if not array.flags.writeable or not np.may_share_memory(array, np.from_dlpack(result)):
            return result, array.nbytes
    # DLPack is the only way to copy it, and an ndarray offers the same protocol.
    return array.copy(), array.nbytes


def snapshot_array_like(value: Any, is_exclusive: bool, is_from_sender: bool) -> tuple[Any, int]:
    """The value or a copy of it, and its bytes. It cannot be made read-only, so readers never share it.

    That nothing else refers to a sender's object does not show that nothing else refers to its memory.
    """
    is_own = is_exclusive and not is_from_sender
    if isinstance(value, np.ndarray | np.void):
        return value if is_own else value.copy(), value.nbytes
    if not tensors.is_tensor(value):
        return _snapshot_dlpack(value, is_own)
    if not value.is_cpu:
        return value, 0
    is_own = is_own or (is_exclusive and tensors.owner_of(value) is not None)
    size = value.numel() * value.element_size() if tensors.is_dense(value) else 0
    return value if is_own else tensors.clone(value), size
