"""Handles a run's events on a Python thread: futures' results, log lines, stalls and failures that no caller got."""

import itertools
import threading
from typing import Any

from dflowc._base.background import BackgroundThread
from dflowc._binding.failure import Failure
from dflowc._binding.native import bridge
from dflowc._run.failures import UnseenFailures
from dflowc._run.loops import EventLoops
from dflowc._run.reporter import Reporter
from dflowc._udf.context import log
from dflowc.compiler.errors import DflowError


class EventDispatcher(BackgroundThread):
    def __init__(self, port: bridge.Port, reporter: Reporter, unseen: UnseenFailures) -> None:
        super().__init__("dispatcher", "a future's callback")
        self.unseen = unseen
        self._port = port
        self._reporter = reporter
        self.loops = EventLoops(port, self.check_thread)
        self._tokens = itertools.count()
        self._barriers: dict[int, threading.Event] = {}

    def check_thread(self) -> None:
        """Raises on a thread that would wait for ever for a future of this run."""
        if self._reporter.machine.is_own_thread():
            raise self._reporter.error("runtime.deadlock", None, None)
        if self.is_current:
            raise DflowError(
                "runtime.deadlock", "a future's callback waits for another future of the same run"
            )

    def catch_up(self) -> None:
        """Returns when every event so far has been dealt with."""
        if self.is_current:
            return
        token = next(self._tokens)
        reached = self._barriers[token] = threading.Event()
        if self._reporter.machine.post_barrier(token):
            reached.wait()
        del self._barriers[token]

    def collect_unread_failures(self) -> None:
        """Collects the failures of pushed transactions that nobody pulled. Called once nobody will pull any more."""
        while (failure := self._port.take_unread_failure()) is not None:
            self._add_unseen(failure)

    def _add_unseen(self, raw: tuple[Any, ...]) -> None:
        failure = Failure._make(raw)
        error = self._reporter.from_failure(failure)
        if failure.is_excused:
            log.error("%s", error)
        else:
            self.unseen.add(error, is_logged=failure.was_noticed, sequence=failure.sequence)

    def _serve(self) -> None:
        while (event := self._port.next_event()) is not None:
            try:
                self._deliver(*event)
            except BaseException:
                # An exception in a log handler must not leave every later future unanswered.
                log.exception("an event of the run could not be handled")
            del event
        self.loops.close()

    def _deliver(self, kind: str, details: Any) -> None:
        match kind:
            case "completions":
                # When memory is short, results must not stay in it for as long as their loop is busy.
                self.loops.deliver(for_loops=details)
            case "barrier":
                self.loops.deliver(for_loops=True)
                self._barriers[details].set()
            case "stall":
                self._reporter.explainer.log_stall()
            case "unseen":
                self._add_unseen(details)
            case "notice":
                log.error("%s", self._reporter.from_failure(details))
            case "retry":
                # The hint is left out, since it is about a failed transaction, and this one may still succeed.
                report = self._reporter.from_failure(details).report
                why = f"{report['message']}\n{report['detail']}".rstrip()
                log.warning("a batch failed, so its members are tried again alone: %s", why)
            case "log":
                node, level, text = details
                names = self._reporter.machine.node_names
                logger = log.getChild(names[node]) if node < len(names) else log
                logger.log(level, "%s", text.decode(errors="replace"))
