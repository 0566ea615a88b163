"""Runs one node on what a dump recorded, and judges what it gives."""

import collections
import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dflowc._api.graphs import Graph, recording_of
from dflowc._run.reporter import ends_the_run
from dflowc._run.run import Run, is_answering
from dflowc._testing import turns
from dflowc._testing.bench import Bench, meta_of
from dflowc._testing.comparing import Comparer
from dflowc._testing.dumps import Call, Dump, Message
from dflowc._testing.snapshots import find, take_snapshot
from dflowc._testing.turns import Part, Turn
from dflowc._udf.cpp import CppCode
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import LiveCall
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Sample


class Outcome(enum.StrEnum):
    EQUAL = "equal"
    DIFFERENT = "different"
    FAILED = "failed"
    UNCOMPARED = "not compared"
    UNCALLED = "not called"


class Verdict(NamedTuple):
    trans_id: int | None
    outcome: Outcome
    text: str = ""
    # Which call, if the node has several.
    label: str = ""
    error: DflowError | None = None
    # What the node gave, if there is no record to compare it with.
    values: Sequence[Any] = ()


def _refuse(node: str, problem: str, hint: str) -> DflowError:
    return DflowError("misconfig.graph_shape", f"{node} cannot be replayed: {problem}", node=node, hint=hint)


def recorded_calls(dump: Dump, node: str) -> list[Call]:
    calls = [call for call in dump.calls if call.node == node]
    if calls[0].kind in ("merge", "select"):
        raise _refuse(node, f"a {calls[0].kind} only passes messages on", "replay a node above or below it")
    if not all(call.inputs for call in calls):
        problem = "it is a source, or has a call without streams, so no input of it is recorded"
        raise _refuse(node, problem, "replay a node below it, which gets what it gave")
    return calls


def _live_calls(graph: Graph, calls: Sequence[Call]) -> list[LiveCall]:
    recording, node = recording_of(graph), calls[0].node
    if recording.issues:
        raise recording.issues[0]
    live = [call for call in recording.recorder.calls if call.node.name == node]
    if not live:
        hint = f"its nodes are {', '.join(recording.recorder.nodes)}; --graph chooses another graph"
        raise _refuse(node, f"{graph.name} has no such node", hint)
    now = [
        (sum(each.stream is not None for each in call.call.arguments), len(call.proc.outputs))
        for call in live
    ]
    if now != [(len(call.inputs), len(call.outputs)) for call in calls]:
        raise _refuse(
            node, "its calls, inputs or outputs are not those that were recorded", "record another dump"
        )
    return live


def _joins_nested_items(graph: Graph, calls: Sequence[Call]) -> bool:
    """Whether one of the calls joins items with items that a generator made of them, or of their own."""
    recording = recording_of(graph)
    # By stream, the generators that its items have come through, the outermost first.
    lineages: list[tuple[int, ...]] = [()] * len(recording.inputs)
    for index, call in enumerate(recording.recorder.calls):
        inputs = {lineages[each.stream] for each in call.call.arguments if each.stream is not None}
        nested = inputs - {()}
        if call.node.name == calls[0].node and len({each[0] for each in nested}) < len(nested):
            return True
        lineage = max(inputs, key=len, default=())
        if call.proc.takes_queues or call.node.code.name == "gather":
            lineage = ()
        elif call.proc.is_generator and inputs:
            lineage += (index,)
        lineages += [lineage] * len(call.proc.outputs)
    return False


def _message_lists(dump: Dump, graph: Graph) -> set[int]:
    """The streams whose sender makes lists of messages."""
    low_level = {
        call.node.name
        for call in recording_of(graph).recorder.calls
        if call.proc.is_low_level or isinstance(call.node.code, CppCode)
    }
    senders = (call for call in dump.calls if call.kind == "gather" or call.node in low_level)
    return {stream for call in senders for stream in call.outputs}


