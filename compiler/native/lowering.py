"""The value of one element of a stage, as an expression of loads."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.accesses import Index, accesses
from dflowc.compiler.native.expr import Expr, const, postorder
from dflowc.compiler.native.scalars import Buffer
from dflowc.compiler.native.tensors import Tensor, axes

_STEPS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


class MustStore(Exception):
    """These tensors, by number, cannot be computed where they are read."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.numbers = set(numbers)


class Lowering:
    def __init__(self, buffers: Mapping[Tensor, Buffer]) -> None:
        self._buffers = buffers
        self._elements: dict[tuple[Tensor, Index], Expr] = {}

    def read(self, tensor: Tensor, index: Index) -> Expr:
        if tensor in self._buffers:
            return scalars.load(self._buffers[tensor], sizes.offset_of(index, tensor.shape))
        if (tensor, index) not in self._elements:
            self._elements[tensor, index] = self.compute(tensor, index)
        return self._elements[tensor, index]

    def compute(self, tensor: Tensor, index: Index) -> Expr:
        if tensor.op == "formula":
            return scalars.substitute([tensor.attr], dict(zip(axes(tensor.rank), index, strict=True)))[0]
        below = accesses(tensor, index, self.read)
        values = [self.read(*each) for each in below]
        match tensor.op:
            case "map" if tensor.attr == "cast":
                return scalars.cast(values[0], tensor.dtype)
            case "map":
                return scalars.apply(tensor.attr, *values)
            case "concatenate":
                value = values[-1]
                for earlier, (_, place) in zip(values[-2::-1], below[:0:-1], strict=True):
                    value = scalars.choose(place[tensor.attr], earlier, value, tensor.number)
                return value
            case "reduce":
                return _written_out(tensor.attr[0], values, tensor.dtype)
            case "reshape" if _still_divides(values[0], below[0][1], index) and below[0][0].operands:
                if below[0][0] not in self._buffers:
                    raise MustStore([below[0][0].number])
        return values[0]


def _still_divides(value: Expr, inner: Index, outer: Index) -> bool:
    """Whether a reshape leaves a division for each element. If its source is contiguous, the divisions cancel."""
    added = {node for node in postorder(inner, set(postorder(outer))) if node.op == "div" and node.variables}
    return bool(added) and not added.isdisjoint(postorder([value]))


def _written_out(reducer: str, values: list[Expr], dtype: str) -> Expr:
    if not values:
        return const(reducer in ("prod", "min"), dtype)
    if reducer.startswith("arg"):
        return scalars.cast(_position(values, "less" if reducer == "argmin" else "greater"), dtype)
    # 64-bit lanes are slow, and the sum of a few short integers cannot overflow 32 bits.
    is_short = reducer == "sum" and values[0].range is not None and np.dtype(values[0].dtype).itemsize <= 2
    working = "int32" if is_short and np.dtype(dtype).kind in "iu" else dtype
    parts = [scalars.cast(value, working) for value in values]
    return scalars.cast(functools.reduce(functools.partial(scalars.apply, _STEPS[reducer]), parts), dtype)


def _position(values: list[Expr], beats: str) -> Expr:
    """The index for argmin or argmax: that of the first extreme value, or of the first NaN."""
    best, position = values[0], const(0, "int32")
    for place, value in enumerate(values[1:], 1):
        wins = scalars.apply(beats, value, best)
        if value.range is None:
            is_first_nan = scalars.apply(
                "bitwise_and", scalars.apply("isnan", value), scalars.apply("equal", best, best)
            )
            wins = scalars.apply("bitwise_or", wins, is_first_nan)
        best, position = (
            scalars.where(wins, value, best),
            scalars.where(wins, const(place, "int32"), position),
        )
    return position
