"""Kills an executor's process group when the driver dies.

The kernel kills an executor with its driver, but not what its UDFs have started, and neither lives to do that. A
watchdog would be one more process for each run. Instead, the driver holds both ends of a pipe, and each is set to
send the group SIGKILL when the other closes. A process that has left the group is out of reach.
"""

import contextlib
import fcntl
import io
import os
import signal
import threading

# Held across fork: a child forked while a watch is being set up or removed would keep its pipe open.
_lock = threading.RLock()
_armed: set["ParentDeathWatch"] = set()


class ParentDeathWatch:
    def __init__(self, group: int) -> None:
        with _lock:
            self._ends = list(map(io.FileIO, os.pipe(), "rw"))
            _armed.add(self)
        # A closing run may have killed the executor already. It had started no UDF, so nothing is left to kill.
        with contextlib.suppress(ProcessLookupError):
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def remove(self) -> None:
        """Closes the pipe without sending the signal."""
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        self._close()

    def _close(self) -> None:
        with _lock:
            _armed.remove(self)
            for end in self._ends:
                end.close()


def _close_in_child() -> None:
    """Closes a forked child's copies of the pipes. The driver's stay open and armed."""
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    for parent_watch in list(_armed):
        parent_watch._close()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_close_in_child)
