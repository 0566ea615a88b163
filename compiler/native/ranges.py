"""The least and the greatest value that an integer operation can give."""

import functools
from collections.abc import Sequence

import numpy as np

Range = tuple[int, int]


@functools.cache
def limits(dtype: str) -> Range | None:
    """The least and the greatest value of the dtype. None for a float."""
    if dtype == "bool":
        return 0, 1
    return None if dtype.startswith("float") else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def is_within(inner: Range | None, outer: Range | None) -> bool:
    return inner is not None and outer is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def times(first: Range, second: Range) -> Range:
    corners = [a * b for a in first for b in second]
    return min(corners), max(corners)


def result_range(op: str, dtype: str, operands: Sequence[Range | None]) -> Range | None:
    known = [each for each in operands if each is not None]
    found = _without_wrapping(op, known) if len(known) == len(operands) else None
    return found if is_within(found, limits(dtype)) else limits(dtype)


def _without_wrapping(op: str, operands: list[Range]) -> Range | None:
    match op, operands:
        case "cast", [only]:
            return only
        case "where" | "choose", [_, first, second]:
            return hull([first, second])
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "subtract", [(a, b), (c, d)]:
            return a - d, b - c
        case "multiply", [first, second]:
            return times(first, second)
        case "minimum", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "maximum", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "floor_divide" | "div", [(a, b), (c, d)] if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "floor_divide" | "div" | "right_shift", [(a, b), (c, _)] if a >= 0 and c >= 0:
            return 0, b
        case "remainder", [_, (c, d)] if c > 0:
            return 0, d - 1
        case "bitwise_and", _ if highs := [high for low, high in operands if low >= 0]:
            return 0, min(highs)
    return None
