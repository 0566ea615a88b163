"""Finds the nodes whose replicas run their calls on an event loop."""

from dflowc.compiler import ir
from dflowc.compiler.wiring import Step, Wiring

# An async function has no state of its own for its calls to get wrong. An object may, so it must ask for overlap.
ASYNC_FUNCTION_CONCURRENCY = 64


def _needs_loop(step: Step) -> bool:
    if not isinstance(step.udf, ir.PythonUdf):
        return False
    interleaves = step.proc.is_generator and step.kind == "plain" and (step.node.concurrency or 1) > 1
    return step.proc.is_async or interleaves


def find_loops(wiring: Wiring) -> dict[str, int]:
    """By the name of each such node, how many calls one of its replicas has in flight."""
    loops = {}
    for step in filter(_needs_loop, wiring.steps):
        is_function = isinstance(step.udf, ir.PythonUdf) and not step.udf.is_class
        loops[step.node.name] = step.node.concurrency or (ASYNC_FUNCTION_CONCURRENCY if is_function else 1)
    return loops
