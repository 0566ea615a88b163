"""The cost for each stream id, item or waiting call, with 20,000 of them against 2,000."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from _measure import at_most, timed
from _stages import SMALL, drain

import dflowc as df

FEW, MANY = 2000, 20_000
same = df.pyflow(lambda x: x)
first = df.pyflow(lambda x, _: x)


@df.pyflow(batch=df.Batch(8, 0.01))
def in_batches(values: list[Any]) -> list[Any]:
    return values


@df.pyflow
def count_up(count: int) -> Iterator[int]:
    yield from range(count)


@df.pyflow
class Slot:
    def put(self, x: Any) -> Any:
        return x

    def get(self, x: Any) -> Any:
        return x


def waiting_calls(
    count: int, order: str, below: Callable[[Any], Any] = same, cancels: bool = False, **options: Any
) -> None:
    """Each call has a stream of its own, and all wait until the last has been submitted."""
    go = threading.Event()
    gate = df.pyflow(lambda x: go.wait() and x)
    with df.graph(lambda x: below(gate(x))).start(order=order, **options) as run:
        futures = [run.submit(index, stream_id=index) for index in range(count)]
        drain(run.cancel(stream_id=index) for index in reversed(range(count)) if cancels)
        go.set()
        drain(future.exception() for future in futures)


def through_an_object(x: df.Stream) -> df.Stream:
    slot = Slot()
    return slot.get(same(slot.put(x)))


def open_windows(count: int, order: str) -> None:
    with df.graph(lambda x: df.count_batch(x, 2, timeout=1000)).start(order=order) as run:
        drain(run.push(SMALL, stream_id=index) for index in range(count))
        run.close_input()
        drain(run)


def items(count: int, order: str, join: Callable[[Any], Any]) -> None:
    with df.graph(lambda n: join(count_up(n))).start(order=order) as run:
        run(count)


def unread_streams(count: int, order: str) -> None:
    with df.graph(lambda x: same(x)).start(order=order) as run:
        for samples in reversed([run.stream(np.int64(index), stream_id=index) for index in range(count)]):
            drain(samples)


CASES: dict[str, Callable[[int, str], None]] = {
    "waiting calls": waiting_calls,
    "admitted calls": lambda *case: waiting_calls(*case, max_in_flight=10**6, queue_depth=10**5),
    "calls for one place": lambda *case: waiting_calls(*case, max_in_flight=1),
    "cancelled streams": lambda *case: waiting_calls(*case, cancels=True),
    "calls for an object": lambda *case: waiting_calls(*case, through_an_object, max_in_flight=10**6),
    "calls for a batch": lambda *case: waiting_calls(*case, in_batches),
    "streams under latest": lambda *case: waiting_calls(*case, overflow="latest"),
    "unread streams": unread_streams,
    "open windows": open_windows,
    "items with their gather": lambda *case: items(*case, lambda x: first(x, df.gather(x))),
    "items with their children": lambda *case: items(
        *case, lambda x: first(x, count_up(df.pyflow(lambda _: 2)(x)))
    ),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        for order in ("run", "stream", "none")[: 2 if case is open_windows else 3]:
            timers = [timed(lambda count=count: case(count, order), count) for count in (FEW, MANY)]  # noqa: B023
            at_most(f'{MANY:,} {name}, order="{order}"', f"{FEW:,}", 2, *timers, rounds=3)
