"""100,000 sessions come and go: the memory after the first 20,000 against that at the end, and the time for each."""

import os
import time
from collections.abc import Callable
from typing import Any

from _measure import resident_bytes, show
from _rows import Row, report

import dflowc as df

SESSIONS, WARM_UP, AT_ONCE = 100_000, 20_000, 500
# Leaking the smallest block that malloc gives, 32 bytes, for each session would exceed this.
MOST_GROWTH = 2 << 20


class Session:
    def __init__(self) -> None:
        self.state = bytearray(1000)

    def plain(self, x: int) -> int:
        self.state[0] = x
        return x

    async def awaited(self, x: int) -> int:
        return self.plain(x)


def own_bytes(run: df.Run) -> int:
    """Of the driver and its executors. Shared memory is the pool's, which has its limit."""
    pids = {os.getpid(), *run.stats()["nodes"]["Session"]["pids"]}
    return sum(resident_bytes(pid, with_shared=False) for pid in pids)


def come_and_go(run: df.Run, numbers: range, last: dict[str, Any]) -> None:
    """Each session has two calls, and an id that never comes back."""
    for start in numbers[::AT_ONCE]:
        ids = [f"user {number}" for number in range(start, start + AT_ONCE)]
        futures = [run.submit(0, stream_id=each, **meta) for each in ids for meta in ({}, last)]
        for future in futures:
            future.result()
        while run.stats()["nodes"]["Session"]["streams"]:
            time.sleep(0.001)


def measure(name: str, proc: str, last: dict[str, Any], **options: Any) -> None:
    node: Callable[[], Any] = df.pyflow(Session, **options)
    with df.graph(lambda x: getattr(node(), proc)(x)).start(order="stream") as run:
        come_and_go(run, range(WARM_UP), last)
        early, start = own_bytes(run), time.perf_counter()
        come_and_go(run, range(WARM_UP, SESSIONS), last)
        each, growth = (time.perf_counter() - start) / (SESSIONS - WARM_UP), own_bytes(run) - early
    ours = f"{growth / 1024:+.0f} KiB; {show(each)} a session"
    theirs = f"{early / 2**20:.0f} MiB"
    report(Row(f"{SESSIONS:,} {name}", ours, f"after {WARM_UP:,}", theirs, is_met=growth < MOST_GROWTH))


def main() -> None:
    eos = {"flags": df.Flag.EOS}
    for placement in ("thread", "process"):
        where = {"per": "stream", "placement": placement}
        measure(f"sessions that end by EOS, placement {placement}", "plain", eos, **where)
        measure(f"sessions that end by idle, placement {placement}", "plain", {}, idle=0.005, **where)
        measure(
            f"async sessions that end by EOS, placement {placement}", "awaited", eos, concurrency=64, **where
        )
    measure('stream ids under balance="stream"', "plain", eos, replicas=2, balance="stream")


if __name__ == "__main__":
    main()
