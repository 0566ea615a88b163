"""Writes `run.explain()`, and the explanations that go with timeouts, failures and stall warnings."""

import logging
import time

from dflowc._binding.machine import Machine, state_name
from dflowc._observe import restraints, waits
from dflowc._observe.bottleneck import find_bottleneck
from dflowc._observe.layout import Layout
from dflowc._observe.snapshot import Snapshot, Totals
from dflowc._observe.tables import figures, listing
from dflowc._observe.waits import Cause
from dflowc._remote.pool import ExecutorPool

# A wait is "stuck" after this long, and a call also not before it is this many times its node's 99th percentile.
# One that has outlived its call_timeout always is.
_STUCK_SECONDS = 1.0
_STUCK_FACTOR = 3
_MOST_ROWS = 20
_MOST_CAUSES = 3
_MOST_WAITS = 8
# Explaining failures may take this share of the time. Beyond it, the previous explanation is reused.
_FAILURES_SHARE = 0.02

_IN_USER_CODE = ("running", "pending", "source")
# What to say of the nodes for which each of these statistics is not 0.
_MISHAPS = {
    "retries": "retried: batches of {} failed and ran again member by member; the log says why",
    "timeouts": "timed out: calls of {} outlived call_timeout, and their transactions were dropped",
}


class Explainer:
    def __init__(self, machine: Machine, layout: Layout, pool: ExecutorPool, stall_time: float) -> None:
        self.layout = layout
        self._machine = machine
        self._pool = pool
        self._stall_time = stall_time
        self._logged_stalls: set[tuple[str, int]] = set()
        self._recent = (0.0, "")
        self._at_replacement: Totals | None = None

    def snapshot(self) -> Snapshot:
        return Snapshot(self._machine, self.layout, self._at_replacement)

    def note_replacement(self, layout: Layout) -> None:
        """Measures shares from now on, since the old code's bottleneck says nothing about the new code."""
        self.layout = layout
        snapshot = self.snapshot()
        # The time that the run idled while the new code was built must not be blamed on the caller.
        snapshot.totals.times[-1] += snapshot.run.idle_for
        self._at_replacement = snapshot.totals

    def explain(self, snapshot: Snapshot | None = None, *, may_wait: bool = True) -> str:
        """With `may_wait`, it asks executors which line they are at, which can block."""
        snapshot = snapshot or self.snapshot()
        verdict = "\n".join([*self.verdict(snapshot, may_wait=may_wait), *self._mishaps(snapshot)])
        return f"{verdict}\n\n{figures(snapshot, _MOST_ROWS)}".rstrip()

    def verdict(self, snapshot: Snapshot, *, may_wait: bool) -> list[str]:
        nodes = zip(self.layout.nodes, snapshot.nodes, strict=True)
        if failed := [node.name for node, stats in nodes if state_name(stats.state) == "ProcError"]:
            return [f"failed: {listing(failed)} ended the run"]
        causes = waits.find_causes(snapshot)
        is_at_rest = not any(cause.kind in _IN_USER_CODE for cause in causes)
        told = [cause for cause in causes if is_at_rest or self._is_stuck(snapshot, cause)]
        if not told:
            return find_bottleneck(snapshot)
        return [line for cause in told[:_MOST_CAUSES] for line in self._describe(snapshot, cause, may_wait)]

    def _mishaps(self, snapshot: Snapshot) -> list[str]:
        nodes = list(zip(self.layout.nodes, snapshot.nodes, strict=True))
        return [
            text.format(listing(names))
            for count, text in _MISHAPS.items()
            if (names := [node.name for node, stats in nodes if getattr(stats, count)])
        ]

    def for_a_failure(self) -> str:
        start = time.monotonic()
        if start >= self._recent[0]:
            text = self.explain(may_wait=False)
            self._recent = start + (time.monotonic() - start) / _FAILURES_SHARE, text
        return self._recent[1]

    def log_stall(self) -> None:
        snapshot = self.snapshot()
        stalled = {
            (cause.kind, cause.index): cause
            for cause in waits.find_causes(snapshot)
            # The runtime reports a stall for the oldest wait. Others with the same cause are slightly younger.
            if cause.age >= 0.9 * self._stall_time
        }
        if new := [cause for key, cause in stalled.items() if key not in self._logged_stalls][:_MOST_CAUSES]:
            self._logged_stalls.update(stalled)
            story = "\n".join(line for cause in new for line in self._describe(snapshot, cause, True))
            logging.getLogger("dflowc").warning(
                "%s has stalled\n%s\n\n%s", self.layout.name, story, figures(snapshot, _MOST_ROWS)
            )

    def _is_stuck(self, snapshot: Snapshot, cause: Cause) -> bool:
        is_call = cause.kind in _IN_USER_CODE
        if not is_call:
            return bool(cause.age > _STUCK_SECONDS)
        node = snapshot.nodes[self.layout.calls[cause.index].node]
        return bool(node.overdue_calls or cause.age > max(_STUCK_SECONDS, _STUCK_FACTOR * node.p99_call_time))

    def _describe(self, snapshot: Snapshot, cause: Cause, may_wait: bool) -> list[str]:
        state = "stuck" if self._is_stuck(snapshot, cause) else "waiting"
        waiters = [wait.waiter for wait in cause.waits.values()]
        verb = "waits" if len(waiters) == 1 else "wait"
        behind = f"; {listing(waiters)} {verb} for it" if waiters and cause.kind != "cycle" else ""
        details = [
            self._place(snapshot, cause, may_wait),
            *map(str, list(cause.waits.values())[:_MOST_WAITS]),
        ]
        if cause.kind in ("running", "pending"):
            found = restraints.behind_a_call(snapshot, self.layout.calls[cause.index].node)
            details += (f"{each.text}; try {each.remedy}" for each in found)
        return [
            f"{state}: {waits.in_words(snapshot, cause)}{behind}",
            *(f"  {line}" for line in details if line),
            f"  hint: {cause.hint}",
        ]

    def _place(self, snapshot: Snapshot, cause: Cause, may_wait: bool) -> str | None:
        if cause.kind not in _IN_USER_CODE:
            return None
        node, replica = self.layout.calls[cause.index].node, snapshot.calls[cause.index].replica
        if self.layout.nodes[node].is_remote:
            return self._pool.locate(node, replica) if may_wait else None
        return self._machine.locate(node, replica)
