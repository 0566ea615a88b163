"""A transaction's metadata, to and from the form in which the bridge carries it."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dflowc._errors import DflowError
from dflowc._values import Flag

if TYPE_CHECKING:
    from dflowc._binding._bridge import Meta, PackedMeta

MAX_USER_DATA = 64
# The DFLOW_META_* bits of the C ABI.
_FIELD_BITS = {"trans_id": 1, "stream_id": 2, "start_time": 4, "end_time": 8, "flags": 16}
_NAMES = (*_FIELD_BITS, "user_data", "attributes")
_FLAGS = tuple(Flag(bits) for bits in range(4))


def _refuse(name: str, value: Any, wanted: str) -> DflowError:
    return DflowError("misconfig.option", f"{name} must be {wanted}, not {value!r:.80}")


def _integer(meta: dict[str, Any], name: str, low: int, high: int, wanted: str) -> int:
    value = meta.get(name, 0)
    if not isinstance(value, numbers.Integral) or not low <= int(value) < high:
        raise _refuse(name, value, wanted)
    return int(value)


def _time(meta: dict[str, Any], name: str) -> float:
    value = meta.get(name, 0.0)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise _refuse(name, value, "a number of seconds")
    return float(value)


def _user_data(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise _refuse("user_data", value, "bytes")
    data = bytes(value)
    if len(data) > MAX_USER_DATA:
        message = f"user_data has {len(data)} bytes; the limit is {MAX_USER_DATA}"
        raise DflowError("misconfig.option", message, hint="attributes= has no such limit")
    return data


def _attributes(value: Any) -> bytes:
    if not isinstance(value, Mapping) or not all(
        isinstance(text, str) for pair in value.items() for text in pair
    ):
        raise _refuse("attributes", value, "a dict of str to str")
    return json.dumps(dict(value)).encode() if value else b""


def pack(given: Mapping[str, Any]) -> PackedMeta:
    for name in given:
        if name not in _NAMES:
            hint = f"pass inputs by position; the metadata is {', '.join(_NAMES)}"
            raise DflowError(
                "misconfig.option", f"this call takes no {name}=, and no metadata is called that", hint=hint
            )
    meta = {name: value for name, value in given.items() if value is not None}
    return (
        sum(_FIELD_BITS.get(name, 0) for name in meta),
        _integer(meta, "trans_id", 0, 2**64, "an int from 0 to 2**64 - 1"),
        _integer(meta, "stream_id", -(2**63), 2**63, "a 64-bit int"),
        _time(meta, "start_time"),
        _time(meta, "end_time"),
        _integer(meta, "flags", 0, len(_FLAGS), "made of df.Flag.EOS and df.Flag.SEG"),
        _user_data(meta.get("user_data", b"")),
        _attributes(meta.get("attributes", {})),
    )


def unpack(meta: Meta) -> tuple[int, bytes, dict[str, str], float, float, Flag, int, int, int]:
    """In the order of the fields of a Sample."""
    trans_id, user_data, attributes, start_time, end_time, flags, stream_id, data_label, route_label = meta
    decoded = json.loads(attributes) if attributes else {}
    flag = _FLAGS[flags % len(_FLAGS)]
    return trans_id, user_data, decoded, start_time, end_time, flag, stream_id, data_label, route_label
