"""One executor, and the thread that starts it, hears it and starts it again."""

import abc
import contextlib
import queue
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from dflowc._binding.machine import Machine
from dflowc._binding.native import ffi, lib
from dflowc._remote import control, output
from dflowc._remote.seeding import Drawn, DriverGenerators
from dflowc.compiler.errors import DflowError

if TYPE_CHECKING:
    from dflowc._remote.artifacts import Cargo

# A UDF that holds the GIL in C keeps its executor from answering.
_ANSWER_SECONDS = 0.5


class Pickled(NamedTuple):
    plans: bytes
    other_modules: bytes
    # The run's random generators, and the number by which they know these plans.
    generators: DriverGenerators
    number: int
    # For another host.
    cargo: "Cargo | None" = None


class Code(NamedTuple):
    """Nodes that were pickled together."""

    pickled: Pickled
    # Of each: the runtime's description of it, and its replicas.
    nodes: list[tuple[Any, int]]
    # Keeps those descriptions alive.
    owner: object


class Launch(NamedTuple):
    label: str
    replica: int
    environment: Mapping[str, str]
    cpus: tuple[int, ...]
    restarts: int
    greeting: control.Greeting
    # For another host, which counts its own devices.
    device: tuple[str, int] | None
    resources: Mapping[str, float]


class Executor(abc.ABC):
    def __init__(self, machine: Machine, launch: Launch, code: Code) -> None:
        self.restarts = 0
        self.pid: int | None = None
        # None for the driver's.
        self.host: str | None = None
        self._machine = machine
        self._launch = launch
        self._codes = [code]
        self._generators = code.pickled.generators
        self._lock = threading.RLock()
        self._is_dismissed = self._was_killed = False
        self._inquiries: dict[str, queue.SimpleQueue[str | None]] = {}
        self._handle = lib.dfrt_executor_create(machine.handle)
        if self._handle == ffi.NULL:
            raise DflowError(
                "resource.memory", f"there is no shared memory for the executor of {launch.label}"
            )
        self._thread = threading.Thread(target=self._supervise, name="dflowc-executor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, code: Code) -> None:
        """Has it run these nodes too."""
        with self._lock:
            self._codes = [each for each in self._codes if self._is_in_use(each)] + [code]
            self._send(self._assign(code))

    def interrupt(self) -> None:
        with self._lock:
            self._send(KeyboardInterrupt)

    def locate(self, node: str) -> str:
        """Where that node is in its code, as far as the process will say."""
        answers = self._inquiries[node] = queue.SimpleQueue()
        with self._lock:
            self._send(control.Inquiry(node))
        place = None
        with contextlib.suppress(queue.Empty):
            place = answers.get(timeout=_ANSWER_SECONDS)
        return (
            f"in process {self.pid}"
            + (f" on {self.host}" if self.host else "")
            + (f", {place}" if place else "")
        )

    def dismiss(self) -> None:
        """Lets it exit, once its nodes have closed."""
        self._is_dismissed = True

    def kill(self) -> None:
        self._is_dismissed = self._was_killed = True

    def join(self, timeout: float | None) -> bool:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _is_in_use(self, code: Code) -> bool:
        return any(lib.dfrt_is_in_use(self._machine.handle, desc) for desc, _ in code.nodes)

    def _assign(self, code: Code) -> control.Assignment:
        replica, addresses = self._launch.replica, []
        for desc, replicas in code.nodes:
            place = lib.dfrt_executor_host(self._handle, desc, replica) if replica < replicas else None
            addresses.append((place.offset, place.channel) if place else (0, 0))
        plans, other_modules, generators, number, cargo = code.pickled
        seeds = generators.seeds((number, replica, self.restarts))
        crates = tuple(cargo.crates) if cargo else ()
        return control.Assignment(plans, other_modules, seeds, replica, addresses, crates)

    @abc.abstractmethod
    def _send(self, *messages: Any) -> None:
        """With the lock. It does not wait."""

    @abc.abstractmethod
    def _spawn(self) -> None:
        """With the lock. Begins a process, and assigns it the nodes."""

    @abc.abstractmethod
    def _listen(self) -> str | None:
        """Until the process ends. Gives its obituary, unless it was meant to."""

    @abc.abstractmethod
    def _hang_up(self) -> None:
        """With the lock. Nothing of the process is left after it."""

    def _hear(self, record: Any) -> None:
        if isinstance(record, control.Inquiry):
            self._inquiries[record.node].put(record.place)
        elif isinstance(record, Drawn):
            self._generators.note(record)
        else:
            output.log(record, self._launch.label)

    def _supervise(self) -> None:
        deaths_in_a_row = 0
        is_needed = True
        self._lock.acquire()
        while is_needed:
            try:
                try:
                    self._spawn()
                finally:
                    self._lock.release()
                obituary = self._listen()
            except Exception as error:
                obituary = f"its executor could not be started or heard: {error}"
            self._lock.acquire()
            self._hang_up()
            deaths_in_a_row = 1 if lib.dfrt_executor_completed_calls(self._handle) else deaths_in_a_row + 1
            may_restart = deaths_in_a_row <= self._launch.restarts and not self._is_dismissed
            if obituary and deaths_in_a_row > self._launch.restarts > 0:
                obituary += (
                    f"\nthat is {deaths_in_a_row} deaths in a row, and restarts={self._launch.restarts}"
                )
            text = ffi.NULL if obituary is None else obituary.replace("\0", "").encode(errors="replace")
            is_needed = lib.dfrt_executor_reap(self._handle, text, may_restart)
            self.restarts += is_needed
            if is_needed and obituary:
                output.log_restart(self._launch.label, obituary)
        self._codes = []
        self._lock.release()
        lib.dfrt_executor_release(self._handle)
