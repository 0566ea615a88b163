"""Turns the arguments of a NumPy call into tensors, sizes and axes."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import INDEX, ONE, ZERO, Expr, const
from dflowc.compiler.native.ranges import limits
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import DTYPES, FOUND, Tensor, axis
from dflowc.compiler.native.tracing.session import (
    MAX_CONSTANT_ELEMENTS,
    Refusal,
    builder,
    require,
    require_few,
    shape_parts,
)
from dflowc.compiler.native.tracing.symbols import FUNCTIONS, Number, Traced, holds_symbol

# NumPy's own limit.
MAX_AXES = 64
_NOTHING = -(2**63)


def dtype_name(dtype: Any) -> str:
    found = np.dtype(dtype)
    if found.name not in DTYPES or not found.isnative:
        raise Refusal(
            f"uses the dtype {found}", "native code has bool, the integers, float16, float32 and float64"
        )
    return str(found.name)


def traced(value: Any) -> Traced:
    """The value as a traced array, converted as np.asarray would convert it."""
    if isinstance(value, Traced):
        return value
    if isinstance(value, Number):
        return Traced(builder().formula(value.value), is_scalar=True)
    if holds_symbol(value):
        # np.array promotes two at a time, which can give another dtype than np.result_type.
        dtypes = [traced(each).dtype for each in _leaves(value)]
        return Traced(converted(value, functools.reduce(np.promote_types, dtypes).name))
    # A subclass may compute in its own way, as a masked array or a matrix does.
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise Refusal(f"uses a {type(value).__name__}", "use a plain array")
    array = np.asarray(value)
    dtype_name(array.dtype.newbyteorder("="))
    tensor = builder().constant(array)
    stored = tensor.operands[0] if tensor.operands else tensor
    require_small_constant(stored.attr.size if stored.op == "constant" else 1)
    if isinstance(value, np.ndarray):
        return Traced(tensor, constant=value)
    return Traced(tensor, is_scalar=True)


def require_small_constant(count: int) -> None:
    if count > MAX_CONSTANT_ELEMENTS:
        problem = f"uses a constant of {count:,} elements; the limit is {MAX_CONSTANT_ELEMENTS:,}"
        raise Refusal(problem, "constants are compiled in: pass a large one as a stream")


def _leaves(value: Any) -> list[Any]:
    """The items of nested lists. A list without symbols counts as one."""
    found: list[Any] = []
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list | tuple) and holds_symbol(item):
            require_few(len(found) + len(pending) + len(item))
            pending += item[::-1]
        else:
            found.append(item)
    return found


def weak_kind(value: Any) -> type | None:
    """int or float, for a number that takes the dtype of the arrays beside it."""
    kind = value.kind if isinstance(value, Number) else type(value)
    return kind if kind in (int, float) else None


def common_dtype(*values: Any) -> str:
    return dtype_name(
        np.result_type(*(kind() if (kind := weak_kind(each)) else traced(each).dtype for each in values))
    )


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return builder().map("cast", dtype, tensor)


def converted(value: Any, dtype: str) -> Tensor:
    """As np.array(value, dtype) makes it: a list's items go straight to that dtype, and a Python int must fit."""
    if isinstance(value, list | tuple) and holds_symbol(value):
        require_few(len(_leaves(value)))
        stacked: Traced = FUNCTIONS[np.stack]([Traced(as_element(each, dtype)) for each in value])
        return stacked.tensor
    if isinstance(value, Number) and value.kind is float and np.dtype(dtype).kind in "iu":
        value = value.to_integer("trunc")
    if (
        isinstance(value, Number)
        and value.kind is int
        and (span := limits(dtype))
        and dtype not in ("bool", INDEX)
    ):
        low, high = const(span[0]), const(min(span[1], 2**63 - 1))
        for holds in (
            scalars.apply("less_equal", low, value.value),
            scalars.apply("less_equal", value.value, high),
        ):
            require(holds, "Python integer ", value.value, f" out of bounds for {dtype}")
    elif isinstance(value, list | tuple) or (weak_kind(value) and not isinstance(value, Number)):
        with np.errstate(all="ignore"):
            value = np.array(value, dtype)
    return cast(traced(value).tensor, dtype)


def as_element(value: Any, dtype: str) -> Tensor:
    """As `array[i] = value` would store it. Unlike a cast, that fails if a signed integer cannot hold a NumPy scalar."""
    if isinstance(value, np.generic) and not holds_symbol(value):
        return traced(np.array([value], dtype)[0]).tensor
    is_checked = isinstance(value, Traced) and value.is_scalar and np.dtype(dtype).kind == "i"
    if is_checked and not np.can_cast(value.dtype, dtype):
        span = np.iinfo(dtype)
        whole = np.trunc(value.astype(np.float64)) if value.dtype.kind == "f" else value
        fits = (whole >= span.min) & (whole < span.max + 1)
        message = f"a scalar of {value.dtype} is out of bounds for {dtype}"
        if fits.tensor.op == "formula":
            require(fits.tensor.attr, message)
        else:
            forbid((~fits).tensor, filled(ZERO), message)
    return converted(value, dtype)


