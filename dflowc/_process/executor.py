"""One executor, and the thread that starts it, hears it and starts it again.

The kernel kills an executor when the thread that started it ends, so that thread outlives it.
"""

import contextlib
import os
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from dflowc._binding.machine import Machine
from dflowc._binding.native import ffi, lib
from dflowc._errors import DflowError
from dflowc._process import control, output

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from dflowc._guest import main; main(int(sys.argv[1]))"
# For a process that has closed its socket to finish dying.
_DYING_SECONDS = 0.5
# A UDF that holds the GIL in C keeps its executor from answering.
_ANSWER_SECONDS = 0.5

# A child that was forked in the middle of a start would hold the executor's end, and hide its death.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire,
    after_in_parent=_starting.release,
    after_in_child=_starting._at_fork_reinit,  # type: ignore[attr-defined]
)


class Code(NamedTuple):
    """Nodes that were pickled together."""

    plans: bytes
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


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}"


def _send_after(connection: socket.socket, data: bytes, earlier: threading.Thread | None) -> None:
    if earlier is not None:
        earlier.join()
    # If the executor has died, the end of its socket says so.
    with contextlib.suppress(OSError):
        connection.sendall(data, socket.MSG_NOSIGNAL)


class Executor:
    def __init__(self, machine: Machine, launch: Launch, code: Code) -> None:
        self.restarts = 0
        self._machine = machine
        self._launch = launch
        self._codes = [code]
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._sender: threading.Thread | None = None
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

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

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
        return f"in process {self.pid}" + (f", {place}" if place else "")

    def dismiss(self) -> None:
        """Lets it exit, once its nodes have closed."""
        self._is_dismissed = True
        if (connection := self._socket) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._is_dismissed = self._was_killed = True
        if (process := self._process) is not None:
            process.kill()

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
        return control.Assignment(code.plans, replica, addresses)

    def _send(self, *messages: Any) -> None:
        """On a thread, since the executor may read nothing until what it prints has been read."""
        if self._socket is not None:
            arguments = (self._socket, b"".join(map(control.encode, messages)), self._sender)
            self._sender = threading.Thread(
                target=_send_after, args=arguments, name="dflowc-sender", daemon=True
            )
            self._sender.start()

    def _spawn(self) -> None:
        launch = self._launch
        greeting = launch.greeting._replace(offset=lib.dfrt_executor_offset(self._handle))
        assignments = list(map(self._assign, self._codes))
        with _starting:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-u",
                        "-X",
                        "faulthandler",
                        "-c",
                        _BOOT,
                        str(theirs.fileno()),
                        *map(str, sys.path),
                    ],
                    env=launch.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=(theirs.fileno(), greeting.arena, greeting.classes),
                    # Ctrl-C is for the driver to act on.
                    process_group=0,
                )
        self._send(greeting, *assignments)
        if self._is_dismissed:
            (self.kill if self._was_killed else self.dismiss)()

    def _hear(self, record: Any) -> None:
        if isinstance(record, control.Inquiry):
            self._inquiries[record.node].put(record.place)
        else:
            output.log(record, self._launch.label)

    def _listen(self) -> str | None:
        """Until the process ends. Gives its obituary, unless it was meant to."""
        process, connection, label = self._process, self._socket, self._launch.label
        assert process and process.stdout and process.stderr and connection
        streams = {
            process.stdout: output.Lines(process.stdout.fileno(), "stdout", label),
            process.stderr: output.Lines(process.stderr.fileno(), "stderr", label),
        }
        reader = control.Reader(connection.fileno())
        with selectors.PollSelector() as selector, process.stdout, process.stderr:
            selector.register(connection, selectors.EVENT_READ)
            for file, lines in streams.items():
                selector.register(file, selectors.EVENT_READ, lines)
            records: list[Any] | None = []
            while records is not None:
                for key, _ in selector.select():
                    if key.data is None:
                        for record in (records := reader.read()) or ():
                            self._hear(record)
                    elif not key.data.read():
                        selector.unregister(key.fileobj)
            try:
                cause = _cause_of_death(process.wait(_DYING_SECONDS))
            except subprocess.TimeoutExpired:
                process.kill()
                cause = f"closed its socket, and {_cause_of_death(process.wait())}"
            if process.returncode != 0:
                # What its UDFs started has nobody left to end it.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            for lines in streams.values():
                lines.read()
                lines.finish()
        tail = streams[process.stderr].tail
        ending = ["the end of its stderr:", *tail] if tail else []
        return None if self._was_killed else "\n".join([f"its executor (pid {process.pid}) {cause}", *ending])

    def _hang_up(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if self._sender is not None:
                self._sender.join()
            self._socket.close()
        self._socket = self._sender = None

    def _supervise(self) -> None:
        deaths_in_a_row = 0
        is_needed = True
        self._lock.acquire()
        while is_needed:
            try:
                try:
                    # A child has the cores of the thread that starts it, from its first instruction.
                    if self._launch.cpus:
                        os.sched_setaffinity(0, self._launch.cpus)
                    self._spawn()
                finally:
                    self._lock.release()
                obituary = self._listen()
            except Exception as error:
                obituary = f"its executor could not be started or heard: {error}"
                if self._process is not None:
                    self._process.kill()
                    self._process.wait()
            self._lock.acquire()
            self._hang_up()
            deaths_in_a_row = 1 if lib.dfrt_executor_returns(self._handle) else deaths_in_a_row + 1
            may_restart = deaths_in_a_row <= self._launch.restarts and not self._is_dismissed
            if obituary and deaths_in_a_row > self._launch.restarts > 0:
                obituary += (
                    f"\nthat is {deaths_in_a_row} deaths in a row, and restarts={self._launch.restarts}"
                )
            text = ffi.NULL if obituary is None else obituary.replace("\0", "").encode(errors="replace")
            is_needed = lib.dfrt_executor_bury(self._handle, text, may_restart)
            self.restarts += is_needed
            if is_needed and obituary:
                output.log_restart(self._launch.label, obituary)
        self._codes = []
        self._lock.release()
        lib.dfrt_executor_release(self._handle)
