"""Finds the nodes that cannot have an object for each stream."""

from collections.abc import Iterator

from dflowc.compiler import ir
from dflowc.compiler.wiring import Step


def per_stream_problems(step: Step, has_loop: bool) -> Iterator[str]:
    node = step.node
    if node.per is None and node.idle is not None:
        yield 'idle closes the object of a stream, so it needs per="stream"'
    if node.per is not None and (conflict := _conflict(step, has_loop)):
        yield f'per="stream" {conflict}'


def _conflict(step: Step, has_loop: bool) -> str | None:
    """What stands in the way, and the way out."""
    node, udf = step.node, step.udf
    if node.device:
        return "would load a model for each stream; keep the state in a class of its own, beside the model"
    if isinstance(udf, ir.PythonUdf) and not udf.is_class:
        return "is for a class, since a function keeps no state; make it a class with a __call__ method"
    if not isinstance(udf, ir.PythonUdf) or step.proc.is_low_level:
        return (
            "is for a plain Python class; in C++ or a flow_func class, keep the state by stream id, "
            'and use balance="stream"'
        )
    if step.kind == "queue":
        return "cannot have a Queue proc, which reads all streams; make it a method that takes one message"
    if step.kind == "source":
        return "cannot have a source, which no stream calls; make the source a UDF of its own"
    if node.batch:
        return "cannot have a batch, which mixes streams; put the batched work in a node before or after it"
    if node.concurrency and not has_loop and not step.proc.is_generator:
        return "takes concurrency only for async methods and generators; to overlap other calls, use replicas"
    return None
