"""Runs the benchmarks, or those that are named. Prints one table, and leaves it and a chart in build/bench/."""

import os
import subprocess
import sys
from pathlib import Path

from _chart import draw
from _rows import Row, as_markdown, read_rows

HERE = Path(__file__).absolute().parent
RESULTS = HERE.parent / "build" / "bench"
# They download models. `serving` then isolates itself, and the others start no peer that could reach out.
ONLINE = ("batching", "models", "serving")
ALL = (
    *("threads", "callers", "processes", "frameworks", "hosts", "kernels", "scaling"),
    *(
        "orders",
        "growth",
        "async_nodes",
        "sessions",
        "joins",
        *ONLINE,
        "video",
        "tracing",
        "dumps",
        "build_time",
    ),
)


def run(name: str) -> list[Row]:
    found = RESULTS / f"{name}.jsonl"
    found.write_bytes(b"")
    isolation = [] if name in ONLINE else [HERE.parent / "tests" / "isolated"]
    command = [*isolation, sys.executable, HERE / f"{name}.py"]
    status = subprocess.run(
        command, env={**os.environ, "BENCH_ROWS": str(found)}, stdout=sys.stderr
    ).returncode
    return [
        *read_rows(found),
        *[Row(f"{name}.py", f"ended with status {status}", is_met=False)] * (status != 0),
    ]


def main(names: list[str]) -> bool:
    RESULTS.mkdir(parents=True, exist_ok=True)
    rows = [row for name in names for row in run(name)]
    lines = [["row", "dflowc", "baseline", "ratio", "target"], ["---"] * 5, *(row.cells() for row in rows)]
    table = "".join(f"{as_markdown(cells)}\n" for cells in lines)
    (RESULTS / "table.md").write_text(table, encoding="utf-8")
    draw(rows, RESULTS / "performance.svg")
    print(f"\n{table}")
    return all(row.is_met for row in rows)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(ALL)))
