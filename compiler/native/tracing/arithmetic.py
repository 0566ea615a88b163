"""Python's operators on numbers that depend on sizes. Where Python would raise or outgrow 64 bits, the call fails."""

import functools
import math

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import INDEX, Expr, const, postorder, terms
from dflowc.compiler.native.tracing.session import Refusal, require

# No axis of an array in memory is longer, so `n * 3` needs no check for overflow.
LARGEST_SIZE = 2**40
# A limit on the factors in all the terms of a polynomial. Repeated squaring would otherwise never finish.
_MAX_FACTORS = 256
_MAX_PARTS = 512
_MAY_OVERFLOW = ("add", "subtract", "multiply", "power", "left_shift")


def arithmetic(op: str, first: Expr, second: Expr) -> Expr:
    """`op` is the name of the ufunc. The operands are bool, int64 or float64."""
    is_float = "float64" in (first.dtype, second.dtype) or (op == "power" and (second.fixed or 0) < 0)
    if is_float and op.startswith(("bitwise", "left", "right")):
        raise TypeError(f"unsupported operand type for {op}: 'float'")
    is_logic = first.dtype == second.dtype == "bool" and op.startswith("bitwise")
    dtype = "float64" if is_float or op == "divide" else "bool" if is_logic else INDEX
    if op in ("divide", "floor_divide", "remainder"):
        require(scalars.apply("not_equal", second, const(0, second.dtype)), "a size is divided by zero")
    first, second = scalars.cast(first, dtype), scalars.cast(second, dtype)
    if dtype == INDEX:
        return _of_integers(op, first, second)
    result = scalars.apply(op, first, second)
    if op == "power":
        # Python raises, or gives a complex number, where pow() makes a NaN or an infinity of finite operands.
        odd = [scalars.apply("invert", scalars.apply("isfinite", each)) for each in (first, second)]
        require(
            scalars.either(scalars.apply("isfinite", result), *odd), "a power of a size is not a finite float"
        )
    return result


def _of_integers(op: str, first: Expr, second: Expr) -> Expr:
    if op in ("power", "left_shift", "right_shift"):
        what = "an exponent is " if op == "power" else "a shift count is "
        require(scalars.apply("greater_equal", second, const(0)), what, second)
    if op in ("floor_divide", "remainder"):
        require_simple(first)
    match op:
        case "add":
            result = first + second
        case "subtract":
            result = first - second
        case "multiply":
            result = first * second
        case "floor_divide":
            result = sizes.divided(first, second)
        case "remainder":
            result = first - sizes.divided(first, second) * second
        case "power" if second.fixed is not None and second.fixed < 64:
            result = const(1)
            for _ in range(second.fixed):
                result = _manageable(result * first)
        case _:
            result = scalars.apply(op, first, second)
    if op in _MAY_OVERFLOW and not _magnitude(_manageable(result)) < 2**63:
        _require_fit(op, first, second)
    return result


def require_simple(size: Expr) -> None:
    """Refuses to divide a complex size. Proofs about nested quotients are slow, and a loop can nest thousands."""
    if len(postorder([size])) > _MAX_PARTS:
        raise Refusal(
            "computes a size in too many steps", "a Python loop is unrolled: compute the size directly"
        )


def _manageable(value: Expr) -> Expr:
    found = terms(value)
    if sum(map(len, found)) > _MAX_FACTORS or any(not -(2**63) <= each < 2**63 for each in found.values()):
        raise Refusal("computes an int from sizes that is too large or too complex", "compute it as a float")
    return value


@functools.lru_cache(maxsize=4096)
def _magnitude(value: Expr, depth: int = 12) -> float:
    """An upper bound of its absolute value, for sizes of up to LARGEST_SIZE."""
    if value.op in ("size", "const"):
        return LARGEST_SIZE if value.op == "size" else float(abs(value.attr))
    if value.dtype == "bool" or depth == 0:
        return 1 if value.dtype == "bool" else math.inf
    bounds = {each: _magnitude(each, depth - 1) for each in value.args}
    match value.op:
        case "poly":
            return sum(
                abs(factor) * math.prod(bounds[each] for each in atoms)
                for atoms, factor in terms(value).items()
            )
        case "minimum" | "maximum" | "div" | "absolute" | "rint" | "floor" | "ceil" | "trunc" | "where":
            return max(bounds.values()) + 1
        case "cast" if value.dtype in (INDEX, "float64"):
            return bounds[value.args[0]]
        case "multiply":
            return bounds[value.args[0]] * bounds[value.args[1]]
        # An int that is not zero makes nothing larger.
        case "divide" if value.args[1].op == "cast" and value.args[1].args[0].range:
            return bounds[value.args[0]]
    return math.inf


def _require_fit(op: str, first: Expr, second: Expr) -> None:
    """Repeats the operation on floats, which do not wrap around."""
    left, right = (scalars.cast(each, "float64") for each in (first, second))
    if op == "left_shift":
        op, right = "multiply", scalars.apply("exp2", scalars.apply("minimum", right, const(64, "float64")))
    estimate = scalars.apply("absolute", scalars.apply(op, left, right))
    # The margin covers the rounding of the estimate.
    fits = scalars.apply("less", estimate, const(2**63 - 2**13, "float64"))
    require(fits, "an int that is computed from sizes does not fit in 64 bits")
