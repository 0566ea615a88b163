"""An innermost loop that goes by tiles.

A lookup or a call of the maths library would keep a loop from vectorising. So each gets a loop of its own over a tile,
and values pass from one such loop to the next in arrays on the stack.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from dflowc.compiler.emit.kernel import writer
from dflowc.compiler.emit.kernel.statements import Assign, Call, For, Let, Statement, Tile
from dflowc.compiler.emit.kernel.values import Scope, function_name, memory_type
from dflowc.compiler.native import scalars, sizes
from dflowc.compiler.native.expr import Expr, postorder, stride, variable
from dflowc.compiler.native.loops import Nest, is_regular
from dflowc.compiler.native.rewrites import staged_lookups

# A short tile lets the processor fetch for one loop while it computes another. Threads share a loop by whole tiles.
TILE = 128
# A value of up to this many nodes, such as a load and a cast, is computed again and not kept in a tile.
_CHEAP = 4

START, _RUN = variable("tile"), variable("run")

# Makes the statements of a loop, in the scope that it is given.
Body = Callable[[Scope], list[Statement]]


class Tiler:
    def __init__(self, nest: Nest, length: int = TILE) -> None:
        self._nest = nest
        self._loop = nest.loops[-1]
        self._along = self._loop.variable
        moving = [node for node in nest.nodes() if self._along in node.variables]
        self._lookups = set(staged_lookups(nest))
        self._calls = set(filter(scalars.is_library_call, moving))
        self.has_steps = bool(self._lookups or self._calls)
        self.length = min(length, TILE) if self.has_steps else length
        in_place = [node for node in moving if node.op == "load" and node not in self._lookups]
        is_vector = all(is_regular(stride(each.args[0], self._along)) for each in in_place)
        self.advice = "vectorise" if is_vector else "scalar"

    def over_tiles(self, scope: Scope, body: list[Statement]) -> For:
        start, stop = writer.bounds(self._nest, self._loop, scope)
        count = Let("int64_t", "count", f"Minimum<int64_t>({stop} - tile, {self.length})")
        return For("tile", start, stop, [count, *body], self.length)

    def over_lanes(self, body: list[Statement], advice: str = "") -> For:
        name = self._along.attr
        place = [Let("int64_t", name, "tile + lane")] if re.search(rf"\b{name}\b", repr(body)) else []
        return For("lane", "0", "count", [*place, *body], 1, advice or self.advice)

    def new_tile(self, node: Expr, scope: Scope, statements: list[Statement]) -> str:
        name = scope.fresh("t")
        statements.append(Tile(memory_type(node.dtype), name, self.length))
        return name

    def one_tile(self, scope: Scope, last: Body) -> list[Statement]:
        """The lookups and calls, and then a last loop that may use the nest's values."""
        scope = writer.inside(self._loop, scope)
        statements: list[Statement] = []
        for is_call, nodes in self._steps(scope):
            if not is_call and (place := self._shared_place(nodes)):
                self._repeat(nodes, place, scope, statements)
                continue
            wanted = [arg for node in nodes for arg in node.args] if is_call else nodes
            kept = dict.fromkeys([*wanted, *self._needed_again(wanted, nodes, scope)])
            tiles = {node: self.new_tile(node, scope, statements) for node in kept}
            statements.append(self.over_lanes(fill(tiles, scope.inner()), "" if is_call else "scalar"))
            self._read_from(tiles, scope)
            for node in nodes if is_call else ():
                result = self.new_tile(node, scope, statements)
                statements.append(
                    Call(function_name(node.op), ["count", result, *(tiles[arg] for arg in node.args)])
                )
                self._read_from({node: result}, scope)
        body = last(scope.inner())
        return [*statements, *([self.over_lanes(body)] if body else [])]

    def _steps(self, scope: Scope) -> list[tuple[bool, list[Expr]]]:
        """The lookups and library calls in order, as (is_call, nodes). Independent ones of one kind share a step."""
        depths: dict[Expr, int] = {}
        steps: dict[tuple[int, bool], list[Expr]] = defaultdict(list)
        for node in postorder(self._nest.values, scope.names):
            depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
            if node in self._lookups or node in self._calls:
                depths[node] += 1
                steps[depths[node], node in self._calls].append(node)
        return [(is_call, nodes) for (_, is_call), nodes in sorted(steps.items())]

    def _needed_again(self, wanted: list[Expr], steps: list[Expr], scope: Scope) -> list[Expr]:
        """The costly subexpressions of `wanted` that a later loop reads too, and so are kept in tiles."""
        now = set(postorder(wanted, scope.names))
        later = postorder(self._nest.values, {*scope.names, *now, *steps})
        read = dict.fromkeys([*(arg for node in later for arg in node.args), *self._nest.values])
        return [node for node in read if node in now and len(postorder([node], scope.names)) > _CHEAP]

    def _read_from(self, tiles: dict[Expr, str], scope: Scope) -> None:
        for node, tile in tiles.items():
            if self._along in node.variables:
                scope.names[node] = f"bool({tile}[lane])" if node.dtype == "bool" else f"{tile}[lane]"

    def _shared_place(self, lookups: list[Expr]) -> Expr | None:
        """The `i // 2` of lookups that only repeat each element of a row, as when an image is doubled in size."""
        for count in (2, 4, 8):
            place = sizes.divided(self._along, count)
            offsets = scalars.substitute((each.args[0] for each in lookups), {place: _RUN})
            if all(self._along not in each.variables and is_regular(stride(each, _RUN)) for each in offsets):
                return place
        return None

    def _repeat(self, nodes: list[Expr], place: Expr, scope: Scope, statements: list[Statement]) -> None:
        count = place.args[1].attr
        tiles = {node: self.new_tile(node, scope, statements) for node in nodes}
        inner = scope.inner()
        inner.names[place] = "place"
        body: list[Statement] = [Let("int64_t", "place", f"tile / {count} + run"), *inner.name(nodes)]
        for node in nodes:
            body += [Assign(f"{tiles[node]}[{count} * run + {at}]", inner.names[node]) for at in range(count)]
        statements.append(For("run", "0", f"(count + {count - 1}) / {count}", body, 1, "vectorise"))
        self._read_from(tiles, scope)


def fill(tiles: dict[Expr, str], scope: Scope) -> list[Statement]:
    lets, texts = scope.evaluate(tiles)
    return [*lets, *(Assign(f"{tile}[lane]", text) for tile, text in zip(tiles.values(), texts, strict=True))]


def at_start(scope: Scope) -> Scope:
    """An inner scope that can print START, the index of the tile's first element."""
    inner = scope.inner()
    inner.names[START] = "tile"
    return inner
