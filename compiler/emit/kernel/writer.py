"""What all the loops of one nest have in common: their bounds, what is hoisted out of them, and the stores."""

from dflowc.compiler.emit.kernel.statements import Assign, For, Statement
from dflowc.compiler.emit.kernel.values import Scope
from dflowc.compiler.native.loops import Loop, Nest


def shared_loop(nest: Nest) -> Loop | None:
    """The loop that runs from `begin` to `end`, so that threads can share it."""
    return next((loop for loop in nest.loops if not loop.is_reduced), None)


def own_loops(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.loops if loop is not shared_loop(nest)]


def inside(loop: Loop, scope: Scope) -> Scope:
    inner = scope.inner()
    inner.names[loop.variable] = loop.variable.attr
    return inner


def bounds(nest: Nest, loop: Loop, scope: Scope) -> tuple[str, str]:
    if loop is shared_loop(nest):
        return "begin", "end"
    return "0", scope.index(loop.extent)


def loop_over(nest: Nest, loop: Loop, scope: Scope, body: list[Statement], advice: str = "") -> For:
    return For(loop.variable.attr, *bounds(nest, loop, scope), body, 1, advice)


def hoisted(nest: Nest, scope: Scope) -> list[Statement]:
    """Declares the largest subexpressions that no inner loop changes, so that they are computed outside those."""
    bound = {loop.variable for loop in nest.loops if loop.variable in scope.names}
    read = [arg for node in nest.nodes() if not node.variables <= bound for arg in node.args]
    wanted = [*read, *nest.values, *(loop.extent for loop in own_loops(nest))]
    return [*scope.name(node for node in wanted if node.variables <= bound)]


def stores(nest: Nest, scope: Scope, results: list[str] | None = None) -> list[Statement]:
    """The statements that store the nest's values, or `results` in their place."""
    count = len(nest.offsets)
    lets, texts = scope.evaluate((*nest.offsets, *(() if results else nest.values)))
    places = [
        scope.index(each) if each.op == "const" else text
        for each, text in zip(nest.offsets, texts, strict=False)
    ]
    pairs = zip(places, results or texts[count:], strict=True)
    return [*lets, *(Assign(f"{scope.buffers[nest.target]}[{place}]", value) for place, value in pairs)]
