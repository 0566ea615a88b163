"""Owns one run of the C runtime."""

import os
from collections.abc import Callable
from typing import Any

from dflowc._base import stacks
from dflowc._binding.description import Description
from dflowc._binding.native import ffi, lib
from dflowc._binding.plan import Plan, Post, Settings
from dflowc.compiler.errors import DflowError

# Keeps alive the runs whose threads may still read their descriptions. An abandoned run stays here for good.
_unjoined: set["Machine"] = set()


class Machine:
    def __init__(self, plan: Plan, settings: Settings, packer: object, post: Post | None = None) -> None:
        self._is_joined = False
        self.pid = os.getpid()
        self.node_names = tuple(node.name for node in plan.nodes)
        self.replicas = tuple(node.replicas for node in plan.nodes)
        self.description = Description(plan, settings, packer, post)
        # The descriptions that `run.replace` has given the runtime, each with the index of the node it replaces.
        self._revisions: dict[Description, int] = {}
        # The runtime writes the handle here itself, so that Ctrl-C cannot strike after a run starts and before it is stored.
        self._created = ffi.new("dfrt_run**")

    @property
    def handle(self) -> Any:
        return self._created[0]

    @property
    def is_started(self) -> bool:
        return bool(self.handle)

    def start(self) -> int:
        """Begins to load the nodes, and gives the run's address."""
        _unjoined.add(self)
        code = lib.dfrt_run_create(self.description.graph, self._created)
        if code != lib.DFLOW_OK:
            _unjoined.discard(self)
            if code == lib.DFLOW_E_MEMORY:
                hint = (
                    "executors map four times memory_limit of address space: lower it, or raise `ulimit -v`"
                )
                raise DflowError("resource.memory", "the system has no memory for the run", hint=hint)
            raise DflowError(code_name(code), "the runtime refused the graph")
        return int(ffi.cast("uintptr_t", self.handle))

    def capacity(self) -> int:
        return int(lib.dfrt_run_capacity(self.handle))

    # At exit this module's globals may be gone already, so the functions are held as default arguments.
    def __del__(
        self, destroy: Callable[[Any], None] = lib.dfrt_run_destroy, getpid: Callable[[], int] = os.getpid
    ) -> None:
        if self._is_joined and self.pid == getpid():
            destroy(self.handle)

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, which has none of the run's threads, and must not touch its locks."""
        return self.pid != os.getpid()

    def is_own_thread(self) -> bool:
        return bool(lib.dfrt_is_own_thread(self.handle))

    def close_input(self) -> None:
        lib.dfrt_run_close_input(self.handle)

    def cancel_stream(self, stream_id: int | bytes) -> int:
        if isinstance(stream_id, bytes):
            return int(lib.dfrt_cancel_stream(self.handle, 0, stream_id, len(stream_id)))
        return int(lib.dfrt_cancel_stream(self.handle, stream_id, ffi.NULL, 0))

    def suspend(self, node: int, is_suspended: bool) -> None:
        lib.dfrt_run_suspend(self.handle, node, is_suspended)

    def begin_replacement(self, node: int, description: Description) -> str:
        self._revisions[description] = node
        return code_name(lib.dfrt_replace_begin(self.handle, node, description.graph))

    def end_replacement(self) -> bool:
        """Whether the new code is serving."""
        has_succeeded = bool(lib.dfrt_replace_end(self.handle))
        self._revisions = {
            each: node
            for each, node in self._revisions.items()
            if lib.dfrt_is_in_use(self.handle, each.graph.nodes + node)
        }
        return has_succeeded

    def post_barrier(self, token: int) -> bool:
        return bool(lib.dfrt_post_barrier(self.handle, token))

    def close_tap(self) -> None:
        lib.dfrt_tap_close(self.handle)

    def stop(self) -> None:
        lib.dfrt_run_stop(self.handle)

    def join(self, timeout: float) -> bool:
        if not lib.dfrt_run_join(self.handle, timeout):
            return False
        self._is_joined = True
        for description in (self.description, *self._revisions):
            description.forget_udfs()
        _unjoined.discard(self)
        return True

    def abandon(self) -> None:
        lib.dfrt_run_abandon(self.handle)

    def run_stats(self) -> Any:
        return lib.dfrt_read_run_stats(self.handle)

    def all_stats(self, call_count: int, edge_count: int) -> tuple[Any, Any, Any, Any]:
        """One consistent reading of the statistics of the run, its nodes, its calls and its edges."""
        nodes = ffi.new("dfrt_node_stats[]", len(self.node_names))
        calls, edges = ffi.new("dfrt_call_stats[]", call_count), ffi.new("dfrt_edge_stats[]", edge_count)
        return lib.dfrt_read_stats(self.handle, nodes, calls, edges), nodes, calls, edges

    def node_stats(self, node: int) -> Any:
        return lib.dfrt_read_node_stats(self.handle, node)

    def busy_nodes(self) -> list[str]:
        """The names of the nodes that are executing their UDF's code now."""
        return [name for index, name in enumerate(self.node_names) if self.node_stats(index).busy_replicas]

    def python_thread(self, node: int, replica: int) -> int:
        """The id of the thread that is executing this replica's Python code, or 0."""
        return int(lib.dfrt_busy_python_thread(self.handle, node, replica))

    def locate(self, node: int, replica: int) -> str | None:
        """The line of the user's code at which a replica in this process is."""
        if thread := int(lib.dfrt_loop_thread(self.handle, node, replica)):
            from dflowc._binding import event_loop

            return event_loop.locate(thread)
        return stacks.locate(self.python_thread(node, replica))

    def python_threads(self) -> dict[int, str]:
        """The node whose Python code each thread is in."""
        return {
            self.python_thread(index, replica): name
            for index, name in enumerate(self.node_names)
            for replica in range(self.replicas[index])
        }

    def write_trace(self, file: int, names: list[str]) -> tuple[int, int]:
        """Writes the trace until the run is over. Returns an errno or 0, and the number of events that were lost."""
        texts = [ffi.new("char[]", name.encode()) for name in names]
        result = lib.dfrt_trace_write(self.handle, file, texts)
        return result.error, result.lost_events


def code_name(code: int) -> str:
    return str(ffi.string(lib.dfrt_code_name(code)).decode())


def dtype_name(dtype: int) -> str:
    return str(ffi.string(lib.dfrt_dtype_name(dtype)).decode())


def state_name(state: int) -> str:
    return str(ffi.string(lib.dfrt_state_name(state)).decode())
