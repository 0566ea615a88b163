"""The state machine that ends a run, whatever asks for it.

    OPEN -> DRAINING -> CLOSING -> DELIVERING -> CLOSED

`finish()` goes through every state, and waits as long as each takes. `cancel()`, `stop()` and a termination signal skip
or cut short DRAINING, and set a deadline for CLOSING. Each request can only hurry the end, so they may come in any order.

One thread of the run's own takes the steps. Whoever asks, be it a `with` block, a UDF, a finaliser or the program's exit,
only leaves a request and may then wait. So no step is taken twice, or left half done by an exception in the caller.
"""

import contextlib
import enum
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from dflowc._base.background import BackgroundThread
from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._binding.plan import Plan
from dflowc._remote.pool import ExecutorPool
from dflowc._run import open_runs
from dflowc._run.dispatcher import EventDispatcher
from dflowc._run.hung_threads import HungThreads
from dflowc._run.loops import outlast_cancellation
from dflowc._run.replacing import Replacer
from dflowc._run.reporter import Reporter
from dflowc._udf.context import log

# How long a cancelled run waits for a call to return, for each close(), and for an executor to exit.
GRACE_SECONDS = 5.0
# A wait without a deadline logs what it is waiting for after this long.
WARNING_SECONDS = 5.0
# How long a node gets to end after it has been interrupted or killed.
_LAST_SECONDS = 1.0
_SLICE_SECONDS = 0.05
# How often an open run looks for a termination signal, whose handler cannot wake a Python thread.
_IDLE_SECONDS = 0.2


class State(enum.IntEnum):
    OPEN = enum.auto()
    # The input is closed, and admitted work is finishing.
    DRAINING = enum.auto()
    # Nothing is admitted or called any more, and the nodes and executors are closing.
    CLOSING = enum.auto()
    # The remaining events go to futures, the log, the dump and the trace.
    DELIVERING = enum.auto()
    CLOSED = enum.auto()


