"""Whether a run can do its work, for `run.health()`."""

from collections.abc import Iterator
from dataclasses import dataclass

from dflowc._binding.machine import Machine


@dataclass(frozen=True, slots=True)
class Health:
    """What `run.health()` gives. `problems` says in words what is wrong, and `ok` is true if nothing is."""

    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


Health.__module__ = "dflowc"


def node_problems(machine: Machine) -> Iterator[str]:
    for index, (name, replicas) in enumerate(zip(machine.node_names, machine.replicas, strict=True)):
        stats = machine.node_stats(index)
        if count := stats.overdue_calls:
            calls = (
                "a call that has outlived its" if count == 1 else f"{count} calls that have outlived their"
            )
            # With several replicas, the stack of one that is merely busy would mislead.
            place = machine.locate(index, 0) if replicas == 1 else None
            yield f"{name} is still in {calls} call_timeout" + (f", {place}" if place else "")
        if stats.hung_replicas + stats.down_replicas == replicas:
            why = "its executor is starting" if stats.down_replicas else "a thread cannot be stopped"
            yield f"{name} has no live replica: {why}"
