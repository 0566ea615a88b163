"""Keeps the signals that end a program from ending an executor before its nodes have closed.

systemd and terminals signal every process, and only the driver knows when an executor's work is over. Ignoring or
blocking the signals would not do, because the programs that a UDF starts inherit both. A handler that does nothing
is reset by exec, and a fork hook resets it in a forked child.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}

_forking = threading.local()


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Blocks the signals in this thread, and so in an executor that it starts, until that calls `leave_to_driver`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _do_nothing(number: int, frame: object) -> None:
    pass


def reset_handlers() -> None:
    """Replaces any handler that an imported module has set. An ignored signal, as under nohup, stays ignored."""
    for number in _DEFAULTS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _do_nothing)
            # A C++ UDF may not expect EINTR.
            signal.siginterrupt(number, False)


def _before_fork() -> None:
    """Blocks the signals, since Python loses one that reaches a child before its fork hooks have run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, default)
    _after_fork()


def leave_to_driver() -> None:
    """Called once, on an executor's main thread."""
    reset_handlers()
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _DEFAULTS)
