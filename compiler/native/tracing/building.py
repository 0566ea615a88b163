"""Functions that make an array from nothing, or from several."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import ONE, ZERO
from dflowc.compiler.native.tensors import Tensor
from dflowc.compiler.native.tensors import axis as own_axis
from dflowc.compiler.native.tracing import views
from dflowc.compiler.native.tracing.operands import (
    as_axes,
    as_element,
    as_shape,
    as_size,
    broadcast,
    broadcast_to,
    common_dtype,
    converted,
    dtype_name,
    not_negative,
    require_rank,
    traced,
    weak_kind,
)
from dflowc.compiler.native.tracing.session import Refusal, builder, require, require_few, shape_parts
from dflowc.compiler.native.tracing.symbols import Traced, holds_symbol, implements, number
from dflowc.compiler.native.tracing.ufuncs import astype


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Traced:
    require_rank(ndmin)
    is_direct = dtype is None or isinstance(object, Traced)
    x = traced(object) if is_direct else Traced(converted(object, dtype_name(dtype)))
    x = views.expand_dims(x, tuple(range(ndmin - x.ndim))) if ndmin > x.ndim else x
    if copy is False and (
        not isinstance(object, Traced) or object.is_scalar or (dtype is not None and x.dtype != dtype)
    ):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    x = Traced(x.tensor) if x.is_scalar else x
    return astype(x, x.dtype if dtype is None else dtype, copy=bool(copy))


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, *, copy: bool | None = None) -> Traced:
    return _array(a, dtype, copy=copy)


@implements(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Traced:
    x = _asarray(a, dtype)
    return views.reshaped(x, x.tensor.shape or [ONE])


@implements(np.copy)
def _copy(a: Any) -> Traced:
    return Traced(traced(a).tensor)


@implements(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if not holds_symbol((start, stop, step)):
        return traced(np.arange(start, stop, step, dtype=dtype))
    hint = "write start + np.arange(n) * step"
    try:
        first, end, pace = as_shape(0) * (stop is None) + tuple(
            as_size(n) for n in (start, stop, step) if n is not None
        )
    except TypeError:
        raise Refusal("calls np.arange with floats and a named size", hint) from None
    if not pace.fixed:
        raise Refusal("calls np.arange with a step that is 0 or not fixed", hint)
    count = sizes.larger(-sizes.divided(first - end, pace), 0)
    kinds: list[Any] = [np.int64, *(traced(each).dtype for each in (start, stop, step) if each is not None)]
    to = dtype_name(np.result_type(*kinds) if dtype is None else dtype)
    if to == "bool":
        raise Refusal("calls np.arange for bools", "write np.arange(n) > 0")
    if np.dtype(to).kind != "f" or (first, pace) == (ZERO, ONE):
        # The first value must fit the dtype, and the rest wrap around.
        converted(number(first), to)
        return astype(Traced(builder().formula(first + own_axis(0) * pace, (count,))), to)
    # NumPy rounds the first two values, and steps by their difference.
    working = np.promote_types(to, np.float32)
    origin, second = (astype(astype(number(each), to), working) for each in (first, first + pace))
    places = astype(Traced(builder().formula(own_axis(0), (count,))), working)
    return astype(origin + places * (second - origin), to)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Traced:
    # Only a Python int must fit the dtype. Anything else is made an array, and then cast.
    given = fill_value if weak_kind(fill_value) is int else traced(fill_value)
    value = traced(given).tensor if dtype is None else converted(given, dtype_name(dtype))
    return Traced(broadcast_to(value, as_shape(shape)))


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    return full(traced(a).shape, fill_value, traced(a).dtype if dtype is None else dtype)


implements(np.zeros)(lambda shape, dtype=None: full(shape, 0, np.dtype(dtype)))
implements(np.ones)(lambda shape, dtype=None: full(shape, 1, np.dtype(dtype)))
implements(np.zeros_like)(lambda a, dtype=None: _full_like(a, 0, dtype))
implements(np.ones_like)(lambda a, dtype=None: _full_like(a, 1, dtype))


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype[Any]:
    return np.result_type(
        *(
            each.dtype if isinstance(each, Traced) else each.__class__() if holds_symbol(each) else each
            for each in values
        )
    )


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Traced, ...]:
    require_rank(len(xi))
    lines = [views.ravel(each) for each in xi]
    order = [1, 0, *range(2, len(xi))] if {"xy": len(xi) > 1, "ij": False}[indexing] else range(len(xi))
    shape = tuple(lines[at].tensor.shape[0] for at in order)
    return tuple(
        Traced(builder().view(x.tensor, shape, [own_axis(at)])) for x, at in zip(lines, order, strict=True)
    )


def _joined(parts: Sequence[Tensor], at: int) -> Tensor:
    """Concatenates along one axis. The caller has checked that the other sizes agree."""
    first = parts[0]
    shape = (*first.shape[:at], sum((each.shape[at] for each in parts), ZERO), *first.shape[at + 1 :])
    kept = [each for each in parts if each.shape[at] != ZERO] or [first]
    if len(kept) == 1:
        return builder().reshape(kept[0], shape)
    return builder().make("concatenate", first.dtype, shape, kept, at)


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Traced:
    require_few(len(arrays))
    parts = [views.ravel(each) if axis is None else traced(each) for each in arrays]
    if not parts or any(each.ndim != parts[0].ndim for each in parts):
        raise ValueError("need at least one array, and all of the same number of dimensions")
    [at] = as_axes(axis or 0, parts[0].ndim)
    first = parts[0].tensor.shape
    for shape in (each.tensor.shape for each in parts):
        message = (
            "arrays of shapes ",
            *shape_parts(first),
            " and ",
            *shape_parts(shape),
            " cannot be joined",
        )
        for other in (other for other in range(len(first)) if other != at):
            require(scalars.apply("equal", first[other], shape[other]), *message)
    # A Python number takes the dtype of the arrays.
    to = (
        common_dtype(*(each if weak_kind(each) else part for each, part in zip(arrays, parts, strict=True)))
        if dtype is None
        else dtype
    )
    parts = [
        views.ravel(Traced(converted(each, dtype_name(to)))) if weak_kind(each) and dtype is None else part
        for each, part in zip(arrays, parts, strict=True)
    ]
    return Traced(_joined([astype(each, to, casting="same_kind").tensor for each in parts], at))


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Traced:
    require_few(len(arrays))
    return concatenate([views.expand_dims(each, axis) for each in arrays], axis, dtype=dtype)


def _stack_along(at: int, added: dict[int, tuple[int, ...]], tup: Any) -> Traced:
    """`added` has the axes to give an array of each rank that is too low."""
    require_few(len(tup))
    parts = [views.expand_dims(each, added.get(traced(each).ndim, ())) for each in tup]
    return concatenate(parts, min(at, parts[0].ndim - 1))


implements(np.vstack)(functools.partial(_stack_along, 0, {0: (0, 1), 1: (0,)}))
implements(np.hstack)(functools.partial(_stack_along, 1, {0: (0,)}))
implements(np.column_stack)(functools.partial(_stack_along, 1, {0: (0, 1), 1: (1,)}))
implements(np.dstack)(functools.partial(_stack_along, 2, {0: (0, 1, 2), 1: (0, 2), 2: (2,)}))


def _pairs(value: Any, rank: int) -> list[list[Any]]:
    """Before and after each axis, from any of the forms that np.pad takes."""

    def spread(each: Any, count: int) -> list[Any]:
        require_rank(len(each) if is_many(each) else 1)
        items = list(each) if is_many(each) else [each]
        if len(items) not in (1, count):
            raise ValueError(f"{len(items)} pad widths or values, where there must be 1 or {count}")
        return items * (count // len(items))

    def is_many(each: Any) -> bool:
        return isinstance(each, list | tuple) or getattr(each, "ndim", 0) > 0

    is_nested = is_many(value) and any(map(is_many, value))
    return [spread(each, 2) for each in (spread(value, rank) if is_nested else [value] * rank)]


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Traced:
    if mode != "constant":
        hint = 'pad with a constant; for "edge", write np.take(x, np.arange(-1, n + 1), axis, mode="clip")'
        raise Refusal(f"pads in mode {mode!r}", hint)
    result = traced(array).tensor
    if isinstance(pad_width, dict):
        given = {as_axes(at, result.rank)[0]: widths for at, widths in pad_width.items()}
        pad_width = [_pairs(given.get(at, 0), 1)[0] for at in range(result.rank)]
    widths = [[not_negative(as_size(each)) for each in pair] for pair in _pairs(pad_width, result.rank)]
    # NumPy makes one array of the values, which promotes them together.
    values = _pairs(constant_values, result.rank)
    common = traced(values).tensor.dtype
    fills = [
        [as_element(Traced(converted(each, common), is_scalar=True), result.dtype) for each in pair]
        for pair in values
    ]
    # Later axes own the corners. If that makes no difference, the other order leaves whole rows to fill.
    is_one_value = len({each for pair in fills for each in pair}) == 1
    for at in range(result.rank)[:: -1 if is_one_value else 1]:
        before, after = (
            broadcast(fill, (*result.shape[:at], width, *result.shape[at + 1 :]))
            for fill, width in zip(fills[at], widths[at], strict=True)
        )
        result = _joined([before, result, after], at)
    return Traced(result)
