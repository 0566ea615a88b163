"""A transaction's metadata, to and from the form in which the bridge carries it."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dflowc._binding.native import bridge
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Flag, Sample

if TYPE_CHECKING:
    from dflowc._binding._bridge import Meta, PackedMeta

MAX_USER_DATA = 64
MAX_STREAM_NAME = 64
STREAM_IDS = f"a 64-bit int, or a str of up to {MAX_STREAM_NAME} bytes in UTF-8"
_FLAGS = tuple(Flag(bits) for bits in range(4))

bridge.configure_samples(
    Sample, [getattr(Sample, field.name) for field in dataclasses.fields(Sample)], _FLAGS, json.loads
)


def _refuse(name: str, value: Any, wanted: str) -> DflowError:
    return DflowError("misconfig.option", f"{name} must be {wanted}, not {value!r:.80}")


def _integer(low: int, high: int, wanted: str) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        # `int` comes first because isinstance is slow for an abstract class.
        if not isinstance(value, int | numbers.Integral) or not low <= int(value) < high:
            raise _refuse(name, value, wanted)
        return int(value)

    return check


_int_stream_id = _integer(-(2**63), 2**63, STREAM_IDS)


def _stream_id(name: str, value: Any) -> int | bytes:
    if not isinstance(value, str):
        return _int_stream_id(name, value)
    try:
        text = value.encode()
    except UnicodeEncodeError:
        raise _refuse(name, value, STREAM_IDS) from None
    if len(text) > MAX_STREAM_NAME:
        raise _refuse(name, value, STREAM_IDS)
    return text


def pack_stream_id(stream_id: Any) -> int | bytes:
    """An int as it is, or the UTF-8 of a str. Raises `misconfig.option` for anything else."""
    return _stream_id("stream_id", stream_id)


def is_stream_id(value: Any) -> bool:
    try:
        pack_stream_id(value)
    except DflowError:
        return False
    return True


def _time(name: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real) or not math.isfinite(value):
        raise _refuse(name, value, "a number of seconds")
    return float(value)


def _user_data(name: str, value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise _refuse(name, value, "bytes")
    data = bytes(value)
    if len(data) > MAX_USER_DATA:
        message = f"{name} has {len(data)} bytes; the limit is {MAX_USER_DATA}"
        raise DflowError("misconfig.option", message, hint="attributes= may be longer")
    return data


def _attributes(name: str, value: Any) -> bytes:
    if not isinstance(value, Mapping) or not all(
        isinstance(text, str) for pair in value.items() for text in pair
    ):
        raise _refuse(name, value, "a dict of str to str")
    return json.dumps(dict(value)).encode() if value else b""


# Each field's place in the packed tuple, its DFLOW_META_* bit in the C ABI, and its check.
_FIELDS: dict[str, tuple[int, int, Callable[[str, Any], Any]]] = {
    "trans_id": (1, 1, _integer(0, 2**64, "an int from 0 to 2**64 - 1")),
    "stream_id": (2, 2, _stream_id),
    "start_time": (3, 4, _time),
    "end_time": (4, 8, _time),
    "flags": (5, 16, _integer(0, len(_FLAGS), "made of df.Flag.EOS and df.Flag.SEG")),
    "user_data": (6, 0, _user_data),
    "attributes": (7, 0, _attributes),
}


def pack(given: Mapping[str, Any]) -> PackedMeta:
    packed: list[Any] = [0, 0, 0, 0.0, 0.0, 0, b"", b""]
    for name, value in given.items():
        if name not in _FIELDS:
            hint = f"pass inputs by position; the metadata is {', '.join(_FIELDS)}"
            raise DflowError(
                "misconfig.option", f"this call takes no {name}=, and no metadata is called that", hint=hint
            )
        if value is not None:
            place, bit, check = _FIELDS[name]
            packed[0] |= bit
            packed[place] = check(name, value)
    return tuple(packed)


_LONE_FIELDS, _EOS = _FIELDS["stream_id"][1] | _FIELDS["flags"][1], int(Flag.EOS)


def pack_lone(stream_id: int) -> PackedMeta:
    """The metadata of a transaction that is the whole of its stream. The id is not checked."""
    return (_LONE_FIELDS, 0, stream_id, 0.0, 0.0, _EOS, b"", b"")


def unpack(meta: Meta) -> tuple[int, bytes, dict[str, str], float, float, Flag, int | str, int, int]:
    """Gives the metadata in the order of a Sample's fields."""
    trans_id, user_data, attributes, start_time, end_time, flags, stream_id, data_label, route_label = meta
    decoded = json.loads(attributes) if attributes else {}
    flag = _FLAGS[flags % len(_FLAGS)]
    return trans_id, user_data, decoded, start_time, end_time, flag, stream_id, data_label, route_label
