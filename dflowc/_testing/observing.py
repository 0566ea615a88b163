"""Records a run's messages as the content of a golden, and finds the differences between two such contents."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dflowc._binding import meta as metadata
from dflowc._dump.sealed import digest
from dflowc._run.tap import Tapped
from dflowc._testing.comparing import Comparer, Difference
from dflowc._testing.snapshots import Arrays, opaque, take_snapshot
from dflowc.compiler.bundle.codec import Json
from dflowc.compiler.errors import DflowError
from dflowc.compiler.specs import describe_value
from dflowc.compiler.values import SKIP
from dflowc.compiler.wiring import Wiring

# trans_id and stream_id. Unlike the order of arrival, they are the same in every run.
_Key = tuple[int, int | str]


def _rank(key: _Key) -> tuple[int, bool, int | str]:
    """Sorts keys, among which int and str stream ids may be mixed."""
    return key[0], isinstance(key[1], str), key[1]


class Observer:
    """Receives every message of a tapped run, as a dump's writer does, and keeps a snapshot of each."""

    def __init__(self, wiring: Wiring, input_count: int, arrays: Arrays) -> None:
        self._wiring = wiring
        self._input_count = input_count
        self._arrays = arrays
        self._streams: list[dict[_Key, list[Json]]] = [{} for _ in wiring.sources]
        self._items: set[tuple[int, int]] = set()
        # By stream, the transactions that ended there as failed.
        self._failed: list[set[_Key]] = [set() for _ in wiring.sources]
        self._error: BaseException | None = None
        self._closed = threading.Event()

    def command_for(self, node: str) -> None:
        return None

    def close(self, has_stream_ended: bool) -> None:
        self._closed.set()

    def write(self, messages: Sequence[Tapped]) -> None:
        try:
            for message in messages if self._error is None else ():
                if message.value is not SKIP:
                    self._note(message)
                if message.has_failed:
                    trans_id, *_, stream_id, _, _ = message.meta
                    self._failed[message.stream].add((trans_id, stream_id))
        except Exception as error:
            # `content` raises it. A run would go on without the messages, but a test must not.
            self._error = error

    def _snapshot(self, message: Tapped) -> Any:
        if message.problem is not None:
            return opaque("unknown", message.problem)
        if message.stream >= self._input_count:
            return take_snapshot(message.value, self._arrays)
        # The user keeps the inputs, so a digest that recognises them is enough.
        return (
            f"{describe_value(message.value)} with the digest {digest(take_snapshot(message.value, {}))[:16]}"
        )

    def _note(self, message: Tapped) -> None:
        trans_id, *_, flags, stream_id, label, _ = metadata.unpack(message.meta)
        marks = {name: int(mark) for name, mark in (("label", label), ("flags", flags)) if mark}
        entry = {**marks, "value": self._snapshot(message)}
        self._streams[message.stream].setdefault((trans_id, stream_id), []).append(entry)
        if message.is_item:
            self._items.add((message.stream, trans_id))

    def _above(self, node: str | None) -> set[int]:
        """The streams that every call of the node waits for."""
        above: dict[int, set[int]] = {}
        needs = []
        for step in self._wiring.steps:
            needed = {each for stream in step.streams for each in (stream, *above.get(stream, ()))}
            above |= dict.fromkeys(step.outputs, needed)
            needs += [needed] if step.node.name == node else []
        return set.intersection(*needs) if needs else set()

    def _beside(self, node: str | None) -> set[int]:
        """The streams that may carry a transaction that the node has too: those with an origin in common."""
        # The graph's inputs are one origin, and calls without streams go with them or with the first source.
        steps, own = self._wiring.steps, set()
        sources = (at for at, each in enumerate(steps) if each.kind == "source")
        first = -1 if self._input_count else next(sources, -1)
        origins = [{-1}] * self._input_count
        for index, step in enumerate(steps):
            inherited = {each for stream in step.streams for each in origins[stream]} or {first}
            found = {index} if step.kind in ("source", "queue") else inherited
            origins += [found] * len(step.outputs)
            own |= found if step.node.name == node else set()
        return {stream for stream in range(self._input_count, len(origins)) if origins[stream] & own}

    def _unsettled(self, failures: Sequence[DflowError]) -> set[tuple[int, int, int | str | None]]:
        """How far a failed transaction gets beside and below its failure is a matter of timing.

        Each is a stream, a trans_id and a stream_id; the last is None where the node has no output to tell it.
        """
        unsettled: set[tuple[int, int, int | str | None]] = set()
        for node in {error.node for error in failures}:
            above, beside = self._above(node), self._beside(node)
            outputs = [each for step in self._wiring.steps if step.node.name == node for each in step.outputs]
            keys = {key for stream in outputs for key in self._failed[stream]}
            for trans_id in {
                each.trans_id for each in failures if each.node == node and each.trans_id is not None
            }:
                stream_ids: list[int | str | None] = [key[1] for key in keys if key[0] == trans_id]
                unsettled |= {
                    (stream, trans_id, stream_id)
                    for stream in beside
                    if stream not in above or (stream, trans_id) in self._items
                    for stream_id in stream_ids or [None]
                }
        return unsettled

    def _ids_without_skips(self) -> list[dict[_Key, int]]:
        """By stream, the id that each transaction of a Python source would have if `yield df.SKIP` used up none."""
        ids: list[dict[_Key, int]] = [{} for _ in range(self._input_count)]
        for step in self._wiring.steps:
            found = {key: new for stream in step.streams for key, new in ids[stream].items()}
            if step.kind == "source" and step.proc.is_generator:
                keys = {key for each in step.outputs for key in (*self._streams[each], *self._failed[each])}
                found = {key: new for new, key in enumerate(sorted(keys, key=_rank), 1)}
            ids += [found] * len(step.outputs)
        return ids

    def content(self, failures: Sequence[DflowError], counts_skips: bool = True) -> Json:
        """The content of the golden. It waits for the run to close.

        Without `counts_skips`, transactions have the ids that goldens of format 1 gave them.
        """
        self._closed.wait()
        if self._error is not None:
            raise self._error
        unsettled = self._unsettled(failures)
        ids = [{} for _ in self._streams] if counts_skips else self._ids_without_skips()
        # By node, since a failure does not tell its stream_id.
        failed_ids = {
            step.node.name: {
                key[0]: new
                for stream in (*step.streams, *step.outputs)
                for key, new in ids[stream].items()
                if not step.outputs or key in self._failed[step.outputs[0]]
            }
            for step in self._wiring.steps
        }

        def stream_of(stream: int) -> Json:
            transactions = [
                {
                    "id": ids[stream].get(key, key[0]),
                    **({"stream_id": key[1]} if key[1] != 0 else {}),
                    "messages": messages,
                }
                for key, messages in sorted(self._streams[stream].items(), key=lambda pair: _rank(pair[0]))
                if unsettled.isdisjoint([(stream, *key), (stream, key[0], None)])
            ]
            return {"name": self._wiring.sources[stream].label, "transactions": transactions}

        nodes: dict[str, Json] = {}
        for step in self._wiring.steps:
            node = nodes.setdefault(step.node.name, {"name": step.node.name, "outputs": [], "failures": []})
            node["outputs"] += map(stream_of, step.outputs)
        for error in sorted(failures, key=lambda error: error.trans_id or 0):
            # The error's message is left out, since it may hold a path or an address.
            cause = " ".join(filter(None, (error.code, error.report.get("exception"))))
            trans_id = failed_ids[str(error.node)].get(error.trans_id or 0, error.trans_id)
            nodes[str(error.node)]["failures"].append({"id": trans_id, "error": cause})
        return {"inputs": list(map(stream_of, range(self._input_count))), "nodes": list(nodes.values())}


