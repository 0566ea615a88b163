"""Executors, beside multiprocessing, one copy, one replica and a bare interpreter."""

import contextlib
import functools
import itertools
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from _measure import at_least, at_most, timed
from _stages import SMALL, repeat

import dflowc as df

MEDIUM = np.zeros(1 << 16, np.uint8)
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype=np.uint8)


def relay(x: Any) -> Any:
    return x


def invert(x: np.ndarray) -> np.ndarray:
    return ~x


def count_primes(limit: int) -> int:
    return sum(all(number % each for each in range(2, int(number**0.5) + 1)) for number in range(2, limit))


def chain(function: Callable[[Any], Any], length: int, **options: Any) -> df.Graph:
    return repeat(df.pyflow(function, placement="process", **options), length)


def forward(function: Callable[[Any], Any], source: Any, sink: Any) -> None:
    while (item := source.get()) is not None:
        sink.put(function(item))
    sink.put(None)


class QueueChain:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.queues = [spawn.Queue(16) for _ in range(4)]
        for pair in itertools.pairwise(self.queues):
            spawn.Process(target=forward, args=(function, *pair), daemon=True).start()

    def __call__(self, item: Any) -> Any:
        self.queues[0].put(item)
        return self.queues[-1].get()

    def map(self, items: list[Any]) -> Iterator[Any]:
        threading.Thread(target=lambda: [self.queues[0].put(item) for item in items]).start()
        return (self.queues[-1].get() for _ in items)

    def close(self) -> None:
        self(None)


def one_by_one(call: Callable[[Any], Any], item: Any, count: int) -> Callable[[], float]:
    return timed(lambda: sum(call(item) is not None for _ in range(count)), count)


def streamed(run: Any, item: Any, count: int) -> Callable[[], float]:
    return timed(lambda: sum(1 for _ in run.map([item] * count)), count)


def time_to_start(graph: df.Graph) -> float:
    start = time.perf_counter()
    with graph.start():
        return time.perf_counter() - start


def against_queues() -> None:
    queues = "multiprocessing.Queue"
    with contextlib.closing(QueueChain(relay)) as peer, chain(relay, 3).start() as run:
        at_least(
            "processes, round trip of 64 B",
            queues,
            6,
            *(one_by_one(each, SMALL, 1000) for each in (peer, run)),
        )
        for name, item, target in (("64 B", SMALL, 12), ("small dicts", {"id": 1, "text": "a few words"}, 1)):
            at_least(
                f"processes, stream of {name}",
                queues,
                target,
                *(streamed(each, item, 10_000) for each in (peer, run)),
            )
        copy = functools.partial(np.copyto, np.empty_like(FRAME))
        trips = (one_by_one(each, FRAME, 100) for each in (copy, run))
        at_most("processes, round trip of 1080p", "one copy of it", 3, *trips)
    with contextlib.closing(QueueChain(invert)) as peer, chain(invert, 3).start() as run:
        streams = (streamed(each, MEDIUM, 2000) for each in (peer, run))
        at_least("processes, each making 64 KiB anew", queues, 1, *streams)


def two_replicas() -> None:
    name = "pure Python on two replicas"
    with chain(count_primes, 1).start() as one, chain(count_primes, 1, replicas=2).start() as two:
        # Long rounds, since a virtual machine's idle core takes a while to come up to speed.
        ours = streamed(two, 5000, 1000)
        at_least(name, "one replica", 1.8, streamed(one, 5000, 300), ours)
        # What the cores themselves allow.
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            bare = timed(lambda: pool.map(count_primes, [5000] * 1000, chunksize=1), 1000)
            at_least(name, "multiprocessing.Pool(2)", 0.95, bare, ours)


def start_up() -> None:
    graph, command = chain(relay, 1), [sys.executable, "-c", "import numpy"]
    bare = timed(lambda: subprocess.run(command, check=True))
    at_most("start with one executor", "a Python that imports NumPy", 1.5, bare, lambda: time_to_start(graph))


if __name__ == "__main__":
    against_queues()
    two_replicas()
    start_up()
