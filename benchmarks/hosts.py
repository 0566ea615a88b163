"""Three stages on Ray, beside plain Ray actors and Ray Compiled Graphs."""

import collections
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from _measure import at_least, at_most, resident_bytes, timed
from _rows import Row, report
from _stages import SMALL, drain, repeat
from ray.dag import InputNode

import dflowc as df

FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
STORE = "object_store_memory"
MOST_GROWTH = 5 * FRAME.nbytes


def relay(x: Any) -> Any:
    return x


def invert(x: np.ndarray) -> np.ndarray:
    return ~x


@ray.remote(num_cpus=0, enable_task_events=False)
class Stage:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def call(self, x: Any) -> Any:
        return self._function(x)


def chain(function: Callable[[Any], Any], length: int = 3) -> df.Graph:
    return repeat(df.pyflow(function, placement="ray"), length)


def pipelined(submit: Callable[[], Any], count: int, window: int) -> None:
    waiting: collections.deque[Any] = collections.deque()
    for _ in range(count):
        if len(waiting) == window:
            ray.get(waiting.popleft())
        waiting.append(submit())
    drain(map(ray.get, waiting))


def against_compiled_graphs() -> None:
    first, second, third = (Stage.remote(relay) for _ in range(3))
    with InputNode() as x:
        graph = third.call.bind(second.call.bind(first.call.bind(x)))
    compiled = graph.experimental_compile(_max_inflight_executions=32)
    with chain(relay).start() as run:
        at_least(
            "on Ray, stream of 64 B",
            "Ray Compiled Graphs",
            5,
            timed(lambda: pipelined(lambda: compiled.execute(SMALL), 2000, 16), 2000),
            timed(lambda: drain(run.map([SMALL] * 50_000)), 50_000),
        )
    compiled.teardown(kill_actors=True)


def against_actors(
    name: str, function: Callable[[Any], Any], item: np.ndarray, count: int, target: float | None = 1
) -> None:
    first, second, third = (Stage.remote(function) for _ in range(3))

    def submit() -> Any:
        return third.call.remote(second.call.remote(first.call.remote(item)))

    with chain(function).start() as run:
        theirs = timed(lambda: pipelined(submit, count, 16), count)
        at_least(
            f"on Ray, {name}",
            "Ray actors",
            target,
            theirs,
            timed(lambda: drain(run.map([item] * count)), count),
        )


def driver_cpu(name: str, item: np.ndarray, count: int) -> None:
    def timer(run: df.Run) -> float:
        start = time.process_time()
        drain(run.map([item] * count))
        return (time.process_time() - start) / count

    with chain(relay, 2).start() as short, chain(relay, 8).start() as long:
        at_most(
            f"on Ray, the driver's CPU with 8 stages, {name}",
            "with 2",
            1.25,
            lambda: timer(short),
            lambda: timer(long),
        )


def behind_a_slow_consumer() -> None:
    def used() -> tuple[int, int]:
        """By the processes, and in the object store. Its pages are shared, and are left out of the former."""
        pids = [pid for node in run.stats()["nodes"].values() for pid in node["pids"]]
        stored = ray.cluster_resources()[STORE] - ray.available_resources()[STORE]
        return sum(resident_bytes(pid, with_shared=False) for pid in ["self", *pids]), int(stored)

    with chain(invert).start() as run:
        sizes = []
        for _ in run.map(FRAME for _ in range(1000)):
            time.sleep(0.03)
            sizes.append(used())
    for name, each in zip(("all processes", "the object store"), zip(*sizes, strict=True), strict=True):
        early, late = max(each[:300]), max(each)
        finding = f"{early >> 20} MiB in the first 300 frames, {late >> 20} MiB in all 1,000"
        report(Row(f"on Ray, {name} behind a slow consumer", finding, is_met=late - early < MOST_GROWTH))


if __name__ == "__main__":
    ray.init("local", include_dashboard=False)
    against_compiled_graphs()
    against_actors("stream of 64 B", relay, SMALL, 1000)
    against_actors("stream of 1080p", relay, FRAME, 200)
    # We copy each input and each result once more than they do.
    against_actors("each making 1080p anew", invert, FRAME, 200, target=None)
    driver_cpu("64 B", SMALL, 50_000)
    driver_cpu("1080p", FRAME, 200)
    behind_a_slow_consumer()
