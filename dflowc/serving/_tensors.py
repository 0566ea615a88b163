"""The tensors of the Open Inference Protocol, as JSON or as bytes, to and from a graph's values."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from dflowc._formats.writing import as_numpy
from dflowc.compiler.specs import MAX_RANK, Size, layout_of
from dflowc.serving import _json
from dflowc.serving._bodies import check_extent
from dflowc.serving._refusals import Refusal, malformed, mismatched, too_large
from dflowc.serving._signature import Input

BYTES = "BYTES"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind}{bits}": np.dtype(f"{kind}{bits}".lower())
        for kind in ("UINT", "INT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# By the name of a spec's dtype. For a family, the widest.
_DATATYPES_OF_SPECS: dict[str | None, str] = {
    **{str(dtype): name for name, dtype in DTYPES.items()},
    None: "FP64",
    **dict.fromkeys(("generic", "number", "inexact", "floating"), "FP64"),
    **dict.fromkeys(("integer", "signedinteger"), "INT64"),
    "unsignedinteger": "UINT64",
}
_LENGTH = struct.Struct("<I")


def describe(
    name: str, parts: tuple[str | None, Sequence[Size] | None] | None, lists: int = 0
) -> dict[str, Any]:
    """A tensor's metadata, from the parts of its spec and the number of lists around that. Without a spec, BYTES."""
    dtype, sizes = parts or ("object", None)
    shape = [-1] if sizes is None else [size if isinstance(size, int) else -1 for size in sizes]
    return {
        "name": name,
        "datatype": _DATATYPES_OF_SPECS.get(dtype, BYTES),
        "shape": shape if sizes is None else [-1] * lists + shape,
    }


# ---- From a client


def _wrong_count(name: str, shape: Sequence[int], found: str) -> Refusal:
    return malformed(f"{name} has the shape {list(shape)}, so {math.prod(shape):,} elements, but {found}")


def _split_texts(data: memoryview, name: str, shape: Sequence[int]) -> list[bytes]:
    texts: list[bytes] = []
    place, count = 0, math.prod(shape)
    while place < len(data) and len(texts) < count:
        start = place + _LENGTH.size
        if start > len(data) or (place := start + _LENGTH.unpack_from(data, place)[0]) > len(data):
            raise malformed(f"element {len(texts)} of {name} runs past the end of its binary data")
        texts.append(bytes(data[start:place]))
    if place < len(data) or len(texts) < count:
        raise _wrong_count(name, shape, f"its binary data has {'more' if place < len(data) else len(texts)}")
    return texts


def _flat_texts(data: Any, name: str, shape: Sequence[int]) -> list[bytes]:
    items = data if type(data) is list else [data]
    for _ in shape[1:]:
        if items and all(type(item) is list for item in items):
            items = [each for item in items for each in item]
    try:
        texts = [text.encode() for text in msgspec.convert(items, list[str])]
    except ValueError as error:
        raise mismatched(f"the data of {name} is not BYTES: {error}") from None
    if len(texts) != math.prod(shape):
        raise _wrong_count(name, shape, f"its data has {len(texts):,}")
    return texts


