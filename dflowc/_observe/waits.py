"""Who waits for whom. Each wait is followed to its cause: the one thing at its end that waits for nothing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dflowc._binding.stats import LACKS_PARTNER, LACKS_ROOM, WORKS
from dflowc._observe.snapshot import Snapshot
from dflowc._observe.tables import duration

# Stands for whoever feeds the graph, among the indices of calls.
_CALLER = -1

_HINTS = {
    "running": "a call that may never return needs a timeout of its own",
    "pending": "its proc returns proc-pending each time that it is called",
    "starting": "its constructor or Init has not returned",
    "batch": "lower the timeout of its df.Batch",
    "source": "to go on without it, give the join align=df.Align(timeout=...)",
    "input": "push to that input too, or give the join align=df.Align(timeout=...)",
    "output": "pull results while you push, or use run.map()",
    "dump": "the disk is slower than the run",
    "cycle": "a Queue function must read each of its inputs, or have a queue_depth that holds the difference",
}


class Wait(NamedTuple):
    waiter: str
    # Such as "room in resize".
    wanted: str
    age: float
    # What it waits for: the index of another call, or the kind and index of a cause.
    target: int | tuple[str, int]

    def __str__(self) -> str:
        return f"{self.waiter} has waited {duration(self.age)} for {self.wanted}"


@dataclass
class Cause:
    kind: str
    # The index of an edge if the kind is "input" or "output", and otherwise of a call.
    index: int
    # For how long it has held something up.
    age: float = 0.0
    # The waits that lead to this cause, by call, the nearest first.
    waits: dict[int, Wait] = field(default_factory=dict)

    @property
    def hint(self) -> str:
        return _HINTS[self.kind]


def _own_cause(snapshot: Snapshot, index: int) -> str | None:
    stats = snapshot.calls[index]
    if stats.activity == LACKS_ROOM:
        return None
    if stats.call_age >= 0:
        is_source = snapshot.layout.calls[index].kind == "source"
        return "source" if is_source else "pending" if stats.is_pending else "running"
    if stats.activity == WORKS:
        return "starting" if stats.is_down else "dump" if snapshot.run.is_tap_full else None
    return "batch" if stats.is_lingering else None


def _for_room(snapshot: Snapshot, waiter: str, age: float, own_edges: list[int]) -> Wait | None:
    layout = snapshot.layout
    # Unpulled samples that were set aside block admission even if all the queues upstream are empty.
    outputs = [index for index, edge in enumerate(layout.edges) if edge.reader is None]
    for edges in (own_edges, outputs):
        if full := [index for index in edges if snapshot.edges[index].full_for >= 0]:
            index = max(full, key=lambda each: snapshot.edges[each].full_for)
            edge = layout.edges[index]
            target = ("output", index) if edge.reader is None else edge.reader
            return Wait(waiter, f"room in {layout.reader_of(edge)}", age, target)
    return None


def _wait_of(snapshot: Snapshot, index: int) -> Wait | None:
    layout = snapshot.layout
    if index == _CALLER:
        inputs = [at for at, edge in enumerate(layout.edges) if edge.sender is None]
        return _for_room(snapshot, "the caller", snapshot.run.unadmitted_for, inputs)
    call, stats = layout.calls[index], snapshot.calls[index]
    if stats.activity == LACKS_ROOM:
        return _for_room(snapshot, call.label, stats.activity_age, call.outputs)
    if stats.activity == WORKS or not call.inputs:
        return None
    awaited = call.inputs[max(stats.awaited_input, 0)]
    # A Queue function counts as waiting until its thread has taken what has come.
    if call.kind == "queue" and snapshot.edges[awaited].queued:
        return None
    edge = layout.edges[awaited]
    wanted = f"its input from {edge.label}"
    if stats.has_trans_id:
        wanted += f" in transaction {stats.trans_id}"
    return Wait(
        call.label, wanted, stats.activity_age, ("input", awaited) if edge.sender is None else edge.sender
    )


class _Finder:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.causes: dict[tuple[str, int], Cause] = {}
        # Of each call that has been followed: its cause, and the age of the youngest wait on the way there.
        self._ends: dict[int, tuple[tuple[str, int] | None, float]] = {}

    def follow(self, start: int) -> None:
        path: dict[int, Wait] = {}
        at: int | tuple[str, int] = start
        while isinstance(at, int) and at not in self._ends and at not in path:
            kind = None if at == _CALLER else _own_cause(self._snapshot, at)
            if kind is not None:
                stats = self._snapshot.calls[at]
                age = stats.call_age if stats.call_age >= 0 else stats.activity_age
                self._ends[at] = (kind, 0 if kind == "dump" else at), age
            elif (wait := _wait_of(self._snapshot, at)) is None:
                self._ends[at] = None, 0.0
            else:
                path[at], at = wait, wait.target
        key, age = (
            self._ends.get(at, (("cycle", at), float("inf"))) if isinstance(at, int) else (at, float("inf"))
        )
        for index, wait in reversed(path.items()):
            self._ends[index] = key, (age := min(age, wait.age))
        if key is not None:
            cause = self.causes.setdefault(key, Cause(*key))
            cause.waits.update(reversed(path.items()))
            cause.age = max(cause.age, age)


def find_causes(snapshot: Snapshot) -> list[Cause]:
    """The causes, oldest first. A node that awaits the next transaction, or a slow source alone, is not one."""
    if snapshot.run.is_stopping:
        return []
    finder = _Finder(snapshot)
    for index, stats in enumerate(snapshot.calls):
        is_held_up = stats.activity in (LACKS_PARTNER, LACKS_ROOM)
        if is_held_up or _own_cause(snapshot, index) not in (None, "source"):
            finder.follow(index)
    if snapshot.run.unadmitted_for >= 0:
        finder.follow(_CALLER)
    for index, edge in enumerate(snapshot.layout.edges):
        if edge.reader is None and snapshot.edges[index].full_for >= 0:
            finder.causes.setdefault(("output", index), Cause("output", index, snapshot.run.idle_for))
    return sorted(finder.causes.values(), key=lambda cause: -cause.age)


def _label(snapshot: Snapshot, cause: Cause) -> str:
    layout = snapshot.layout
    if cause.kind == "output":
        return layout.reader_of(layout.edges[cause.index])
    return (layout.edges if cause.kind == "input" else layout.calls)[cause.index].label


def briefly(snapshot: Snapshot, cause: Cause) -> list[str]:
    """Describes a cause without times, for the first line of a timeout's message."""
    label = _label(snapshot, cause)
    own = {
        "running": f"{label} is still running",
        "pending": f"{label} is pending",
        "starting": f"{label} is waiting for its executor to start",
        "batch": f"{label} is waiting for its batch to fill",
        "output": f"{label} is full of samples that nobody has pulled",
        "dump": "the dump is still being written",
    }
    joins = [
        f"{wait.waiter} is waiting for {wait.wanted}"
        for index, wait in cause.waits.items()
        if cause.kind == "cycle" or (index != _CALLER and snapshot.calls[index].activity == LACKS_PARTNER)
    ]
    if cause.kind in own:
        return [own[cause.kind], *joins]
    return joins or [f"{wait.waiter} is waiting for {wait.wanted}" for wait in list(cause.waits.values())[:1]]


def in_words(snapshot: Snapshot, cause: Cause) -> str:
    label, age = _label(snapshot, cause), duration(cause.age)
    if cause.kind in ("running", "pending"):
        stats = snapshot.calls[cause.index]
        what = f"transaction {stats.trans_id}" if stats.has_trans_id else "one call"
        return f"{label} has been {cause.kind} for {age} on {what}"
    return {
        "starting": f"the executor of {label} has been starting for {age}",
        "batch": f"{label} has waited {age} for its batch to fill",
        "source": f"the source {label} has given nothing for {age}",
        "input": f"the input {label} has been awaited for {age}",
        "output": f"{label} has been full for {age}, and nobody pulls it",
        "dump": f"the dump has been behind for {age}",
        "cycle": f"{label} has been in a deadlock for {age}",
    }[cause.kind]
