"""Failures that no caller received, and which of them a run raises at its end."""

import itertools
import math

from dflowc._udf.context import log
from dflowc.compiler.errors import HINTS, DflowError

_SKIPPING_HINT = 'the run went on without it; to skip bad records on purpose, use start(errors="log")'


class UnseenFailures:
    """Logs and counts each one, and keeps the one to raise.

    It takes no lock, since a future's finaliser may call it at any moment on any thread.
    """

    def __init__(self, skips_records: bool) -> None:
        """With `skips_records`, the failure of one transaction is only logged."""
        self._skips_records = skips_records
        self._kept: list[tuple[tuple[bool, float, int], DflowError]] = []
        self._count = itertools.count()
        # Set once the UDFs have been sent a KeyboardInterrupt. Raising it is then not a failure.
        self.is_interrupted = False

    def add(self, error: DflowError, *, is_logged: bool = False, sequence: int = 0) -> None:
        """Logs it unless it `is_logged`. `sequence`, its transaction's place in admission order, decides which is first."""
        if self.is_interrupted and isinstance(error.__cause__, KeyboardInterrupt):
            return
        if not is_logged:
            log.error("%s", error)
        loses_the_rest = "ends_run" in error.report or "ends_source" in error.report
        if self._skips_records and error.trans_id is not None and not loses_the_rest:
            return
        # A failure that lost all later data ranks before one bad record, and a failed close() ranks last.
        rank = (not loses_the_rest, math.inf if error.trans_id is None else sequence, next(self._count))
        # The traceback's frames would keep the run reachable.
        self._kept.append((rank, error.with_traceback(None)))
        self._kept.sort()
        del self._kept[1:]

    @property
    def has_dead_source(self) -> bool:
        return any("ends_source" in error.report for _, error in self._kept)

    def take_first(self) -> DflowError | None:
        """Gives the failure to raise, with the number of failures in its report, and forgets them all."""
        kept, self._kept = self._kept, []
        if not kept:
            return None
        count, self._count = next(self._count), itertools.count()
        report = (error := kept[0][1]).report
        report["failures"] = count
        if count > 1:
            report["message"] += f" (one of {count:,} failures, which are all in the log)"
            error.args = (report["message"],)
        if report["hint"] == HINTS["runtime.udf_failed"]:
            report["hint"] = _SKIPPING_HINT
        return error

    def raise_first(self) -> None:
        if (error := self.take_first()) is not None:
            raise error