def _as_text(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


def texts_for(port: Input, texts: list[bytes], shape: Sequence[int], max_body: int) -> Any:
    """An array where the spec asks for one. Otherwise str, or bytes if it is not UTF-8, alone or in lists."""
    wanted = port.spec.parts[0] or "" if port.spec else None
    items = (
        texts
        if wanted is not None and wanted.startswith(("object", "bytes_", "|S"))
        else [*map(_as_text, texts)]
    )
    if wanted is None and not port.is_list and tuple(shape) == (1,):
        return items[0]
    array = np.fromiter(items, object, len(items)).reshape(shape)
    if wanted is None or wanted == "object":
        return array if wanted else array.tolist()
    kind = bytes if items is texts else str
    if not all(type(item) is kind for item in items):
        raise mismatched(f"{port.name} must be {port.spec}, and is not UTF-8")
    if 4 * len(items) * max(map(len, items), default=0) > max_body:
        raise too_large(f"{port.name}, as an array,", max_body)
    return array.astype(kind)


def check_layout(name: str, datatype: str, shape: Sequence[int], max_body: int) -> None:
    if datatype != BYTES and datatype not in DTYPES:
        raise malformed(
            f"{name} has the datatype {datatype!r:.40}, which is none of {', '.join([*DTYPES, BYTES])}"
        )
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise malformed(f"the shape of {name} must be at most {MAX_RANK} sizes, none of them negative")
    check_extent(shape, 1, name, max_body)


def from_binary(port: Input, datatype: str, shape: Sequence[int], data: memoryview, max_body: int) -> Any:
    if datatype == BYTES:
        if min(math.prod(shape), len(data) // _LENGTH.size) * _json.CONTAINER_BYTES > max(
            max_body, _json.SMALL_BODY
        ):
            raise too_large(f"{port.name}, once it is decoded,", max_body)
        return texts_for(port, _split_texts(data, port.name, shape), shape, max_body)
    dtype = DTYPES[datatype]
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise _wrong_count(port.name, shape, f"its binary data has {len(data):,} bytes of {datatype}")
    # A bool must be 0 or 1. The run copies the rest, and so aligns it.
    array = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    return array.reshape(shape)


def from_json(port: Input, datatype: str, shape: Sequence[int], data: Any, max_body: int) -> Any:
    if datatype == BYTES:
        return texts_for(port, _flat_texts(data, port.name, shape), shape, max_body)
    dtype = DTYPES[datatype]
    try:
        array = _json.to_array(
            data, np.dtype(np.float32) if datatype == "BF16" else dtype, port.name, max_body
        )
    except ValueError as error:
        raise mismatched(f"the data of {port.name} is not {datatype}: {error}") from None
    if array.size != math.prod(shape):
        raise _wrong_count(port.name, shape, f"its data has {array.size:,}")
    if array.ndim > 1 and array.shape != tuple(shape):
        raise malformed(
            f"{port.name} has the shape {list(shape)}, but its data is nested as {list(array.shape)}"
        )
    return array.astype(dtype, copy=False).reshape(shape)


# ---- To a client


class Tensor(msgspec.Struct):
    datatype: str
    shape: Sequence[int]
    # An array of numbers; or for BYTES, a flat list.
    data: Any
    is_json: bool = False

    def binary(self) -> bytes:
        if self.datatype != BYTES:
            return self.data.tobytes()  # type: ignore[no-any-return]
        return b"".join(part for text in self.data for part in (_LENGTH.pack(len(text)), text))

    def json_data(self, name: str) -> Any:
        if self.datatype == BYTES:
            try:
                return [text.decode() for text in self.data]
            except UnicodeDecodeError:
                text = f"{name} is not UTF-8, so JSON cannot hold it; ask for it with binary_data"
                raise mismatched(text) from None
        numbers = self.data.ravel()
        # NaN and the infinities are written as tritonclient reads them, since null would not tell them apart.
        is_finite = self.data.dtype.kind in "biu" or np.isfinite(self.data).all()
        return numbers if is_finite else msgspec.Raw(json.dumps(numbers.tolist()))


def _leaves(value: Any) -> tuple[list[Any], list[int]] | None:
    """The items of nested lists, and their shape. None if they differ in length."""
    items = [value]
    shape: list[int] = []
    while items and len(shape) < MAX_RANK and all(isinstance(item, list | tuple) for item in items):
        if len(lengths := set(map(len, items))) > 1:
            return None
        items, shape = [each for item in items for each in item], [*shape, *lengths]
    return items, shape


def _of_array(array: Any) -> Tensor | None:
    if not isinstance(array, np.ndarray | np.generic) and str(array.dtype) == "torch.bfloat16":
        array = as_numpy(array.float()).astype(DTYPES["BF16"])
    # A masked array would lose its mask.
    if type(array := as_numpy(array)) is not np.ndarray and not isinstance(array, np.generic):
        return None
    if datatype := _DATATYPES.get(dtype := array.dtype.newbyteorder("=")):
        return Tensor(datatype, array.shape, np.asarray(array, dtype))
    return _of_lists(array.tolist()) if array.dtype.kind in "OSU" else None


def _of_lists(value: Any) -> Tensor | None:
    items, shape = _leaves(value) or ([None], [])
    if all(isinstance(item, str | bytes) for item in items):
        texts = [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items]
        return Tensor(BYTES, shape or [1], texts)
    kinds = set(map(type, items))
    if kinds == {bool} or kinds <= {int, float}:
        array = np.array(items)
        # Ints that no one dtype holds would be rounded to floats.
        is_exact = array.dtype.kind != "O" and (int not in kinds or array.tolist() == items)
        return _of_array(array.reshape(shape)) if is_exact else None
    layouts = {layout_of(item) for item in items}
    if len(layouts) > 1 or None in layouts or None in (tensors := list(map(_of_array, items))):
        return None
    first = tensors[0]
    assert first is not None
    parts = [tensor.data for tensor in tensors if tensor]
    whole = [*shape, *first.shape]
    data = (
        [text for part in parts for text in part]
        if first.datatype == BYTES
        else np.stack(parts).reshape(whole)
    )
    return Tensor(first.datatype, whole, data)


def to_tensor(value: Any) -> Tensor:
    """What is no array, text, number or regular list of them goes as its JSON, in one element of BYTES."""
    array = np.asarray(value) if type(value) in (bool, int, float) else value
    if type(array) is np.ndarray and (datatype := _DATATYPES.get(array.dtype)):
        return Tensor(datatype, array.shape, array)
    tensor = _of_array(value) if layout_of(value) else _of_lists(value)
    return tensor or Tensor(BYTES, [1], [_json.encode_large(value)], is_json=True)
