"""What each `order` costs for a message, and what "none" gains where one request in a hundred is slow."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from _measure import at_least, at_most, timed
from _stages import SMALL, drain, relay, repeat

import dflowc as df

ITEMS = [SMALL] * 20_000


def cost_of(order: str, placement: str) -> None:
    graph = repeat(relay.options(placement=placement), 3)
    with graph.start() as ordered, graph.start(order=order) as free:
        timers = [timed(lambda run=run: drain(run.map(ITEMS)), len(ITEMS)) for run in (ordered, free)]
        at_most(f'order="{order}", placement {placement}', 'order="run"', 1.25, *timers, rounds=15)


def quick_among_slow(submit: Callable[[float], Future[Any]]) -> float:
    """The 95th percentile of requests that take 1 ms, when one in a hundred takes 250 ms."""
    delays, futures = [], []
    for index in range(400):
        is_slow, start = index % 100 == 50, time.perf_counter()
        futures.append(submit(0.25 if is_slow else 0.001))
        if not is_slow:
            futures[-1].add_done_callback(lambda _, start=start: delays.append(time.perf_counter() - start))
        time.sleep(0.003)
    wait(futures)
    return float(np.percentile(delays, 95))


def tail(placement: str) -> None:
    sleep = df.pyflow(lambda seconds: time.sleep(seconds), replicas=4, placement=placement)
    with ThreadPoolExecutor(4) as pool, repeat(sleep, 1).start(order="none") as run:
        submits = functools.partial(pool.submit, time.sleep), run.submit
        timers = [functools.partial(quick_among_slow, submit) for submit in submits]
        at_least(f"p95 beside slow requests, placement {placement}", "ThreadPoolExecutor", 0.8, *timers, 3)


if __name__ == "__main__":
    for placement in ("thread", "process"):
        for order in ("stream", "none"):
            cost_of(order, placement)
        tail(placement)
