"""Turns the runtime's failures into DflowErrors. The bridge calls a Reporter's methods, and raises what they return."""

import re
import signal as signals
import sys
import threading
from collections.abc import Callable
from typing import Any

from dflowc._base.raised import describe
from dflowc._binding import timeouts
from dflowc._binding.failure import Failure
from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._observe import waits
from dflowc._observe.explainer import Explainer
from dflowc._remote.packing import unpack_exception
from dflowc._run.names import Names
from dflowc.compiler.build.load_hints import load_hint
from dflowc.compiler.errors import HINTS, DflowError

# After waiting this long, check whether the wait is a deadlock on the import lock.
_SUSPICIOUS_SECONDS = 0.2
_STEPS = {
    "call": "raised",
    "construct": "could not be constructed:",
    "close": "could not be closed:",
    "load": "could not be loaded in its executor:",
}
_VERBS = {
    "build.load": "cannot be loaded",
    "misconfig.version": "cannot be loaded",
    "runtime.init_failed": "could not be initialised",
    "runtime.timeout": "timed out",
    "runtime.state_lost": "lost its state",
    "runtime.suspended": "dropped the transaction",
    "runtime.dropped": "dropped the transaction",
}
# These codes are not failures. They are counted as drops, and raised only to the transaction's own caller.
DROPS = (
    "runtime.timeout",
    "runtime.closed",
    "runtime.suspended",
    "runtime.dropped",
    "runtime.cancelled",
    "runtime.overloaded",
)
_REPLAYED = ("runtime.udf_failed", "runtime.node_failed", "runtime.executor_died")
_MOST_CAUSES = 4
# How a native function says that an input does not meet its spec.
_REFUSED_INPUT = re.compile("expected  (?P<expected>.*)\nreceived  (?P<received>.*)")
_SOURCE_HINT = "the source has ended, so the rest of its data is lost"
_CALL_TIMEOUT_HINT = "the run goes on; if the call was only slow, raise the node's call_timeout"

# Gives the command that reproduces a failure of the named node.
Command = Callable[[str], str | None]


def _from_exception(
    code: str, node: str, trans_id: int | None, step: str, cause: BaseException | bytes
) -> DflowError:
    raised, exception = (
        unpack_exception(cause) if isinstance(cause, bytes) else (describe(step, cause), cause)
    )
    if raised.own_report is not None:
        report = dict(raised.own_report)
        message = report.pop("message")
        known = {key: report.pop(key) for key in ("code", "node", "trans_id", "detail", "hint")}
        # The error may come from another run that the UDF called, so these say nothing about this run.
        for key in ("ends_run", "ends_source", "failures"):
            report.pop(key, None)
        keeps_code = code == "runtime.udf_failed" and known["code"] not in DROPS
        # An error from one of dflowc's checks has no useful traceback.
        is_a_check = step == "bridge" or "expected" in report
        return DflowError(
            known["code"] if keeps_code or known["code"] == "runtime.deadlock" else code,
            message if message.startswith(node) else f"{node}: {message}",
            node=node,
            trans_id=trans_id,
            detail=known["detail"] if is_a_check else raised.traceback,
            hint=known["hint"],
            facts=report,
        )
    hint = None
    if raised.wrote_to_an_input:
        hint = "a UDF's input arrays are read-only, since other nodes may share them: change a copy, x = x.copy()"
    elif code == "runtime.node_failed":
        hint = "a Queue function has no one transaction to fail: catch inside it what should not end the run"
    elif step == "close":
        hint = "every transaction had finished by then"
    elif step == "load":
        hint = "an executor unpickles the UDF in a fresh interpreter, and must be able to import what it uses"
    error = DflowError(
        code,
        f"{node} {_STEPS.get(step, 'failed:')} {raised.summary}",
        node=node,
        trans_id=trans_id,
        detail=raised.traceback,
        hint=hint,
        facts={"exception": raised.type_name},
    )
    error.__cause__ = exception
    return error


def _from_death(node: str, trans_id: int | None, exit_reason: str, is_fatal: bool) -> DflowError:
    first_line, _, detail = exit_reason.partition("\n")
    hint = None if is_fatal else "only what it had begun has failed; the run goes on"
    if is_fatal and first_line.endswith("SIGKILL"):
        hint = "if nobody killed it, the system ran out of memory; restarts= says how often to start it again"
    signal = first_line.rpartition(" ")[2] if "killed by" in first_line else None
    message = f"{node} failed: {first_line}"
    return DflowError(
        "runtime.executor_died",
        message,
        node=node,
        trans_id=trans_id,
        detail=detail,
        hint=hint,
        facts={"signal": signal},
    )


