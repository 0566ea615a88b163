"""Arranges the loops of a stage so that the innermost one vectorises.

Loops are cut where a concatenation changes from one part to the next, so that no choice is left inside them. Axes that
are contiguous in every access merge, small ones are unrolled, and the one with the shortest strides goes innermost.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.accesses import is_small
from dflowc.compiler.native.expr import ONE, ZERO, Expr, const, from_terms, postorder, stride, terms
from dflowc.compiler.native.lowering import MustStore
from dflowc.compiler.native.scalars import Buffer

# Limits on the code that one stage may grow to.
_MAX_STORES = 16
_MAX_UNROLLED_NODES = 1500
_MAX_NESTS = 16
# A shorter loop leaves a vector partly empty.
_SHORT = 16
# The relative costs of accesses that `effort` gives.
NEAR, _LOOKED_UP, FAR = 2, 4, 10


@dataclass(frozen=True)
class Loop:
    variable: Expr
    extent: Expr
    is_reduced: bool = False


@dataclass(frozen=True)
class Nest:
    """Nested loops whose body stores `values` at `offsets` of `target`, or with a `reducer`, accumulates them there."""

    target: Buffer
    # The last is the one to vectorise. Of the others, those that are reduced come last.
    loops: tuple[Loop, ...]
    offsets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reducer: str | None = None

    def nodes(self) -> list[Expr]:
        return postorder((*self.values, *self.offsets))

    def loads(self) -> list[Expr]:
        return [node for node in self.nodes() if node.op in ("load", "word")]


def arrange(nest: Nest, stage: int) -> list[Nest]:
    """`stage` is the number of the tensor that it computes."""
    inner = {node.attr for node in nest.nodes() if node.op == "choose"} - {stage}
    parts = list(itertools.islice(_cut(nest, inner), _MAX_NESTS + 1 if inner else None))
    if inner and len(parts) > _MAX_NESTS:
        raise MustStore(inner)
    return [_order(_merge(_unroll_small(_merge(part)))) for part in parts]


def _with(nest: Nest, loop: Loop, loops: list[Loop], places: list[Mapping[Expr, Expr]]) -> Nest:
    """The nest with other loops in place of one, and a copy of its body for each substitution."""
    at, count = nest.loops.index(loop), len(nest.values)
    bodies = [scalars.substitute((*nest.offsets, *nest.values), each) for each in places]
    return dataclasses.replace(
        nest,
        loops=(*nest.loops[:at], *loops, *nest.loops[at + 1 :]),
        offsets=tuple(each for body in bodies for each in body[:count]),
        values=tuple(each for body in bodies for each in body[count:]),
    )


def _unroll(nest: Nest, loop: Loop) -> Nest:
    return _with(nest, loop, [], [{loop.variable: const(turn)} for turn in range(loop.extent.fixed or 0)])


def _may_unroll(nest: Nest, loop: Loop) -> bool:
    turns = loop.extent.fixed
    return not loop.is_reduced and turns is not None and turns * len(nest.values) <= _MAX_STORES


def _cut(whole: Nest, inner: set[int]) -> Iterator[Nest]:
    pending = [whole]
    while pending:
        nest = pending.pop()
        if any(loop.extent == ZERO and not loop.is_reduced for loop in nest.loops):
            continue
        choices = [node for node in nest.nodes() if node.op == "choose"]
        if not choices:
            yield nest
            continue
        outermost = choices[-1]
        moving = [loop for loop in nest.loops if loop.variable in outermost.args[0].variables]
        if small := [loop for loop in moving if _may_unroll(nest, loop) and _settles(loop, choices, inner)]:
            pending.append(_unroll(nest, small[-1]))
            continue
        step = stride(outermost.args[0], moving[0].variable) if len(moving) == 1 else None
        if step is None or not step.fixed or moving[0].is_reduced:
            raise MustStore([outermost.attr])
        pending += _cut_at(nest, moving[0], outermost.args[0], step.fixed)[::-1]


def _settles(loop: Loop, choices: list[Expr], inner: set[int]) -> bool:
    """Whether unrolling it leaves no choice that depends on sizes alone, which no loop could be cut for."""
    tests = [(each.args[0], each.attr) for each in choices if each.args[0].variables == {loop.variable}]
    return all(
        all(each.op == "const" for each in scalars.substitute([test], {loop.variable: ZERO}))
        or (origin in inner and is_small(loop.extent))
        for test, origin in tests
    )


def _cut_at(nest: Nest, loop: Loop, test: Expr, step: int) -> list[Nest]:
    start = test - loop.variable * step
    # The test is linear in the loop's variable. This is the first iteration after its sign has changed.
    turn = -sizes.divided(start, step) if step > 0 else sizes.divided(start, -step) + 1
    turn = sizes.smaller(sizes.larger(turn, 0), loop.extent)
    parts = []
    for first, extent, is_negative in ((ZERO, turn, step > 0), (turn, loop.extent - turn, step < 0)):

        def settle(node: Expr, args: tuple[Expr, ...], arm: int = 1 if is_negative else 2) -> Expr:
            return args[arm] if node.op == "choose" and node.args[0] == test else scalars.rebuild(node, args)

        settled = dataclasses.replace(nest, values=tuple(scalars.transform(nest.values, settle)))
        parts.append(
            _with(settled, loop, [Loop(loop.variable, extent)], [{loop.variable: loop.variable + first}])
        )
    return parts


def _merge(nest: Nest) -> Nest:
    for loop in nest.loops:
        if loop.extent == ONE and not loop.is_reduced:
            nest = _with(nest, loop, [], [{loop.variable: ZERO}])
    nodes = nest.nodes()
    sums = [node for node in nodes if node.op == "poly"]
    # Expressions that are used outside a polynomial. A loop whose variable is among them cannot merge.
    alone = {*nest.offsets, *nest.values, *(arg for node in nodes if node.op != "poly" for arg in node.args)}
    for outer, inner in itertools.permutations(nest.loops, 2):
        if (
            outer.is_reduced == inner.is_reduced
            and alone.isdisjoint((outer.variable, inner.variable))
            and all(_continues(each, outer, inner) for each in sums)
        ):
            nest = _with(nest, outer, [], [{outer.variable: ZERO}])
            merged = dataclasses.replace(inner, extent=outer.extent * inner.extent)
            return _merge(_with(nest, inner, [merged], [{}]))
    return nest


def _continues(total: Expr, outer: Loop, inner: Loop) -> bool:
    """Whether the outer loop's stride in this index is the inner loop's stride times its length."""
    own = {outer.variable, inner.variable}
    direct = {atoms: factor for atoms, factor in terms(total).items() if not own.isdisjoint(atoms)}
    long, short = (stride(from_terms(direct), loop.variable) for loop in (outer, inner))
    return (
        long is not None
        and short is not None
        and own.isdisjoint(short.variables)
        and long == short * inner.extent
    )


def _unroll_small(nest: Nest) -> Nest:
    """Unrolls the small loops along which an access is interleaved, so the loop around them handles whole groups."""
    for loop in nest.loops[::-1]:
        if not (is_small(loop.extent) and _may_unroll(nest, loop)):
            continue
        offsets = (*(each.args[0] for each in nest.loads()), *nest.offsets)
        steps = [stride(offset, loop.variable) for offset in offsets]
        is_interleaved = any(step is None or 0 < abs(step.fixed or 0) <= _MAX_STORES for step in steps)
        if is_interleaved and len(nest.nodes()) * (loop.extent.fixed or 0) <= _MAX_UNROLLED_NODES:
            nest = _unroll(nest, loop)
    return nest


def is_regular(step: Expr | None) -> bool:
    """Whether a compiler can vectorise an access with this stride. It makes a version for one that may be 1."""
    return step is not None and (step.fixed is not None or step.range == (0, 1))


def effort(offset: Expr, along: Expr) -> int:
    """The cost of an access in the innermost loop: 0 if its address stays, 1 if it is contiguous, and so on."""
    step = stride(offset, along)
    if step is None:
        return _LOOKED_UP
    if step.range is None or (reach := max(map(abs, step.range))) > _MAX_STORES:
        return FAR
    return min(reach, NEAR)


def _order(nest: Nest) -> Nest:
    if not nest.loops:
        return nest
    # In a reduction the loads outnumber the stores, so only they count.
    offsets = [*(each.args[0] for each in nest.loads()), *(() if nest.reducer else nest.offsets)]
    efforts = {loop: sum(effort(offset, loop.variable) for offset in offsets) for loop in nest.loops}

    def as_innermost(loop: Loop) -> float:
        return (efforts[loop] + 1) * _SHORT / min(loop.extent.fixed or _SHORT, _SHORT)

    innermost = min(nest.loops[::-1], key=as_innermost)
    others = sorted((loop for loop in nest.loops if loop is not innermost), key=lambda loop: loop.is_reduced)
    return dataclasses.replace(nest, loops=(*others, innermost))