class Ending:
    """Owns all that a run must end. It does not refer to the `df.Run`, which can therefore become unreachable."""

    def __init__(self, plan: Plan, machine: Machine, pool: ExecutorPool, reporter: Reporter) -> None:
        self.graph = plan.name
        self._sources = {plan.nodes[call.node].name for call in plan.calls if call.kind == "source"}
        self._holds_data = any(call.kind in ("window", "queue") for call in plan.calls)
        self.spans_hosts = pool.spans_hosts
        self.state = State.OPEN
        # `Run.__init__` sets these one by one, so a failed start may leave some unset.
        self.port: bridge.Port | None = None
        self.dispatcher: EventDispatcher | None = None
        self.writers: list[BackgroundThread] = []
        # The replacer refers to the UDFs, so it is dropped when the nodes have closed.
        self.replacer: Replacer | None = None
        # The tickets of unfinished `run.stream()` calls.
        self.streams: set[bridge.Ticket] = set()
        self.has_cancelled_streams = False
        self.was_requested = False
        # True when no caller is left to receive failures: the `Run` is unreachable, or the program is exiting.
        self.is_orphaned = False
        self._machine = machine
        self._pool = pool
        self._reporter = reporter
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_cancelled = self._is_stopped = self._has_interrupted = False
        self._deadline = math.inf
        # While CLOSING: how many close() calls have begun, when the latest began, and when one was last seen running.
        self._closes_begun = 0
        self._close_began = self._close_seen = 0.0
        # Plain locks, because a KeyboardInterrupt or a signal handler can leave an Event's inner lock held.
        self._reached = {State.DELIVERING: threading.Lock(), State.CLOSED: threading.Lock()}
        for lock in self._reached.values():
            lock.acquire()
        self._turn = threading.Lock()
        self._closed: Future[None] = Future()

    def start(self) -> None:
        threading.Thread(target=self._serve, name="dflowc-ending", daemon=True).start()

    def undo_start(self, error: BaseException) -> None:
        """Ends a run whose start raised `error`, perhaps before `start()`."""
        self.cancel(error)
        self._serve()
        self.wait()

    def finish(self) -> None:
        """Sources stop, admitted work finishes, and each close() takes as long as it needs. Safe in a finaliser."""
        self._wake()

    def cancel(self, cause: BaseException | None = None) -> None:
        """Work is given up, and each close() gets the grace period. Ctrl-C is passed on to the calls under way."""
        if (
            isinstance(cause, KeyboardInterrupt)
            and self._machine.is_started
            and self.state < State.DELIVERING
        ):
            self._reporter.interrupted(cause)
            self._interrupt_calls()
        self._is_cancelled = True
        self._halt()

    def stop(self, timeout: float | None) -> None:
        """Work is given up, and all nodes together have `timeout` to close."""
        if timeout is not None:
            self._deadline = min(self._deadline, time.monotonic() + timeout)
        self._halt()

    def add_stream(self, ticket: bridge.Ticket) -> None:
        self.streams.add(ticket)
        # Another thread may have ended the run since the ticket was submitted.
        if self.has_cancelled_streams:
            ticket.cancel(False)

    def wait(self) -> None:
        """Waits until the run is closed. An exception, such as Ctrl-C, cancels it; a second Ctrl-C stops it at once."""
        if self._machine.is_started and self._machine.is_own_thread():
            return
        # A future's callback cannot wait for the callbacks after it.
        goal = State.DELIVERING if self.dispatcher and self.dispatcher.is_current else State.CLOSED
        raised: BaseException | None = None
        start = time.monotonic()
        while self.state < goal:
            try:
                if self._reached[goal].acquire(timeout=_SLICE_SECONDS):
                    self._reached[goal].release()
                elif self.state == State.DRAINING:
                    self._reporter.still_waiting(time.monotonic() - start)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and self._is_cancelled:
                    self.stop(0)
                self.cancel(error)
                raised = raised or error
        if raised is not None:
            raise raised

    async def wait_in_loop(self) -> None:
        """Waits until the run is closed, unless this thread is one of the run's. Cancelling the task cancels the run."""
        if not self._machine.is_own_thread() and not (self.dispatcher and self.dispatcher.is_current):
            await outlast_cancellation(self._closed, self.cancel)

    def _halt(self) -> None:
        self._is_stopped = True
        if self._machine.is_started:
            self._machine.stop()
        self._wake()

    def _wake(self) -> None:
        self.was_requested = True
        self._requests.put(None)

    def _interrupt_calls(self) -> None:
        if self.port is not None and self.dispatcher is not None:
            self._has_interrupted = self.dispatcher.unseen.is_interrupted = True
            self.port.interrupt_udfs()
            # Python 3.12 starts no thread at exit. The executors' calls then return by themselves, or are killed.
            with contextlib.suppress(RuntimeError):
                self._pool.interrupt()

    def _enter(self, state: State) -> None:
        self.state = state
        if state in self._reached:
            self._reached[state].release()
        if state == State.CLOSED:
            self._closed.set_result(None)

    def _serve(self) -> None:
        if not self._turn.acquire(blocking=False):
            return
        # Each later step is taken even if an earlier one raises.
        with contextlib.ExitStack() as later:
            later.callback(self._enter, State.CLOSED)
            later.callback(open_runs.remove, self)
            later.callback(self._deliver)
            later.callback(self._pool.close_files)
            if self._machine.is_started:
                later.callback(self._close)
                self._await_request()
                self._drain()

    def _heed_signal(self) -> None:
        if bridge.poll_termination() and not self._is_cancelled:
            self.cancel()

    def _await_request(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._requests.get(timeout=_IDLE_SECONDS)
            self._heed_signal()

    def _drain(self) -> None:
        if not self._is_stopped and (port := self.port) is not None:
            self._enter(State.DRAINING)
            self._machine.close_input()
            self._cancel_streams()
            # A run that is cancelled or fails meanwhile has nothing left to wait for.
            start, hung = time.monotonic(), HungThreads(self._machine, self._sources)
            has_drained = self._await(
                port.await_wanted,
                lambda: (start if self._waits_in_vain() else hung.stuck_since()) + GRACE_SECONDS,
                lambda: f"{self._busy()} to finish",
            )
            if not has_drained and hung.nodes:
                stats = self._machine.run_stats()
                log.warning(
                    "%s ends without %d transaction(s) that wait for %s, which has outlived its call_timeout",
                    self.graph,
                    stats.pushed - stats.finished - stats.failed - stats.dropped,
                    ", ".join(hung.nodes),
                )
            elif not has_drained:
                log.warning("%s ends without the next item of %s, which is blocked", self.graph, self._busy())

    def _cancel_streams(self) -> None:
        """Cancels each unfinished `run.stream()`, since it may be endless, and its reader may be gone."""
        self.has_cancelled_streams = True
        for ticket in self.streams.copy():
            ticket.cancel(False)

    def _waits_in_vain(self) -> bool:
        """Whether the run waits only for sources that are blocked on their next item."""
        if self._holds_data:
            return False
        busy, stats = set(self._machine.busy_nodes()), self._machine.run_stats()
        return (
            bool(busy)
            and busy <= self._sources
            and stats.pushed == stats.finished + stats.failed + stats.dropped
        )

    def _close(self) -> None:
        self._enter(State.CLOSING)
        self._machine.stop()
        try:
            if not self._await_nodes():
                self._machine.abandon()
        finally:
            is_patient = self._is_stopped and not self._is_cancelled and self._deadline == math.inf
            left = min(max(self._deadline - time.monotonic(), 0), GRACE_SECONDS)
            self._pool.close(None if is_patient else left)
            self.replacer = None

    def _await_nodes(self) -> bool:
        """Waits for the nodes to close, then interrupts and kills those that are late. Says whether all have ended."""
        self._close_began = self._close_seen = time.monotonic()
        if self._await(self._machine.join, self._closing_deadline, lambda: f"{self._busy()} to close"):
            return True
        busy, fate, is_joined = self._busy(), "interrupted", False
        if time.monotonic() < self._deadline and not self._has_interrupted:
            # A call that loops in Python would keep its node's close() from ever running.
            self._interrupt_calls()
            is_joined = self._await(self._machine.join, lambda: self._closing_deadline(_LAST_SECONDS))
        if not is_joined:
            busy, is_joined = self._busy(), self._pool.kill() and self._machine.join(_LAST_SECONDS)
            fate = "killed" if is_joined else "left running"
        log.warning("%s did not return, and was %s when %s closed", busy, fate, self.graph)
        return is_joined

    def _closing_deadline(self, extra_for_calls: float = 0) -> float:
        """A node's close() begins once its last call has returned, so each has a grace period of its own."""
        stats, now = self._machine.run_stats(), time.monotonic()
        if stats.closes_begun > self._closes_begun:
            self._closes_begun, self._close_began = stats.closes_begun, now
        if self._is_cancelled:
            return min(self._deadline, self._close_began + GRACE_SECONDS + extra_for_calls)
        if self._is_stopped:
            return self._deadline
        if stats.closes_under_way or not self._machine.busy_nodes():
            self._close_seen = now
            return math.inf
        # Only calls of timed-out or cancelled transactions are left, and one of those may never return.
        return max(self._close_began + GRACE_SECONDS, self._close_seen + _LAST_SECONDS) + extra_for_calls

    def _deliver(self) -> None:
        self._enter(State.DELIVERING)
        if self.port is None or self.dispatcher is None:
            return
        start = time.monotonic()

        def deadline() -> float:
            limit = min(self._deadline, start + GRACE_SECONDS) if self._is_cancelled else self._deadline
            return max(limit, start + _LAST_SECONDS)

        for part in (self.dispatcher, *self.writers):
            if not self._await(part.join, deadline, part.describe):
                log.warning("%s closed without waiting for %s", self.graph, part.describe())
        self.dispatcher.collect_unread_failures()
        if not self._reporter.has_told_run_failure and (failure := self.port.failure()):
            self.dispatcher.unseen.add(self._reporter.from_failure(failure))
        if self.is_orphaned and self.dispatcher.unseen.take_first():
            bridge.fail_at_exit(1)

    def _busy(self) -> str:
        return ", ".join(self._machine.busy_nodes()) or "an Init or a destructor of another run"

    def _await(
        self,
        attempt: Callable[[float], bool],
        deadline: Callable[[], float],
        awaited: Callable[[], str] | None = None,
    ) -> bool:
        """Repeats `attempt` until it succeeds or the deadline, which may move, has passed. It is made at least once."""
        warn_at = time.monotonic() + WARNING_SECONDS
        while not attempt(_SLICE_SECONDS):
            self._heed_signal()
            now, limit = time.monotonic(), deadline()
            if now >= limit:
                return False
            if awaited and now >= warn_at and limit == math.inf:
                warn_at = math.inf
                log.warning(
                    "%s is ending, and still waits for %s; Ctrl-C stops the wait", self.graph, awaited()
                )
        return True
