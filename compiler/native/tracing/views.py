"""Functions that only rearrange one array."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import ONE, ZERO, const, product
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import axes as own_axes
from dflowc.compiler.native.tracing import operands
from dflowc.compiler.native.tracing.operands import as_axes, as_shape, as_size, as_sizes, not_negative, traced
from dflowc.compiler.native.tracing.session import Refusal, builder, require, require_few, shape_parts
from dflowc.compiler.native.tracing.symbols import Traced, implements


def reshaped(x: Traced, shape: Sequence[Any]) -> Traced:
    """The same elements in another shape. The caller has checked that the sizes agree."""
    return Traced(builder().reshape(x.tensor, tuple(shape)), base=x, is_scalar=x.is_scalar)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Traced:
    x = traced(a)
    order = as_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ValueError("axes don't match array")
    index = [own_axes(x.ndim)[order.index(at)] for at in range(x.ndim)]
    shape = tuple(x.tensor.shape[at] for at in order)
    return Traced(builder().view(x.tensor, shape, index), base=x, is_scalar=x.is_scalar)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Traced:
    x = traced(a)
    moved = dict(zip(as_axes(destination, x.ndim), as_axes(source, x.ndim), strict=True))
    others = (at for at in range(x.ndim) if at not in moved.values())
    return transpose(x, [moved[at] if at in moved else next(others) for at in range(x.ndim)])


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Traced:
    x = traced(a)
    [first], [second] = as_axes(axis1, x.ndim), as_axes(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(at, at) for at in range(x.ndim)])


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Traced:
    if order != "C":
        raise Refusal(f"reshapes in order {order!r}", "transpose it, and reshape in C order")
    x, wanted = traced(a), as_sizes(shape)
    total = product(x.tensor.shape)
    message = ("cannot reshape array of size ", total, " into shape ", *shape_parts(tuple(wanted)))
    if const(-1) in wanted:
        at = wanted.index(const(-1))
        rest = product(map(not_negative, wanted[:at] + wanted[at + 1 :]))
        require(scalars.apply("not_equal", rest, ZERO), *message)
        wanted[at] = sizes.divided(total, rest)
    require(scalars.apply("equal", total, product(map(not_negative, wanted))), *message)
    return reshaped(x, wanted)


@implements(np.ravel)
def ravel(a: Any) -> Traced:
    return reshape(a, -1)


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Traced:
    x = traced(a)
    shape = x.tensor.shape
    if axis is None and any(scalars.apply("equal", extent, ONE).fixed is None for extent in shape):
        raise Refusal(
            "squeezes an array whose rank would then depend on its sizes", "say which: squeeze(axis=...)"
        )
    gone = [at for at in range(x.ndim) if shape[at] == ONE] if axis is None else as_axes(axis, x.ndim)
    for at in gone:
        require(
            scalars.apply("equal", shape[at], ONE), f"cannot squeeze out axis {at}, whose size is ", shape[at]
        )
    return reshaped(x, [extent for at, extent in enumerate(shape) if at not in gone])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Traced:
    x = traced(a)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    operands.require_rank(rank)
    added, kept = as_axes(axis, rank), iter(x.tensor.shape)
    x = Traced(x.tensor) if x.is_scalar else x
    return reshaped(x, [ONE if at in added else next(kept) for at in range(rank)])


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    x = traced(m)
    return x[tuple(slice(None, None, -1 if at in as_axes(axis, x.ndim) else 1) for at in range(x.ndim))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Traced:
    return Traced(operands.broadcast_to(traced(array).tensor, as_shape(shape)), is_input=True)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Traced:
    x = ravel(a) if axis is None or np.ndim(a) == 0 else traced(a)
    [at] = as_axes(axis or 0, x.ndim)
    if np.ndim(repeats) > 0:
        length = operator.index(x.shape[at])
        operands.require_small_constant(
            max(length, int(np.sum(repeats)) * (length if np.size(repeats) == 1 else 1))
        )
        return traced(np.take(x, np.repeat(np.arange(x.shape[at]), repeats), at))
    count = not_negative(as_size(repeats))
    shape, index = list(x.tensor.shape), own_axes(x.ndim)
    shape[at], index[at] = shape[at] * count, sizes.divided(index[at], count)
    return Traced(builder().view(x.tensor, tuple(shape), index))


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Traced:
    x, counts = traced(A), as_shape(reps)
    pairs = list(itertools.zip_longest(counts[::-1], x.tensor.shape[::-1], fillvalue=ONE))[::-1]
    spread: Shape = tuple(each for _, extent in pairs for each in (ONE, extent))
    copies = operands.broadcast(reshaped(x, spread).tensor, tuple(each for pair in pairs for each in pair))
    return reshaped(Traced(copies), [count * extent for count, extent in pairs])


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    x = traced(ary)
    [at] = as_axes(axis, x.ndim)
    cuts = indices_or_sections
    require_few(int(cuts) if isinstance(cuts, int | np.integer) else len(cuts))
    if isinstance(cuts, int | np.integer):
        if cuts <= 0:
            raise ValueError("number sections must be larger than 0.")
        extent, step = x.tensor.shape[at], x.shape[at] // int(cuts)
        require(
            scalars.apply("equal", extent, as_size(step * int(cuts))), "cannot split ", extent, f" in {cuts}"
        )
        cuts = [step * part for part in range(1, cuts)]
    return [x[(slice(None),) * at + (slice(*ends),)] for ends in itertools.pairwise([None, *cuts, None])]


implements(np.shape)(lambda a: traced(a).shape)
implements(np.ndim)(lambda a: traced(a).ndim)
implements(np.size)(lambda a, axis=None: traced(a).size if axis is None else traced(a).shape[axis])
