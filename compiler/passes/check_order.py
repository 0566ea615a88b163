"""Finds the nodes that cannot work under order="none"."""

from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.wiring import Step, Wiring

_KEEP_ORDER = 'use order="stream", and give a stream_id of its own to each transaction that need not wait'


def check_order(wiring: Wiring, order: str) -> list[DflowError]:
    if order != "none":
        return []
    needs = {step.node.name: (step.node, need) for step in wiring.steps if (need := _need_for_order(step))}
    return [
        needs_order(name, reason, way_out, node.location) for name, (node, (reason, way_out)) in needs.items()
    ]


def needs_order(node: str, reason: str, way_out: str = "", location: ir.Location | None = None) -> DflowError:
    place = f", at {location}" if location else ""
    message = f'{node} cannot run under order="none": {reason}{place}'
    return DflowError(
        "misconfig.option", message, node=node, hint="; or ".join(filter(None, (way_out, _KEEP_ORDER)))
    )


def _need_for_order(step: Step) -> tuple[str, str] | None:
    """Why the call needs order, and how to do without it, if there is a way."""
    if step.kind == "window":
        return (
            "a window joins consecutive transactions",
            "to run requests together, give the next node batch=df.Batch(...)",
        )
    if step.kind == "queue":
        return "a Queue function reads transactions in turn", "make it a function of one message"
    if ir.is_video_sink(step.udf):
        return "a video sink writes frames in turn", ""
    if step.node.per:
        return 'per="stream" gives an object the transactions of its stream in turn', ""
    if step.node.balance == "stream":
        return 'balance="stream" gives a replica the transactions of a stream in turn', "remove balance="
    return None
