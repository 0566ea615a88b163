"""Finds out why a Ray actor died, and recovers its last records from its journal."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dflowc._remote import output
from dflowc._remote.ray import journal, placement

# How long to wait for the task that reads the journal on the dead actor's host.
_RECOVERY_SECONDS = 5.0
# The words in faulthandler's report, and the signal that each stands for.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


class ExitRecord(NamedTuple):
    """What a dead executor's journal holds."""

    # The records that the driver has not received. None if the ring has overwritten them.
    records: bytes | None
    traceback: str


def recover(node: str, path: str, received_bytes: int, *, may_wait: bool) -> ExitRecord | None:
    """Reads the journal at `path` on the Ray node `node`. Gives None if that host does not answer."""
    if not (ray.is_initialized() and placement.is_alive(node)):
        return None
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(journal.recover).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    # The task is started even if we will not wait for it, because it also removes the file.
    recovered = task.remote(path, received_bytes)
    with contextlib.suppress(ray.exceptions.RayError):
        return ExitRecord(*ray.get(recovered, timeout=_RECOVERY_SECONDS if may_wait else 0))
    return None


def exit_reason(actor: str, exit_record: ExitRecord | None, stderr: Iterable[str], error: Exception) -> str:
    traceback = exit_record.traceback if exit_record else ""
    first_line = traceback.partition("\n")[0]
    signal = next((name for words, name in _SIGNALS.items() if words in first_line), None)
    cause = f"was killed by {signal}" if signal else "died" if exit_record else "was lost with its host"
    text = output.exit_reason(f"{actor} {cause}", [*stderr, *traceback.splitlines()])
    return text if signal else f"{text}\nRay says: {error}"
