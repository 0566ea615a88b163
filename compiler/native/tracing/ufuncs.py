"""Traces ufuncs and other elementwise functions. NumPy itself is asked for the dtypes of their results."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import const
from dflowc.compiler.native.ranges import is_within, limits
from dflowc.compiler.native.tensors import FOUND, Tensor
from dflowc.compiler.native.tracing.operands import (
    broadcast_to,
    cast,
    common_dtype,
    converted,
    dtype_name,
    elementwise,
    filled,
    forbid,
    traced,
    weak_kind,
)
from dflowc.compiler.native.tracing.session import Refusal, builder
from dflowc.compiler.native.tracing.symbols import (
    FUNCTIONS,
    Number,
    Traced,
    call,
    implements,
    not_covered,
    number,
)

_DIRECT = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod"),
    *("negative", "absolute", "sign"),
    *("sqrt", "floor", "ceil", "trunc", "rint", "minimum", "maximum", "fmin", "fmax", "copysign", "invert"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *scalars.PREDICATES,
    *scalars.LIBRARY,
)
_OF_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and"), "bitwise_and"),
    **{"logical_xor": "bitwise_xor", "logical_not": "invert", "absolute": "positive"},
}
_OF_INTEGERS = {"fmin": "minimum", "fmax": "maximum", **dict.fromkeys(("floor", "ceil", "trunc"), "positive")}
_ALIASES = {"fabs": "absolute", "float_power": "power", "radians": "deg2rad", "degrees": "rad2deg"}
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_MAX_UNROLLED_POWER = 8


def _like(tensor: Tensor, value: float) -> Tensor:
    return converted(value, tensor.dtype)


def _scaled_by_pi(x: Tensor, *, is_to_radians: bool) -> Tensor:
    pi, half_turn = np.array([math.pi, 180], x.dtype)
    return elementwise("multiply", x, traced(pi / half_turn if is_to_radians else half_turn / pi).tensor)


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = elementwise("absolute", elementwise("subtract", x, y))
    # Equal infinities are no distance apart.
    gap = elementwise("where", elementwise("equal", x, y), _like(x, 0), gap)
    rest = elementwise("log1p", elementwise("exp", elementwise("negative", gap)))
    return elementwise("add", elementwise("maximum", x, y), rest)


def _fixed_exponent(exponent: Tensor) -> Any:
    is_fixed = exponent.op == "formula" and exponent.rank == 0 and exponent.attr.op == "const"
    return exponent.attr.attr if is_fixed else None


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """As C's pow(), which differs from sqrt() at -0.0 and at minus infinity."""
    fixed, is_float = _fixed_exponent(exponent), base.range is None
    if is_float and fixed == 0.5:
        root = elementwise("absolute", elementwise("sqrt", base))
        return elementwise("where", elementwise("isinf", base), _like(base, math.inf), root)
    if is_float and fixed == -1:
        return elementwise("divide", _like(base, 1), base)
    if fixed in range(1 + (2 if is_float else _MAX_UNROLLED_POWER)):
        result = builder().formula(const(1, base.dtype), base.shape)
        for turn in range(int(fixed or 0)):
            result = elementwise("multiply", result, base) if turn else base
        return result
    result = elementwise("power", base, exponent)
    if exponent.range is not None and exponent.range[0] < 0:
        each = broadcast_to(exponent, result.shape)
        is_negative = elementwise("less", each, _like(each, 0))
        forbid(is_negative, each, "an integer cannot be raised to the negative power ", FOUND)
    return result


def _reciprocal(x: Tensor) -> Tensor:
    if x.range is not None:
        raise Refusal("takes np.reciprocal of integers", "write 1 / x")
    return elementwise("divide", _like(x, 1), x)


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "positive": lambda x: x,
    "square": lambda x: elementwise("multiply", x, x),
    "reciprocal": _reciprocal,
    "power": _power,
    "logaddexp": _logaddexp,
    "deg2rad": lambda x: _scaled_by_pi(x, is_to_radians=True),
    "rad2deg": lambda x: _scaled_by_pi(x, is_to_radians=False),
}


