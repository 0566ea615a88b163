"""Replaces expressions by cheaper ones that give the same bits, in a nest whose loops have been arranged."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import Expr, const, stride, terms
from dflowc.compiler.native.loops import Nest, is_regular
from dflowc.compiler.native.scalars import Buffer

_MAX_CASES = 2**16
_ENUMERATED = ("add", "subtract", "multiply", "divide", "negative", "cast")
# Copying indexed loads into a tile pays if, for each load, this many operations can then be vectorised.
_WORK_PER_LOOKUP = 1.5

Array = np.ndarray[Any, Any]


def improve(nest: Nest) -> Nest:
    return _look_up_words(_stay_wide(_multiply_for_divisions(nest)))


def _multiply_for_divisions(nest: Nest) -> Nest:
    """A `quotient` divides by a constant as fma(x, high, x * low), where the processor has that, in a third of the time.

    That is not right for every x, so it is used only where x can have few values, as after a cast from a byte, and each
    of them has been tried.
    """

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op == "divide" and node.dtype == "float32" and args[1].op == "const":
            cases = _cases(node.args[0])
            if cases is not None and (parts := _reciprocal(cases, args[1].attr)):
                return Expr("quotient", node.dtype, (*args, *(const(part, node.dtype) for part in parts)))
        return scalars.rebuild(node, args)

    return dataclasses.replace(nest, values=tuple(scalars.transform(nest.values, change)))


def _cases(node: Expr) -> Array | None:
    """Every value that it can have, if they are few."""
    chain = []
    while node.range is None:
        moving = {arg for arg in node.args if arg.op != "const"}
        if node.op not in _ENUMERATED or len(moving) != 1:
            return None
        chain.append(node)
        [node] = moving
    if node.range[1] - node.range[0] >= _MAX_CASES:
        return None
    values: Array = np.array(range(node.range[0], node.range[1] + 1), node.dtype)
    with np.errstate(all="ignore"):
        for step in reversed(chain):
            args = [scalars.to_numpy(arg) if arg.op == "const" else values for arg in step.args]
            values = values.astype(step.dtype) if step.op == "cast" else getattr(np, step.op)(*args)
    return values


def _reciprocal(cases: Array, divisor: float) -> tuple[float, float] | None:
    with np.errstate(all="ignore"):
        exact = 1 / np.float64(divisor)
        high = np.float32(exact)
        low = np.float32(exact - high)
        wanted = cases / np.float32(divisor)
        # The product is exact in float64. The sum is not, so its neighbours too must round to the right value.
        near = cases.astype(np.float64) * high + cases * low
        is_right = near.astype(np.float32).tobytes() == wanted.tobytes() and all(
            np.array_equal(np.nextafter(near, side).astype(np.float32), wanted) for side in (-np.inf, np.inf)
        )
    return (float(high), float(low)) if is_right else None


def _stay_wide(nest: Nest) -> Nest:
    """A value that is cut to a short integer only to be widened again is masked, which moves nothing between lanes."""

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op == "cast" and (short := args[0]).op == "cast" and short.dtype in ("uint8", "uint16"):
            [source] = short.args
            if min(np.dtype(each.dtype).itemsize for each in (node, source)) >= 4:
                mask = const(np.iinfo(short.dtype).max, "int32")
                return scalars.cast(
                    scalars.apply("bitwise_and", scalars.cast(source, "int32"), mask), node.dtype
                )
        return scalars.rebuild(node, args)

    return dataclasses.replace(nest, values=tuple(scalars.transform(nest.values, change)))


def staged_lookups(nest: Nest) -> list[Expr]:
    """The loads that would keep the innermost loop from vectorising, if they are worth a loop of their own."""
    if not nest.loops:
        return []
    along = nest.loops[-1].variable
    moving = [node for node in nest.nodes() if along in node.variables]
    lookups = [
        node for node in moving if node.op in ("load", "word") and not is_regular(stride(node.args[0], along))
    ]
    work = sum(scalars.cost_of(node.op) for node in moving if node.dtype != "int64" and node.op != "load")
    return lookups if work >= _WORK_PER_LOOKUP * len(lookups) else []


def _look_up_words(nest: Nest) -> Nest:
    """Neighbouring bytes, such as the channels of a pixel, are looked up as one `word` of two to four."""
    groups: dict[tuple[Buffer, Expr], dict[int, Expr]] = defaultdict(dict)
    for node in staged_lookups(nest):
        if node.dtype in ("uint8", "int8"):
            shift = terms(node.args[0]).get((), 0)
            groups[node.attr, node.args[0] - shift][shift] = node
    places: dict[Expr, tuple[int, int]] = {}
    for group in groups.values():
        first, length = min(group), max(group) - min(group) + 1
        if 2 <= length <= 4:
            places |= {node: (shift - first, length) for shift, node in group.items()}

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node not in places:
            return scalars.rebuild(node, args)
        place, length = places[node]
        dtype = "int16" if length == 2 else "int32"
        word = Expr("word", dtype, (args[0] - place, const(length)), node.attr)
        shifted = scalars.apply("right_shift", word, const(8 * (place + (length == 3)), dtype))
        return scalars.cast(scalars.apply("bitwise_and", shifted, const(255, dtype)), node.dtype)

    return dataclasses.replace(nest, values=tuple(scalars.transform(nest.values, change)))
