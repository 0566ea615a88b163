"""C initialisers as plain data, in which a graph is described to the runtime.

`_binding/description.py` builds them with cffi, and `templates/graphs.c.j2` prints them as C. Neither needs to know a
field to pass it on. An executor imports this module, so it must not import the rest of the compiler.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

# By field: a bool, an int, a float, a str, an Enumerator, an Array or a Struct. A field that is None or absent is zero.
Struct = dict[str, Any]


class Enumerator(NamedTuple):
    """A constant of a C enum: Enumerator("DFRT_BALANCE", "stream") is DFRT_BALANCE_STREAM."""

    prefix: str
    word: str

    def __str__(self) -> str:
        return f"{self.prefix}_{self.word.upper()}"


class Array(NamedTuple):
    """The value of a pointer field."""

    item_type: str
    items: Sequence[Any]


def array_or_null(item_type: str, items: Sequence[Any]) -> Array | None:
    return Array(item_type, items) if items else None


def graph_desc(
    input_count: int,
    nodes: Sequence[Struct],
    calls: Sequence[Struct],
    outputs: Sequence[int],
    queue_depth: int,
    order: str,
) -> Struct:
    """A dfrt_graph_desc. `queue_depth` is for the outputs, and for each call whose node has none of its own."""
    calls = [{**call, "queue_depth": call["queue_depth"] or queue_depth} for call in calls]
    return {
        "input_count": input_count,
        "nodes": Array("dfrt_node_desc", nodes),
        "node_count": len(nodes),
        "calls": Array("dfrt_call_desc", calls),
        "call_count": len(calls),
        "outputs": Array("uint32_t", outputs),
        "output_count": len(outputs),
        "output_depth": queue_depth,
        "order": Enumerator("DFRT_ORDER", order),
    }
