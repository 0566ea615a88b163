"""What `run.submit` gives, as an awaitable and as a future that threads share."""

import asyncio
import concurrent.futures
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import run_script
from support.helpers import codes, raises
from support.loops import on_both_loops, run_async, started, until
from support.udfs import PATIENCE, Gate, Journal, eventually, fail_on_bad, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


@on_both_loops
def test_a_future_is_awaited_gathered_and_made_a_task(new_loop):
    async def main():
        assert await run.submit("a") == "a"
        with raises("runtime.udf_failed", "a bad item"):
            await run.submit("bad")
        # A tuple is what StopIteration would take for its arguments.
        given = ["b", "bad", (1, 2), None]
        gathered = await asyncio.gather(*map(run.submit, given), return_exceptions=True)
        assert codes(gathered) == ["b", "runtime.udf_failed", (1, 2), None]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run.submit(value)) for value in range(1000)]
        assert [task.result() for task in tasks] == list(range(1000))
        assert await asyncio.wait_for(future := run.submit("c"), PATIENCE) == "c"
        assert await future == future.result(0) == "c"
        assert sorted([await each for each in asyncio.as_completed([run.submit(1), run.submit(2)])]) == [1, 2]

    with through(fail_on_bad).start() as run:
        run_async(main(), new_loop)


async def cancel_a_waiting_task(future):
    task = await started(future)
    task.cancel("the reason")
    with pytest.raises(asyncio.CancelledError, match="the reason"):
        await task


async def cancel_a_task_before_its_first_step(future):
    task = asyncio.ensure_future(future)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def time_out_in_wait_for(future):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.001)


async def time_out_in_a_block(future):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await future


async def fail_its_task_group(future):
    with pytest.raises(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(future)
            raise ValueError


async def cancel_it_under_its_tasks(future):
    tasks = [await started(future), asyncio.create_task(future)]
    await asyncio.sleep(0)
    await asyncio.to_thread(future.cancel)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


def test_cancelling_a_task_cancels_its_transaction():
    ways = [
        cancel_a_waiting_task,
        cancel_a_task_before_its_first_step,
        time_out_in_wait_for,
        time_out_in_a_block,
        fail_its_task_group,
        cancel_it_under_its_tasks,
    ]
    gate, below = Gate("held"), Journal()

    async def main():
        for way in ways:
            future = run.submit("held")
            await way(future)
            assert future.cancelled(), way
        gate.open()
        await run.submit("wanted")

    with through(gate, below.append).start() as run:
        run_async(main())
    assert below == ["wanted"] and run.stats()["dropped"] == len(ways)


def test_a_shielded_future_outlives_its_task():
    gate = Gate()

    async def main():
        future = run.submit("kept")
        await time_out_in_wait_for(asyncio.shield(future))
        gate.open()
        return await future

    with through(gate).start() as run:
        assert run_async(main()) == "kept"


def test_a_full_run_makes_tasks_wait_and_never_the_loop():
    gate = Gate()

    async def main():
        tasks = [asyncio.create_task(run.submit(value)) for value in range(3)]
        with raises("runtime.overloaded"):
            await run.submit(3)
        assert run.stats()["waiting"] == 2
        tasks.pop().cancel()
        await until(lambda: run.stats()["waiting"] == 1)
        with raises("runtime.timeout"):
            await run.submit(4, timeout=0.001)
        gate.open()
        return await asyncio.gather(*tasks)

    with through(gate).start(max_in_flight=1, max_waiting=2) as run:
        assert run_async(main()) == [0, 1]


def test_an_awaited_future_still_serves_threads_while_its_loop_is_blocked():
    gate, threads = Gate(), []

    async def main():
        futures = [run.submit(value) for value in range(4)]
        tasks = [await started(future) for future in futures]
        futures[0].add_done_callback(lambda _: threads.append(threading.current_thread().name))
        gate.open()
        assert futures[1].result(PATIENCE) == 1
        assert concurrent.futures.wait(futures[2:3], PATIENCE).done
        eventually(futures[3].done)
        return await asyncio.gather(*tasks)

    with through(gate).start() as run:
        assert run_async(main()) == [0, 1, 2, 3]
    assert threads == ["dflowc-dispatcher"]


def test_threads_may_wait_for_and_cancel_futures_as_they_complete():
    def use(seed):
        chance, called = random.Random(seed), []
        futures = [run.submit(value) for value in range(300)]
        for future in futures:
            chance.choice([future.cancel, future.done, lambda: None])()
        for future in futures[::3]:
            future.add_done_callback(called.append)
        assert set(concurrent.futures.as_completed(futures, PATIENCE)) == set(futures)
        assert all(future.cancelled() or future.result(0) == value for value, future in enumerate(futures))
        eventually(lambda: len(called) == 100)

    with through(same).start() as run, ThreadPoolExecutor(3) as pool:
        list(pool.map(use, range(9)))


def test_a_failure_is_unseen_only_if_nobody_awaited_it():
    async def main():
        with raises("runtime.udf_failed"):
            await run.submit("bad")
        run.submit("bad")

    with raises("runtime.udf_failed") as caught, through(fail_on_bad).start() as run:
        run_async(main())
    assert caught.value.report["failures"] == 1 and caught.value.trans_id == 2


def test_an_awaited_future_is_freed_without_a_collection():
    async def main():
        references = []
        for value in ("good", "bad"):
            future = run.submit(value)
            references.append(weakref.ref(future))
            try:
                await future
            except df.DflowError:
                assert value == "bad"
            del future
        await until(lambda: not any(each() for each in references))

    with through(fail_on_bad).start() as run:
        gc.disable()
        try:
            run_async(main())
        finally:
            gc.enable()


@pytest.mark.shares_memory
def test_a_udf_that_awaits_its_own_run_is_refused():
    def recurse(x):
        return x and asyncio.run(run.submit(0))

    with through(recurse).start() as run, raises("runtime.deadlock"):
        run(1)


def test_a_future_may_finish_during_a_collection_that_its_first_wait_sets_off():
    """Before Python 3.12, any allocation may collect garbage, and a finaliser then lets other threads run."""
    result = run_script(
        """
        import gc, threading, time
        import dflowc as df

        gate, countdown, dicts = threading.Semaphore(0), 0, []

        def let_it_finish(phase, _):
            global countdown
            if phase == "start" and threading.current_thread() is threading.main_thread():
                countdown -= 1
                if countdown == 0:
                    gate.release()
                    time.sleep(0.01)

        hold = df.pyflow(lambda x: gate.acquire() and x)
        with df.graph(lambda x: hold(x)).start() as run:
            # After this many, a future has no room left for new attributes outside a __dict__.
            futures = list(map(run.submit, range(50)))
            gate.release(50)
            assert [each.result(60) for each in futures] == list(range(50))
            gc.callbacks.append(let_it_finish)
            for number in range(40):
                future = run.submit(number)
                # With no free dict to reuse, making one may start a collection.
                dicts += [{} for _ in range(100)]
                gc.set_threshold(1)
                countdown = 1 + number % 4
                future.cancelled()
                gc.set_threshold(700)
                if countdown > 0:
                    countdown = 0
                    gate.release()
                assert future.result(60) == number
    """,
        env={"PYTHONMALLOC": "debug"},
    )
    assert result.returncode == 0, result.stderr
