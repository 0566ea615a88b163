"""A graph of one node, with feeders that send it recorded messages as they first came.

A run can only be given whole values. So each input has a generator, which makes the labels of items, and a low-level
proc, which gives each message its own metadata, or leaves the gap that was there. The runtime then does the joining,
batching and checking, as it did the first time.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dflowc import flow_func as ff
from dflowc._api.graphs import graph, recording_of
from dflowc._binding.low_level.message import make_list, to_message
from dflowc._dump.records import ITEM
from dflowc._launch.preparing import plan_for
from dflowc._run import limits
from dflowc._run.run import Run
from dflowc._testing.dumps import Call, Dump, Message
from dflowc._testing.turns import Turn
from dflowc._udf.builtins import merge
from dflowc._udf.python import pyflow
from dflowc._udf.recorder import LiveArgument, LiveCall, LiveNode, active
from dflowc.compiler.errors import DflowError
from dflowc.compiler.options import MAX_SECONDS
from dflowc.compiler.values import MAX_QUEUE_DEPTH, SKIP, Batch

_QUEUE_DEPTH = 16


class _Slot(NamedTuple):
    message: Message
    value: Any
    # It was a list of messages, which C++ can read, and not a Python list.
    is_message_list: bool


# By call and input.
_Feed = Mapping[tuple[int, int], list[_Slot]]


@pyflow(placement="thread")
def _recorded_whole(feed: _Feed, port: tuple[int, int]) -> Any:
    wholes = (slot for slot in feed.get(port, ()) if slot.value is not SKIP and not slot.message.marks & ITEM)
    return next(wholes, SKIP)


@pyflow(placement="thread")
def _recorded_items(feed: _Feed, port: tuple[int, int]) -> Iterator[Any]:
    label = 0
    for slot in feed.get(port, ()):
        if slot.message.marks & ITEM:
            yield from [None] * (slot.message.data_label - label)
            yield slot
            label = max(label, slot.message.data_label) + 1


@pyflow(placement="thread")
class _Recorded:
    @ff.proc_wrapper(outputs=1)  # type: ignore[untyped-decorator]
    def send(self, context: Any, inputs: list[ff.FlowMsg]) -> int:
        slot: _Slot | None = inputs[0].get_value()
        if slot is None or slot.value is SKIP:
            return ff.FLOW_FUNC_SUCCESS
        if slot.is_message_list:
            msg = make_list([ff.Tensor(to_message(item)) for item in slot.value])
        else:
            msg = to_message(slot.value)
        msg.set_transaction_id(slot.message.trans_id)
        msg.set_stream_id(slot.message.stream_id)
        msg.set_flow_flags(slot.message.flags)
        msg.set_start_time(slot.message.start_time)
        msg.set_end_time(slot.message.end_time)
        return int(context.set_output(0, msg))


def _alone(node: LiveNode, calls: Sequence[Call]) -> LiveNode:
    """The node as a replay runs it: on a thread, and without the options whose effect depends on timing."""
    unset = dict.fromkeys(("group", "env", "resources", "restarts", "align", "concurrency", "call_timeout"))
    options: dict[str, Any] = {**node.options, **unset, "placement": "thread"}
    if options.get("balance") != "stream":
        options["replicas"] = None
    if options.get("per"):
        # A pause at a breakpoint must not cost the objects.
        options["idle"] = MAX_SECONDS
    if batch := options.get("batch"):
        options["batch"] = Batch(batch.max_size, retry=batch.retry)
    if any(call.kind == "queue" and len(call.inputs) > 1 for call in calls):
        # One feeder now sends all its inputs, and would be blocked by a full queue that the function is not reading.
        options["queue_depth"] = MAX_QUEUE_DEPTH
    is_window = calls[0].kind == "window"
    attributes = tuple(
        (name, -1.0 if is_window and name == "timeout" else each) for name, each in node.attributes
    )
    return dataclasses.replace(node, options=options, attributes=attributes)


def _wire(node: LiveNode, calls: Sequence[LiveCall], feed: Any) -> Any:
    recorder = active.get()
    assert recorder is not None
    # Added before the feeders, so that the node keeps its name.
    recorder.nodes[node.name] = node
    outputs = []
    for index, call in enumerate(calls):
        arguments, port = [], 0
        for argument, value in zip(call.call.arguments, call.constants, strict=True):
            if argument.stream is not None:
                items: Any = _recorded_items(feed, (index, port))
                sender: Any = _Recorded()
                value = sender.send(merge(_recorded_whole(feed, (index, port)), items))
                port += 1
            arguments.append(LiveArgument(value, argument.parameter, argument.keyword))
        outputs += recorder.add_call(node, call.proc, arguments)
    return tuple(outputs) or None


class Bench:
    """Runs one node on recorded messages. The outputs of its graph are those of the node's calls, in their order."""

    def __init__(self, dump: Dump, calls: Sequence[Call], live: Sequence[LiveCall], lists: set[int]) -> None:
        """`lists` are the streams that carry lists of messages, as opposed to Python lists."""
        self._dump = dump
        self._calls = calls
        self._lists = lists
        node = _alone(live[0].node, calls)
        align = live[0].node.options.get("align")
        self._fills_with_none = align is not None and not align.drop
        self._prepared = plan_for(recording_of(graph(lambda feed: _wire(node, live, feed))), {})

    def start(self) -> Run:
        return Run(self._prepared, limits.check_settings(_QUEUE_DEPTH, "block", None, None))

    def _slot(self, stream: int, message: Message) -> _Slot:
        try:
            value = self._dump.value(message) if message.has_value else SKIP
        except DflowError as error:
            error.add_note(f"  it is the input from {self._dump.labels[stream]}")
            raise
        return _Slot(message, value, stream in self._lists and type(value) is list)

    def feed_of(self, turn: Turn) -> _Feed:
        feed = {}
        for port, (stream, part) in enumerate(zip(self._calls[turn.call].inputs, turn.inputs, strict=True)):
            feed[turn.call, port] = [self._slot(stream, message) for message in part]
            if not part and self._fills_with_none:
                feed[turn.call, port] = [_Slot(turn.lead._replace(marks=0), None, False)]
        return feed


def meta_of(turn: Turn) -> dict[str, Any]:
    names = ("trans_id", "user_data", "attributes", "start_time", "end_time", "stream_id")
    # A flag that only some of its messages have is theirs, and not the transaction's.
    flags = functools.reduce(operator.and_, (message.flags for part in turn.inputs for message in part))
    lead = turn.lead
    return {"flags": flags, **{name: getattr(lead, name) for name in names}}
