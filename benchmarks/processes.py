"""Executors, beside multiprocessing, one copy, one replica and a bare interpreter."""

import contextlib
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

import dflowc as df

SMALL = np.arange(16, dtype=np.float32)
MEDIUM = np.zeros(1 << 16, np.uint8)
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype=np.uint8)


def relay(x: Any) -> Any:
    return x


def invert(x: np.ndarray) -> np.ndarray:
    return ~x


def count_primes(limit: int) -> int:
    return sum(all(number % each for each in range(2, int(number**0.5) + 1)) for number in range(2, limit))


def chain(function: Callable[[Any], Any], length: int, **options: Any) -> df.Graph:
    def stages(x: df.Stream) -> df.Stream:
        for _ in range(length):
            x = df.pyflow(function, placement="process", **options)(x)
        return x

    return df.graph(stages)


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


def main() -> bool:
    results = []
    with contextlib.closing(QueueChain(relay)) as peer, chain(relay, 3).start() as run:
        target = np.empty_like(FRAME)
        record = {"id": 1, "text": "a few words"}
        results += [
            at_least("process round trip", 6, one_by_one(peer, SMALL, 1000), one_by_one(run, SMALL, 1000)),
            at_least("process stream", 12, streamed(peer, SMALL, 10_000), streamed(run, SMALL, 10_000)),
            at_least("stream of dicts", 1, streamed(peer, record, 10_000), streamed(run, record, 10_000)),
            at_most(
                "1080p frame",
                3,
                one_by_one(lambda x: np.copyto(target, x), FRAME, 100),
                one_by_one(run, FRAME, 100),
            ),
        ]
    with contextlib.closing(QueueChain(invert)) as peer, chain(invert, 3).start() as run:
        results.append(
            at_least(
                "stream of new 64 KiB arrays", 1, streamed(peer, MEDIUM, 2000), streamed(run, MEDIUM, 2000)
            )
        )
    with chain(count_primes, 1).start() as one, chain(count_primes, 1, replicas=2).start() as two:
        # Long rounds, since a virtual machine's idle core takes a while to come up to speed.
        ours = streamed(two, 5000, 1000)
        results.append(at_least("two replicas", 1.8, streamed(one, 5000, 300), ours))
        # What the cores themselves allow.
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            bare = timed(lambda: pool.map(count_primes, [5000] * 1000, chunksize=1), 1000)
            results.append(at_least("the same, against a Pool", 0.95, bare, ours))
    graph, command = chain(relay, 1), [sys.executable, "-c", "import numpy"]
    results.append(
        at_most(
            "executor start",
            1.5,
            timed(lambda: subprocess.run(command, check=True)),
            lambda: time_to_start(graph),
        )
    )
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