class Finding(NamedTuple):
    """The first difference of an input or a node."""

    subject: str
    text: str
    # Set if the text is about a failure.
    failed_id: int | None = None


def _by_key(stream: Json) -> dict[_Key, list[Json]]:
    return {(each["id"], each.get("stream_id", 0)): each["messages"] for each in stream["transactions"]}


def _failures(node: Json) -> dict[int, str]:
    return {each["id"]: each["error"] for each in node["failures"]}


def _first(
    comparer: Comparer, expected: Json, received: Json, failed: set[int]
) -> tuple[_Key, Difference] | None:
    old, new = _by_key(expected), _by_key(received)
    for key in sorted({*old, *new}, key=_rank):
        # A failure that is new or gone is reported at the node that failed, and not again at each node below it.
        is_excused = key[0] in failed and not (key in old and key in new)
        if not is_excused and (difference := comparer.messages(old.get(key, []), new.get(key, []))):
            return key, difference
    return None


def _transaction(key: _Key) -> str:
    return f"transaction {key[0]}{f' of stream {key[1]!r}' if key[1] != 0 else ''}"


def _node_finding(comparer: Comparer, expected: Json, received: Json, failed: set[int]) -> Finding | None:
    name = received["name"]
    old, new = ([each["name"] for each in side["outputs"]] for side in (expected, received))
    if old != new:
        outputs = Difference("its outputs", ", ".join(old) or "none", ", ".join(new) or "none")
        return Finding(name, f"{name} differs in {outputs}")
    found: list[tuple[_Key, Finding]] = []
    before, now = _failures(expected), _failures(received)
    for trans_id in (each for each in {*before, *now} if before.get(each) != now.get(each)):
        failing = "fails otherwise" if trans_id in before else "now fails"
        change = failing if trans_id in now else "no longer fails"
        sides = Difference("", before.get(trans_id, "no failure"), now.get(trans_id, "no failure"))
        found.append(
            ((trans_id, 0), Finding(name, f"{name} {change} in transaction {trans_id}{sides}", trans_id))
        )
    for label, *streams in zip(new, expected["outputs"], received["outputs"], strict=True):
        if first := _first(comparer, streams[0], streams[1], failed):
            found.append(
                (first[0], Finding(name, f"{label} differs in {_transaction(first[0])}, at {first[1]}"))
            )
    return min(found, key=lambda pair: _rank(pair[0]))[1] if found else None


