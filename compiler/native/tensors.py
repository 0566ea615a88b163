"""The typed IR of a native function: operations on whole arrays whose sizes may be symbols."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dflowc.compiler import specs
from dflowc.compiler.native import ranges, scalars
from dflowc.compiler.native.expr import INDEX, ONE, ZERO, Expr, const, variable
from dflowc.compiler.native.ranges import Range
from dflowc.compiler.native.sizes import Shape

DTYPES = tuple(name for name in specs.DTYPES if not name.startswith("complex"))

# Stands in a check's message for the value of its witness.
FOUND = Expr("found", INDEX)


def axis(number: int) -> Expr:
    """In a formula or a view, the place along one of its own axes."""
    return variable(f"i{number}")


def axes(rank: int) -> list[Expr]:
    return [axis(number) for number in range(rank)]


def lookup(number: int) -> Expr:
    """In a view, the element of this operand, which has the view's shape and holds indices that are in range."""
    return variable(f"at{number}")


@dataclass(frozen=True, eq=False)
class Tensor:
    """`op` is one of these:

    input: `attr` is the parameter's name. constant: `attr` is the array.
    formula: `attr` is each element, from sizes and `axis`.
    map: `attr` names what is done to the elements of operands of this shape: a ufunc, "where" or "cast".
    view: `attr` is the index into the first operand, from `axis` and `lookup`.
    reshape: the same elements in C order. concatenate: `attr` is the axis.
    reduce: `attr` is sum, prod, min, max, argmin or argmax, and the axes that go.
    """

    # Greater than those of its operands.
    number: int
    op: str
    dtype: str
    shape: Shape
    operands: tuple["Tensor", ...] = field(repr=False)
    attr: Any
    range: Range | None

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Check:
    """What must hold, or the transaction fails."""

    holds: Expr
    # Text, and integers to print in it.
    message: tuple[str | Expr, ...]
    # The user's line.
    place: str = field(default="", compare=False)
    is_spec: bool = False
    # For a check of the data, a tensor of rank 0 that it reads. It is computed before all that the check protects.
    witness: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    # By output: NumPy would give a scalar, and not an array of rank 0.
    gives_scalar: tuple[bool, ...]
    checks: tuple[Check, ...]

    def digest(self) -> str:
        """A hash that is equal for two kernels that compute the same, on any machine."""
        places = {tensor: at for at, tensor in enumerate(self.tensors())}
        parts = [
            (
                *(each.op, each.dtype, each.shape, [places[operand] for operand in each.operands]),
                fingerprint(each.attr) if each.op == "constant" else each.attr,
            )
            for each in places
        ]
        checks = [
            (each.holds, each.message, each.place, each.witness and places[each.witness])
            for each in self.checks
        ]
        ends = [[places[each] for each in side] for side in (self.inputs, self.outputs)]
        return hashlib.sha256(
            ascii((self.name, parts, checks, ends, self.gives_scalar)).encode()
        ).hexdigest()[:32]

    def tensors(self) -> list[Tensor]:
        """The inputs, and every tensor that an output or a check needs, each after its operands."""
        return needed([*self.inputs, *self.outputs, *(each.witness for each in self.checks if each.witness)])


def needed(roots: Iterable[Tensor]) -> list[Tensor]:
    found = dict.fromkeys(roots)
    pending = list(found)
    for tensor in pending:
        pending += (new := [operand for operand in dict.fromkeys(tensor.operands) if operand not in found])
        found.update(dict.fromkeys(new))
    return sorted(found, key=lambda tensor: tensor.number)


