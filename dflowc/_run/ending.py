"""How the threads and executors of a run are ended, and the runs that must be closed before Python or Ray ends."""

import atexit
import os
import time
from typing import NamedTuple, Protocol

from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._process.fleet import Fleet
from dflowc._run.context import log

# After Ctrl-C, and at exit, nobody wants to wait long for a node that is stuck.
HURRIED_SECONDS = 1.0
_SECONDS_BETWEEN_SIGNALS = 0.05


class Crew(NamedTuple):
    """All that runs the nodes of one graph."""

    graph: str
    machine: Machine
    fleet: Fleet

    def end(self, timeout: float | None) -> None:
        """Once the machine has stopped. What is still in its own code after `timeout` is killed or abandoned."""
        is_joined = False
        try:
            is_joined = self._join(timeout)
        finally:
            if not is_joined:
                busy = ", ".join(self.machine.busy_nodes()) or "an Init or a destructor of another run"
                is_joined = self.fleet.kill() and self._join(HURRIED_SECONDS)
                fate = "killed" if is_joined else "left running"
                log.warning("%s did not return, and was %s when %s closed", busy, fate, self.graph)
                if not is_joined:
                    self.machine.abandon()
            self.fleet.close(timeout)

    def _join(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # Even a timeout of 0 gives idle threads one slice to end in.
        while not self.machine.join(_SECONDS_BETWEEN_SIGNALS):
            if time.monotonic() >= deadline:
                return False
        return True


class _Run(Protocol):
    def close(self, timeout: float | None = ...) -> None: ...


open_runs: dict[_Run, Crew] = {}
os.register_at_fork(after_in_child=open_runs.clear)


@atexit.register
def _close_open_runs() -> None:
    runs = open_runs.copy()
    for crew in runs.values():
        crew.machine.stop()
    deadline = time.monotonic() + HURRIED_SECONDS
    try:
        for run in runs:
            run.close(max(0.0, deadline - time.monotonic()))
    finally:
        bridge.bar_workers()


def _close_runs_on_ray() -> None:
    for run, crew in open_runs.copy().items():
        if crew.fleet.spans_hosts:
            run.close()


def end_before_ray() -> None:
    from dflowc._process.hosts.cluster import close_before_shutdown

    close_before_shutdown(_close_runs_on_ray)
    # The last to be registered is the first to run.
    atexit.unregister(_close_open_runs)
    atexit.register(_close_open_runs)
