"""What `dump=` adds to each message and to a start. It writes to the system's temporary folder."""

import itertools
import tempfile

import numpy as np
from _measure import medians, show, timed
from _rows import Row, report
from _stages import drain, repeat

import dflowc as df

# The input's, and those of the three nodes.
STREAMS = 4


@df.pyflow
def relay(x: object) -> object:
    return x


def feed(value: object, count: int, dump: str | None) -> None:
    with repeat(relay, STREAMS - 1).start(dump=dump) as run:
        drain(run.map(itertools.repeat(value, count)))


def added(value: object, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        plain, dumped = medians(
            timed(lambda: feed(value, count, None)), timed(lambda: feed(value, count, folder)), rounds=3
        )
    return dumped - plain


def main() -> None:
    start = added(None, 0)
    report(Row("a dump, for a start", f"{show(start)} more"))
    cases = {
        "an int": (1, 20_000),
        "a 1 KB array": (np.zeros(128), 20_000),
        "a 1 MB array": (np.zeros(2**17), 50),
    }
    for name, (value, count) in cases.items():
        report(
            Row(
                f"a dump, for {name} on each stream",
                f"{show((added(value, count) - start) / count / STREAMS)} more",
            )
        )


if __name__ == "__main__":
    main()