class Replay:
    def __init__(self, dump: Dump, graph: Graph, calls: Sequence[Call], rtol: float, atol: float) -> None:
        self._dump = dump
        self._calls = calls
        self._tolerances = (rtol, atol)
        self._outputs = [stream for call in calls for stream in call.outputs]
        self._streams = dump.read({stream for call in calls for stream in (*call.inputs, *call.outputs)})
        live = _live_calls(graph, calls)
        self.node = live[0].node
        # Before labels counted skips, a join paired such items by their labels too, as a replay does.
        if dump.has_current_labels and calls[0].kind == "plain" and _joins_nested_items(graph, calls):
            problem = (
                "it joins items with those made of them, and a dump does not say which item each came from"
            )
            raise _refuse(self.node.name, problem, "replay a node above or below it")
        code = self.node.code
        self._keeps_state = isinstance(code, CppCode) or (isinstance(code, PythonCode) and code.is_class)
        self._bench = Bench(dump, calls, live, _message_lists(dump, graph))

    def caveats(self) -> Iterator[str]:
        """The ways in which the replay differs from the recorded run, and that may change a result."""
        options = self.node.options
        keeps_streams_apart = options.get("per") or options.get("balance") == "stream"
        if self._keeps_state and (options.get("replicas") or 1) > 1 and not keeps_streams_apart:
            yield f"one object now gets the calls that {options['replicas']} replicas shared"
        if self._keeps_state and turns.are_interleaved(self._streams[each] for each in self._outputs):
            yield "the items of different transactions took turns, and now each transaction's come together"
        if options.get("batch"):
            yield "each transaction now makes its own batches"
        if options.get("align"):
            yield "no input is late now, so df.Align gives up on none"

    def verdicts(self, is_chosen: Callable[[int], bool]) -> Iterator[Verdict]:
        all_turns = turns.turns_of(self._calls, self._streams)
        with self._bench.start() as run:
            if is_answering(run):
                yield from self._one_by_one(run, turns.in_order_of_calls(all_turns), is_chosen)
            else:
                verdicts = self._as_a_stream(run, all_turns)
                yield from (each for each in verdicts if each.error or is_chosen(each.trans_id or 0))

    def _one_by_one(
        self, run: Run, ordered: list[Turn], is_chosen: Callable[[int], bool]
    ) -> Iterator[Verdict]:
        last = max((at for at, turn in enumerate(ordered) if is_chosen(turn.lead.trans_id)), default=-1)
        for turn in ordered[: last + 1]:
            is_shown = is_chosen(turn.lead.trans_id)
            if not is_shown and not self._keeps_state:
                continue
            verdict = self._take_turn(run, turn)
            is_fatal = verdict.error is not None and ends_the_run(verdict.error)
            if is_shown or is_fatal:
                yield verdict._replace(label=self._calls[turn.call].label if len(self._calls) > 1 else "")
            if is_fatal:
                return

    def _why_uncalled(self, turn: Turn) -> str | None:
        call = self._calls[turn.call]
        # In a join across ordering domains, an input may never get a given transaction.
        may_lack = not turns.is_in_one_order(call, self._streams) and (
            any(turn.outputs) or (not call.outputs and self._dump.has_stream_ended)
        )
        for stream, part in zip(call.inputs, turn.inputs, strict=True):
            is_of_use = call.kind != "gather" and any(message.has_value for message in part)
            if turns.has_failed(part) and not is_of_use:
                return f"it had failed or been given up by {self._dump.labels[stream]}"
            if not turns.has_ended(part) and not is_of_use and not may_lack:
                return f"its input from {self._dump.labels[stream]} had not come when the dump ended"
        return None

    def _take_turn(self, run: Run, turn: Turn) -> Verdict:
        trans_id, call = turn.lead.trans_id, self._calls[turn.call]
        if why := self._why_uncalled(turn):
            return Verdict(trans_id, Outcome.UNCALLED, why)
        had_failed = any(map(turns.has_failed, turn.outputs))
        try:
            feed = self._bench.feed_of(turn)
        except DflowError as error:
            return Verdict(trans_id, Outcome.FAILED, "its input cannot be had", error=error)
        try:
            samples = list(run.stream(feed, **meta_of(turn)))
        except DflowError as error:
            return Verdict(
                trans_id, Outcome.FAILED, "as in the recorded run" if had_failed else "", error=error
            )
        gap = None
        if not call.outputs:
            gap = "it has no output"
        elif had_failed:
            gap = "it does not fail now; the recorded run failed or gave up here"
        elif not all(map(turns.has_ended, turn.outputs)):
            gap = "its result was not recorded"
        return self._judge(trans_id, dict(zip(call.outputs, turn.outputs, strict=True)), samples, gap)

    def _judge(
        self, trans_id: int, recorded: dict[int, Part], samples: list[Sample], gap: str | None
    ) -> Verdict:
        """Compares results with the record. `gap` says why the record may end early; only what it has then counts."""
        arrays: dict[str, bytes] = {}
        comparer = Comparer(*self._tolerances, arrays, arrays, self._dump.has_current_labels)

        def entry(message: Message | Sample, value: Any) -> dict[str, Any]:
            return {"label": message.data_label, "value": take_snapshot(value, arrays)}

        unknown = None
        for stream, part in recorded.items():
            try:
                expected = [entry(each, self._dump.value(each)) for each in part if each.has_value]
            except DflowError as error:
                unknown = error.report["message"]
                continue
            received = [
                entry(each, each.value) for each in samples if self._outputs[int(each.output)] == stream
            ]
            if difference := comparer.messages(expected, received[: len(expected)] if gap else received):
                return Verdict(trans_id, Outcome.DIFFERENT, f"{self._dump.labels[stream]}, at {difference}")
            unknown = next(find(expected, "opaque"), unknown)
        if why := gap or unknown:
            return Verdict(trans_id, Outcome.UNCOMPARED, why, values=[sample.value for sample in samples])
        return Verdict(trans_id, Outcome.EQUAL)

    def _push_all(self, run: Run, all_turns: list[Turn], failures: list[Verdict]) -> None:
        if self._calls[0].kind == "window":
            all_turns = [*all_turns, *turns.timed_flushes(self._calls[0], self._streams)]
        try:
            for turn in sorted(all_turns, key=lambda turn: turn.arrived):
                try:
                    run.push(self._bench.feed_of(turn), **meta_of(turn))
                except DflowError as error:
                    if ends_the_run(error):
                        return
                    failures.append(Verdict(turn.lead.trans_id, Outcome.FAILED, error=error))
        finally:
            run.close_input()

    def _pull_all(self, run: Run, failures: list[Verdict]) -> Iterator[Sample]:
        while True:
            try:
                if (sample := run.pull()) is None:
                    return run.wait()
                yield sample
            except DflowError as error:
                failures.append(Verdict(error.trans_id, Outcome.FAILED, error=error))
                if ends_the_run(error):
                    return None

    def _as_a_stream(self, run: Run, all_turns: list[Turn]) -> Iterator[Verdict]:
        """Replays a window or a Queue function, which does not answer each input. Results are matched by their ids."""
        failures: list[Verdict] = []
        feeder = threading.Thread(target=self._push_all, args=(run, all_turns, failures), daemon=True)
        feeder.start()
        received: dict[tuple[int, int | str], list[Sample]] = collections.defaultdict(list)
        for sample in self._pull_all(run, failures):
            received[sample.trans_id, sample.stream_id].append(sample)
        feeder.join()
        recorded: dict[tuple[int, int | str], dict[int, Part]] = collections.defaultdict(
            lambda: {stream: [] for stream in self._outputs}
        )
        for stream in self._outputs:
            for message in (each for each in self._streams[stream] if each.has_value):
                recorded[message.trans_id, message.stream_id][stream].append(message)
        has_died = any(each.error and ends_the_run(each.error) for each in failures)
        # A run that was stopped had yet to give what follows its last recorded result.
        keys = list(received)
        last = max((at for at, key in enumerate(keys) if key in recorded), default=0)
        late = set() if self._dump.has_stream_ended else set(keys[last:])
        for key in dict.fromkeys([*received, *(() if has_died else recorded)]):
            is_longer = len(received[key]) > sum(map(len, recorded[key].values()))
            gap = "its result was not recorded" if key in late and is_longer else None
            yield self._judge(key[0], recorded[key], received[key], gap)
        yield from failures
        if all_turns and not (received or recorded or failures):
            yield Verdict(
                None, Outcome.UNCOMPARED, "it read its input and gave nothing, as in the recorded run"
            )
