"""Async nodes beside plain asyncio, and how full the steps of df.batched are."""

import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from _measure import at_least, at_most, timed
from _rows import Row, report
from _stages import drain, repeat

import dflowc as df

CALLS = 1000
REQUESTS = 32


async def answer(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return seconds


async def gather(start: Callable[[float], Awaitable[float]], count: int, seconds: float) -> None:
    await asyncio.gather(*(start(seconds) for _ in range(count)))


def thread_count(run: df.Run) -> int:
    pids = {os.getpid(), *run.stats()["nodes"]["answer"]["pids"]}
    return sum(len(list(Path(f"/proc/{pid}/task").iterdir())) for pid in pids)


def concurrent_calls(placement: str) -> None:
    graph = repeat(df.pyflow(answer, concurrency=CALLS, placement=placement), 1)
    with asyncio.Runner() as runner, graph.start(order="none") as run:
        runner.run(gather(run.submit, 10, 0.1))
        few = thread_count(run)
        timers = [timed(lambda s=start: runner.run(gather(s, CALLS, 0.1))) for start in (answer, run.submit)]
        at_most(f"1,000 calls that sleep 100 ms, placement {placement}", "asyncio.gather", 1.3, *timers)
        many = thread_count(run)
        report(
            Row(f"threads for them, placement {placement}", f"{many}; {few} for 10 calls", is_met=many <= few)
        )
        at_least(
            f"async calls that do not wait, placement {placement}",
            "asyncio.gather",
            None,
            timed(lambda: runner.run(gather(answer, 20_000, 0)), 20_000),
            timed(lambda: drain(run.map([0.0] * 20_000)), 20_000),
        )


class Decode:
    @df.batched(max_size=REQUESTS)
    def step(self, tokens: list[int]) -> list[int]:
        # Like a model's forward pass, this blocks the loop and releases the GIL.
        time.sleep(0.001)
        return [len(tokens)] * len(tokens)

    async def __call__(self, length: int) -> AsyncIterator[int]:
        for token in range(length):
            yield await self.step(token)


async def read_replies(run: df.Run) -> list[int]:
    """Each caller asks again as its reply ends. Replies have mixed lengths, and each caller's add up to the same."""

    async def converse(caller: int) -> list[int]:
        lengths = [50 + 10 * ((caller + turn) % 20) for turn in range(20)]
        return [sample.value for length in lengths async for sample in run.stream(length)]

    return [size for sizes in await asyncio.gather(*map(converse, range(REQUESTS))) for size in sizes]


def members_of_a_step(placement: str) -> None:
    node = df.pyflow(Decode, concurrency=REQUESTS, placement=placement)
    with df.graph(lambda length: node()(length)).start(order="none") as run:
        # Each member reports the size of its step, so a step of n is in the list n times.
        mean = statistics.harmonic_mean(asyncio.run(read_replies(run)))
    name = f"df.batched, {REQUESTS} callers, steps of 1 ms, placement {placement}"
    report(Row(name, f"{mean:.2f} members in a step", is_met=mean >= REQUESTS - 1))


if __name__ == "__main__":
    for placement in ("thread", "process"):
        concurrent_calls(placement)
        members_of_a_step(placement)
