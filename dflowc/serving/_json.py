"""JSON in and out of the server, and arrays from its lists."""

import asyncio
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np

from dflowc._formats.reading import parse_json
from dflowc._formats.writing import as_numpy, jsonable, strict_json
from dflowc.compiler.port_spec import PortSpec
from dflowc.compiler.specs import MAX_RANK, dtype_matches, is_numpys_own
from dflowc.serving._refusals import Refusal, log, malformed, mismatched, too_large

# A body up to this size is read on the event loop, and cannot grow to anything that matters.
SMALL_BODY = 64 * 1024
# An array of up to this many elements is written at once, in a few milliseconds.
_PIECE_ELEMENTS = 2**16
# About what Python needs for a place in a list, and for an empty list or dict.
_VALUE_BYTES = 8
CONTAINER_BYTES = 64
# Enough for the boundary and the headers of a form's first part.
_FORM_HEAD_BYTES = 512
# By a dtype's kind, what JSON may give for an element. So no number is cut short, and no text is read as a number.
_ELEMENTS: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float, "c": float, "U": str}
# For a spec that takes several dtypes, the first of these that holds the values.
_USUAL_DTYPES = tuple(map(np.dtype, ("bool", "int64", "uint64", "float64", "complex128", "str")))

_decode_strictly = msgspec.json.Decoder().decode


class IsLarge(Exception):
    """A value holds an array whose JSON would hold up the event loop."""


def _plain(value: Any) -> Any:
    if type(value) is np.ndarray and value.ndim:
        if value.size > _PIECE_ELEMENTS:
            raise IsLarge
        return value.tolist()
    # msgspec does not write the subclasses of these, as `json` does.
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    return jsonable(value) if (array := as_numpy(value)) is value else array


def _plain_in_pieces(value: Any) -> Any:
    """A large array is written piece by piece, since its lists take up to 30 times its memory, and hold the GIL."""
    try:
        return _plain(value)
    except IsLarge:
        rows = _PIECE_ELEMENTS * len(value) // value.size
    if rows == 0:
        return list(value)
    pieces = (_encode_large(value[at : at + rows])[1:-1] for at in range(0, len(value), rows))
    return msgspec.Raw(b"[%b]" % b",".join(pieces))


_encode_small = msgspec.json.Encoder(enc_hook=_plain).encode
_encode_large = msgspec.json.Encoder(enc_hook=_plain_in_pieces).encode


def encode(value: Any, write: Callable[[Any], bytes] = _encode_small) -> bytes:
    """Strict JSON, as `dflowc run` writes it. Bytes become base64. Raises IsLarge to leave it to `encode_any`."""
    try:
        try:
            return write(value)
        except (TypeError, UnicodeEncodeError):
            # Python's own writer is slower. It also takes None and bools as keys, and half of a surrogate pair.
            return strict_json(value, lambda each: _decode_strictly(write(each))).encode()
    except (TypeError, ValueError, RecursionError) as error:
        log.error("misconfig.type: a result cannot be sent as JSON: %s", error)
        raise Refusal(
            500, "misconfig.type", "the result is not JSON; the server's log has the cause"
        ) from None


async def encode_any(value: Any) -> bytes:
    """As `encode`, but the event loop goes on while large arrays are written."""
    try:
        return encode(value)
    except IsLarge:
        return await asyncio.to_thread(encode_large, value)


def encode_large(value: Any) -> bytes:
    return encode(value, _encode_large)


def decoded_bytes(body: bytes) -> int:
    """About what the lists and objects of this JSON take, without their texts."""
    return _VALUE_BYTES * body.count(b",") + CONTAINER_BYTES * (body.count(b"[") + body.count(b"{"))


def decode(body: bytes, max_body: int, label: str = "the body") -> Any:
    """What `dflowc run` reads from a line of a .jsonl file."""
    if len(body) > SMALL_BODY and decoded_bytes(body) > max_body:
        raise too_large(f"{label}, once its JSON is decoded,", max_body)
    try:
        return _decode_strictly(body)
    except (ValueError, RecursionError):
        if body.startswith(b"--") and b"form-data" in body[:_FORM_HEAD_BYTES]:
            text = f"cannot read {label}: it is a multipart form; send the file alone, as curl --data-binary does"
            raise malformed(text) from None
        # Python's own reader is slower. It also takes NaN and a byte order mark, and says where a fault is.
        try:
            return parse_json(body.decode("utf-8-sig"), label, "send JSON")
        except UnicodeDecodeError:
            raise malformed(f"cannot read {label}: it is not JSON in UTF-8") from None


