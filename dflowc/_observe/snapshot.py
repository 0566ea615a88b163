"""A run's figures at one moment."""

import functools
from typing import Any, NamedTuple

import numpy as np

from dflowc._binding import resources
from dflowc._binding.machine import Machine, dtype_name, state_name
from dflowc._binding.stats import MESSAGE_TYPES
from dflowc._observe.layout import Layout

_RUN_KEYS = (
    "pushed",
    "finished",
    "failed",
    "dropped",
    "waiting",
    "in_flight",
    "copies",
    "copied_bytes",
    "elapsed",
    "active_time",
)
_DEBUG_KEYS = (
    *("workers", "wakeups", "helped_pieces", "rescues"),
    *("live_buffers", "live_messages", "used_bytes", "cached_bytes", "allocations"),
)
_NODE_KEYS = (
    *("calls", "errors", "retries", "dropped", "timeouts", "queued", "streams"),
    *("copies", "copied_bytes", "busy_time"),
    *(f"{which}_call_time" for which in ("min", "median", "mean", "p99", "max")),
)
_EDGE_KEYS = (
    *("messages", "bytes", "dropped", "room_wait_time"),
    *("queued", "capacity", "mean_queued", "max_queued"),
)


def _pick(struct: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(struct, key) for key in keys}


class Totals(NamedTuple):
    """Seconds since the start."""

    # Elapsed, active, and from the first active moment to the last.
    times: np.ndarray
    # By node, and for one replica.
    busy: np.ndarray
    looping: np.ndarray
    input_waits: np.ndarray
    room_waits: np.ndarray
    edge_waits: np.ndarray


class Snapshot:
    """`run`, `nodes`, `calls` and `edges` are the runtime's structs, in the order of the layout."""

    def __init__(self, machine: Machine, layout: Layout, earlier: "Totals | None" = None) -> None:
        """The shares cover the time since the `earlier` totals, or else since the start."""
        self.layout = layout
        self.max_in_flight: int | None = machine.description.graph.max_in_flight or None
        self.run, self.nodes, self.calls, self.edges = machine.all_stats(len(layout.calls), len(layout.edges))
        everyone = range(len(layout.nodes))
        self.totals = Totals(
            np.array([self.run.elapsed, self.run.active_time, self.run.active_span]),
            np.array([self.nodes[node].busy_time / self._places(node) for node in everyone]),
            np.array([self.nodes[node].loop_time / layout.nodes[node].replicas for node in everyone]),
            np.array([self.input_wait(node) for node in everyone]),
            np.array([self.room_wait(node) for node in everyone]),
            np.array([edge.room_wait_time for edge in self.edges]),
        )
        recent = self.totals if earlier is None else Totals(*map(np.subtract, self.totals, earlier))
        elapsed, active_time, self.active_span = recent.times
        # A source is at work even while no transaction is.
        has_source = any(call.kind == "source" for call in layout.calls)
        self.working_time: float = max(elapsed if has_source else active_time, *recent.busy, 1e-9)
        # A node with an event loop can take no more if its loop is always busy, or all its calls are in flight.
        self.loop_shares = (recent.looping / self.working_time).clip(0, 1)
        self.call_shares = (recent.busy / self.working_time).clip(0, 1)
        self.busy_shares = np.maximum(self.call_shares, self.loop_shares)
        self.room_shares = (recent.room_waits / self.working_time).clip(0, 1)
        self.full_shares = (recent.edge_waits / self.working_time).clip(0, 1)
        starved = (recent.input_waits - max(elapsed - self.working_time, 0)) / self.working_time
        # Capped, because in a short run the coarse clock's error can exceed the real wait.
        self.input_shares = np.minimum(starved, 1 - self.busy_shares - self.room_shares).clip(0, 1)

    def _places(self, node: int) -> int:
        """How many calls the node has in flight when it is fully busy. A source is only ever one."""
        is_source = all(call.kind == "source" for call in self.layout.calls_of(node))
        return 1 if is_source else self.layout.nodes[node].most_calls

    @functools.cached_property
    def cores(self) -> int:
        return resources.cpu_count()

    @functools.cached_property
    def cpu_quota(self) -> float | None:
        return resources.cpu_quota()

    def input_wait(self, node: int) -> float:
        """The shortest wait among the node's procs, since a node is idle only while all of them are."""
        return float(min(self.calls[call].input_wait_time for call in self.layout.node_calls[node]))

    def room_wait(self, node: int) -> float:
        return float(max(self.calls[call].room_wait_time for call in self.layout.node_calls[node]))

    def batch_members(self, node: int) -> int:
        """How many messages have gone into the node's batches."""
        firsts = (self.edges[call.inputs[0]] for call in self.layout.calls_of(node) if call.inputs)
        return sum(edge.messages - edge.queued for edge in firsts)

    def last_message(self, edge: int) -> dict[str, Any]:
        stats = self.edges[edge]
        kind = (
            None
            if stats.messages == 0
            else "fused"
            if stats.is_fused
            else MESSAGE_TYPES.get(stats.type, "bytes")
        )
        is_shaped = kind in ("tensor", "object") and stats.rank >= 0
        return {
            "last_type": kind,
            "last_dtype": dtype_name(stats.dtype) if is_shaped else None,
            "last_shape": list(stats.shape[0 : stats.rank]) if is_shaped else None,
        }

    def as_data(self) -> dict[str, Any]:
        layout = self.layout
        return {
            **_pick(self.run, _RUN_KEYS),
            "latency": {
                "p50": self.run.median_latency,
                "p99": self.run.p99_latency,
                "max": self.run.max_latency,
            },
            "nodes": {
                node.name: {
                    "state": state_name(stats.state),
                    **_pick(stats, _NODE_KEYS),
                    "input_wait_time": self.input_wait(index),
                    "room_wait_time": self.room_wait(index),
                }
                for index, (node, stats) in enumerate(zip(layout.nodes, self.nodes, strict=True))
            },
            "edges": [
                {
                    "from": edge.label,
                    "to": None if edge.reader is None else layout.calls[edge.reader].label,
                    "port": edge.port,
                    **_pick(stats, _EDGE_KEYS),
                    **self.last_message(index),
                }
                for index, (edge, stats) in enumerate(zip(layout.edges, self.edges, strict=True))
            ],
            "debug": _pick(self.run, _DEBUG_KEYS),
        }
