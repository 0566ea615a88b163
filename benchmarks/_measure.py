"""Two things timed in turn, in one run, and their ratio beside a target."""

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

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


def resident_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def show(seconds: float) -> str:
    return (
        f"{seconds:.2f} s"
        if seconds > 0.1
        else f"{seconds * 1e3:.2f} ms"
        if seconds > 1e-3
        else f"{seconds * 1e6:.2f} us"
    )


def at_least(name: str, target: float, baseline: Timer, ours: Timer) -> bool:
    """Whether ours is `target` times as fast."""
    theirs, mine = medians(baseline, ours)
    print(
        f"{name:28}{show(mine):>10} against {show(theirs):>10}: {theirs / mine:5.2f}x as fast, target at least {target}"
    )
    return theirs / mine >= target


def at_most(name: str, target: float, baseline: Timer, ours: Timer, rounds: int = 5) -> bool:
    """Whether ours takes no more than `target` times as long."""
    theirs, mine = medians(baseline, ours, rounds=rounds)
    print(
        f"{name:28}{show(mine):>10} against {show(theirs):>10}: {mine / theirs:5.2f}x as long, target at most {target}"
    )
    return mine / theirs <= target