def ends_the_run(error: DflowError) -> bool:
    return error.code == "runtime.closed" or error.report.get("ends_run", False)


class Reporter:
    def __init__(
        self, machine: Machine, names: Names, explainer: Explainer, command_for: Command | None
    ) -> None:
        self.machine = machine
        self.explainer = explainer
        self._command_for = command_for
        self.has_told_run_failure = False
        self._graph, self._inputs, self._outputs = names.graph, names.inputs, names.outputs

    def from_failure(self, raw: tuple[Any, ...]) -> DflowError:
        failure = Failure._make(raw)
        error = self._to_error(failure)
        if failure.is_fatal:
            self.has_told_run_failure = error.report["ends_run"] = True
        if failure.ends_source:
            error.report["ends_source"] = True
            if error.report["hint"] == HINTS["runtime.udf_failed"]:
                error.report["hint"] = _SOURCE_HINT
        error.report["explain"] = self.explainer.for_a_failure()
        if (
            self._command_for
            and error.node
            and error.code in _REPLAYED
            and (command := self._command_for(error.node))
        ):
            error.report["command"] = command
        return error

    def summary(self, raw: tuple[Any, ...]) -> str:
        """A failure in one line. Unlike `from_failure`, this does not count as telling a caller of it."""
        return str(self._to_error(Failure._make(raw)).report["message"])

    def _to_error(self, failure: Failure) -> DflowError:
        code, trans_id, text = failure.code, failure.trans_id, failure.message.decode(errors="replace")
        if failure.node is None:
            return DflowError(code, text, trans_id=trans_id)
        node = self.machine.node_names[failure.node]
        if failure.cause is not None:
            return _from_exception(code, node, trans_id, text, failure.cause)
        if code == "runtime.executor_died":
            return _from_death(node, trans_id, text, failure.is_fatal)
        first_line, _, detail = text.partition("\n")
        message = f"{node} {_VERBS.get(code, 'failed')}: {first_line}"
        lines = detail.splitlines()
        command, hint = (
            lines.pop().removeprefix(start) if lines and lines[-1].startswith(start) else None
            for start in ("reproduce: ", "hint: ")
        )
        if code == "build.load":
            hint = hint or load_hint(first_line)
        elif code == "runtime.timeout":
            hint = hint or (_SOURCE_HINT if failure.ends_source else _CALL_TIMEOUT_HINT)
        refused = _REFUSED_INPUT.match(detail) if code == "misconfig.type" else None
        return DflowError(
            code,
            message,
            node=node,
            trans_id=trans_id,
            detail="\n".join(lines),
            hint=hint,
            command=command,
            facts=refused and {**refused.groupdict(), "is_output": False},
        )

    def error(self, code: str, failure: tuple[Any, ...] | None, trans_id: int | None) -> DflowError:
        if failure is not None:
            return self.from_failure(failure)
        what = "the wait" if trans_id is None else f"transaction {trans_id}"
        match code:
            case "runtime.timeout":
                return self.timeout(what, trans_id)
            case "runtime.closed" if number := bridge.termination_signal():
                message = f"the run of {self._graph} is closed, since the program got {signals.Signals(number).name}"
            case "runtime.closed" if not self.machine.run_stats().is_stopping:
                message = f"the input of {self._graph} is closed"
            case "runtime.closed":
                message = f"the run of {self._graph} is closed"
            case "runtime.deadlock":
                message = f"a UDF of {self._graph} waits for its own run, which waits for that UDF"
            case "runtime.dropped":
                message = f"{'the transaction' if trans_id is None else what} was dropped for lack of room"
            case "runtime.cancelled":
                message = f"{'the transaction' if trans_id is None else what} was cancelled"
            case "runtime.overloaded":
                limit = self.machine.description.graph.max_waiting
                message = f"{self._graph} has no room for the transaction, and max_waiting={limit} lets no more calls wait"
            case "misconfig.graph_shape":
                return self._refusal()
            case _:
                message = "there is no memory for the transaction"
        return DflowError(code, message, trans_id=trans_id)

    def _refusal(self) -> DflowError:
        stats = self.machine.run_stats()
        if not self._inputs:
            message, hint = (
                f"{self._graph} has no input",
                "its sources feed it: read it with pull(), or iterate over the run",
            )
        elif stats.is_answering or stats.is_fed_alone:
            message = f"this run of {self._graph} is fed {'by input' if stats.is_fed_alone else 'whole'}"
            hint = "use either push(value, input=...) or whole transactions, and pull() for the results"
        else:
            message = f"{self._graph} has a source, a window or a Queue function, so a transaction has no one result"
            hint = "use push() and pull(), either with input= every time or never"
        return DflowError("misconfig.graph_shape", message, hint=hint)

    def timeout(self, what: str, trans_id: int | None = None) -> DflowError:
        snapshot = self.explainer.snapshot()
        causes = waits.find_causes(snapshot)
        reasons = [reason for cause in causes for reason in waits.briefly(snapshot, cause)][:_MOST_CAUSES]
        if not reasons:
            layout = snapshot.layout
            sources = [
                call.label
                for call, stats in zip(layout.calls, snapshot.calls, strict=True)
                if stats.call_age >= 0
            ]
            is_open = trans_id is None and not snapshot.run.is_input_closed
            idle = "no node is running" + (", and the input is still open" if is_open else "")
            reasons = [f"{name} is still running" for name in sources] or [idle]
        explanation = self.explainer.explain(snapshot, may_wait=False)
        return DflowError(
            "runtime.timeout",
            f"{what} timed out: {'; '.join(reasons)}",
            node=next(iter(self.machine.busy_nodes()), None),
            trans_id=trans_id,
            detail="\n".join(line for line in explanation.splitlines() if not line.startswith("  hint: ")),
            hint=next((cause.hint for cause in causes if cause.kind != "running"), None),
            facts={"explain": explanation},
        )

    def wrong_input_count(self, count: int) -> DflowError:
        signature = f"{self._graph}({', '.join(self._inputs)})"
        message = f"{signature} takes {len(self._inputs)} input(s), but was given {count}"
        return DflowError("misconfig.graph_shape", message, hint="pass one value for each input, by position")

    def several_results(self, output: int, trans_id: int) -> DflowError:
        return DflowError(
            "misconfig.graph_shape",
            f"output {self._outputs[output]!r} gave several messages for one transaction",
            trans_id=trans_id,
            hint="gather them with df.gather(), or read them with run.stream() or run.pull()",
        )

    def unread_stream_error(self, trans_id: int | None) -> DflowError:
        message = (
            f"the run of {self._graph} ended, and so cancelled a stream that had not been read to its end"
        )
        hint = "read it inside the `with` block; if another thread reads it, join that thread there"
        return DflowError("runtime.cancelled", message, trans_id=trans_id, hint=hint)

    def stream_clash_error(self, number: int) -> DflowError:
        message = f"this stream_id and another that has transactions in the run both have the number {number}"
        hint = "a str's number is its 64-bit hash, as GetStreamId() gives it; pass the str itself, or choose another id"
        return DflowError("misconfig.option", message, hint=hint)

    def unread_samples_error(self) -> DflowError:
        limit = self.machine.description.graph.memory_limit
        message = f"the push was refused: samples of {self._graph} that nobody has pulled fill memory_limit={limit:,}"
        hint = "pull results between pushes, or from another thread, or use run.map(); those that are there are kept"
        return DflowError("resource.memory", message, hint=hint)

    def bad_timeout(self, timeout: Any) -> DflowError:
        return timeouts.bad_timeout(timeout)

    def forked_error(self) -> DflowError:
        message = f"the run of {self._graph} belongs to the process that this one was forked from"
        return DflowError("runtime.closed", message)

    def interrupted(self, exception: BaseException) -> None:
        is_noted = any(note.startswith("dflowc:") for note in getattr(exception, "__notes__", ()))
        if not isinstance(exception, DflowError) and not is_noted and (busy := self.machine.busy_nodes()):
            exception.add_note(f"dflowc: interrupted while waiting for {', '.join(busy)}")

    def still_waiting(self, seconds: float) -> None:
        """Raises if a node waits for a module that the waiting thread is in the middle of importing."""
        if seconds < _SUSPICIOUS_SECONDS:
            return
        waiter = threading.get_ident()
        threads = self.machine.python_threads()
        # Not this thread's frame, which would be in a cycle with its caller's results.
        frames = {thread: frame for thread, frame in sys._current_frames().items() if thread in threads}
        for thread, frame in frames.items():
            if frame.f_code.co_qualname != "_ModuleLock.acquire":
                continue
            lock = frame.f_locals["self"]
            if lock.owner == waiter:
                raise DflowError(
                    "runtime.deadlock",
                    f"{threads[thread]} imports {lock.name}, and the import of {lock.name} waits for the run",
                    node=threads[thread],
                    hint=f"start the graph from a function, after {lock.name} has been imported",
                )
