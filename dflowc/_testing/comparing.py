"""Finds the first place where two snapshots differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dflowc._testing.snapshots import Arrays, Snapshot, array_of
from dflowc.compiler.bundle.codec import Json

_SHOWN_CHARACTERS = 200


class Difference(NamedTuple):
    where: str
    expected: str
    received: str
    remark: str = ""

    def __str__(self) -> str:
        remark = f" ({self.remark})" if self.remark else ""
        return f"{self.where}{remark}\n  expected  {self.expected}\n  received  {self.received}"


def _type_of(snapshot: Snapshot) -> str:
    if not isinstance(snapshot, dict):
        return type(snapshot).__name__
    if "dtype" not in snapshot:
        return str(snapshot["type"])
    layout = f"{snapshot['dtype']}[{' '.join(map(str, snapshot['shape']))}]"
    if snapshot["type"] == snapshot["dtype"]:
        return f"np.{snapshot['type']}"
    return layout if snapshot["type"] == "ndarray" else f"{snapshot['type']} of {layout}"


def _show(snapshot: Snapshot) -> str:
    if isinstance(snapshot, list):
        return f"a list of {len(snapshot)}"
    if isinstance(snapshot, dict):
        text = f"{_type_of(snapshot)} {snapshot.get('value', snapshot.get('values', ''))}".rstrip()
    else:
        text = repr(snapshot)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _are_alike(expected: Snapshot, received: Snapshot) -> bool:
    return isinstance(expected, dict) and isinstance(received, dict) and expected.keys() == received.keys()


def _float_of(snapshot: Snapshot) -> float:
    return float(snapshot["value"] if isinstance(snapshot, dict) else snapshot)


@dataclass(frozen=True)
class Comparer:
    """Floats are equal within `atol + rtol * abs(expected)`, and NaN equals NaN. All else is exact."""

    rtol: float
    atol: float
    expected_arrays: Arrays
    received_arrays: Arrays
    compares_labels: bool = True

    def messages(self, expected: Sequence[Json], received: Sequence[Json]) -> Difference | None:
        """Compares one transaction's messages on one stream. Each has a "value", and perhaps a "label" and "flags"."""
        has_several = max(len(expected), len(received)) > 1
        for index, (old, new) in enumerate(zip(expected, received, strict=False)):
            name = f"item {index}" if has_several else "value"
            for key in ("label", "flags") if self.compares_labels else ("flags",):
                if old.get(key, 0) != new.get(key, 0):
                    return Difference(f"the {key} of {name}", str(old.get(key, 0)), str(new.get(key, 0)))
            if difference := next(self._values(old["value"], new["value"], name), None):
                return difference
        if len(expected) != len(received):
            return Difference("the number of messages", str(len(expected)), str(len(received)))
        return None

    def _values(self, expected: Snapshot, received: Snapshot, path: str) -> Iterator[Difference]:
        if (kind := _type_of(expected)) != _type_of(received):
            yield Difference(path, _show(expected), _show(received), "another type, dtype or shape")
        elif kind == "float":
            if expected != received:
                yield from self._arrays(np.array(_float_of(expected)), np.array(_float_of(received)), path)
        elif isinstance(expected, list):
            yield from self._items(expected, received, path)
        elif not _are_alike(expected, received) or "value" in expected:
            if expected != received:
                yield Difference(path, _show(expected), _show(received))
        elif "items" in expected:
            yield from self._items(expected["items"], received["items"], path)
        elif "parts" in expected:
            yield from self._parts(expected["parts"], received["parts"], path)
        elif "dtype" in expected and expected != received:
            old, new = array_of(expected, self.expected_arrays), array_of(received, self.received_arrays)
            yield from self._arrays(old, new, path)

    def _items(self, expected: list[Snapshot], received: list[Snapshot], path: str) -> Iterator[Difference]:
        if len(expected) != len(received):
            yield Difference(f"the length of {path}", str(len(expected)), str(len(received)))
        for index, (old, new) in enumerate(zip(expected, received, strict=False)):
            yield from self._values(old, new, f"{path}[{index}]")

    def _parts(self, expected: Json, received: Json, path: str) -> Iterator[Difference]:
        for part in {**expected, **received}:
            if part in expected and part in received:
                yield from self._values(expected[part], received[part], path + part)
            else:
                sides = (_show(side[part]) if part in side else "nothing" for side in (expected, received))
                yield Difference(path + part, *sides)

    def _are_equal(self, expected: np.ndarray, received: np.ndarray) -> Any:
        if expected.dtype.kind in "mM":
            return (expected == received) | (np.isnat(expected) & np.isnat(received))
        if expected.dtype.kind not in "fc":
            return expected == received
        # In a narrow type, the tolerance itself would be rounded.
        wide = np.promote_types(expected.dtype, np.float64)
        with np.errstate(all="ignore"):
            return np.isclose(
                received.astype(wide), expected.astype(wide), self.rtol, self.atol, equal_nan=True
            )

    def _arrays(self, expected: np.ndarray, received: np.ndarray, path: str) -> Iterator[Difference]:
        differs = ~np.asarray(self._are_equal(expected, received))
        if count := np.count_nonzero(differs):
            index = np.unravel_index(differs.argmax(), differs.shape)
            place = f"[{', '.join(map(str, index))}]" if index else ""
            remark = f"{count:,} of {differs.size:,} elements" if differs.size > 1 else ""
            yield Difference(path + place, str(expected[index]), str(received[index]), remark)
