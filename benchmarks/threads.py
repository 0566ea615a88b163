"""Three pass-through Python stages against three threads with queue.Queue, and six stages that sleep."""

import itertools
import queue
import threading
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from _measure import at_least, timed
from _stages import SMALL, relay, repeat

import dflowc as df


@df.pyflow
def nap(x: np.ndarray) -> np.ndarray:
    time.sleep(0.005)
    return x


class Queues:
    def __init__(self) -> None:
        self.queues: list[queue.Queue[Any]] = [queue.Queue(16) for _ in range(4)]
        for source, sink in itertools.pairwise(self.queues):
            threading.Thread(target=self.feed, args=(sink, self.drain(source)), daemon=True).start()

    @staticmethod
    def drain(source: queue.Queue[Any]) -> Iterable[Any]:
        while True:
            yield source.get()

    @staticmethod
    def feed(sink: queue.Queue[Any], items: Iterable[Any]) -> None:
        for item in items:
            sink.put(item)

    def __call__(self, item: Any) -> Any:
        self.queues[0].put(item)
        return self.queues[-1].get()

    def map(self, items: list[Any]) -> list[Any]:
        threading.Thread(target=self.feed, args=(self.queues[0], items)).start()
        return [self.queues[-1].get() for _ in items]


def push_and_pull(run: df.Run, items: list[Any]) -> None:
    threading.Thread(target=lambda: [run.push(item) for item in items]).start()
    for _ in items:
        run.pull()


def main() -> None:
    peer, few, many = Queues(), [SMALL] * 3000, [SMALL] * 20_000
    with repeat(relay, 3).start() as run:
        trips = [timed(lambda call=call: [call(item) for item in few], len(few)) for call in (peer, run)]
        streams = [timed(lambda each=each: list(each.map(many)), len(many)) for each in (peer, run)]
        at_least("threads, round trip of 64 B", "queue.Queue", 5, *trips)
        at_least("threads, stream of 64 B", "queue.Queue", 4, *streams)
        pulled = timed(lambda: push_and_pull(run, many), len(many))
        at_least("threads, 64 B pushed and pulled", "queue.Queue", 4, streams[0], pulled)
        rows = [{"id": index, "name": "a row", "score": 0.5, "tags": ["a", "b"]} for index in range(20_000)]
        streams = [timed(lambda each=each: list(each.map(rows)), len(rows)) for each in (peer, run)]
        at_least("threads, stream of small dicts", "queue.Queue", 5, *streams)
    with repeat(nap, 6).start() as run:
        alone = timed(lambda: list(map(nap, few[:50])), 50)
        piped = timed(lambda: list(run.map(few[:200])), 200)
        at_least("six stages that each sleep 5 ms", "one alone", 0.85, alone, piped)


if __name__ == "__main__":
    main()
