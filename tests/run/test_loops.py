"""Event loops that come and go beside a run, and runs that end under their tasks."""

import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.helpers import codes, count_own
from support.loops import collect, eventfds, on_both_loops, run_async, started, until
from support.udfs import PATIENCE, Gate, count_up, eventually, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


@on_both_loops
def test_loops_on_several_threads_share_a_run(new_loop):
    async def caller(first):
        for count in range(first, first + 10):
            assert await run.submit(count) == await collect(run.stream(count)) == list(range(count))

    async def main():
        await asyncio.gather(*map(caller, range(8)))

    with df.graph(lambda n: count_up(n)).start() as run, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_async(main(), new_loop), range(6)))
    assert run.stats()["finished"] == 6 * 8 * 10 * 2


def test_one_future_wakes_a_task_whose_rival_is_on_a_stopped_loop():
    gate = Gate()
    with through(gate).start() as run, asyncio.Runner() as first, asyncio.Runner() as second:
        future = run.submit("shared")
        tasks = {runner: runner.run(started(future)) for runner in (first, second)}
        gate.open()
        for runner, task in tasks.items():
            assert runner.run(asyncio.wait_for(task, PATIENCE)) == "shared"


@pytest.mark.shares_memory
def test_waiting_tasks_need_no_thread_and_share_one_descriptor():
    gate = Gate()

    async def main():
        run.submit(0)
        gate.await_entry()
        threads, descriptors = count_own("task"), eventfds()
        waits = [*(run.submit(1) for _ in range(200)), *(collect(run.stream(1)) for _ in range(200))]
        tasks = [await started(each) for each in waits]
        await until(lambda: len(eventfds() - descriptors) == 1)
        # The scheduler may add a worker for the one that is held.
        assert count_own("task") <= threads + 1
        gate.open()
        assert await asyncio.gather(*tasks) == [1] * 200 + [[1]] * 200

    with through(gate).start() as run:
        run_async(main())


@on_both_loops
def test_a_loop_that_closes_with_tasks_waiting_leaves_nothing_behind(new_loop):
    gate = Gate()
    with through(gate).start() as run:
        before, loop = eventfds(), new_loop()
        loop.set_exception_handler(lambda *_: None)
        future = run.submit("finishes")
        waits = [future, collect(run.stream("is never read")), collect(run)]
        tasks = [weakref.ref(loop.run_until_complete(started(each))) for each in waits]
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
        assert eventfds() <= before
        loop = weakref.ref(loop)
        del waits
        gate.open()
        assert future.result(PATIENCE) == "finishes"
        assert run_async(run.submit("on a new loop"), new_loop) == "on a new loop"
    eventually(lambda: gc.collect() >= 0 and not any(each() for each in (loop, *tasks)))


@on_both_loops
def test_a_closed_run_leaves_nothing_in_a_loop_that_goes_on(new_loop):
    variable = contextvars.ContextVar("request")

    async def request(run):
        variable.set(held := np.zeros(1))
        await run.submit(1)
        return weakref.ref(held)

    async def main():
        await run_once()
        before = eventfds(), asyncio.all_tasks()
        port = await run_once()
        assert eventfds() <= before[0] and asyncio.all_tasks() == before[1]
        await until(lambda: gc.collect() >= 0 and port() is None)

    async def run_once():
        async with through(same).start() as run:
            held = await asyncio.create_task(request(run))
            await run.submit(2)
            await until(lambda: held() is None)
        return weakref.ref(run._machine)

    run_async(main(), new_loop)


@on_both_loops
def test_closing_a_run_answers_every_waiting_task(new_loop):
    gate = Gate()

    async def main():
        tasks = [await started(each) for each in (run.submit(1), collect(run.stream(2)), collect(run))]
        await until(lambda: gate.seen)
        closing = threading.Thread(target=run.close, args=(PATIENCE,))
        closing.start()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        gate.open()
        await asyncio.to_thread(closing.join)
        return ends

    run = through(gate).start()
    assert codes(run_async(main(), new_loop)) == ["runtime.closed", "runtime.closed", []]


def test_a_run_that_fails_raises_in_every_waiting_task():
    @df.pyflow
    def broken(readings: df.Queue):
        yield 1 / readings.get()

    async def main():
        tasks = [await started(collect(run)) for _ in range(3)]
        run.push(0)
        return await asyncio.gather(*tasks, return_exceptions=True)

    with df.graph(lambda x: broken(x)).start() as run:
        assert codes(run_async(main())) == ["runtime.node_failed"] * 3


def test_a_task_that_stops_the_loop_keeps_no_other_from_its_result():
    gate = Gate()

    async def leave(future):
        await future
        raise SystemExit

    with through(gate).start() as run, asyncio.Runner() as runner:
        tasks = [runner.run(started(each)) for each in (leave(run.submit(1)), run.submit(2))]
        gate.open()
        run(3)
        with pytest.raises(SystemExit):
            runner.run(asyncio.wait(tasks))
        assert isinstance(tasks[0].exception(), SystemExit)
        assert runner.run(asyncio.wait_for(tasks[1], PATIENCE)) == 2


def test_a_plain_with_block_in_a_task_finishes_what_other_tasks_await():
    gate = Gate()

    async def main():
        with through(gate).start() as run:
            future = run.submit(1)
            task = await started(future)
            gate.open()
        assert future.done()
        return await task

    assert run_async(main()) == 1


def test_results_do_not_fill_the_memory_while_their_loop_is_blocked():
    gate = Gate(0)

    def make(x):
        return np.full(2**20, gate(x), np.uint8)

    async def main():
        tasks = [await started(run.submit(value)) for value in range(64)]
        gate.open()
        assert run.submit(64).result(PATIENCE)[0] == 64
        return [each[0] for each in await asyncio.gather(*tasks)]

    with through(make).start(memory_limit=48 * 2**20) as run:
        assert run_async(main()) == list(range(64))
