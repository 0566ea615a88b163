"""What the benchmarks find: each prints its rows, and adds them to the file that BENCH_ROWS names."""

import json
import os
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """A ratio, or without one a finding in words."""

    name: str
    ours: str
    against: str = ""
    theirs: str = ""
    ratio: float | None = None
    is_speedup: bool = True
    target: float | None = None
    is_met: bool = True

    def cells(self) -> list[str]:
        ratio = "" if self.ratio is None else f"{self.ratio:.3g}x as {'fast' if self.is_speedup else 'much'}"
        target = "" if self.target is None else f"{'' if self.is_speedup else 'at most '}{self.target:g}x"
        baseline = ": ".join(filter(None, (self.theirs, self.against)))
        return [self.name, self.ours, baseline, ratio, target + ("" if self.is_met else " **missed**")]


def as_markdown(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def report(row: Row) -> None:
    print(as_markdown(row.cells()), flush=True)
    with Path(os.environ.get("BENCH_ROWS", os.devnull)).open("a", encoding="utf-8") as rows:
        print(json.dumps(row), file=rows)


def read_rows(path: Path) -> list[Row]:
    return [Row(*json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines()]
