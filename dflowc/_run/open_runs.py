"""The process's open runs, which must end before it does: at exit, on a termination signal, and before Ray shuts down."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from typing import NamedTuple, Protocol

from dflowc._binding.native import bridge
from dflowc.compiler.errors import DflowError


class _Ending(Protocol):
    spans_hosts: bool
    is_orphaned: bool

    def finish(self) -> None: ...
    def cancel(self, cause: BaseException | None = None) -> None: ...
    def wait(self) -> None: ...


class _Origin(NamedTuple):
    """The state of the program when a run was started."""

    is_in_a_udf: bool
    uncaught: BaseException | None


_runs: dict[_Ending, _Origin] = {}
_lock = threading.RLock()
_has_left = threading.Event()


def _forget_in_child() -> None:
    _runs.clear()
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_forget_in_child)


def _uncaught() -> BaseException | None:
    """The last exception that reached the top level. At a prompt, that does not end the program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def add(ending: _Ending) -> None:
    if _has_left.is_set():
        hint = "import dflowc before you register the exit hook that uses it"
        raise DflowError("runtime.closed", "no run can start, since Python is exiting", hint=hint)
    with _lock:
        # A deferred signal takes effect once no run is open, so overlapping runs could put it off for ever.
        if number := bridge.termination_signal():
            message = f"no run can start, since the program got {signal.Signals(number).name}"
            raise DflowError("runtime.closed", message)
        _runs[ending] = _Origin(bridge.current() is not None, _uncaught())
        bridge.defer_termination()
        # The last hook runs first, so what the program set up before the run, such as Ray or a temporary folder,
        # is still there while the run finishes.
        atexit.unregister(_finish_at_exit)
        atexit.register(_finish_at_exit)
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            _register_worker_exit(os.getpid())


def remove(ending: _Ending) -> None:
    """After a termination signal, removing the last run ends the process."""
    with _lock:
        _runs.pop(ending, None)
        if _runs:
            return
        if bridge.termination_signal():
            # The signal would discard what the nodes printed as they closed.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
        bridge.resume_termination()


def _finish_in_turn(runs: dict[_Ending, _Origin]) -> None:
    """Newest first, as nested `with` blocks would. A run that a UDF started comes after those that may be using it."""
    uncaught, newest_first = _uncaught(), reversed(runs)
    for ending, origin in runs.items():
        if uncaught is not origin.uncaught:
            ending.cancel(uncaught)
    try:
        for ending in sorted(newest_first, key=lambda each: runs[each].is_in_a_udf):
            ending.finish()
            ending.wait()
    except BaseException as error:
        for ending in runs:
            ending.cancel(error)
        for ending in runs:
            ending.wait()
        raise


def _finish_at_exit() -> None:
    try:
        runs = _runs.copy()
        for ending in runs:
            ending.is_orphaned = True
        _finish_in_turn(runs)
    except BaseException as error:
        # Python only prints an exception in an exit hook, and would report success.
        bridge.fail_at_exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
        raise


@functools.cache
def _register_worker_exit(pid: int) -> None:
    """Once for each worker of multiprocessing.

    Before Python 3.12.4, a worker closes its queues before the exit hooks run, and a forked one never runs them.
    """
    from multiprocessing.util import Finalize

    Finalize(None, _finish_at_worker_exit, exitpriority=sys.maxsize)


def _finish_at_worker_exit() -> None:
    if _runs:
        # Non-daemon threads may still be using a run. Python joins them with this call too, but only later.
        threading._shutdown()  # type: ignore[attr-defined]
        _finish_at_exit()


@atexit.register
def _leave_python() -> None:
    """Runs after the program's own exit hooks, which may have started more runs."""
    try:
        _finish_at_exit()
    finally:
        _has_left.set()
        bridge.bar_workers()


def end_before_ray() -> None:
    from dflowc._remote.ray.cluster import close_before_shutdown

    close_before_shutdown(_finish_runs_on_ray)


def _finish_runs_on_ray() -> None:
    _finish_in_turn({ending: origin for ending, origin in _runs.copy().items() if ending.spans_hosts})
