"""A nest's loops as statements.

Each value is computed in the outermost loop that it can be. What a compiler cannot vectorise in place, which is a lookup,
a call of the maths library or a reduction, makes the innermost loop go by tiles that stay in the first-level cache. Each
such step then has a loop of its own over the tile.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from dflowc.compiler.emit.kernel.statements import Assign, Call, Declare, For, Let, Statement, Tile
from dflowc.compiler.emit.kernel.values import Scope, function_name, memory_type
from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import ONE, Expr, postorder, stride, variable
from dflowc.compiler.native.loops import Loop, Nest, is_regular
from dflowc.compiler.native.rewrites import staged_lookups

# Half of the smallest first-level cache, for all the tiles of a nest.
_TILE_BYTES = 16 * 1024
MIN_TILE, _MAX_TILE = 64, 2048

# A value of up to this many nodes, such as a load and a cast, is computed again where a tile would keep it.
_CHEAP = 4

_TILE_START, _RUN = variable("tile"), variable("run")
_Finish = Callable[[Scope], list[Statement]]


def split_loop(nest: Nest) -> Loop | None:
    """The loop that runs from `begin` to `end`, so that threads can share it."""
    kept = [loop for loop in nest.loops if not loop.is_reduced]
    return kept[0] if kept else None


def own_loops(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.loops if loop is not split_loop(nest)]


def statements_of(nest: Nest, scope: Scope) -> list[Statement]:
    return _Writer(nest).outer(0, scope, frozenset())


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._nodes = nest.nodes()
        self._inner = nest.loops[-1] if nest.loops else None
        self._reduced = [loop for loop in nest.loops[:-1] if loop.is_reduced]
        self._kept = [loop for loop in nest.loops[:-1] if not loop.is_reduced]
        self._lookups = set(staged_lookups(nest))
        self._calls = {node for node in self._nodes if scalars.is_library_call(node) and self._moves(node)}
        in_place = [node for node in self._nodes if node.op == "load" and node not in self._lookups]
        self._advice = "scalar" if self._has_lookup(in_place) else "vectorise"
        tiled = [*self._lookups, *self._calls, *self._calls, *(nest.values * 2 if nest.reducer else ())]
        room = _TILE_BYTES // max(1, sum(np.dtype(node.dtype).itemsize for node in tiled))
        self._tile = max(MIN_TILE, min(_MAX_TILE, 1 << max(0, room.bit_length() - 1)))

    def _moves(self, node: Expr) -> bool:
        return self._inner is not None and self._inner.variable in node.variables

    def _has_lookup(self, loads: Iterable[Expr]) -> bool:
        inner = self._inner
        return inner is not None and any(stride(each.args[0], inner.variable) is None for each in loads)

    def _hoisted(self, scope: Scope, bound: frozenset[Expr]) -> list[Statement]:
        """The largest expressions that need no loop further in."""
        read = [arg for node in self._nodes if not node.variables <= bound for arg in node.args]
        wanted = [*read, *self._nest.values, *(loop.extent for loop in own_loops(self._nest))]
        return [*scope.name(node for node in wanted if node.variables <= bound)]

    def _bounds(self, loop: Loop, scope: Scope) -> tuple[str, str]:
        if loop is split_loop(self._nest):
            return "begin", "end"
        return "0", str(loop.extent.fixed) if loop.extent.op == "const" else scope.names[loop.extent]

    def _enter(self, loop: Loop, scope: Scope) -> Scope:
        inner = scope.inner()
        inner.names[loop.variable] = loop.variable.attr
        return inner

    def outer(self, depth: int, scope: Scope, bound: frozenset[Expr]) -> list[Statement]:
        first = self._hoisted(scope, bound)
        if depth < len(self._kept):
            loop = self._kept[depth]
            body = self.outer(depth + 1, self._enter(loop, scope), bound | {loop.variable})
            return [*first, For(loop.variable.attr, *self._bounds(loop, scope), body)]
        if self._inner is None:
            return [*first, *self._stores(scope)]
        if self._nest.reducer:
            return [*first, *(self._along if self._inner.is_reduced else self._across)(scope, bound)]
        if self._lookups or self._calls:
            return [*first, self._by_tiles(scope, self._tile_body(scope, self._stores))]
        body = self._stores(self._enter(self._inner, scope))
        return [*first, For(self._inner.variable.attr, *self._bounds(self._inner, scope), body, 1, self._advice)]

    def _stores(self, scope: Scope, values: list[str] | None = None) -> list[Statement]:
        nest = self._nest
        lets, texts = scope.evaluate((*nest.offsets, *(() if values else nest.values)))
        places = [
            str(offset.fixed) if offset.op == "const" else text for offset, text in zip(nest.offsets, texts, strict=False)
        ]
        pairs = zip(places, values or texts[len(places) :], strict=True)
        return [*lets, *(Assign(f"{scope.buffers[nest.target]}[{place}]", value) for place, value in pairs)]

    def _by_tiles(self, scope: Scope, body: list[Statement]) -> For:
        assert self._inner is not None
        start, stop = self._bounds(self._inner, scope)
        count = Let("int64_t", "count", f"Minimum<int64_t>({stop} - tile, {self._tile})")
        return For("tile", start, stop, [count, *body], self._tile)

    def _over_tile(self, body: list[Statement], advice: str = "") -> For:
        assert self._inner is not None
        name = self._inner.variable.attr
        place = [Let("int64_t", name, "tile + lane")] if re.search(rf"\b{name}\b", repr(body)) else []
        return For("lane", "0", "count", [*place, *body], 1, advice or self._advice)

    def _phases(self, roots: Iterable[Expr], scope: Scope) -> dict[Expr, int]:
        """For each value, how many lookups and calls lead up to it, one after another."""
        phases: dict[Expr, int] = {}
        for node in postorder(roots, scope.names):
            latest = max((phases.get(arg, 0) for arg in node.args), default=0)
            phases[node] = latest + (node in self._lookups or node in self._calls)
        return phases

    def _tile_body(self, scope: Scope, finish: _Finish) -> list[Statement]:
        """`finish` makes the last loop's statements, from the nest's values."""
        assert self._inner is not None
        scope = self._enter(self._inner, scope)
        phases = self._phases(self._nest.values, scope)
        staged: dict[tuple[int, bool], list[Expr]] = defaultdict(list)
        for node in phases:
            if node in self._lookups or node in self._calls:
                staged[phases[node], node in self._calls].append(node)
        statements: list[Statement] = []
        for (_, is_call), nodes in sorted(staged.items()):
            if not is_call and (place := self._shared_place(nodes)):
                self._repeat_into_tiles(nodes, place, scope, statements)
                continue
            wanted = [arg for node in nodes for arg in node.args] if is_call else nodes
            kept = [*wanted, *self._needed_again(wanted, nodes, scope)]
            tiles = self._fill_tiles(kept, scope, statements, "scalar" if not is_call and self._has_lookup(nodes) else "")
            for node in nodes if is_call else ():
                result = self._new_tile(node, scope, statements)
                statements.append(Call(function_name(node.op), ["count", result, *(tiles[arg] for arg in node.args)]))
                scope.names[node] = f"{result}[lane]"
        last = finish(scope.inner())
        return [*statements, *([self._over_tile(last)] if last else [])]

    def _needed_again(self, wanted: list[Expr], steps: list[Expr], scope: Scope) -> list[Expr]:
        """Of what the loop for `wanted` computes, the values that a later one reads and should not compute again."""
        now = dict.fromkeys(postorder(wanted, scope.names))
        later = postorder(self._nest.values, {*scope.names, *now, *steps})
        read = [*(arg for node in later for arg in node.args), *self._nest.values]
        return [
            node for node in dict.fromkeys(read) if node in now and len(postorder([node], scope.names)) > _CHEAP
        ]

    def _new_tile(self, node: Expr, scope: Scope, statements: list[Statement]) -> str:
        name = scope.fresh("t")
        statements.append(Tile(memory_type(node.dtype), name, self._tile))
        return name

    def _fill_tiles(self, nodes: list[Expr], scope: Scope, statements: list[Statement], advice: str) -> dict[Expr, str]:
        tiles = {node: self._new_tile(node, scope, statements) for node in dict.fromkeys(nodes)}
        lets, texts = scope.inner().evaluate(tiles)
        stores = [Assign(f"{tile}[lane]", text) for tile, text in zip(tiles.values(), texts, strict=True)]
        statements.append(self._over_tile([*lets, *stores], advice))
        self._read_from(tiles, scope)
        return tiles

    def _read_from(self, tiles: dict[Expr, str], scope: Scope) -> None:
        for node, tile in tiles.items():
            if self._moves(node):
                scope.names[node] = f"bool({tile}[lane])" if node.dtype == "bool" else f"{tile}[lane]"

    def _shared_place(self, lookups: list[Expr]) -> Expr | None:
        """The `i // 2` of lookups that only repeat each element of a row, as when an image is doubled in size."""
        assert self._inner is not None
        along = self._inner.variable
        for count in (2, 4, 8):
            place = sizes.divided(along, count)
            offsets = scalars.substitute((each.args[0] for each in lookups), {place: _RUN})
            if all(along not in each.variables and is_regular(stride(each, _RUN)) for each in offsets):
                return place
        return None

    def _repeat_into_tiles(self, nodes: list[Expr], place: Expr, scope: Scope, statements: list[Statement]) -> None:
        count = place.args[1].attr
        tiles = {node: self._new_tile(node, scope, statements) for node in nodes}
        inner = scope.inner()
        inner.names[place] = "place"
        body: list[Statement] = [Let("int64_t", "place", f"tile / {count} + run"), *inner.name(nodes)]
        body += [Assign(f"{tiles[node]}[{count} * run + {at}]", inner.names[node]) for node in nodes for at in range(count)]
        statements.append(For("run", "0", f"(count + {count - 1}) / {count}", body, 1, "vectorise"))
        self._read_from(tiles, scope)

    def _reducer(self) -> str:
        nest = self._nest
        return f"{function_name(nest.reducer or '')}<{memory_type(nest.values[0].dtype)}, {memory_type(nest.target.dtype)}>"

    def _in_reduced_loops(self, depth: int, scope: Scope, bound: frozenset[Expr], inside: _Finish) -> list[Statement]:
        if depth == len(self._reduced):
            return inside(scope)
        loop = self._reduced[depth]
        inner, bound = self._enter(loop, scope), bound | {loop.variable}
        body = [*self._hoisted(inner, bound), *self._in_reduced_loops(depth + 1, inner, bound, inside)]
        return [For(loop.variable.attr, *self._bounds(loop, scope), body)]

    def _along(self, scope: Scope, bound: frozenset[Expr]) -> list[Statement]:
        """The innermost loop is reduced: each total takes whole tiles."""
        assert self._inner is not None
        along, values = self._inner.variable, self._nest.values
        totals = [scope.fresh("total") for _ in values]
        # What lies in a row already is read where it is.
        rows = {
            value: scalars.substitute(value.args, {along: _TILE_START})[0]
            for value in values
            if value.op == "load" and value.dtype != "bool" and stride(value.args[0], along) == ONE
        }

        def inside(scope: Scope) -> list[Statement]:
            declared: list[Statement] = []
            tiles = {value: self._new_tile(value, scope, declared) for value in dict.fromkeys(values) if value not in rows}

            def fill(scope: Scope) -> list[Statement]:
                lets, texts = scope.evaluate(tiles)
                return [*lets, *(Assign(f"{tile}[lane]", text) for tile, text in zip(tiles.values(), texts, strict=True))]

            body = self._tile_body(scope, fill)
            at_tile = scope.inner()
            at_tile.names[_TILE_START] = "tile"
            lets, starts = at_tile.evaluate(rows.values())
            sources = tiles | {value: f"&{scope.buffers[value.attr]}[{start}]" for value, start in zip(rows, starts, strict=True)}
            adds = [Call(f"{total}.Add", [sources[value], "count", "tile"]) for total, value in zip(totals, values, strict=True)]
            return [self._by_tiles(scope, [*declared, *body, *lets, *adds])]

        return [
            *(Declare(self._reducer(), total) for total in totals),
            *self._in_reduced_loops(0, scope, bound, inside),
            *self._stores(scope, [self._result(f"{total}.Result()") for total in totals]),
        ]

    def _across(self, scope: Scope, bound: frozenset[Expr]) -> list[Statement]:
        """The innermost loop is kept: each place of a tile has a total of its own."""
        assert self._inner is not None
        nest = self._nest
        totals = [scope.fresh("totals") for _ in nest.values]
        is_position = nest.reducer in ("argmin", "argmax")
        position = self._reduced[0].variable.attr if is_position else "0"
        kind = f"Each<{self._reducer()}, {memory_type('int32' if is_position else nest.target.dtype)}, {self._tile}>"

        def add(scope: Scope) -> list[Statement]:
            lets, texts = scope.evaluate(nest.values)
            texts = [f"Byte({text})" if nest.values[0].dtype == "bool" else text for text in texts]
            return [*lets, *(Call(f"{total}.Add", ["lane", text, position]) for total, text in zip(totals, texts, strict=True))]

        results = [self._result(f"{total}.Result(lane)") for total in totals]
        body = [
            *(Declare(kind, total, "count") for total in totals),
            *self._in_reduced_loops(0, scope, bound, lambda scope: self._tile_body(scope, add)),
            self._over_tile(self._stores(self._enter(self._inner, scope), results)),
        ]
        return [self._by_tiles(scope, body)]

    def _result(self, text: str) -> str:
        """np.all of nothing starts from the highest byte."""
        return f"{text} != 0" if self._nest.target.dtype == "bool" else text
