"""`async for` over a stream and over a run."""

import asyncio
import contextlib
import gc
import itertools

import pytest
from support.helpers import raises
from support.loops import collect, on_both_loops, run_async, started, until
from support.udfs import Gate, Journal, apply, count_up, fail_on_bad, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


def endless_run():
    journal = Journal()
    return df.graph(lambda x: endless(x, journal)).start(), journal


@df.pyflow
def endless(_, journal):
    try:
        yield from itertools.count()
    finally:
        journal.append("closed")


@on_both_loops
def test_a_stream_gives_each_sample_as_it_is_made_and_then_its_failure(new_loop):
    gate = Gate(1)

    def check(x):
        return 1 // (2 - gate(x))

    async def main():
        samples = run.stream(3, stream_id="door")
        first = await anext(samples)
        assert (first.value, first.stream_id) == (0, "door")
        second = await started(anext(samples))
        assert not second.done()
        gate.open()
        assert (await second).value == 1
        with raises("runtime.udf_failed", "ZeroDivisionError"):
            await anext(samples)
        assert await collect(samples) == await collect(run.stream(0)) == []

    with df.graph(lambda n: apply(count_up(n), check)).start() as run:
        run_async(main(), new_loop)


def test_a_task_that_waits_for_a_stream_is_not_held_up_by_an_unread_one():
    async def main():
        unread = run.stream(600)
        return await collect(run.stream(2)), await collect(unread)

    with df.graph(lambda n: count_up(n)).start(queue_depth=2) as run:
        assert run_async(main()) == ([0, 1], list(range(600)))


def test_leaving_a_stream_early_closes_its_generator_and_starts_no_task():
    async def main():
        tasks = asyncio.all_tasks()
        async for sample in run.stream(None):
            if sample.value == 3:
                break
        assert run.stats()["dropped"] == 1
        async with contextlib.aclosing(run.stream(None)) as samples:
            await anext(samples)
        assert run.stats()["dropped"] == 2
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == tasks
        await until(lambda: journal == ["closed"] * 2)

    run, journal = endless_run()
    with run:
        run_async(main())


def test_a_stream_whose_reader_was_cancelled_does_not_pass_for_complete():
    gate = Gate()

    async def main():
        samples = run.stream(1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(samples), 0.01)
        assert run.stats()["dropped"] == 1
        with raises("runtime.cancelled", "with the task"):
            await collect(samples)
        with raises("runtime.cancelled", "with the task"):
            list(samples)
        gate.open()

    with through(gate).start() as run:
        run_async(main())


def test_leaving_the_block_tells_a_task_that_its_stream_was_cut_short():
    async def main():
        run, _ = endless_run()
        async with run:
            task = await started(collect(run.stream(None)))
        with raises("runtime.cancelled", "not been read to its end"):
            await task

    run_async(main())


@pytest.mark.parametrize("read", [lambda run: run.stream(500), lambda run: run], ids=["stream", "run"])
def test_samples_that_are_always_ready_do_not_keep_other_tasks_out(read, monkeypatch):
    monkeypatch.setattr("dflowc._run.samples._TURN_SECONDS", 0)

    async def main():
        samples, turns = read(run), []
        if samples is run:
            run.push(500)
        await until(lambda: run.stats()["finished"] == 1)
        async for sample in samples:
            assert len(turns) == sample.value
            asyncio.get_running_loop().call_soon(turns.append, None)
            if sample.value == 499:
                break
        return len(turns)

    with df.graph(lambda n: count_up(n)).start(queue_depth=1024) as run:
        assert run_async(main()) == 499


@on_both_loops
def test_a_run_is_read_past_a_failure_which_leaving_the_block_raises(new_loop):
    seen = []

    async def main():
        async with through(fail_on_bad).start() as run:
            reader = await started(collect(run))
            for value in ("a", "bad", "c"):
                run.push(value)
            run.close_input()
            seen.extend(await reader)

    with raises("runtime.udf_failed", "a bad item"):
        run_async(main(), new_loop)
    assert seen == ["a", "c"]


def test_a_source_that_dies_is_raised_by_the_loop_outside_a_block():
    @df.pyflow
    def dying():
        yield 1
        raise OSError("unplugged")

    with (
        contextlib.closing(df.graph(lambda: dying()).start()) as run,
        raises("runtime.udf_failed", "unplugged"),
    ):
        run_async(collect(run))


def test_tasks_share_the_samples_of_a_run_and_a_cancelled_one_loses_none():
    async def read(into):
        async for sample in run:
            into.append(sample.value)

    async def main():
        seen = []
        readers = [await started(read(seen)) for _ in range(3)]
        for value in range(300):
            run.push(value)
            if value % 10 == 0:
                readers.pop(0).cancel()
                readers.append(await started(read(seen)))
        run.close_input()
        await asyncio.gather(*readers)
        return seen

    with through(same).start() as run:
        assert run_async(main()) == list(range(300))


def test_a_cancelled_reader_of_a_run_is_let_go_though_no_sample_comes():
    async def main():
        task = await started(collect(run))
        await asyncio.sleep(0)
        waiter = task._fut_waiter
        task.cancel()
        await asyncio.wait([task])
        await until(lambda: not any(type(each) is list for each in gc.get_referrers(waiter)))

    with through(same).start() as run:
        run_async(main())
