"""Ways to run and watch tests of asyncio callers."""

import asyncio
import time
from pathlib import Path

import pytest
import uvloop

from support.udfs import PATIENCE

on_both_loops = pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)


def run_async(coroutine, new_loop=None):
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.001)


async def started(awaitable):
    """A task for it that has taken its first step."""

    async def wait():
        return await awaitable

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    return task


async def collect(samples):
    return [sample.value async for sample in samples]


def eventfds():
    """The ids of this process's eventfds."""
    found = set()
    for path in Path("/proc/self/fdinfo").iterdir():
        try:
            found.update(line for line in path.read_text().splitlines() if line.startswith("eventfd-id"))
        except OSError:
            continue
    return found
