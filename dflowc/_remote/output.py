"""Passes on what an executor prints and logs, marked with the node."""

import collections
import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from dflowc._remote.control import NAME_MARK

_TAIL_LINES = 30
_LONGEST_LINE = 1 << 16


class Lines:
    """Copies an executor's "stdout" or "stderr" to ours, which is looked up each time since it may be redirected."""

    def __init__(self, name: str, label: str) -> None:
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._name = name
        self._label = label
        self._unfinished = b""

    def read(self, descriptor: int) -> bool:
        """Reads once from a non-blocking descriptor. Gives False at the end of the stream."""
        try:
            chunk = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return True
        self.add(chunk)
        return bool(chunk)

    def add(self, chunk: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        self._show(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        self._show([self._unfinished] if self._unfinished else [])
        self._unfinished = b""

    def _show(self, lines: list[bytes]) -> None:
        for line in lines:
            label, text = self._label, line.decode(errors="replace")
            if text.startswith(NAME_MARK):
                label, _, text = text[1:].partition(NAME_MARK)
            self.tail.append(text)
            # A missing, closed or broken stream must not end the supervisor thread.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                getattr(sys, self._name).write(f"[{label}] {text}\n")
                getattr(sys, self._name).flush()


def log_levels() -> dict[str, int]:
    """The driver's levels, which an executor adopts so that it sends only records that would be shown."""
    loggers = {**logging.root.manager.loggerDict, "": logging.root}
    return {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)}


def log(fields: dict[str, Any], label: str) -> None:
    record = logging.makeLogRecord(fields)
    node = fields["node"] or label
    if record.name != f"dflowc.{node}":
        record.msg = f"[{node}] {record.msg}"
    try:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    except Exception:
        # A user's filter raised, which must not end the supervisor thread.
        logging.Handler().handleError(record)


def log_problem(text: str) -> None:
    logging.getLogger("dflowc").error("%s", text)


def exit_reason(headline: str, stderr: Sequence[str]) -> str:
    """The first line becomes the error's message, and the rest its detail."""
    return "\n".join([headline, *(["the end of its stderr:", *stderr] if stderr else [])])


def log_restart(label: str, exit_reason: str) -> None:
    """Without this, an executor that died while it had no transaction to fail would go unnoticed."""
    logging.getLogger("dflowc").warning("%s: %s; starting it again", label, exit_reason.partition("\n")[0])
