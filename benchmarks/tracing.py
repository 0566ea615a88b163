"""What a trace adds to each call, with the writing of the file, and that its memory is bounded."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from _measure import medians, resident_bytes, show, timed

import dflowc as df

ITEMS = [np.arange(16, dtype=np.float32)] * 50_000
STAGES = 3
MOST_SECONDS = 0.5e-6
MOST_GROWTH = 20 << 20


@df.pyflow
def relay(x: np.ndarray) -> np.ndarray:
    return x


def drain(run: df.Run) -> None:
    for _ in run.map(ITEMS):
        pass


def measure(placement: str, path: Path) -> bool:
    stage = relay.options(placement=placement)
    graph = df.graph(lambda x: stage(stage(stage(x))))
    before = resident_bytes()
    with graph.start() as plain, graph.start(trace=path) as traced:
        timers = [timed(lambda run=run: drain(run), STAGES * len(ITEMS)) for run in (plain, traced)]
        without, with_trace = medians(*timers, rounds=15)
        growth, calls = resident_bytes() - before, STAGES * traced.stats()["finished"]
    with path.open() as lines:
        written = sum(line.startswith('{"ph":"X","name":"relay') for line in lines)
    print(
        f"trace on {placement:8}{show(with_trace):>9} a call against {show(without)}: "
        f"{(with_trace - without) * 1e6:.2f} us more, target under {MOST_SECONDS * 1e6}; "
        f"{written:,} of {calls:,} calls written, with {growth / 2**20:.0f} MiB more memory"
    )
    return with_trace - without < MOST_SECONDS and written == calls and growth < MOST_GROWTH


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(placement, Path(folder, "trace.json")) for placement in ("thread", "process")]
    sys.exit(not all(met))
