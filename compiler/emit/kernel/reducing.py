"""The loops over a reduction's reduced axes, which run inside those over its kept axes. See dflow/kernel/reducers.h."""

import functools

from dflowc.compiler.emit.kernel import writer
from dflowc.compiler.emit.kernel.statements import Call, Declare, Statement
from dflowc.compiler.emit.kernel.tiles import START, Body, Tiler, at_start, fill
from dflowc.compiler.emit.kernel.values import Scope, function_name, memory_type
from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import ONE, ZERO, stride
from dflowc.compiler.native.loops import Loop, Nest

# Long, since each tile ends with a slow step that combines the vector's lanes. Sum's 32-bit lanes allow up to 2**15.
_LONG_TILE = 2048
# How many rows ahead a reduction across rows fetches. The hardware's prefetcher cannot follow so many short runs.
_ROWS_AHEAD = 8


def reduce(nest: Nest, scope: Scope) -> list[Statement]:
    return _along(nest, scope) if nest.loops[-1].is_reduced else _across(nest, scope)


def _reducer(nest: Nest) -> str:
    element, result = memory_type(nest.values[0].dtype), memory_type(nest.target.dtype)
    return f"{function_name(nest.reducer or '')}<{element}, {result}>"


def _rows(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.loops[:-1] if loop.is_reduced]


def _in_rows(nest: Nest, rows: list[Loop], scope: Scope, body: Body) -> list[Statement]:
    if not rows:
        return body(scope)
    inner = writer.inside(rows[0], scope)
    statements = [*writer.hoisted(nest, inner), *_in_rows(nest, rows[1:], inner, body)]
    return [writer.loop_over(nest, rows[0], scope, statements)]


def _along(nest: Nest, scope: Scope) -> list[Statement]:
    """The innermost loop is reduced: each total takes whole tiles."""
    tiler, along = Tiler(nest, _LONG_TILE), nest.loops[-1].variable
    totals = [scope.fresh("total") for _ in nest.values]
    # A value that is a contiguous load needs no copy in a tile: the reducer reads it from its buffer.
    starts = {
        value: scalars.substitute(value.args, {along: START})[0]
        for value in nest.values
        if value.op == "load" and value.dtype != "bool" and stride(value.args[0], along) == ONE
    }

    def add_tiles(scope: Scope) -> list[Statement]:
        body: list[Statement] = []
        tiles = {
            value: tiler.new_tile(value, scope, body)
            for value in dict.fromkeys(nest.values)
            if value not in starts
        }
        body += tiler.one_tile(scope, functools.partial(fill, tiles))
        lets, offsets = at_start(scope).evaluate(starts.values())
        sources = tiles | {
            value: f"&{scope.buffers[value.attr]}[{at}]" for value, at in zip(starts, offsets, strict=True)
        }
        pairs = zip(totals, nest.values, strict=True)
        adds = [Call(f"{total}.Add", [sources[value], "count", "tile"]) for total, value in pairs]
        return [tiler.over_tiles(scope, [*body, *lets, *adds])]

    return [
        *(Declare(_reducer(nest), total) for total in totals),
        *_in_rows(nest, _rows(nest), scope, add_tiles),
        *writer.stores(nest, scope, [f"{total}.Result()" for total in totals]),
    ]


def _across(nest: Nest, scope: Scope) -> list[Statement]:
    """The innermost loop is kept: each place of a tile has a total of its own."""
    tiler, rows = Tiler(nest), _rows(nest)
    totals = [scope.fresh("totals") for _ in nest.values]
    is_position = nest.reducer in ("argmin", "argmax")
    position = rows[0].variable.attr if is_position else "0"
    kind = f"Each<{_reducer(nest)}, {memory_type('int32' if is_position else nest.target.dtype)}, {tiler.length}>"

    def add(scope: Scope) -> list[Statement]:
        lets, texts = scope.evaluate(nest.values)
        texts = [f"Byte({text})" if nest.values[0].dtype == "bool" else text for text in texts]
        return [
            *lets,
            *(
                Call(f"{total}.Add", ["lane", text, position])
                for total, text in zip(totals, texts, strict=True)
            ),
        ]

    def add_row(scope: Scope) -> list[Statement]:
        return [*_prefetches(nest, rows[-1], tiler.length, scope), *tiler.one_tile(scope, add)]

    results = [f"{total}.Result(lane)" for total in totals]
    body = [
        *(Declare(kind, total, "count") for total in totals),
        *_in_rows(nest, rows, scope, add_row),
        tiler.over_lanes(writer.stores(nest, writer.inside(nest.loops[-1], scope), results), "vectorise"),
    ]
    return [tiler.over_tiles(scope, body)]


def _prefetches(nest: Nest, rows: Loop, length: int, scope: Scope) -> list[Statement]:
    """Prefetches the row `_ROWS_AHEAD` further on. Past a tile's last row, it wraps to the first rows of the next tile."""
    along, ahead = nest.loops[-1].variable, rows.variable + _ROWS_AHEAD
    is_past = scalars.apply("greater_equal", ahead, rows.extent)
    later = {
        rows.variable: scalars.where(is_past, scalars.apply("subtract", ahead, rows.extent), ahead),
        along: scalars.where(is_past, START + length, START),
    }
    loads = [
        node
        for node in nest.nodes()
        if node.op == "load"
        and stride(node.args[0], along) == ONE
        and stride(node.args[0], rows.variable) not in (None, ZERO)
    ]
    lets, offsets = at_start(scope).evaluate(scalars.substitute((each.args[0] for each in loads), later))
    pairs = zip(loads, offsets, strict=True)
    return [
        *lets,
        *(Call(f"Prefetch<{length}>", [scope.buffers[each.attr], offset]) for each, offset in pairs),
    ]
