"""`x[...]` and np.take."""

import operator
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import INDEX, ONE, ZERO, Expr, const, product
from dflowc.compiler.native.tensors import FOUND, Tensor, axes, axis, lookup
from dflowc.compiler.native.tracing import views
from dflowc.compiler.native.tracing.arithmetic import LARGEST_SIZE, require_simple
from dflowc.compiler.native.tracing.operands import (
    as_axes,
    as_size,
    broadcast,
    broadcast_shapes,
    cast,
    elementwise,
    filled,
    forbid,
    known_size,
    require_rank,
    traced,
)
from dflowc.compiler.native.tracing.session import Refusal, builder, require
from dflowc.compiler.native.tracing.symbols import Traced, holds_symbol, implements


def _by_sign(place: Expr, if_counted_back: Expr, otherwise: Expr) -> Expr:
    return scalars.where(scalars.apply("less", place, ZERO), if_counted_back, otherwise)


def _sliced(key: slice, extent: Expr) -> tuple[Expr, int, Expr]:
    """Start, step and length. Where the length is 0 the start may be anything, which saves clamping it."""
    step = 1 if key.step is None else as_size(key.step).fixed
    if step is None:
        raise Refusal("slices with a step that is not fixed", "index with np.arange(n) * step")
    if step == 0:
        raise ValueError("slice step cannot be zero")
    require_simple(extent)
    # A longer step selects the same elements, and its products could overflow.
    step = max(-LARGEST_SIZE, min(step, LARGEST_SIZE))
    first, last = (ZERO, extent) if step > 0 else (extent - 1, const(-1))
    if key.start is not None:
        at = as_size(key.start)
        inside = (sizes.larger(at + extent, 0), at) if step > 0 else (at + extent, sizes.smaller(at, first))
        first = _by_sign(at, *inside)
    if key.stop is not None:
        at = as_size(key.stop)
        inside = (at + extent, sizes.smaller(at, last)) if step > 0 else (sizes.larger(at + extent, -1), at)
        last = _by_sign(at, *inside)
    distance = last - first if step > 0 else first - last
    return first, step, sizes.larger(sizes.divided(distance + (abs(step) - 1), abs(step)), 0)


def _out_of_bounds(index: Expr, at: int, extent: Expr) -> tuple[str | Expr, ...]:
    return "index ", index, f" is out of bounds for axis {at} with size ", extent


def _require_inside(index: Expr, at: int, extent: Expr, *unless: Expr) -> None:
    for holds in (scalars.apply("less", index, extent), scalars.apply("greater_equal", index, -extent)):
        require(scalars.either(holds, *unless), *_out_of_bounds(index, at, extent))


def _checked(indices: Tensor, at: int, extent: Expr, is_unused: Expr) -> Tensor:
    """From 0, and in range once the checks have passed."""
    assert indices.range is not None
    low, high = indices.range
    if indices.op == "constant":
        for index in (low, high):
            _require_inside(const(index), at, extent, is_unused)
    elif not (sizes.is_at_least(extent, high + 1) and sizes.is_at_least(extent, -low)):
        is_bad = elementwise("greater_equal", indices, filled(extent))
        if low < 0:
            is_bad = elementwise("bitwise_or", is_bad, elementwise("less", indices, filled(-extent)))
        forbid(is_bad, indices, *_out_of_bounds(FOUND, at, extent), unless=is_unused)
    if low >= 0:
        return indices
    is_counted_back = elementwise("less", indices, filled(ZERO))
    return elementwise("where", is_counted_back, elementwise("add", indices, filled(extent)), indices)


def _as_indices(value: Any) -> Tensor:
    if not holds_symbol(value):
        array = np.asarray(value, np.intp if isinstance(value, list | tuple) and not np.size(value) else None)
        value = array.astype(np.intp) if array.dtype.kind in "iu" else array
    indices = traced(value)
    if indices.dtype == bool:
        hint = "use np.where(mask, a, b); or, for a constant mask, the indices np.flatnonzero(mask)"
        raise Refusal("indexes with a mask", hint)
    if indices.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer type")
    return cast(indices.tensor, INDEX)


