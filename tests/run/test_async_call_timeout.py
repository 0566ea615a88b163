"""`call_timeout`, and what a call knows of its cancellation, on a replica's event loop."""

import asyncio
import contextlib
import signal
import time

import numpy as np
import pytest
from support.helpers import codes, everywhere, in_executors, raises
from support.udfs import NEVER, PATIENCE, PROCESS, Gate, Journal, apply, eventually, one_node, results, values

import dflowc as df
from dflowc._run import ending

# Long enough for a quick call on a loaded machine.
LIMIT = 0.5
TIMEOUT = "runtime.timeout"


def counts(run):
    node = run.stats()["nodes"]["node"]
    return node["timeouts"], node["restarts"], node["errors"]


async def ignore_cancellation(until):
    while not until:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.001)


@everywhere
def test_the_task_is_cancelled_and_the_others_go_on(where):
    cancelled = Journal()

    async def fetch(array):
        try:
            await asyncio.sleep(0 if array[0] % 3 else NEVER)
        except asyncio.CancelledError:
            cancelled.append((int(array[0]), df.context().cancelled))
            raise
        return int(array[0])

    with one_node(fetch, call_timeout=LIMIT, placement=where).start() as run:
        outcomes = codes(run.map((np.full(100_000, each) for each in range(6)), return_exceptions=True))
        assert outcomes == [TIMEOUT, 1, 2, TIMEOUT, 4, 5] and run.health().ok
        eventually(lambda: sorted(cancelled) == [(0, True), (3, True)])
        assert run(np.ones(1)) == 1
    assert counts(run) == (2, 0, 0)
    eventually(lambda: run.stats()["debug"]["live_buffers"] == run.stats()["debug"]["live_messages"] == 0)


@everywhere
def test_each_step_is_timed_and_waiting_for_room_is_not(where):
    closed = Journal()

    async def items(count):
        try:
            for number in range(count):
                await asyncio.sleep(NEVER if number == 8 else 0)
                yield number
        finally:
            closed.append(count)

    with one_node(items, call_timeout=LIMIT, placement=where).start(queue_depth=1) as run:
        samples = run.stream(20)
        assert next(samples).value == 0
        time.sleep(1.5 * LIMIT)
        assert [next(samples).value for _ in range(7)] == list(range(1, 8))
        with raises(TIMEOUT, "a step took longer"):
            next(samples)
        eventually(lambda: closed == [20])
        assert run(3) == [0, 1, 2]
    assert counts(run) == (1, 0, 0)


@everywhere
def test_a_batch_times_out_whole(where):
    async def batched(items: list):
        await asyncio.sleep(NEVER if 0 in items else 0)
        return items

    with one_node(batched, batch=df.Batch(2, NEVER), call_timeout=LIMIT, placement=where).start() as run:
        assert results([run.submit(number) for number in range(4)]) == [TIMEOUT, TIMEOUT, 2, 3]


@everywhere
@pytest.mark.parametrize("yields_late", [False, True])
def test_a_source_that_hangs_dies(where, yields_late):
    async def camera():
        yield 0
        with contextlib.suppress(*[asyncio.CancelledError] * yields_late):
            await asyncio.sleep(NEVER)
        yield 1

    source = df.pyflow(camera, call_timeout=LIMIT, placement=where)
    with raises(TIMEOUT, "the rest of its data is lost"), df.graph(lambda: source()).start() as run:
        received = values(run)
    assert received == [0]


@in_executors
@pytest.mark.parametrize("blocks", [False, True])
def test_an_executor_is_killed_if_the_task_stays(where, blocks):
    async def stubborn(x):
        if x == "hang":
            await ignore_cancellation(blocks and time.sleep(NEVER))
        return x

    with one_node(stubborn, call_timeout=LIMIT, placement=where).start() as run:
        start = time.monotonic()
        with raises(TIMEOUT):
            run("hang")
        eventually(lambda: counts(run) == (1, 1, 0))
        assert time.monotonic() - start > LIMIT + 1 and run("next") == "next"


def test_an_executor_that_is_stopped_is_replaced_too():
    async def freeze(x):
        return signal.raise_signal(signal.SIGSTOP) if x == "stop" else x

    with one_node(freeze, call_timeout=LIMIT, concurrency=1, **PROCESS).start() as run:
        assert codes(run.map(["a", "stop", "b"], return_exceptions=True)) == ["a", TIMEOUT, "b"]


def test_health_reports_a_task_that_ignores_its_cancellation():
    released = Journal()

    async def stubborn(x):
        await ignore_cancellation(x != "hang" or released)
        return x

    with one_node(stubborn, call_timeout=LIMIT).start() as run:
        with raises(TIMEOUT):
            run("hang")
        eventually(lambda: not run.health().ok)
        assert len(run.health().problems) == 1 and run("next") == "next"
        released.append(True)
        eventually(lambda: run.health().ok)


def test_a_blocked_loop_is_a_hung_thread(monkeypatch):
    monkeypatch.setattr(ending, "GRACE_SECONDS", 0.1)

    async def blocking(_):
        eventually(lambda: False)

    with one_node(blocking, call_timeout=LIMIT).start() as run:
        with raises(TIMEOUT):
            run(0)
        eventually(lambda: "has no live replica" in str(run.health().problems))
        waiting = run.submit(1)
    assert results([waiting]) == ["runtime.closed"]


@everywhere
def test_each_task_has_its_own_deadline_and_cancellation(where):
    begun, gate = Journal(), Gate("held")

    async def listen(x):
        context = df.context()
        begun.append(x)
        if x == "stop":
            context.cancel_earlier()
        if x == "block":
            eventually(lambda: context.cancelled)
        await asyncio.sleep(0)
        return x if x != "ask" else (context.cancelled, context.deadline - time.monotonic())

    node = df.pyflow(listen, call_timeout=NEVER, placement=where)
    with df.graph(lambda x: apply(node(x), gate)).start() as run:
        held = run.submit("held")
        gate.await_entry()
        stop = run.submit("stop")
        assert results([held]) == ["runtime.cancelled"]
        gate.open()
        assert stop.result(PATIENCE) == "stop"
        blocked = run.submit("block")
        eventually(lambda: "block" in begun)
        blocked.cancel()
        asked = results([run.submit("ask", timeout=timeout) for timeout in (None, NEVER / 2)])
    for (is_cancelled, time_left), expected in zip(asked, (NEVER, NEVER / 2), strict=True):
        assert not is_cancelled and expected - PATIENCE < time_left <= expected + 1
