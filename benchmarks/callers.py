"""Futures and asyncio tasks that call one pass-through stage, against a ThreadPoolExecutor with one thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from _measure import Timer, at_least, timed
from _stages import SMALL, relay, repeat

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


def main() -> None:
    with ThreadPoolExecutor(1) as pool, repeat(relay, 1).start() as run:
        submit = partial(pool.submit, lambda x: x)
        at_least("10,000 futures, one stage", "ThreadPoolExecutor", 3, futures(submit), futures(run.submit))
        for name, count, target in (("32 tasks that await", 32, 3), ("one task that awaits", 1, None)):
            timers = [tasks(call, count) for call in (lambda x: asyncio.wrap_future(submit(x)), run.submit)]
            at_least(f"{name} one stage", "ThreadPoolExecutor", target, *timers)


if __name__ == "__main__":
    main()
