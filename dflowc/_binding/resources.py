"""How much memory and CPU this process may use. runtime_c/src/base/resources.c reads its affinity and its cgroups."""

import math
from collections.abc import Collection

from dflowc._binding.native import lib


def default_memory_limit() -> int:
    """Half of the memory that this process may use, in bytes."""
    return int(lib.dfrt_default_memory_limit())


def cpu_count(cpus: Collection[int] = ()) -> int:
    """How many threads can compute at once: on this process's cores, or in a child that is pinned to `cpus`."""
    usable = lib.dfrt_usable_cpus(b"")
    return math.ceil(min(len(cpus), usable.quota)) if cpus else int(usable.count)


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the cgroup allows, if that is less than the process's cores could give."""
    usable = lib.dfrt_usable_cpus(b"")
    return float(usable.quota) if usable.is_rationed else None
