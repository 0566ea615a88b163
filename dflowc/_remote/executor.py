"""The driver's side of one executor: a supervisor thread starts its process, reads its messages and restarts it."""

import abc
import contextlib
import queue
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from dflowc._base.background import BackgroundThread
from dflowc._binding.description import Description
from dflowc._binding.executors import ExecutorHandle
from dflowc._binding.machine import Machine
from dflowc._remote import control, output
from dflowc._remote.node_pickler import Pickled
from dflowc._remote.seeding import GeneratorReport

# How long to wait for the answer to a stack query. A UDF that holds the GIL in C prevents one.
_ANSWER_SECONDS = 0.5
_TIMED_OUT = "was killed, since a call in it outlived its call_timeout"


class Code(NamedTuple):
    """Nodes that were pickled together."""

    pickled: Pickled
    description: Description
    # Each node's number of replicas, by its index in the description.
    replicas: dict[int, int]


class Launch(NamedTuple):
    label: str
    replica: int
    environment: Mapping[str, str]
    cpus: tuple[int, ...]
    restarts: int
    handshake: control.Handshake
    # For a remote executor, whose host resolves the device number itself.
    device: tuple[str, int] | None
    resources: Mapping[str, float]


class Executor(BackgroundThread):
    def __init__(self, machine: Machine, launch: Launch, code: Code) -> None:
        super().__init__("executor", f"the executor of {launch.label}")
        self.restarts = 0
        self.pid: int | None = None
        # None on the driver's host.
        self.host: str | None = None
        self._machine = machine
        self._launch = launch
        self._codes = [code]
        self._generators = code.pickled.generators
        self._lock = threading.RLock()
        self._is_exit_requested = self._was_killed = False
        self._queries: dict[str, queue.SimpleQueue[str | None]] = {}
        self._handle = ExecutorHandle(machine, launch.label)

    def add(self, code: Code) -> None:
        """Assigns more nodes to the running process."""
        with self._lock:
            self._codes = [each for each in self._codes if self._is_in_use(each)] + [code]
            self._send(self._assign(code))

    def interrupt(self) -> None:
        with self._lock:
            self._send(KeyboardInterrupt)

    def locate(self, node: str) -> str:
        """Names the process and, if it answers in time, the line that the node is at."""
        answers = self._queries[node] = queue.SimpleQueue()
        with self._lock:
            self._send(control.StackQuery(node))
        place = None
        with contextlib.suppress(queue.Empty):
            place = answers.get(timeout=_ANSWER_SECONDS)
        return (
            f"in process {self.pid}"
            + (f" on {self.host}" if self.host else "")
            + (f", {place}" if place else "")
        )

    def request_exit(self) -> None:
        """Lets the process exit once its nodes have closed, and prevents restarts."""
        self._is_exit_requested = True

    def kill(self) -> None:
        self._is_exit_requested = self._was_killed = True

    def _is_in_use(self, code: Code) -> bool:
        return any(self._handle.is_in_use(code.description, node) for node in code.replicas)

    def _assign(self, code: Code) -> control.Assignment:
        replica = self._launch.replica
        addresses = [
            self._handle.host(code.description, node, replica) if replica < count else (0, 0)
            for node, count in code.replicas.items()
        ]
        plans, other_modules, generators, number, artifacts = code.pickled
        seeds = generators.seeds((number, replica, self.restarts))
        digests = tuple(artifacts.by_digest) if artifacts else ()
        return control.Assignment(plans, other_modules, seeds, replica, addresses, digests)

    @abc.abstractmethod
    def _send(self, *messages: Any) -> None:
        """Queues control messages without blocking. The caller holds the lock."""

    @abc.abstractmethod
    def _spawn(self) -> None:
        """Starts a process, and assigns it the nodes. The caller holds the lock."""

    @abc.abstractmethod
    def _listen(self) -> str | None:
        """Handles the process's messages until it ends. Gives the exit reason, or None if we ended it."""

    @abc.abstractmethod
    def _clean_up(self) -> None:
        """Kills the process if it still lives, and frees what belongs to it. The caller holds the lock."""

    def _on_message(self, record: Any) -> None:
        if isinstance(record, control.StackQuery):
            self._queries[record.node].put(record.place)
        elif isinstance(record, GeneratorReport):
            self._generators.note(record)
        else:
            output.log(record, self._launch.label)

    def _serve(self) -> None:
        deaths_in_a_row = 0
        is_needed = True
        self._lock.acquire()
        while is_needed:
            try:
                try:
                    self._spawn()
                finally:
                    self._lock.release()
                exit_reason = self._listen()
            except Exception as error:
                exit_reason = f"its executor could not be started or heard: {error}"
            self._lock.acquire()
            self._clean_up()
            deaths_in_a_row = 1 if self._handle.has_completed_calls() else deaths_in_a_row + 1
            if self._handle.has_timed_out():
                # This is no death that `restarts` counts.
                deaths_in_a_row = 0
                exit_reason = exit_reason and f"its executor (pid {self.pid}) {_TIMED_OUT}"
            may_restart = deaths_in_a_row <= self._launch.restarts and not self._is_exit_requested
            if exit_reason and deaths_in_a_row > self._launch.restarts > 0:
                exit_reason += (
                    f"\nthat is {deaths_in_a_row} deaths in a row, and restarts={self._launch.restarts}"
                )
            is_needed = self._handle.reap(exit_reason, may_restart)
            self.restarts += is_needed
            if is_needed and exit_reason:
                output.log_restart(self._launch.label, exit_reason)
        self._codes = []
        self._lock.release()
        self._handle.release()