def known_size(value: Any) -> Expr | None:
    """The expression of an integer that does not depend on the data."""
    if isinstance(value, Number) and value.kind is int:
        return value.value
    if isinstance(value, Traced):
        is_size = value.tensor.op == "formula" and value.ndim == 0 and value.dtype.kind in "iu"
        return scalars.cast(value.tensor.attr, INDEX) if is_size else None
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return const(max(_NOTHING + 1, min(int(value), 2**63 - 1))) if is_integer else None


def as_size(value: Any) -> Expr:
    if isinstance(value, Number) and value.kind is not int:
        raise TypeError(f"a {value.kind.__name__} cannot be interpreted as an integer")
    return known_size(value) or const(operator.index(value))


def as_sizes(value: Any) -> list[Expr]:
    is_many = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    found = list(itertools.islice(value, MAX_AXES + 1)) if is_many else [value]
    require_rank(len(found))
    return [as_size(each) for each in found]


def require_rank(rank: int) -> None:
    if rank > MAX_AXES:
        raise ValueError(f"an array has at most {MAX_AXES} dimensions")


def as_shape(value: Any) -> Shape:
    return tuple(map(not_negative, as_sizes(value)))


def not_negative(extent: Expr) -> Expr:
    require(scalars.apply("greater_equal", extent, ZERO), "a size is ", extent)
    return extent


def as_axes(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if value is None else tuple(normalize_axis_tuple(value, rank))


def _is_one(extent: Expr) -> Expr:
    return scalars.apply("equal", extent, ONE)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    found = [ONE] * rank
    message = [part for shape in shapes for part in (" ", *shape_parts(shape))]
    for shape in shapes:
        for at, extent in enumerate(shape, rank - len(shape)):
            so_far = found[at]
            if so_far == ONE or extent == ONE or sizes.are_equal(so_far, extent):
                found[at] = extent if so_far == ONE else so_far
                continue
            holds = scalars.either(scalars.apply("equal", so_far, extent), _is_one(so_far), _is_one(extent))
            require(holds, "operands could not be broadcast together with shapes", *message)
            if so_far.fixed is None and not _absorbs(so_far, extent):
                is_decided = extent.fixed is not None or _absorbs(extent, so_far)
                found[at] = extent if is_decided else scalars.where(_is_one(so_far), extent, so_far)
    return tuple(found)


def _absorbs(whole: Expr, part: Expr) -> bool:
    """Whether the first is already what the second was broadcast to."""
    if whole.op != "where" or whole.args[0] != _is_one(whole.args[2]):
        return False
    return any(each == part or _absorbs(each, part) for each in whole.args[1:])


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    """The shapes have been checked. A named size that turns out to be 1 is repeated, as a fixed one is."""
    index = []
    for at, extent in enumerate(tensor.shape, len(shape) - tensor.rank):
        is_same = extent == ONE or sizes.are_equal(extent, shape[at])
        index.append(
            axis(at) * (1 if is_same else scalars.cast(scalars.apply("not_equal", extent, ONE), INDEX))
        )
    return builder().view(tensor, shape, index)


def broadcast_to(tensor: Tensor, shape: Shape) -> Tensor:
    message = ("could not broadcast shape ", *shape_parts(tensor.shape), " to ", *shape_parts(shape))
    require(const(tensor.rank <= len(shape), "bool"), *message)
    for extent, wanted in zip(tensor.shape[::-1], shape[::-1], strict=False):
        require(scalars.either(scalars.apply("equal", extent, wanted), _is_one(extent)), *message)
    return broadcast(tensor, shape)


def elementwise(op: str, *operands: Tensor) -> Tensor:
    """Applies an operation to each element. The operands must already have the dtype that it computes in."""
    shape = broadcast_shapes([each.shape for each in operands])
    dtype = "bool" if op in scalars.PREDICATES else operands[-1].dtype
    return builder().map(op, dtype, *(broadcast(each, shape) for each in operands))


def filled(value: Expr) -> Tensor:
    return builder().formula(value)


def forbid(is_bad: Tensor, values: Tensor, *message: str | Expr, unless: Expr | None = None) -> None:
    """Fails a call in which any element is bad. FOUND in the message stands for one of those, from `values`."""
    offenders = elementwise("maximum", cast(values, INDEX), filled(const(_NOTHING + 1)))
    witness = elementwise("where", is_bad, offenders, filled(const(_NOTHING)))
    if witness.rank > 0:
        witness = builder().make("reduce", INDEX, (), [witness], ("max", tuple(range(witness.rank))))
    holds = scalars.apply("equal", FOUND, const(_NOTHING))
    require(scalars.either(holds, *([unless] if unless else [])), *message, witness=witness)
