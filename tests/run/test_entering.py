"""`async with graph.start()`."""

import asyncio
import contextlib
import contextvars
import importlib

import pytest
from support.helpers import raises, write
from support.loops import on_both_loops, run_async, started, until
from support.udfs import Gate, Journal, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement

REQUEST = contextvars.ContextVar("request")


@df.pyflow
class Held:
    """Passes its gate as it is constructed, called and closed."""

    def __init__(self, gate, journal):
        self.gate, self.journal = gate, journal
        self.note("constructed")

    def note(self, step):
        self.journal.append(self.gate(step))

    def __call__(self, x):
        self.note(x)

    def close(self):
        self.note("closed")


def holding(gate, journal):
    return df.graph(lambda x: Held(gate, journal)(x))


@on_both_loops
@pytest.mark.parametrize("step", ["constructed", "pushed", "closed"])
def test_the_loop_goes_on_while_a_run_starts_finishes_and_closes(step, new_loop):
    gate, journal = Gate(step), Journal()

    async def use():
        async with holding(gate, journal).start() as run:
            assert isinstance(run, df.Run)
            run.push("pushed")

    async def main():
        task = await started(use())
        await until(lambda: gate.seen)
        assert not task.done()
        gate.open()
        await task

    run_async(main(), new_loop)
    assert journal == ["constructed", "pushed", "closed"]


@pytest.mark.parametrize("in_body", [True, False], ids=["in the block", "at its end"])
def test_cancelling_the_task_gives_up_the_work_and_still_closes_the_nodes(in_body):
    gate, journal, futures = Gate("first"), Journal(), []

    async def use():
        async with holding(gate, journal).start() as run:
            futures.extend(map(run.submit, ("first", "second")))
            if in_body:
                await asyncio.Event().wait()

    async def main():
        task = await started(use())
        await until(lambda: gate.seen and futures)
        task.cancel()
        with raises("runtime.closed"):
            await futures[1]
        task.cancel()
        gate.open()
        await asyncio.wait([task])
        assert task.cancelled()
        assert journal == ["constructed", "first", "closed"]

    run_async(main())


def test_cancelling_a_start_closes_what_was_constructed():
    gate, journal = Gate("constructed"), Journal()

    async def use():
        async with holding(gate, journal).start():
            journal.append("entered")

    async def main():
        task = await started(use())
        await until(lambda: gate.seen)
        task.cancel()
        await asyncio.sleep(0)
        gate.open()
        await asyncio.wait([task])
        assert task.cancelled() and journal == ["constructed", "closed"]

    run_async(main())


def test_a_start_that_fails_raises_in_every_form():
    graph = holding(lambda _: 1 / 0, [])

    async def main():
        with raises("runtime.init_failed", "ZeroDivisionError"):
            async with graph.start():
                pytest.fail("it started")
        with raises("runtime.init_failed", "ZeroDivisionError"):
            graph.start()

    run_async(main())


def test_any_other_start_in_a_coroutine_gives_a_started_run():
    async def main():
        run = through(same).start()
        assert run(1) == 1
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(run)
            future = run.submit(2)
        assert future.result(0) == 2 and "closed" in repr(run)

    run_async(main())


@pytest.mark.shares_memory
def test_constructors_see_the_variables_of_the_task():
    journal = Journal()

    async def main():
        REQUEST.set("mine")
        async with holding(lambda _: REQUEST.get(), journal).start():
            assert journal == ["mine"]

    run_async(main())


def test_a_module_may_start_a_run_as_it_is_imported(tmp_path, monkeypatch):
    source = """
        import asyncio, importlib
        from support.udfs import relay
        import dflowc as df

        @df.graph
        def graph(x):
            importlib.import_module(__name__)
            return relay(x)

        async def main():
            async with graph.start() as run:
                return await run.submit(1)

        result = asyncio.run(main())
    """
    write(tmp_path / "starts_when_imported.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("starts_when_imported").result == 1
