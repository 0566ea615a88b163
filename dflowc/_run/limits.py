"""The arguments of `start()`, and their defaults."""

import contextlib
import numbers
import os
from pathlib import Path
from typing import Any

from dflowc._errors import DflowError

MAX_QUEUE_DEPTH = 2**20
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_count(name: str, value: Any, limit: int, node: str | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= limit:
        message = f"{name} must be an int from 1 to {limit:,}, not {value!r}"
        raise DflowError("misconfig.option", f"{node}: {message}" if node else message, node=node)
    return int(value)


def default_memory_limit() -> int:
    """Half of what the machine or the container has."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        # Only one version of cgroups is mounted, and "max" is no limit.
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_bytes()))
    return min(sizes) // 2
