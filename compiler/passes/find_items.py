"""Finds the streams that are below a generator, with no gather since. Their results are always lists."""

from dflowc.compiler.wiring import Wiring


def find_items(wiring: Wiring) -> set[int]:
    items: set[int] = set()
    for step in wiring.steps:
        is_below = step.proc.is_generator or not items.isdisjoint(step.streams)
        if is_below and step.kind not in ("gather", "source", "queue"):
            items.update(step.outputs)
    return items