@functools.cache
def _nested(element: Any, rank: int) -> Any:
    return list[_nested(element, rank - 1)] if rank else element  # type: ignore[misc]


def _longest(texts: Any) -> tuple[int, int]:
    """The length of the longest text in nested lists, and their number."""
    if isinstance(texts, str):
        return len(texts), 1
    found = list(map(_longest, texts))
    return max((length for length, _ in found), default=0), sum(count for _, count in found)


def require_room_for_texts(texts: Any, name: str, max_body: int) -> None:
    """NumPy pads every text to the longest, with four bytes for a character."""
    if 4 * math.prod(_longest(texts)) > max_body:
        raise too_large(f"{name}, as an array,", max_body)


@np.errstate(over="raise")
def to_array(value: Any, dtype: np.dtype[Any], name: str, max_body: int) -> np.ndarray:
    """A value, or nested lists of them, as an array of this dtype. Raises ValueError if that would change one."""
    rank, first = 0, value
    while type(first) is list and rank < MAX_RANK:
        rank, first = rank + 1, first[0] if first else None
    checked = msgspec.convert(value, _nested(_ELEMENTS[dtype.kind], rank))
    if dtype.kind == "U":
        require_room_for_texts(checked, name, max_body)
        if dtype.itemsize and 4 * _longest(checked)[0] > dtype.itemsize:
            raise ValueError("a text is too long")
    try:
        return np.array(checked, dtype)
    except ArithmeticError:
        raise ValueError(f"a number is out of the range of {dtype}") from None
    except ValueError:
        raise ValueError("its lists differ in length") from None


@functools.cache
def _dtypes_for(name: str | None) -> list[np.dtype[Any]]:
    if name is not None and (is_numpys_own(name) or name.startswith("<U")) and name != "str_":
        return [dtype for dtype in [np.dtype(name)] if dtype.kind in _ELEMENTS]
    return [dtype for dtype in _USUAL_DTYPES if name is None or dtype_matches(name, dtype)]


def _bounded(dtype: np.dtype[Any]) -> Any:
    """The JSON numbers that are in the dtype's range."""
    if dtype.kind == "f":
        return Annotated[float, msgspec.Meta(ge=float(np.finfo(dtype).min), le=float(np.finfo(dtype).max))]
    # msgspec's bounds are of 64 bits, with a sign.
    return Annotated[int, msgspec.Meta(ge=np.iinfo(dtype).min, le=min(np.iinfo(dtype).max, 2**63 - 1))]


def array_reader(spec: PortSpec | None) -> Callable[[bytes], np.ndarray] | None:
    """For a spec of one dtype and rank, a function that reads a small body straight into that array.

    It does the work of `decode` and `fit` in a third of the time. Its ValueError leaves the body to those two.
    """
    if spec is None or spec.depth or spec.parts[1] is None or len(dtypes := _dtypes_for(spec.parts[0])) != 1:
        return None
    if (dtype := dtypes[0]).kind not in "fiu" or dtype.itemsize > _VALUE_BYTES:
        return None
    rank = len(spec.parts[1])
    decode_lists = msgspec.json.Decoder(_nested(_bounded(dtype), rank)).decode

    def read(body: bytes) -> np.ndarray:
        if len(body) > SMALL_BODY or not (array := np.array(decode_lists(body), dtype)).size:
            raise ValueError
        return array

    return read


def fit(value: Any, spec: PortSpec, name: str, max_body: int) -> Any:
    """Makes arrays of a JSON value where the spec asks for them. What cannot be one is left for the spec to refuse."""
    if value is None or isinstance(value, np.ndarray | dict):
        return value
    if len(spec.allows_none) > 1:
        item = spec.of_item()
        return [fit(each, item, name, max_body) for each in value] if type(value) is list else value
    dtype_name, sizes = spec.parts
    problem = "JSON cannot hold that dtype; send a .npy file"
    for dtype in _dtypes_for(dtype_name):
        try:
            array = to_array(value, dtype, name, max_body)
        except ValueError as error:
            problem = str(error)
            continue
        if array.size:
            return array
        # An empty list does not show the sizes of its items.
        if len(_dtypes_for(dtype_name)) > 1 and np.dtype(float) in _dtypes_for(dtype_name):
            array = array.astype(float)
        rest = [size if isinstance(size, int) else 0 for size in (sizes or ())[array.ndim :]]
        return array.reshape(*array.shape, *rest)
    raise mismatched(f"{name} must be {spec}: {problem}")
