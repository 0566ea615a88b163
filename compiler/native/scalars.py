"""Builds the value of one element, folding what is constant."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dflowc.compiler.native import sizes
from dflowc.compiler.native.expr import INDEX, ZERO, Expr, const, postorder, product
from dflowc.compiler.native.ranges import Range, is_within, limits

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
PREDICATES = (*COMPARISONS, "isnan", "isinf", "isfinite", "signbit")
# The maths library computes these. They are not folded, since NumPy's last bit differs between machines.
LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "power", "hypot", "arctan2"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
# Nor are these folded, since NumPy's choice between 0.0 and -0.0 differs between machines too.
_EXTREMES = ("minimum", "maximum", "fmin", "fmax")
_COSTS = {"divide": 3, "sqrt": 3, "floor_divide": 8, "remainder": 8, "fmod": 8, **dict.fromkeys(LIBRARY, 16)}


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: str
    range: Range | None = field(default=None, repr=False)
    # The elements of a constant, flattened.
    data: np.ndarray[Any, Any] | None = field(default=None, repr=False)


def cost_of(op: str) -> int:
    """The rough cost of the operation, counted in additions."""
    return _COSTS.get(op, 1)


def is_library_call(node: Expr) -> bool:
    return node.op in LIBRARY and node.range is None


def to_numpy(node: Expr) -> Any:
    return np.array(node.attr, node.dtype)


def apply(op: str, *args: Expr) -> Expr:
    """Applies a ufunc. The arguments must have one dtype, which is not float16."""
    if op == "where":
        return where(*args)
    first, last = args[0], args[-1]
    dtype = "bool" if op in PREDICATES else first.dtype
    is_tie = op in _EXTREMES and first.attr == last.attr == 0
    if all(arg.op == "const" for arg in args) and (first.range or not (op in LIBRARY or is_tie)):
        if op == "power" and last.attr < 0:
            # A negative integer exponent fails a check first, so this value is never used.
            return const(0, dtype)
        with np.errstate(all="ignore"):
            return const(getattr(np, op)(*map(to_numpy, args)).item(), dtype)
    if first.dtype == INDEX and op in ("minimum", "maximum"):
        return (sizes.smaller if op == "minimum" else sizes.larger)(first, last)
    if first.range and op in COMPARISONS and (truth := _compare(op, first, last)) is not None:
        return const(truth, "bool")
    if op == "greater" and last == ZERO and sizes.is_at_least(first, 0):
        # One spelling, so that a check is seen to repeat another.
        op = "not_equal"
    for kept, other in ((first, last), (last, first)) if len(args) == 2 else ():
        if other.op == "const" and _is_neutral(op, other, is_second=other is last):
            return kept
    return Expr(op, dtype, args)


def _is_neutral(op: str, node: Expr, *, is_second: bool) -> bool:
    if node.attr == 1:
        return (
            op == "multiply" or (op == "divide" and is_second) or (op, node.dtype) == ("bitwise_and", "bool")
        )
    # Adding 0.0 would change -0.0.
    return node.fixed == 0 and (
        op in ("add", "bitwise_or", "bitwise_xor") or (is_second and op in ("subtract", "right_shift"))
    )


def _compare(op: str, first: Expr, second: Expr) -> bool | None:
    if op in ("greater", "less_equal"):
        first, second = second, first
    if op in ("equal", "not_equal"):
        if sizes.are_equal(first, second):
            return op == "equal"
        is_apart = sizes.is_at_least(first, second + 1) or sizes.is_at_least(second, first + 1)
        return op == "not_equal" if is_apart else None
    if sizes.is_at_least(first, second):
        return op.endswith("equal")
    return not op.endswith("equal") if sizes.is_at_least(second, first + 1) else None


def where(condition: Expr, first: Expr, second: Expr) -> Expr:
    if condition.op == "const" or first == second:
        return first if condition.attr else second
    return Expr("where", first.dtype, (condition, first, second))


def either(*conditions: Expr) -> Expr:
    found = const(False, "bool")
    for condition in conditions:
        if condition.fixed:
            return condition
        found = apply("bitwise_or", found, condition)
    return found


def choose(test: Expr, first: Expr, second: Expr, origin: int) -> Expr:
    """`origin` is the number of the concatenation that it stands for."""
    if sizes.is_at_least(test, 0):
        return second
    if sizes.is_at_least(-test, 1):
        return first
    return Expr("choose", first.dtype, (test, first, second), origin)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    span = limits(dtype)
    if value.op == "const" and (value.range or not span or span[0] <= value.attr <= span[1]):
        with np.errstate(all="ignore"):
            return const(to_numpy(value).astype(dtype).item(), dtype)
    if value.op == "cast" and is_within(value.args[0].range, limits(value.dtype)):
        return cast(value.args[0], dtype)
    # NumPy too takes these through float32.
    if dtype != "float32" and "float16" in (value.dtype, dtype) and value.dtype not in ("float32", "float64"):
        return cast(cast(value, "float32"), dtype)
    return Expr("cast", dtype, (value,))


def load(buffer: Buffer, offset: Expr) -> Expr:
    if buffer.data is None or offset.fixed is None:
        return Expr("load", buffer.dtype, (offset,), buffer, buffer.range)
    # An offset can be out of bounds only in the branch of a `choose` that is not taken, so any value will do.
    is_inside = 0 <= offset.fixed < buffer.data.size
    return const(buffer.data[offset.fixed].item() if is_inside else 0, buffer.dtype)


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    match node.op:
        case "poly":
            return sum((product(args[at] for at in places) * factor for factor, places in node.attr), ZERO)
        case "div":
            return sizes.divided(*args)
        case "cast":
            return cast(args[0], node.dtype)
        case "choose":
            return choose(args[0], args[1], args[2], node.attr)
        case "load":
            return load(node.attr, args[0])
        case "word" | "quotient" | "element":
            return Expr(node.op, node.dtype, args, node.attr, node.range)
    return apply(node.op, *args)


def transform(roots: Iterable[Expr], change: Callable[[Expr, tuple[Expr, ...]], Expr]) -> list[Expr]:
    """`change` is given each expression, and what has become of its arguments."""
    roots = list(roots)
    done: dict[Expr, Expr] = {}
    for node in postorder(roots):
        done[node] = change(node, tuple(done[arg] for arg in node.args))
    return [done[root] for root in roots]


def substitute(roots: Iterable[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    return transform(roots, lambda node, args: values.get(node) or rebuild(node, args))
