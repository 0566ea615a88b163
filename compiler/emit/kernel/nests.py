"""A nest's loops as statements. Each value is computed in the outermost loop that it can be."""

import functools

from dflowc.compiler.emit.kernel import writer
from dflowc.compiler.emit.kernel.reducing import reduce
from dflowc.compiler.emit.kernel.statements import Statement
from dflowc.compiler.emit.kernel.tiles import Tiler
from dflowc.compiler.emit.kernel.values import Scope
from dflowc.compiler.native.loops import FAR, NEAR, Loop, Nest, effort

# A transposing loop keeps one cache line open for each element of its tile, and they may all map to one cache set.
_TRANSPOSING_TILE = 32


def statements_of(nest: Nest, scope: Scope) -> list[Statement]:
    return _within(nest, [loop for loop in nest.loops[:-1] if not loop.is_reduced], scope)


def _within(nest: Nest, outer: list[Loop], scope: Scope) -> list[Statement]:
    first, store = writer.hoisted(nest, scope), functools.partial(writer.stores, nest)
    if len(outer) == 1 and _transposes(nest, outer[0]):
        # Loop blocking: the outer loop runs inside each tile, so its next iterations use the rest of each cache line.
        tiler, inner = Tiler(nest, _TRANSPOSING_TILE), writer.inside(outer[0], scope)
        body = [*writer.hoisted(nest, inner), *tiler.one_tile(inner, store)]
        return [*first, tiler.over_tiles(scope, [writer.loop_over(nest, outer[0], scope, body)])]
    if outer:
        body = _within(nest, outer[1:], writer.inside(outer[0], scope))
        return [*first, writer.loop_over(nest, outer[0], scope, body)]
    if not nest.loops:
        return [*first, *store(scope)]
    if nest.reducer:
        return [*first, *reduce(nest, scope)]
    tiler, innermost = Tiler(nest), nest.loops[-1]
    if tiler.has_steps:
        return [*first, tiler.over_tiles(scope, tiler.one_tile(scope, store))]
    return [
        *first,
        writer.loop_over(nest, innermost, scope, store(writer.inside(innermost, scope)), tiler.advice),
    ]


def _transposes(nest: Nest, outer: Loop) -> bool:
    offsets = [*(node.args[0] for node in nest.loads()), *nest.offsets]
    return not nest.reducer and any(
        effort(each, nest.loops[-1].variable) == FAR and 0 < effort(each, outer.variable) <= NEAR
        for each in offsets
    )