def findings(comparer: Comparer, expected: Json, received: Json) -> Iterator[Finding]:
    """The first difference of each input and each node, in the order of the graph."""
    old, new = ([each["name"] for each in side["inputs"]] for side in (expected, received))
    if len(old) != len(new):
        yield Finding(
            "the inputs", str(Difference("the graph has other inputs", ", ".join(old), ", ".join(new)))
        )
    for name, before, now in zip(new, expected["inputs"], received["inputs"], strict=False):
        if first := _first(comparer, before, now, set()):
            text = f"the input {name} is not the recorded one in {_transaction(first[0])}, at {first[1]}"
            yield Finding(f"the input {name}", text)
    old_nodes, new_nodes = ({node["name"]: node for node in side["nodes"]} for side in (expected, received))
    old_failures, new_failures = (
        {(name, trans_id) for name, node in nodes.items() for trans_id in _failures(node)}
        for nodes in (old_nodes, new_nodes)
    )
    failed = {trans_id for _, trans_id in old_failures ^ new_failures}
    for name, node in new_nodes.items():
        if name not in old_nodes:
            yield Finding(name, f"{name} is a new node, which the goldens do not have")
        elif finding := _node_finding(comparer, old_nodes[name], node, failed):
            yield finding
    for name in old_nodes:
        if name not in new_nodes:
            yield Finding(name, f"{name} is in the goldens, and no longer in the graph")
