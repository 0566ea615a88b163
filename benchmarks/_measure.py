"""Two things timed in turn, in one run, and their ratio beside a target."""

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from _rows import Row, report

Timer = Callable[[], float]


def timed(action: Callable[[], object], per: int = 1) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) / per

    return timer


def medians(*timers: Timer, rounds: int = 5) -> list[float]:
    return [
        statistics.median(times)
        for times in zip(*[[timer() for timer in timers] for _ in range(rounds)], strict=True)
    ]


def launch_seconds(words: list[str]) -> float:
    """By gst-launch's own clock, which leaves out its start."""
    printed = subprocess.run(["gst-launch-1.0", *words], capture_output=True, text=True, check=True).stdout
    [(minutes, seconds)] = re.findall(r"Execution ended after 0:(\d+):([\d.]+)", printed)
    return 60 * int(minutes) + float(seconds)


def resident_bytes(pid: int | str = "self", with_shared: bool = True) -> int:
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident if with_shared else resident - shared) * os.sysconf("SC_PAGE_SIZE")


def show(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def report_speedup(name: str, against: str, target: float | None, theirs: float, mine: float) -> None:
    ratio = theirs / mine
    report(Row(name, show(mine), against, show(theirs), ratio, True, target, ratio >= (target or 0)))


def at_least(
    name: str, against: str, target: float | None, baseline: Timer, ours: Timer, rounds: int = 5
) -> None:
    """Ours is to be `target` times as fast."""
    report_speedup(name, against, target, *medians(baseline, ours, rounds=rounds))


def at_most(name: str, against: str, target: float, baseline: Timer, ours: Timer, rounds: int = 5) -> None:
    """Ours is to take no more than `target` times as long."""
    theirs, mine = medians(baseline, ours, rounds=rounds)
    report(
        Row(name, show(mine), against, show(theirs), mine / theirs, False, target, mine / theirs <= target)
    )
