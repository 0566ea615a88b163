"""What a trace adds to each call, with the writing of the file, and that its memory is bounded."""

import tempfile
from pathlib import Path

from _measure import medians, resident_bytes, show, timed
from _rows import Row, report
from _stages import SMALL, drain, relay, repeat

ITEMS = [SMALL] * 50_000
STAGES = 3
MOST_SECONDS = 0.5e-6
MOST_GROWTH = 20 << 20


def measure(placement: str, path: Path) -> None:
    graph = repeat(relay.options(placement=placement), STAGES)
    before = resident_bytes()
    with graph.start() as plain, graph.start(trace=path) as traced:
        timers = [
            timed(lambda run=run: drain(run.map(ITEMS)), STAGES * len(ITEMS)) for run in (plain, traced)
        ]
        without, with_trace = medians(*timers, rounds=15)
        growth, calls = resident_bytes() - before, STAGES * traced.stats()["finished"]
    with path.open() as lines:
        written = sum(line.startswith('{"ph":"X","name":"relay') for line in lines)
    added = with_trace - without
    finding = (
        f"{added * 1e6:.2f} µs more a call; {written:,} of {calls:,} written, in {growth / 2**20:.0f} MiB"
    )
    is_met = added < MOST_SECONDS and written == calls and growth < MOST_GROWTH
    report(Row(f"a trace, placement {placement}", finding, "without", show(without), is_met=is_met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for placement in ("thread", "process"):
            measure(placement, Path(folder, "trace.json"))