def compute(name: str, *operands: Tensor) -> Tensor:
    """A ufunc on operands of one dtype."""
    first = operands[0]
    if name.startswith("logical"):
        return elementwise(_OF_BOOLS[name], *(cast(each, "bool") for each in operands))
    if first.dtype == "float16":
        # NumPy computes in float32 too. Of two zeros, its float16 keeps the first and the others the second.
        order = -1 if name in ("minimum", "maximum") else 1
        result = compute(name, *(cast(each, "float32") for each in operands[::order]))
        return result if name in scalars.PREDICATES else cast(result, "float16")
    if first.range is not None:
        if name in ("isnan", "isinf", "isfinite"):
            return builder().formula(const(name == "isfinite", "bool"), first.shape)
        name = (_OF_BOOLS.get(name) if first.dtype == "bool" else None) or _OF_INTEGERS.get(name, name)
    return _COMPOSED[name](*operands) if name in _COMPOSED else elementwise(name, *operands)


def _compare_integers(name: str, first: Any, second: Any) -> Tensor:
    """Compares two integers by value, whatever their dtypes."""
    sides = []
    for value, other in ((first, second), (second, first)):
        span = None if weak_kind(other) else limits(traced(other).tensor.dtype)
        if type(value) is int and span and traced(other).dtype != bool:
            if not is_within((value, value), span):
                pair = (value, span[0]) if value is first else (span[0], value)
                return builder().formula(const(getattr(np, name)(*pair), "bool"), traced(other).tensor.shape)
            value = np.array(value, traced(other).dtype)
        sides.append(traced(value).tensor)
    if (dtype := np.result_type(*(each.dtype for each in sides))).kind != "f":
        return elementwise(name, *(cast(each, dtype.name) for each in sides))
    signed = sides[sides[0].dtype == "uint64"]
    if_negative = const(getattr(np, name)(*(-1 if each is signed else 0 for each in sides)), "bool")
    unsigned = elementwise(name, *(cast(each, "uint64") for each in sides))
    return elementwise("where", elementwise("less", signed, _like(signed, 0)), filled(if_negative), unsigned)


def _example(operand: Any, value: float) -> Any:
    """A real operand of the same type, dtype and rank, filled with the value."""
    if kind := weak_kind(operand):
        return value if kind is float else 1
    x = traced(operand)
    filling = x.dtype.type(value if x.dtype.kind == "f" else 1)
    shape = [1 if each.fixed == 1 else 2 for each in x.tensor.shape]
    return filling if x.is_scalar else np.full(shape, filling)


def _takes_root(function: Callable[..., Any], base: Any, exponent: Any) -> bool:
    """Whether NumPy computes a power of 0.5 as sqrt(). That depends on its version, the dtype and what is a scalar."""
    with np.errstate(all="ignore"):
        return bool(np.isnan(function(_example(base, -math.inf), _example(exponent, 0.5))).any())


def _power_or_root(
    function: Callable[..., Any], args: tuple[Any, ...], base: Tensor, exponent: Tensor
) -> Tensor:
    fixed = _fixed_exponent(exponent)
    is_single = all(each.fixed == 1 for each in exponent.shape)
    if base.range or not is_single or fixed not in (0.5, None) or not _takes_root(function, *args):
        return compute("power", base, exponent)
    root = compute("sqrt", base)
    if fixed == 0.5:
        return root
    is_half = compute("equal", exponent, _like(exponent, 0.5))
    return elementwise("where", is_half, root, compute("power", base, exponent))


@implements(operator.pow)
def _power_operator(function: Callable[..., Any], base: Any, exponent: Any) -> Any:
    """`function` is operator.pow or operator.ipow, which take shortcuts that np.power does not."""
    out = {"out": (base,)} if function is operator.ipow else {}
    # The shortcut shows in the dtype of a bool's square.
    if type(exponent) is int and exponent == 2 and isinstance(base, np.ndarray):
        return _call(np.square, "__call__", (base,), out)
    return _call(np.power, "__call__", (base, exponent), out, operator.pow)


def _result(
    ufunc: np.ufunc, args: tuple[Any, ...], dtype: Any, out: Any, casting: Any, written: Callable[..., Any]
) -> Tensor:
    name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
    if name not in (*_DIRECT, *_COMPOSED, *_OF_BOOLS):
        raise not_covered(f"{'np.' * hasattr(np, name)}{name}")
    args = tuple(each if weak_kind(each) else traced(each) for each in args)
    kinds = [weak_kind(each) or each.dtype for each in args]
    if name in scalars.COMPARISONS and all(np.dtype(kind).kind in "biu" for kind in kinds):
        return _compare_integers(name, *args)
    if name.startswith("logical"):
        return compute(name, *(traced(each).tensor for each in args))
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    *loop, _ = ufunc.resolve_dtypes((*kinds, out), signature=signature, casting=casting)
    operands = [converted(each, dtype_name(to)) for each, to in zip(args, loop, strict=True)]
    return _power_or_root(written, args, *operands) if name == "power" else compute(name, *operands)


