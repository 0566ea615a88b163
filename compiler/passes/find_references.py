"""Finds the streams whose payloads need not travel through the driver."""

from dflowc.compiler import ir
from dflowc.compiler.wiring import Step, Wiring

# These pass messages on without reading their payloads.
_FORWARDING = ("gather", "merge", "select")


def _may_keep(step: Step) -> bool:
    """Whether staying in the executor saves a copy. On the driver's host it does only for Python objects, not arrays."""
    return step.node.placement == "ray" or (
        step.node.placement == "process" and isinstance(step.udf, ir.PythonUdf)
    )


def _shares_executor(sender: Step, reader: Step) -> bool:
    first, second = sender.node, reader.node
    is_together = first is second or (first.group is not None and first.group == second.group)
    if not (is_together and first.placement == second.placement != "thread"):
        return False
    if not _may_keep(reader) or reader.kind != "plain" or first.replicas != second.replicas:
        return False
    # Sender and reader must pick the same replica, so both must pick by the transaction's id, or both by its stream.
    by_stream = first.balance == second.balance == "stream" and len(reader.streams) == 1
    return first.replicas == 1 or (
        not (sender.proc.is_low_level or isinstance(sender.udf, ir.CppUdf))
        and (by_stream or first.balance is second.balance is first.per is second.per is None)
    )


def find_driver_bypasses(wiring: Wiring, outputs: tuple[int, ...]) -> set[int]:
    """The streams that only nodes on Ray send and read, so the driver never fetches their bytes."""
    readers = wiring.readers(outputs, _FORWARDING)
    return {
        stream
        for step in wiring.steps
        for stream in step.outputs
        if all(each and each.node.placement == "ray" for each in (step, *readers[stream]))
    }


def find_references(wiring: Wiring, outputs: tuple[int, ...]) -> tuple[set[int], set[str]]:
    """The streams whose payloads stay in one executor and pass as remote references, and the nodes at their ends."""
    readers, streams, nodes = wiring.readers(outputs, _FORWARDING), set(), set()
    for step in wiring.steps:
        for stream in step.outputs if _may_keep(step) else ():
            local = [each for each in readers[stream] if each and _shares_executor(step, each)]
            if len(local) == len(readers[stream]):
                streams.add(stream)
                nodes |= {each.node.name for each in (step, *local) if local}
    return streams, nodes
