"""Which elements of its operands one element of a tensor is made from."""

import itertools
from collections.abc import Callable

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import ONE, ZERO, Expr, const, product
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import Tensor, axes, lookup

Index = tuple[Expr, ...]

# An axis of up to this fixed size, such as the channels of an image, may be unrolled.
SMALL = 8


def is_small(extent: Expr) -> bool:
    return extent.fixed is not None and extent.fixed <= SMALL


def needs_loops(tensor: Tensor) -> bool:
    """Whether it is a reduction of too many elements to be written out."""
    return tensor.op == "reduce" and not is_small(
        product(tensor.operands[0].shape[at] for at in tensor.attr[1])
    )


def accesses(
    tensor: Tensor, index: Index, element: Callable[[Tensor, Index], Expr]
) -> list[tuple[Tensor, Index]]:
    """The operands' elements that one element reads, unless `needs_loops`. `element` evaluates an array of indices."""
    if tensor.op == "map" or not tensor.operands:
        return [(operand, index) for operand in tensor.operands]
    source, *lookups = tensor.operands
    if tensor.op == "view":
        places = dict(zip(axes(tensor.rank), index, strict=True))
        places |= {lookup(number): element(each, index) for number, each in enumerate(lookups, 1)}
        return [
            (source, tuple(scalars.substitute(tensor.attr, places))),
            *((each, index) for each in lookups),
        ]
    if tensor.op == "reshape":
        return [(source, _reshaped(index, tensor.shape, source.shape))]
    if tensor.op == "concatenate":
        at = tensor.attr
        starts = itertools.accumulate((each.shape[at] for each in tensor.operands), initial=ZERO)
        return [
            (operand, (*index[:at], index[at] - start, *index[at + 1 :]))
            for operand, start in zip(tensor.operands, starts, strict=False)
        ]
    kept = iter(index)
    choices = [
        map(const, range(extent.fixed or 0)) if at in tensor.attr[1] else [next(kept)]
        for at, extent in enumerate(source.shape)
    ]
    return [(source, each) for each in itertools.product(*choices)]


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """The source's index for a reshape's. Groups of axes with equal products map separately, which saves divisions."""
    ours = [at for at, extent in enumerate(shape) if extent != ONE]
    theirs = [at for at, extent in enumerate(source) if extent != ONE]
    found = [ZERO] * len(source)
    while ours and theirs:
        here, there = _first_run([shape[at] for at in ours], [source[at] for at in theirs])
        offset = sizes.offset_of([index[at] for at in ours[:here]], [shape[at] for at in ours[:here]])
        above = ZERO
        for place, at in enumerate(theirs[:there]):
            quotient = sizes.divided(offset, product(source[each] for each in theirs[place + 1 : there]))
            found[at], above = quotient - above * source[at], quotient
        ours, theirs = ours[here:], theirs[there:]
    return tuple(found)


def _first_run(ours: list[Expr], theirs: list[Expr]) -> tuple[int, int]:
    for here, there in itertools.product(range(1, len(ours)), range(1, len(theirs))):
        if product(ours[:here]) == product(theirs[:there]) or product(ours[here:]) == product(theirs[there:]):
            return here, there
    return len(ours), len(theirs)