def fingerprint(array: np.ndarray[Any, Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:32]


class Builder:
    """Makes each distinct tensor once."""

    def __init__(self) -> None:
        self.checks: dict[Check, None] = {}
        self._sure: set[Expr] = set()
        self._made: dict[Hashable, Tensor] = {}

    def __len__(self) -> int:
        return len(self._made)

    def make(self, op: str, dtype: str, shape: Shape, operands: Sequence[Tensor], attr: Any = None) -> Tensor:
        if ZERO in shape and op != "input":
            op, operands, attr = "formula", (), const(0, dtype)
        key = (op, dtype, shape, tuple(operands), fingerprint(attr) if op == "constant" else attr)
        if key not in self._made:
            known = _range(op, dtype, operands, attr) if ranges.limits(dtype) else None
            self._made[key] = Tensor(len(self._made), op, dtype, shape, tuple(operands), attr, known)
        return self._made[key]

    def require(self, check: Check) -> None:
        """Adds the check, unless an earlier one implies it."""
        if not self.is_sure(check.holds):
            self.checks[check] = None
            self._sure |= set() if check.witness else {check.holds}

    def is_sure(self, holds: Expr) -> bool:
        if holds.op == "bitwise_or" and any(map(self.is_sure, holds.args)):
            return True
        return bool(holds.fixed) or holds in self._sure

    def formula(self, value: Expr, shape: Shape = ()) -> Tensor:
        return self.make("formula", value.dtype, shape, (), value)

    def constant(self, array: np.ndarray[Any, Any]) -> Tensor:
        """A constant tensor. Axes along which the array only repeats itself are not stored."""
        shape, dtype = tuple(map(const, array.shape)), array.dtype.name
        if array.size == 0:
            return self.formula(const(0, dtype), shape)
        for number in range(array.ndim):
            first = array[(slice(None),) * number + (slice(1),)]
            bits = f"u{array.itemsize}"
            if array.strides[number] == 0 or (array.view(bits) == first.view(bits)).all():
                array = first
        if array.size == 1:
            return self.formula(const(array.item(), dtype), shape)
        stored = self.make(
            "constant", dtype, tuple(map(const, array.shape)), (), array.astype(dtype, order="C")
        )
        return self.view(stored, shape, [ZERO if n == 1 else axis(at) for at, n in enumerate(array.shape)])

    def map(self, op: str, dtype: str, *operands: Tensor) -> Tensor:
        first = operands[0]
        if op == "cast" and first.dtype == dtype:
            return first
        if all(each.op == "formula" and not each.attr.variables for each in operands):
            values = [each.attr for each in operands]
            value = scalars.cast(values[0], dtype) if op == "cast" else scalars.apply(op, *values)
            return self.formula(value, first.shape)
        return self.make("map", dtype, first.shape, operands, op)

    def view(self, source: Tensor, shape: Shape, index: Sequence[Expr], *lookups: Tensor) -> Tensor:
        index = [ZERO if extent == ONE else place for place, extent in zip(index, source.shape, strict=True)]
        if shape == source.shape and index == [ZERO if n == ONE else axis(at) for at, n in enumerate(shape)]:
            return source
        places = dict(zip(axes(source.rank), index, strict=True))
        if source.op == "formula" and not (lookups and source.attr.variables):
            return self.formula(scalars.substitute([source.attr], places)[0], shape)
        if source.op == "view" and len(source.operands) == 1:
            return self.view(source.operands[0], shape, scalars.substitute(source.attr, places), *lookups)
        return self.make("view", source.dtype, shape, (source, *lookups), tuple(index))

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        source = source.operands[0] if source.op == "reshape" else source
        if source.op == "formula" and not source.attr.variables:
            return self.formula(source.attr, shape)
        return source if shape == source.shape else self.make("reshape", source.dtype, shape, [source])


def _range(op: str, dtype: str, operands: Sequence[Tensor], attr: Any) -> Range | None:
    if op == "constant":
        return int(attr.min()), int(attr.max())
    if op == "formula" and ranges.is_within(attr.range, ranges.limits(dtype)):
        known: Range = attr.range
        return known
    if op == "map":
        return ranges.result_range(attr, dtype, [each.range for each in operands])
    if op in ("view", "reshape"):
        return operands[0].range
    if op == "concatenate":
        return ranges.hull([each.range for each in operands if each.range])
    if op == "reduce" and attr[0].startswith("arg") and (count := operands[0].shape[attr[1][0]].fixed):
        return 0, count - 1
    return ranges.limits(dtype)
