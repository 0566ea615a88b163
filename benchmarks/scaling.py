"""Start-up, time per message and memory of a chain of 1,000 nodes, for each node, against one of 10."""

from _measure import at_most, resident_bytes, timed
from _rows import Row, report
from _stages import SMALL, drain, relay, repeat

FEW, MANY = 10, 1000
SHORT = "10 nodes"
# What a thousand nodes lose in the processor's caches.
SLACK = 1.5


def bytes_per_node(length: int) -> float:
    before = resident_bytes()
    runs = [repeat(relay, length).start() for _ in range(2 * MANY // length)]
    for run in runs:
        run(SMALL)
    used = resident_bytes() - before
    for run in runs:
        run.close()
    return used / (2 * MANY)


def main() -> None:
    repeat(relay, FEW).run(SMALL)
    # The large one first, since the other may use the memory that it frees.
    many, few = bytes_per_node(MANY), bytes_per_node(FEW)
    sizes = f"{many / 1024:.1f} KiB", SHORT, f"{few / 1024:.1f} KiB"
    report(Row("1,000 nodes, memory for each", *sizes, many / few, False, SLACK, many <= SLACK * few))
    starts = [
        timed(lambda length=length: repeat(relay, length).start().close(), length) for length in (FEW, MANY)
    ]
    at_most("1,000 nodes, start for each", SHORT, SLACK, *starts)
    with repeat(relay, FEW).start() as short, repeat(relay, MANY).start() as long:
        calls = 1_000_000
        streams = [
            timed(lambda run=run, length=length: drain(run.map([SMALL] * (calls // length))), calls)
            for run, length in ((short, FEW), (long, MANY))
        ]
        at_most("1,000 nodes, message for each", SHORT, SLACK, *streams)


if __name__ == "__main__":
    main()
