"""Finds the objects in which one proc feeds another, as in `slot.get(slow(slot.put(x)))`."""

from dflowc.compiler.wiring import Wiring


def find_self_feeding(wiring: Wiring) -> set[str]:
    """The names of those nodes. A window or a Queue function ends a transaction, so no path through one counts."""
    first_calls: dict[str, int] = {}
    # By stream, the nodes above it, as a bit for each.
    above: dict[int, int] = {}
    found = set()
    for index, step in enumerate(wiring.steps):
        if step.kind in ("window", "queue"):
            continue
        own, nodes = 1 << first_calls.setdefault(step.node.name, index), 0
        for stream in step.streams:
            nodes |= above.get(stream, 0)
        if nodes & own:
            found.add(step.node.name)
        above |= dict.fromkeys(step.outputs, nodes | own)
    return found
