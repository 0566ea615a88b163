"""Finds the settings that hold a run back: its order, a node's concurrency or event loop, and its limit on admission."""

from collections.abc import Iterator
from typing import NamedTuple

from dflowc._observe.snapshot import Snapshot
from dflowc._observe.tables import duration

# A node that is busy or blocked for less than this share of the time could take more.
_SPARE_SHARE = 0.5
# Calls are uneven if the longest takes this many times the median.
_UNEVEN_FACTOR = 10
# An uneven call that is shorter than this may only have lost its core for a moment.
_LONG_CALL_SECONDS = 0.02
# An event loop that runs code for this share of the time is what its node's calls wait for.
_FULL_LOOP_SHARE = 0.8
# A call that holds its loop for less than this is not worth a thread.
_BLOCKING_SECONDS = 2e-4


class Restraint(NamedTuple):
    text: str
    remedy: str


def _looser_order(snapshot: Snapshot) -> str:
    if snapshot.layout.order == "stream":
        return 'more stream ids, or order="none" if no transaction depends on an earlier one'
    return 'order="stream" with a stream_id for each caller, or order="none" if no transaction depends on an earlier one'


def _admission_limit(snapshot: Snapshot) -> Restraint:
    return Restraint(
        f"max_in_flight={snapshot.max_in_flight} admits no more transactions", "a higher max_in_flight"
    )


def _concurrency(snapshot: Snapshot, node: int) -> Restraint:
    shape = snapshot.layout.nodes[node]
    return Restraint(
        f"concurrency={shape.concurrency} keeps transactions out of {shape.name}, whose procs feed each other",
        f"a higher concurrency for {shape.name}, if it keeps the state of each transaction apart",
    )


def _calls_in_flight(snapshot: Snapshot, node: int) -> Restraint:
    shape = snapshot.layout.nodes[node]
    care = ", if its state is safe across an await" if shape.language == "class" else ""
    return Restraint(
        f"concurrency={shape.calls_on_loop} keeps further calls of {shape.name} from starting",
        f"a higher concurrency for {shape.name}{care}",
    )


def _a_full_loop(snapshot: Snapshot, node: int) -> Restraint:
    shape, stats = snapshot.layout.nodes[node], snapshot.nodes[node]
    held = stats.loop_time / max(stats.calls, 1)
    spread = f'replicas={2 * shape.replicas}, placement="process"'
    return Restraint(
        f"the event loop of {shape.name}, which is busy or blocked {snapshot.loop_shares[node]:.0%} of the time, "
        f"for {duration(held)} a call",
        f"await asyncio.to_thread(...) around what blocks it; or {spread}, if it computes"
        if held >= _BLOCKING_SECONDS
        else f"{spread}, to use more cores",
    )


def of_an_event_loop(snapshot: Snapshot, node: int) -> Restraint | None:
    """What keeps a node that has an event loop from making more calls."""
    shape = snapshot.layout.nodes[node]
    if snapshot.loop_shares[node] >= _FULL_LOOP_SHARE:
        return _a_full_loop(snapshot, node)
    is_full = snapshot.call_shares[node] >= _SPARE_SHARE and snapshot.run.most_in_flight > shape.most_calls
    takes_calls = any(call.kind == "plain" for call in snapshot.layout.calls_of(node))
    return _calls_in_flight(snapshot, node) if shape.calls_on_loop and is_full and takes_calls else None


def _may_wait_for_object(snapshot: Snapshot, node: int, in_flight: int) -> bool:
    shape = snapshot.layout.nodes[node]
    return shape.concurrency is not None and in_flight > shape.concurrency * shape.replicas


def _entrance(snapshot: Snapshot, node: int) -> list[int]:
    """The edges into the node's first proc."""
    return snapshot.layout.calls_of(node)[0].inputs


def of_a_moving_run(snapshot: Snapshot, busiest: int) -> Iterator[Restraint]:
    """What keeps a run from using the time or the replicas that it has to spare."""
    run, shape, stats = snapshot.run, snapshot.layout.nodes[busiest], snapshot.nodes[busiest]
    for node in range(len(snapshot.layout.nodes)):
        if (
            _may_wait_for_object(snapshot, node, run.most_in_flight)
            and node != busiest
            and any(snapshot.edges[edge].mean_queued > 1 for edge in _entrance(snapshot, node))
            and _is_inside(snapshot, busiest, node)
            and (shape.replicas > 1 or snapshot.busy_shares[busiest] < _SPARE_SHARE)
        ):
            yield _concurrency(snapshot, node)
    has_time_to_spare = snapshot.busy_shares[busiest] < _SPARE_SHARE
    if run.most_in_flight == snapshot.max_in_flight and (
        has_time_to_spare or shape.most_calls > run.most_in_flight
    ):
        yield _admission_limit(snapshot)
    is_uneven = stats.max_call_time > max(_UNEVEN_FACTOR * stats.median_call_time, _LONG_CALL_SECONDS)
    if (
        snapshot.layout.order != "none"
        and 1 < shape.most_calls < run.most_in_flight
        and has_time_to_spare
        and is_uneven
    ):
        yield Restraint(
            f'order="{snapshot.layout.order}" keeps transactions behind the slow calls of {shape.name}, '
            f"which take up to {duration(stats.max_call_time)} where most take {duration(stats.median_call_time)}",
            _looser_order(snapshot),
        )


def _is_inside(snapshot: Snapshot, node: int, holder: int) -> bool:
    """Whether the graph calls `node` between the first and the last proc of the object `holder`."""
    calls = snapshot.layout.node_calls
    return calls[holder][0] < calls[node][0] < calls[holder][-1]


def _is_at_its_limit(snapshot: Snapshot, node: int) -> bool:
    return bool(snapshot.nodes[node].open_calls >= snapshot.layout.nodes[node].most_calls)


def behind_a_call(snapshot: Snapshot, node: int) -> Iterator[Restraint]:
    """Why other transactions cannot pass a call of `node` that has not returned."""
    run, layout = snapshot.run, snapshot.layout
    for holder in range(len(layout.nodes)):
        is_wanted = any(snapshot.edges[edge].queued for edge in _entrance(snapshot, holder))
        if (
            is_wanted
            and _may_wait_for_object(snapshot, holder, run.in_flight)
            and _is_inside(snapshot, node, holder)
        ):
            yield _concurrency(snapshot, holder)
    if layout.nodes[node].calls_on_loop and snapshot.nodes[node].queued and _is_at_its_limit(snapshot, node):
        yield _calls_in_flight(snapshot, node)
    if run.waiting and run.in_flight == snapshot.max_in_flight:
        yield _admission_limit(snapshot)
    if layout.order == "run" and layout.nodes[node].most_calls > 1 and run.in_flight > 1:
        yield Restraint('order="run" keeps every later transaction behind it', _looser_order(snapshot))
