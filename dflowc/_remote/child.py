"""Supervises a local executor, which is a child process of the driver.

The kernel kills the child when the thread that started it ends, so that thread lives as long as the child.
"""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from dflowc._remote import control, output, signals
from dflowc._remote.executor import Executor
from dflowc._remote.parent_watch import ParentDeathWatch
from dflowc._remote.settings import interpreter_options

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from dflowc._remote.local_executor import main; main(int(sys.argv[1]))"
# How long a process that has closed its socket gets to exit.
_DYING_SECONDS = 0.5
_SECONDS_BETWEEN_POLLS = 0.001
# How often to ask whether a process that says nothing is frozen.
_QUIET_SECONDS = 0.5

# A process forked during a start would inherit the executor's end of the socket, and so hide the executor's death.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire,
    after_in_parent=_starting.release,
    after_in_child=_starting._at_fork_reinit,  # type: ignore[attr-defined]
)


def _exit_status(process: subprocess.Popen[bytes], timeout: float | None) -> int | None:
    """Like `process.wait`, but gives None where that would give 0 because other code has reaped the child."""
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            if timeout and deadline and time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(process.args, timeout)
            time.sleep(_SECONDS_BETWEEN_POLLS)
    except ChildProcessError:
        return process.wait() or None
    return process.wait()


def _cause_of_death(status: int | None) -> str:
    if status is None:
        return "ended, and how is unknown, because this program ignores SIGCHLD or reaps its children itself"
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}"


def _send_after(connection: socket.socket, data: bytes, earlier: threading.Thread | None) -> None:
    if earlier is not None:
        earlier.join()
    # A dead executor is noticed by the reader, as the end of the socket.
    with contextlib.suppress(OSError):
        connection.sendall(data, socket.MSG_NOSIGNAL)


class ChildExecutor(Executor):
    _process: subprocess.Popen[bytes] | None = None
    _socket: socket.socket | None = None
    _sender: threading.Thread | None = None
    _parent_watch: ParentDeathWatch | None = None

    def request_exit(self) -> None:
        super().request_exit()
        if (connection := self._socket) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        super().kill()
        if (process := self._process) is not None:
            process.kill()

    def _send(self, *messages: Any) -> None:
        """Sends on a thread, because the executor may read nothing until the caller has read what it printed."""
        if self._socket is not None:
            arguments = (self._socket, b"".join(map(control.encode, messages)), self._sender)
            sender = threading.Thread(target=_send_after, args=arguments, name="dflowc-sender", daemon=True)
            sender.start()
            self._sender = sender

    def _spawn(self) -> None:
        launch = self._launch
        # The child inherits this thread's affinity, so it is pinned from its first instruction.
        if launch.cpus:
            os.sched_setaffinity(0, launch.cpus)
        handshake = launch.handshake._replace(offset=self._handle.offset())
        assignments = list(map(self._assign, self._codes))
        with _starting:
            self._socket, theirs = socket.socketpair()
            with theirs, signals.blocked():
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        *interpreter_options(),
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
                    pass_fds=[
                        each
                        for each in (theirs.fileno(), handshake.arena, handshake.classes)
                        if each is not None
                    ],
                    # Its own process group keeps Ctrl-C from it: the driver decides what an interrupt does.
                    process_group=0,
                )
        self.pid = self._process.pid
        self._parent_watch = ParentDeathWatch(self.pid)
        self._send(handshake, *assignments)
        if self._is_exit_requested:
            (self.kill if self._was_killed else self.request_exit)()

    def _listen(self) -> str | None:
        process, connection, label = self._process, self._socket, self._launch.label
        assert process and process.stdout and process.stderr and connection
        streams = {
            process.stdout: output.Lines("stdout", label),
            process.stderr: output.Lines("stderr", label),
        }
        reader = control.Reader(connection.fileno())
        with selectors.PollSelector() as selector, process.stdout, process.stderr:
            selector.register(connection, selectors.EVENT_READ)
            for file, lines in streams.items():
                os.set_blocking(file.fileno(), False)
                selector.register(file, selectors.EVENT_READ, lines)
            records: list[Any] | None = []
            while records is not None:
                if not (ready := selector.select(_QUIET_SECONDS)) and self._handle.is_frozen():
                    process.kill()
                for key, _ in ready:
                    if key.data is None:
                        for record in (records := reader.read()) or ():
                            self._on_message(record)
                    elif not key.data.read(key.fd):
                        selector.unregister(key.fileobj)
            try:
                cause = _cause_of_death(status := _exit_status(process, _DYING_SECONDS))
            except subprocess.TimeoutExpired:
                process.kill()
                cause = f"closed its socket, and {_cause_of_death(status := _exit_status(process, None))}"
            if status or (status is None and (self._was_killed or not self._is_exit_requested)):
                # The executor did not exit cleanly, so kill the processes that its UDFs started.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            for file, lines in streams.items():
                lines.read(file.fileno())
                lines.finish()
        headline = f"its executor (pid {process.pid}) {cause}"
        return None if self._was_killed else output.exit_reason(headline, streams[process.stderr].tail)

    def _clean_up(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        if self._parent_watch is not None:
            self._parent_watch.remove()
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if self._sender is not None:
                self._sender.join()
            self._socket.close()
        self._socket = self._sender = self._parent_watch = None