def _spelled_out(keys: list[Any], rank: int) -> list[Any]:
    """With a slice for each axis that is not named. The ellipsis stays, since it parts the keys around it."""
    ellipses = [at for at, key in enumerate(keys) if key is Ellipsis]
    missing = rank - sum(key is not None and key is not Ellipsis for key in keys)
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if missing < 0:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {rank - missing} were indexed"
        )
    at = ellipses[0] if ellipses else len(keys)
    return [*keys[:at], *[slice(None)] * missing, *keys[at:]]


@implements(operator.getitem)
def _getitem(a: Any, key: Any) -> Traced:
    x = traced(a)
    given = list(key) if isinstance(key, tuple) else [key]
    require_rank(len(given) // 2)
    keys = [
        each
        if each is None or each is Ellipsis or isinstance(each, slice)
        else known_size(each) or _as_indices(each)
        for each in _spelled_out(given, x.ndim)
    ]
    result = _select(x.tensor, keys, is_checked=True)
    is_view = not any(isinstance(each, Tensor) for each in keys)
    return Traced(result, base=x if is_view else None, is_scalar=all(each is not Ellipsis for each in keys))


def _select(source: Tensor, keys: list[Any], *, is_checked: bool) -> Tensor:
    arrays = [each for each in keys if isinstance(each, Tensor)]
    block = broadcast_shapes([(), *(each.shape for each in arrays)])
    # Beside arrays, integers count as arrays. If those are all together their axes go there, and else first.
    places = [at for at, each in enumerate(keys) if isinstance(each, Tensor | Expr)]
    is_together = bool(arrays) and places[-1] - places[0] < len(places)
    block_at = sum(each is not Ellipsis for each in keys[: places[0]]) if is_together else 0

    shape: list[Expr] = []
    index: list[Expr] = []
    lookups: list[Tensor] = []
    for key in keys:
        if key is None:
            shape.append(ONE)
        elif isinstance(key, slice):
            first, step, length = _sliced(key, source.shape[len(index)])
            index.append(first + axis(len(shape) + len(block) * (len(shape) >= block_at)) * step)
            shape.append(length)
        elif isinstance(key, Expr):
            _require_inside(key, len(index), extent := source.shape[len(index)])
            index.append(_by_sign(key, key + extent, key))
        elif isinstance(key, Tensor):
            is_unused = scalars.apply("equal", product(block), ZERO)
            lookups.append(
                _checked(key, len(index), source.shape[len(index)], is_unused) if is_checked else key
            )
            index.append(lookup(len(lookups)))
    whole = (*shape[:block_at], *block, *shape[block_at:])
    own = axes(len(whole))[block_at : block_at + len(block)]
    return builder().view(
        source, whole, index, *(builder().view(broadcast(each, block), whole, own) for each in lookups)
    )


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Traced:
    x = views.ravel(a) if axis is None else traced(a)
    [at] = as_axes(axis or 0, x.ndim)
    extent = x.tensor.shape[at]
    key = _as_indices(
        traced(indices).astype(INDEX) if holds_symbol(indices) and traced(indices).dtype == bool else indices
    )
    if mode not in ("raise", "clip", "wrap"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if mode != "raise":
        count = product((*x.tensor.shape[:at], *key.shape, *x.tensor.shape[at + 1 :]))
        holds = scalars.either(scalars.apply("greater", extent, ZERO), scalars.apply("equal", count, ZERO))
        require(holds, "cannot do a non-empty take from an empty axis")
    if mode == "wrap":
        key = elementwise("remainder", key, filled(extent))
    elif mode == "clip":
        key = elementwise("maximum", elementwise("minimum", key, filled(extent - 1)), filled(ZERO))
    keys = _spelled_out([*[slice(None)] * at, key], x.ndim)
    return Traced(_select(x.tensor, keys, is_checked=mode == "raise"), is_scalar=True)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Traced:
    x = traced(arr)
    [along] = as_axes(axis, x.ndim)
    if traced(indices).ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = _as_indices(indices)
    shape = broadcast_shapes(
        [key.shape, tuple(ONE if at == along else n for at, n in enumerate(x.tensor.shape))]
    )
    extent = x.tensor.shape[along]
    key = _checked(key, along, extent, scalars.apply("equal", product(shape), ZERO))
    source = broadcast(x.tensor, (*shape[:along], extent, *shape[along + 1 :]))
    index = [lookup(1) if at == along else each for at, each in enumerate(axes(x.ndim))]
    return Traced(builder().view(source, shape, index, broadcast(key, shape)))
