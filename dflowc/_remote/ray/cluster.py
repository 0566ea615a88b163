"""Connects to the Ray cluster. This module does not import Ray until `connect()` has set up its environment."""

import functools
import importlib
import importlib.metadata
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from dflowc._base.extras import require_extra
from dflowc.compiler.errors import DflowError, summarize

TIMEOUT_VARIABLE = "DFLOWC_RAY_TIMEOUT"
_PLACEMENT_SECONDS = 30.0
_SECONDS_BETWEEN_PROBES = 0.25

_connecting = threading.Lock()


def connect() -> None:
    """To the cluster that the user has connected to, or that RAY_ADDRESS names; or else to a new, local one."""
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        address = None
    with _connecting:
        if not address and "ray" not in sys.modules:
            # In spite of its name, this is what keeps a cluster on loopback. Ray reads it as it is imported.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = require_extra("ray", "ray", 'placement="ray"')
        if importlib.import_module("ray.util.client").ray.is_connected() or (address or "").startswith(
            "ray://"
        ):
            hint = "run the program on a host of the cluster, for instance with `ray job submit`"
            raise DflowError(
                "misconfig.option", 'placement="ray" does not work through Ray Client', hint=hint
            )
        if ray.is_initialized():
            return
        timeout = placement_seconds()
        try:
            if address:
                _await_listener(address, timeout)
                ray.init(address)
            else:
                os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
                ray.init("local", include_dashboard=False)
        except Exception as error:
            what = f"reach the Ray cluster at {address}" if address else "start a local Ray cluster"
            raise DflowError("io.connection_failed", f"cannot {what}: {summarize(error)}") from error


@functools.cache
def close_before_shutdown(close_runs: Callable[[], None]) -> None:
    """Ray has no hook for it. A run that was left open would hang, and its next call would start a new cluster.

    It wraps the step with which `ray.shutdown` begins, since `from ray import shutdown` may have copied that itself.
    """
    from ray._private import worker

    disconnect = worker.disconnect

    @functools.wraps(disconnect)
    def close_and_disconnect(*args: Any, **kwargs: Any) -> None:
        close_runs()
        disconnect(*args, **kwargs)

    worker.disconnect = close_and_disconnect


def _await_listener(address: str, seconds: float) -> None:
    """Ray itself would go on trying for a quarter of an hour."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + seconds
    while port.isdecimal() and "/" not in host:
        try:
            socket.create_connection(
                (host.strip("[]"), int(port)), max(deadline - time.monotonic(), 1)
            ).close()
            return
        except OSError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_SECONDS_BETWEEN_PROBES)


def placement_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        return float(text or _PLACEMENT_SECONDS)
    except ValueError:
        raise DflowError("misconfig.option", f"{TIMEOUT_VARIABLE} must be seconds, not {text!r}") from None
