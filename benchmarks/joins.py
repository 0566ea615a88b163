"""A join of two streams against a node that passes one on, with few and with many messages waiting in it."""

from collections.abc import Iterator
from typing import Any

from _measure import at_most, timed

import dflowc as df

COUNT = 20_000
PLAIN = "a node that passes one on"


@df.pyflow
def relay(x: Any) -> Any:
    return x


@df.pyflow
def first(x: Any, y: Any) -> Any:
    return x


@df.pyflow
def count_up(n: int) -> Iterator[int]:
    yield from range(n)


def in_one_order() -> None:
    items = list(range(COUNT))
    with df.graph(lambda x: relay(x)).start() as plain, df.graph(lambda x: first(x, x)).start() as joined:
        timers = [timed(lambda run=run: list(run.map(items)), COUNT) for run in (plain, joined)]
        at_most("join, holding few", PLAIN, 2, *timers)


def with_its_own_gather() -> None:
    """The join holds every item until the gather has them all."""

    @df.graph
    def pipeline(n: df.Stream, *, joins: bool) -> tuple[df.Stream, df.Stream]:
        items = count_up(n)
        total = df.pyflow(len)(df.gather(items))
        return (first(items, total) if joins else relay(items)), total

    with pipeline.bind(joins=False).start() as plain, pipeline.bind(joins=True).start() as joined:
        at_most(
            f"join, holding {COUNT:,} items",
            PLAIN,
            2,
            *(timed(lambda run=run: run(COUNT), COUNT) for run in (plain, joined)),
        )


def across_orders() -> None:
    """All of one input comes first, and the other in reverse."""

    def feed(graph: df.Graph) -> None:
        with graph.start(queue_depth=2 * COUNT) as run:
            for name, ids in (("a", range(COUNT)), ("b", reversed(range(COUNT)))):
                for trans_id in ids:
                    run.push(None, input=name, trans_id=trans_id)

    plain, joined = df.graph(lambda a, b: relay(a)), df.graph(lambda a, b: first(a, b))
    at_most(
        f"join, holding {COUNT:,} ids",
        PLAIN,
        2,
        *(timed(lambda graph=graph: feed(graph), COUNT) for graph in (plain, joined)),
    )


if __name__ == "__main__":
    in_one_order()
    with_its_own_gather()
    across_orders()
