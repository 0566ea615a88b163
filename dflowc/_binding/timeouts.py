"""Validates the timeouts of the waits that the bridge does not check itself."""

import numbers
import threading
from typing import Any

from dflowc.compiler.errors import DflowError


def bad_timeout(timeout: Any) -> DflowError:
    return DflowError("misconfig.option", f"a timeout is None or seconds from 0, not {timeout!r:.80}")


def check_timeout(timeout: Any) -> float | None:
    """The timeout in seconds. None stands for no limit, and for a time that is longer than a thread can wait."""
    if timeout is None:
        return None
    # isinstance is slow for an abstract class, so numbers.Real comes last.
    if not isinstance(timeout, float | int | numbers.Real) or timeout < 0 or timeout != timeout:
        raise bad_timeout(timeout)
    return float(timeout) if timeout < threading.TIMEOUT_MAX else None
