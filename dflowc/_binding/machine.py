"""Owns one run of the C runtime."""

import os
from collections.abc import Callable
from typing import Any

from dflowc._binding.description import Description
from dflowc._binding.native import ffi, lib
from dflowc._binding.plan import Plan, Settings
from dflowc._errors import DflowError

# Whose threads may be running, and so reading their descriptions. One that was abandoned stays here for good.
_unjoined: set["Machine"] = set()


class Machine:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._is_joined = False
        self.pid = os.getpid()
        self.node_names = tuple(node.name for node in plan.nodes)
        self.replicas = tuple(node.replicas for node in plan.nodes)
        self._description = Description(plan, settings)
        # The runtime writes it, so that an interrupt cannot come between a run's start and our knowing of it.
        self._created = ffi.new("dfrt_run**")

    @property
    def _run(self) -> Any:
        return self._created[0]

    @property
    def is_started(self) -> bool:
        return bool(self._run)

    def start(self) -> int:
        """Begins to load the nodes, and gives the run's address."""
        _unjoined.add(self)
        code = lib.dfrt_run_create(self._description.graph, self._created)
        if code != lib.DFLOW_OK:
            _unjoined.discard(self)
            raise DflowError(ffi.string(lib.dfrt_code_name(code)).decode(), "the runtime refused the graph")
        return int(ffi.cast("uintptr_t", self._run))

    def capacity(self) -> int:
        return int(lib.dfrt_run_capacity(self._run))

    # The defaults outlive this module's globals at exit.
    def __del__(
        self, destroy: Callable[[Any], None] = lib.dfrt_run_destroy, getpid: Callable[[], int] = os.getpid
    ) -> None:
        if self._is_joined and self.pid == getpid():
            destroy(self._run)

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, which has none of the run's threads, and must not touch its locks."""
        return self.pid != os.getpid()

    def is_own_thread(self) -> bool:
        return bool(lib.dfrt_is_own_thread(self._run))

    def close_input(self) -> None:
        lib.dfrt_run_close_input(self._run)

    def suspend(self, node: int, is_suspended: bool) -> None:
        lib.dfrt_run_suspend(self._run, node, is_suspended)

    def post_barrier(self, token: int) -> bool:
        return bool(lib.dfrt_post_barrier(self._run, token))

    def stop(self) -> None:
        lib.dfrt_run_stop(self._run)

    def join(self, timeout: float) -> bool:
        if not lib.dfrt_run_join(self._run, timeout):
            return False
        self._is_joined = True
        self._description.forget_udfs()
        _unjoined.discard(self)
        return True

    def abandon(self) -> None:
        lib.dfrt_run_abandon(self._run)

    def run_stats(self) -> Any:
        return lib.dfrt_read_run_stats(self._run)

    def node_stats(self) -> dict[str, Any]:
        return {
            name: lib.dfrt_read_node_stats(self._run, index) for index, name in enumerate(self.node_names)
        }

    def python_threads(self) -> dict[int, str]:
        """The node whose Python code each thread is in."""
        return {
            lib.dfrt_busy_python_thread(self._run, index, replica): name
            for index, name in enumerate(self.node_names)
            for replica in range(self.replicas[index])
        }

    def unread_samples(self, output: int) -> int:
        return int(lib.dfrt_unread_samples(self._run, output))


def state_name(state: int) -> str:
    return str(ffi.string(lib.dfrt_state_name(state)).decode())
