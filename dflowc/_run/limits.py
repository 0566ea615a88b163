"""The arguments of `start()`, and their defaults."""

import numbers
import os
from pathlib import Path
from typing import Any

from dflowc._binding import resources
from dflowc._binding.plan import Settings
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import MAX_QUEUE_DEPTH

STALL_SECONDS = 5.0
OVERFLOWS = ("block", "drop_newest", "drop_oldest", "latest")
_MAX_TRANSACTIONS = 2**63 - 1


def check_count(name: str, value: Any, limit: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= limit:
        raise DflowError(
            "misconfig.option", f"{name} must be an int from {least} to {limit:,}, not {value!r}"
        )
    return int(value)


def path_setting(name: str, value: Any) -> Path | None:
    """Checks the path given as `trace=` or `dump=`. None falls back on DFLOWC_TRACE or DFLOWC_DUMP."""
    value = os.environ.get(f"DFLOWC_{name.upper()}") or None if value is None else value
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise DflowError("misconfig.option", f"{name} must be a path, not {value!r:.80}")
    return Path(os.fsdecode(value)).absolute()


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise DflowError("misconfig.option", f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def check_settings(
    queue_depth: Any,
    overflow: Any = "block",
    memory_limit: Any = None,
    trace: Any = None,
    errors: Any = "raise",
    max_in_flight: Any = None,
    max_waiting: Any = None,
) -> Settings:
    memory_limit = resources.default_memory_limit() if memory_limit is None else memory_limit
    return Settings(
        check_count("queue_depth", queue_depth, MAX_QUEUE_DEPTH),
        _check_choice("overflow", overflow, OVERFLOWS),
        check_count("memory_limit", memory_limit, 2**63),
        path_setting("trace", trace),
        stall_time=STALL_SECONDS,
        errors=_check_choice("errors", errors, ("raise", "log")),
        max_in_flight=None
        if max_in_flight is None
        else check_count("max_in_flight", max_in_flight, _MAX_TRANSACTIONS),
        max_waiting=None
        if max_waiting is None
        else check_count("max_waiting", max_waiting, _MAX_TRANSACTIONS, least=0),
    )
