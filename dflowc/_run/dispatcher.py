"""Handles a run's events on a Python thread: futures' results, log lines, stalls and failures that no caller got."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from dflowc._base.background import BackgroundThread
from dflowc._binding.failure import Failure
from dflowc._binding.native import bridge
from dflowc._run.failures import UnseenFailures
from dflowc._run.reporter import DROPS, Reporter
from dflowc._udf.context import log
from dflowc.compiler.errors import DflowError


class TransactionFuture(Future[Any]):
    """A future that cancels its transaction, and knows whether anyone has looked at its failure."""

    # Set by the submitter, and dropped on completion.
    ticket: bridge.Ticket | None = None

    def __init__(self, run: object, unseen: UnseenFailures, check_thread: Callable[[], None]) -> None:
        super().__init__()
        # Keeps the run reachable, since an unreachable run ends.
        self._run = run
        self._check_thread = check_thread
        self._unseen = unseen
        self._unread_error: DflowError | None = None

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and (ticket := self.ticket) is not None:
            ticket.cancel(False)
        return is_cancelled

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        error = super().exception(timeout)
        self._unread_error = None
        return error

    def result(self, timeout: float | None = None) -> Any:
        self._check_wait(timeout)
        try:
            return super().result(timeout)
        except DflowError:
            self._unread_error = None
            raise
        finally:
            # The error's traceback has this frame, and would make a cycle that keeps the inputs alive.
            del self

    def _check_wait(self, timeout: float | None) -> None:
        if self.ticket is not None and timeout != 0 and not self.done():
            self._check_thread()

    def __del__(self) -> None:
        if self._unread_error is not None:
            self._unseen.add(self._unread_error)

    def complete(self, ticket: bridge.Ticket) -> None:
        self.ticket = None
        if not self.set_running_or_notify_cancel():
            return
        try:
            result = ticket.result()
        except Exception as error:
            if isinstance(error, DflowError) and error.code not in DROPS:
                self._unread_error = error
            # Its traceback would keep this frame, and so this future, alive.
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)


def hurry(future: Future[Any]) -> None:
    """Says that the caller submits nothing more until this future is done, so that no batch waits for more."""
    if isinstance(future, TransactionFuture) and (ticket := future.ticket) is not None:
        ticket.hurry()


def _call_and_log(function: Callable[..., None], *arguments: Any) -> None:
    try:
        function(*arguments)
    except BaseException:
        # A callback's SystemExit must not leave every later future unanswered.
        log.exception("a callback of a future raised")


class EventDispatcher(BackgroundThread):
    def __init__(self, port: bridge.Port, reporter: Reporter, unseen: UnseenFailures) -> None:
        super().__init__("dispatcher", "a future's callback")
        self.unseen = unseen
        self._port = port
        self._reporter = reporter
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
            _call_and_log(self._deliver, *event)
            del event

    def _deliver(self, kind: str, details: Any) -> None:
        match kind:
            case "completions":
                completed = self._port.take_completed()[::-1]
                # Each future is dropped as soon as it is done, since that is what reports an unread failure.
                while completed:
                    _call_and_log(TransactionFuture.complete, *completed.pop())
            case "barrier":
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
