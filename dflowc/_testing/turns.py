"""Cuts the recorded messages of a node into turns: what one of its calls was given, and gave, in one transaction."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dflowc._dump.records import END, FAILED, FLUSH, Kind
from dflowc._testing.dumps import Call, Message
from dflowc.compiler.values import Flag

# One transaction's messages on one stream.
Part = list[Message]
Streams = Mapping[int, Sequence[Message]]


class Turn(NamedTuple):
    # An index into the node's calls.
    call: int
    inputs: list[Part]
    outputs: list[Part]

    @property
    def lead(self) -> Message:
        """The input message whose metadata the call saw."""
        messages = [message for part in self.inputs for message in part]
        return next((message for message in messages if message.has_value), messages[0])

    @property
    def arrived(self) -> int:
        return max(part[0].offset for part in self.inputs if part)

    @property
    def answered(self) -> int:
        """The offset of its first output in the dump; for a call without outputs, that of its last input."""
        return min((part[0].offset for part in self.outputs if part), default=self.arrived)


def has_ended(part: Part) -> bool:
    return bool(part and part[-1].marks & END)


def has_failed(part: Part) -> bool:
    return any(message.marks & FAILED for message in part)


def _parts(messages: Sequence[Message]) -> list[Part]:
    parts: dict[int, Part] = {}
    for message in messages:
        parts.setdefault(message.sequence, []).append(message)
    return [part for part in parts.values() if any(each.has_value or not each.marks & FLUSH for each in part)]


def _keyed(messages: Sequence[Message], by_sequence: bool) -> Iterator[tuple[Hashable, Part]]:
    repeats: collections.Counter[int] = collections.Counter()
    for part in _parts(messages):
        repeats[trans_id := part[0].trans_id] += 1
        yield part[0].sequence if by_sequence else (trans_id, repeats[trans_id]), part


def is_in_one_order(call: Call, streams: Streams) -> bool:
    """Whether the call's streams are in one ordering domain. No two domains share a transaction."""
    sequences = [{message.sequence for message in streams[each]} for each in (*call.inputs, *call.outputs)]
    most = max(sequences, key=len)
    return not any(each and each.isdisjoint(most) for each in sequences)


def are_interleaved(streams: Iterable[Sequence[Message]]) -> bool:
    """Whether, on any of the streams, one transaction has a value between two of another's."""
    for messages in streams:
        runs = [key for key, _ in itertools.groupby(each.sequence for each in messages if each.has_value)]
        if len(runs) > len(set(runs)):
            return True
    return False


def _turns_of(index: int, call: Call, streams: Streams) -> Iterator[Turn]:
    count = len(call.inputs)
    if call.kind == "queue":
        for port, stream in enumerate(call.inputs):
            for part in _parts(streams[stream]):
                yield Turn(index, [part if each == port else [] for each in range(count)], [])
        return
    # Across ordering domains, a join matches messages by trans_id.
    by_sequence = is_in_one_order(call, streams)
    ports = [dict(_keyed(streams[stream], by_sequence)) for stream in (*call.inputs, *call.outputs)]
    for key in dict.fromkeys(key for port in ports[:count] for key in port):
        parts = [port.get(key, []) for port in ports]
        yield Turn(index, parts[:count], parts[count:])


def turns_of(calls: Sequence[Call], streams: Streams) -> list[Turn]:
    return [turn for index, call in enumerate(calls) for turn in _turns_of(index, call, streams)]


def in_order_of_calls(turns: Sequence[Turn]) -> list[Turn]:
    """The turns in the order in which the node ran them, so an object goes through the same states. Unanswered ones last."""
    return sorted(turns, key=lambda turn: (bool(turn.outputs) and not any(turn.outputs), turn.answered))


def timed_flushes(call: Call, streams: Streams) -> Iterator[Turn]:
    """For each window that a timeout flushed, an empty turn with df.Flag.SEG, which flushes it at the same place."""
    given = {(each.sequence, each.trans_id) for each in streams[call.inputs[0]] if each.has_value}
    starts = {each.sequence: each.offset for each in reversed(streams[call.inputs[0]])}
    for window in streams[call.outputs[0]]:
        if window.has_value and (window.sequence, window.trans_id) not in given:
            offset = starts[window.sequence] - 1
            yield Turn(0, [[window._replace(kind=Kind.EMPTY, marks=END, offset=offset, flags=Flag.SEG)]], [])
