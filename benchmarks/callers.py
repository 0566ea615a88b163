"""Futures and asyncio tasks that call one pass-through stage, against a ThreadPoolExecutor with one thread;
and `async for`, against an asyncio.Queue.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from _measure import Timer, at_least, timed
from _stages import SMALL, relay, repeat

import dflowc as df

COUNT = 10_000


def futures(submit: Callable[[Any], Future[Any]]) -> Timer:
    return timed(lambda: [each.result() for each in [submit(SMALL) for _ in range(COUNT)]], COUNT)


def tasks(call: Callable[[Any], Awaitable[Any]], count: int) -> Timer:
    async def caller() -> None:
        for _ in range(COUNT // count):
            await call(SMALL)

    async def callers() -> None:
        await asyncio.gather(*(caller() for _ in range(count)))

    return timed(lambda: asyncio.run(callers()), COUNT // count * count)


@df.pyflow
def numbers(count: int) -> Iterator[int]:
    yield from range(count)


async def read_a_queue() -> None:
    queue: asyncio.Queue[int] = asyncio.Queue(16)

    async def produce() -> None:
        for number in range(COUNT):
            await queue.put(number)

    producer = asyncio.create_task(produce())
    for _ in range(COUNT):
        await queue.get()
    await producer


async def read(samples: AsyncIterable[df.Sample]) -> None:
    async for sample in samples:
        if sample.value == COUNT - 1:
            return


def time_async_for() -> None:
    peer = timed(lambda: asyncio.run(read_a_queue()), COUNT)
    with repeat(numbers, 1).start() as run:

        def pull() -> None:
            run.push(COUNT)
            asyncio.run(read(run))

        streamed = timed(lambda: asyncio.run(read(run.stream(COUNT))), COUNT)
        at_least("async for over run.stream", "asyncio.Queue", None, peer, streamed)
        at_least("async for over a run", "asyncio.Queue", None, peer, timed(pull, COUNT))


def main() -> None:
    with ThreadPoolExecutor(1) as pool, repeat(relay, 1).start() as run:
        submit = partial(pool.submit, lambda x: x)
        at_least("10,000 futures, one stage", "ThreadPoolExecutor", 3, futures(submit), futures(run.submit))
        for name, count, target in (("32 tasks that await", 32, 3), ("one task that awaits", 1, None)):
            timers = [tasks(call, count) for call in (lambda x: asyncio.wrap_future(submit(x)), run.submit)]
            at_least(f"{name} one stage", "ThreadPoolExecutor", target, *timers)
    time_async_for()


if __name__ == "__main__":
    main()