@implements(np.ufunc)
def _call(
    ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], written: Any = None
) -> Any:
    """`written` is the operator that the user wrote, where that differs from its ufunc."""
    if method == "reduce" and ufunc in _REDUCTIONS:
        return call(_REDUCTIONS[ufunc], args, kwargs if len(args) > 1 else {"axis": 0, **kwargs})
    if method != "__call__":
        raise not_covered(f"np.{ufunc.__name__}.{method}")
    if unknown := sorted(set(kwargs) - ({"out", "dtype", "casting"} if ufunc not in FUNCTIONS else set())):
        raise Refusal(f"gives np.{ufunc.__name__} {unknown[0]}=", "choose elements with np.where(mask, a, b)")
    if ufunc in FUNCTIONS:
        return FUNCTIONS[ufunc](*args)
    [target] = kwargs.get("out", [None])
    # A scalar cannot change, so its += gives a new one.
    target = None if isinstance(target, Traced) and target.is_scalar else target
    if not isinstance(target, Traced | None):
        raise Refusal("changes a constant array by what it is given", "make a new array: total = total + x")
    out = None if target is None else target.dtype
    dtype, casting = kwargs.get("dtype"), kwargs.get("casting", "same_kind")
    result = _result(ufunc, args, dtype, out, casting, written or functools.partial(ufunc, dtype=dtype))
    if target is None:
        return Traced(result, is_scalar=True)
    target.overwrite(broadcast_to(cast(result, target.tensor.dtype), target.tensor.shape))
    return target


@implements(np.divmod)
def _divmod(x1: Any, x2: Any) -> tuple[Any, Any]:
    return np.floor_divide(x1, x2), np.remainder(x1, x2)


@implements(np.astype)
def astype(x: Any, dtype: Any, *, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Traced:
    x, name = traced(x), dtype_name(dtype)
    if not np.can_cast(x.dtype, name, casting):
        raise TypeError(f"Cannot cast array data from {x.dtype} to {name} according to the rule {casting!r}")
    return x if name == x.dtype and not copy else Traced(cast(x.tensor, name), is_scalar=x.is_scalar)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Traced:
    if not choices:
        raise not_covered("np.nonzero")
    x, y = choices
    dtype = common_dtype(x, y)
    # Here NumPy lets a Python int wrap around.
    arms = [
        converted(each, dtype) if weak_kind(each) is float else cast(traced(each).tensor, dtype)
        for each in (x, y)
    ]
    return Traced(elementwise("where", cast(traced(condition).tensor, "bool"), *arms))


@implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    x = traced(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu" and (span := limits(x.tensor.dtype)):
        low = None if type(low) is int and low <= span[0] else low
        high = None if type(high) is int and high >= span[1] else high
        if isinstance(low, Number) and low.kind is int:
            low = number(sizes.larger(low.value, span[0]))
        if isinstance(high, Number) and high.kind is int:
            high = number(sizes.smaller(high.value, span[1])) if span[1] < 2**63 else high
    bounds = {name: each for name, each in (("maximum", low), ("minimum", high)) if each is not None}
    dtype = common_dtype(x, *bounds.values())
    result = cast(x.tensor, dtype)
    tensors = {name: converted(bound, dtype) for name, bound in bounds.items()}
    # Between two scalars, NumPy keeps a zero's own sign.
    keeps_own = len(tensors) == 2 and dtype != "float16" and all(each.rank == 0 for each in tensors.values())
    for name, bound in tensors.items():
        result = compute(name, *((bound, result) if keeps_own else (result, bound)))
    clipped = Traced(result, is_scalar=True)
    return clipped if out is None else np.positive(clipped, out=out)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    x = traced(a)
    if x.dtype.kind in "iu" and decimals >= 0:
        return Traced(x.tensor, is_scalar=True)
    if decimals == 0:
        return np.rint(x)
    if x.dtype == bool:
        raise TypeError("bools cannot be rounded to decimals")
    # NumPy multiplies the tens together, which rounds differently from 10.0 ** n. 309 of them are infinite.
    scale = math.prod([10.0] * min(abs(decimals), 309))
    return (np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale).astype(x.dtype)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    x = result = traced(x)
    if x.dtype.kind == "f":
        most = np.finfo(x.dtype).max
        for is_odd, value, default in (
            (np.isnan(x), nan, 0),
            (x == np.inf, posinf, most),
            (x == -np.inf, neginf, -most),
        ):
            result = _where(is_odd, astype(default if value is None else value, x.dtype), result)
    return Traced(result.tensor, is_scalar=True)
