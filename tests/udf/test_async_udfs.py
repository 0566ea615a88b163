"""Async functions, methods and generators, which run as the tasks of their replica's event loop."""

import asyncio
import contextvars
import functools
import os
import signal
import threading
from collections.abc import AsyncIterator
from typing import Annotated

import numpy as np
import pytest
from support.helpers import count_own, pid_of, raises
from support.udfs import (
    NEVER,
    PATIENCE,
    Gate,
    Journal,
    count_up,
    eventually,
    one_node,
    relay,
    results,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])
Vector = Annotated[np.ndarray, df.Spec(np.float32, "n")]


@df.pyflow
async def held(x, gate):
    return await gate.wait(x)


@df.pyflow
async def hang(x, journal):
    try:
        if x == "hang":
            journal.append("began")
            await asyncio.sleep(NEVER)
        return x
    except asyncio.CancelledError:
        journal.append("cancelled")
        raise


@df.pyflow
async def ticks(count, journal=None):
    try:
        for index in range(count):
            await asyncio.sleep(0)
            yield index
    finally:
        await asyncio.sleep(0)
        if journal is not None:
            journal.append("closed")


@every_order
def test_results_keep_their_order_and_a_failure_is_one_transaction_s(order):
    async def uneven(x):
        await asyncio.sleep(x % 3 * 0.002)
        return x + 1, 10 // (x - 7)

    with one_node(uneven, outputs=2).start(order=order) as run:
        futures = [run.submit(x) for x in range(100)]
        assert results(futures) == [
            (x + 1, 10 // (x - 7)) if x != 7 else "runtime.udf_failed" for x in range(100)
        ]
        assert isinstance(futures[7].exception().__cause__, ZeroDivisionError)
        assert list(run.map(range(8, 300))) == [(x + 1, 10 // (x - 7)) for x in range(8, 300)]


@pytest.mark.parametrize(("options", "expected"), [({}, 64), ({"concurrency": 3}, 3), ({"replicas": 2}, 128)])
def test_a_function_has_as_many_calls_in_flight_as_it_may(options, expected):
    gate = Gate()
    with df.graph(lambda x: held.options(**options)(x, gate)).start() as run:
        futures = [run.submit(x) for x in range(150)]
        gate.await_entry(expected)
        assert sorted(gate.seen) == list(range(expected))
        gate.open()
        assert results(futures) == list(range(150))


def test_a_slow_call_delays_no_other_without_order():
    gate = Gate("slow")
    with df.graph(lambda x: held(x, gate)).start(order="none") as run:
        slow = run.submit("slow")
        assert list(run.map(range(500))) == list(range(500)) and not slow.done()
        gate.open()
        assert slow.result(PATIENCE) == "slow"


@pytest.mark.shares_memory
def test_many_calls_need_no_more_threads():
    gate = Gate()
    with df.graph(lambda x: held.options(concurrency=300)(x, gate)).start() as run:
        futures = [run.submit(0)]
        gate.await_entry()
        threads = count_own("task")
        futures += map(run.submit, range(1, 300))
        gate.await_entry(300)
        assert count_own("task") <= threads
        gate.open()
        assert results(futures) == list(range(300))


class Account:
    """Loses an update if two of its calls overlap."""

    total = 0

    async def add(self, amount):
        total = self.total
        await asyncio.sleep(0.001)
        self.total = total + amount
        return self.total

    async def subtract(self, amount):
        return await self.add(-amount)

    def read(self, *_):
        return self.total


def test_an_object_s_calls_do_not_overlap_by_default():
    @df.graph
    def graph(x):
        account = df.pyflow(Account)()
        return account.add(x), account.subtract(relay(x))

    with graph.start(order="none") as run:
        list(run.map([1] * 40))
        assert sorted(map(abs, run(5))) == [0, 5]


def test_async_and_plain_procs_feed_each_other():
    @df.graph
    def graph(x):
        account = df.pyflow(Account)()
        return account.read(relay(account.add(x)))

    with graph.start() as run:
        assert list(run.map([1] * 30)) == list(range(1, 31))


@df.pyflow(concurrency=4)
class Client:
    def __init__(self, journal):
        self.journal, self.home = journal, (asyncio.get_running_loop(), threading.get_ident())
        self.background = asyncio.create_task(self.stay())

    def is_at_home(self):
        return self.home == (asyncio.get_running_loop(), threading.get_ident())

    async def stay(self):
        try:
            await asyncio.sleep(NEVER)
        finally:
            self.journal.append("background task ended")

    async def __call__(self, _):
        return self.is_at_home()

    async def close(self):
        await asyncio.sleep(0.001)
        self.journal.append(("closed", self.is_at_home()))


def test_an_object_lives_on_one_loop_and_leaves_no_task():
    journal = Journal()
    assert df.graph(lambda x: Client(journal)(x)).run(0) is True
    assert journal == [("closed", True), "background task ended"]


def test_close_alone_may_be_async():
    class Plain:
        def __call__(self, x):
            return x

        async def close(self):
            await asyncio.sleep(0)
            journal.append("closed")

    journal = Journal()
    assert one_node(Plain, replicas=1).run(1) == 1
    assert journal == ["closed"]


def test_a_constructor_that_raises_fails_the_start():
    class Broken(Account):
        def __init__(self):
            raise ValueError("no service")

    with raises("runtime.init_failed", "no service"):
        df.graph(lambda x: df.pyflow(Broken)().add(x)).start()


def test_cancelling_a_transaction_cancels_its_task():
    journal = Journal()
    with df.graph(lambda x: hang.options(concurrency=1)(x, journal)).start() as run:
        future = run.submit("hang")
        eventually(lambda: journal)
        assert future.cancel()
        assert run("next", timeout=PATIENCE) == "next"
        assert journal == ["began", "cancelled"]


def test_closing_a_run_cancels_its_tasks():
    journal = Journal()
    run = df.graph(lambda x: hang(x, journal)).start()
    futures = [run.submit("hang") for _ in range(5)]
    eventually(lambda: len(list(journal)) == 5)
    run.close()
    assert journal == ["began"] * 5 + ["cancelled"] * 5
    assert all(future.done() for future in futures)


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopAsyncIteration])
def test_any_exception_fails_only_its_call(error):
    async def odd(x):
        await asyncio.sleep(0)
        if x:
            raise error
        return x

    with one_node(odd, concurrency=2).start() as run:
        assert results([run.submit(1), run.submit(0)]) == ["runtime.udf_failed", 0]


def test_a_udf_that_stops_its_loop_or_cancels_other_tasks_does_not_hang_the_node():
    async def wild(x):
        if x == "hang":
            await asyncio.sleep(NEVER)
        asyncio.get_running_loop().stop()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        return x

    with one_node(wild, concurrency=2).start() as run:
        assert results([run.submit("hang"), run.submit("wild")]) == ["runtime.udf_failed", "wild"]
        assert run("again") == "again"


def test_the_context_is_the_task_s_own_and_its_children_s():
    async def child():
        return df.context().stream_id

    async def who(x):
        await asyncio.sleep(0.001 * (x % 3))
        on_thread = await asyncio.to_thread(lambda: df.context().stream_id)
        return {df.context().stream_id, await asyncio.create_task(child()), on_thread}

    with one_node(who, concurrency=16).start() as run:
        assert results([run.submit(x, stream_id=x) for x in range(40)]) == [{x} for x in range(40)]


variable = contextvars.ContextVar("variable")


@pytest.mark.shares_memory
def test_a_task_has_its_caller_s_context_variables():
    async def read(_):
        await asyncio.sleep(0.001)
        return variable.get()

    def submit(value):
        variable.set(value)
        return run.submit(0)

    with one_node(read, concurrency=8).start() as run:
        assert results([contextvars.copy_context().run(submit, x) for x in range(20)]) == list(range(20))


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_value_is_taken_before_another_task_can_change_it(size):
    class Reuses:
        def __init__(self):
            self.buffer = np.zeros(size)

        async def result(self, x):
            await asyncio.sleep(0)
            self.buffer[:] = x
            return self.buffer

        async def items(self, x):
            for index in range(3):
                self.buffer[:] = x + index
                yield self.buffer

    @df.graph
    def graph(x):
        reuses = df.pyflow(Reuses, concurrency=8)()
        return reuses.result(x), reuses.items(x)

    with graph.start() as run:
        for x, (result, items) in enumerate(run.map(range(40))):
            assert [set(each) for each in (result, *items)] == [{x}, {x}, {x + 1}, {x + 2}]


@pytest.mark.shares_memory
def test_a_new_array_is_not_copied():
    async def make(n):
        await asyncio.sleep(0)
        return np.zeros(n)

    async def make_items(array):
        yield np.ones_like(array)

    with df.graph(lambda n: df.pyflow(make_items)(df.pyflow(make)(n))).start() as run:
        assert run(100_000)[0].sum() == 100_000
        assert [node["copies"] for node in run.stats()["nodes"].values()] == [0, 0]


def test_specs_are_checked():
    async def shrink(x: Vector, parts: list[Vector]) -> list[Vector]:
        return [x[1:]] if x[0] else parts

    async def items(x: Vector) -> AsyncIterator[Vector]:
        try:
            yield x
            yield x[1:] if x[0] else x
        finally:
            journal.append("closed")

    journal, good, bad = Journal(), np.zeros(3, np.float32), np.ones(3, np.float32)
    with df.graph(lambda x, parts: df.pyflow(shrink)(x, parts)).start() as run:
        assert len(run(good, [good])) == 1
        assert results([run.submit(bad, [good]), run.submit("text", [])]) == ["misconfig.type"] * 2
    with one_node(items, concurrency=2).start() as run:
        assert results([run.submit(bad)]) == ["misconfig.type"] and journal == ["closed"]
        assert len(run(good)) == 2


def test_batches_overlap():
    async def square(items: list[int]) -> list[int]:
        await gate.wait(tuple(each.trans_id for each in df.context().members))
        return [ValueError() if each == 5 else each * each for each in items]

    gate = Gate()
    with one_node(square, batch=df.Batch(4, timeout=NEVER), concurrency=3).start() as run:
        futures = [run.submit(x) for x in range(16)]
        gate.await_entry(3)
        assert gate.seen == [(1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11, 12)]
        gate.open()
        assert results(futures) == [x * x if x != 5 else "runtime.udf_failed" for x in range(16)]


@every_order
def test_generators_give_their_items_in_order(order):
    with df.graph(lambda n: ticks(ticks(n))).start(order=order, queue_depth=2) as run:
        counts = [0, 1, 9, 3, 20, 2] * 3
        assert list(run.map(counts)) == [[each for item in range(n) for each in range(item)] for n in counts]


@pytest.mark.parametrize("generator", [ticks, count_up.options(concurrency=2)], ids=["async", "plain"])
def test_an_unread_generator_holds_up_no_other(generator):
    with one_node(generator).start(order="none") as run:
        endless = run.stream(10**12)
        assert next(endless).value == 0
        assert run(2000, timeout=PATIENCE) == list(range(2000))
        assert [next(endless).value for _ in range(100)] == list(range(1, 101))
        endless.close()


def test_a_generator_waits_for_room_and_is_closed_when_it_is_cancelled():
    async def endless(_):
        try:
            while True:
                journal.append("item")
                yield 0
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    journal, closed = Journal(), Journal()
    with one_node(endless, queue_depth=2).start(queue_depth=2) as run:
        samples = run.stream(0)
        next(samples)
        samples.close()
        eventually(lambda: closed)
        assert len(list(journal)) < 10


def test_a_failure_further_down_cancels_a_generator_that_is_awaiting():
    async def one_then_nothing(x):
        yield x
        await asyncio.sleep(NEVER)

    with df.graph(lambda x: df.pyflow(lambda x: 1 // x)(df.pyflow(one_then_nothing)(x))).start() as run:
        assert results([run.submit(0)]) == ["runtime.udf_failed"]


def test_a_generator_that_never_awaits_lets_other_tasks_run():
    async def busy(is_endless):
        yield 0
        while is_endless:
            yield df.SKIP

    with one_node(busy, concurrency=2).start(order="none") as run:
        endless = run.submit(True)
        assert run(False, timeout=PATIENCE) == [0]
        endless.cancel()


def test_a_source_numbers_its_items():
    async def source():
        for _ in range(100):
            yield df.context().trans_id

    with df.graph(lambda: relay(df.pyflow(source)())).start() as run:
        assert [(each.trans_id, each.value) for each in run] == [(n, n) for n in range(1, 101)]


def test_a_source_that_is_awaiting_is_cancelled_when_the_run_ends():
    async def source():
        try:
            yield 1
            await asyncio.sleep(NEVER)
        finally:
            journal.append("closed")

    journal = Journal()
    with df.graph(lambda: df.pyflow(source)()).start() as run:
        assert run.pull(timeout=PATIENCE).value == 1
        run.close_input()
        assert values(run) == [] and journal == ["closed"]


def test_decorators_and_partials_keep_a_function_async():
    async def add(x, y):
        return x + y

    @functools.wraps(add)
    def cached(x, y):
        return "cached" if x else add(x, y)

    assert one_node(functools.partial(add, y=2), replicas=1).run(1) == 3
    with df.graph(lambda x: df.pyflow(cached)(x, 2)).start() as run:
        assert list(run.map([0, 1])) == [2, "cached"]


def test_a_plain_function_that_returns_a_coroutine_is_told_so():
    with raises("misconfig.type", "gave a coroutine", "async def"):
        one_node(lambda x: asyncio.sleep(0, x), replicas=1).run(1)


def test_async_code_replaces_async_code_between_transactions():
    async def negate(x, _):
        return -x

    gate = Gate(1)
    with df.graph(lambda x: held(x, gate)).start() as run:
        with raises("misconfig.graph_shape", "only one of it and", "is async"):
            run.replace("held", lambda x, _: x)
        first = run.submit(1)
        gate.await_entry()
        gate.open()
        run.replace("held", negate)
        assert results([first, run.submit(2)]) == [1, -2]


def test_a_bundle_keeps_a_function_async(tmp_path):
    df.graph(lambda n: ticks(n)).save(tmp_path / "bundle")
    assert df.load(tmp_path / "bundle").run(3) == [0, 1, 2]


@pytest.mark.shares_memory
def test_a_dead_executor_fails_the_calls_that_it_had_begun_and_no_others():
    gate = Gate(0, 1, 2)
    node = held.options(placement="process", restarts=1, concurrency=3)
    with df.graph(lambda x: node(x, gate)).start() as run:
        futures = [run.submit(x) for x in range(6)]
        gate.await_entry(3)
        os.kill(pid_of(run, "held"), signal.SIGKILL)
        assert results(futures) == ["runtime.executor_died"] * 3 + [3, 4, 5]


@pytest.mark.shares_memory
def test_calls_that_a_blocked_executor_has_not_begun_are_sent_again():
    async def blocking(x):
        return gate(x)

    gate = Gate(0)
    with one_node(blocking, placement="process", restarts=1).start() as run:
        futures = [run.submit(0)]
        gate.await_entry()
        futures += map(run.submit, (1, 2))
        eventually(lambda: run.stats()["nodes"]["node"]["calls"] == 3)
        os.kill(pid_of(run, "node"), signal.SIGKILL)
        assert results(futures) == ["runtime.executor_died", 1, 2]


@pytest.mark.shares_memory
def test_executors_share_a_burst():
    async def where(x):
        await gate.wait(x)
        return df.context().replica

    gate = Gate()
    with one_node(where, placement="process", replicas=2).start() as run:
        futures = [run.submit(x) for x in range(20)]
        gate.await_entry(20)
        gate.open()
        assert sum(results(futures)) == 10


async def reads_queues(queue: df.Queue):
    yield queue.get()


class Mixed(Account):
    def drain(self, queue: df.Queue):
        yield from queue


@pytest.mark.shares_memory
@pytest.mark.parametrize(
    ("function", "code", "fragment"),
    [
        (lambda x: df.pyflow(reads_queues)(x), "misconfig.option", "use a class with an async method"),
        (
            lambda x: (mixed := df.pyflow(Mixed)()).drain(mixed.add(x)),
            "misconfig.option",
            "a node of its own",
        ),
        (lambda x: held.options(native=True)(x, None), "build.unsupported", "is async"),
        (lambda x: relay.options(concurrency=2)(x), "misconfig.option", "use replicas"),
    ],
)
def test_bad_combinations_are_refused_with_the_way_out(function, code, fragment):
    with raises(code, fragment):
        df.graph(function).start()


@pytest.mark.any_placement
@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_a_paused_generator_goes_on_for_a_caller_that_waits_for_the_whole_run(order):
    @df.pyflow
    async def count(limit):
        for number in range(limit):
            yield number

    with df.graph(lambda limit: count(limit)).start(order=order) as run:
        unread = run.stream(200)
        eventually(lambda: run.stats()["edges"][-1]["messages"] > 16)
        run.close_input()
        run.wait(timeout=PATIENCE)
        assert [sample.value for sample in unread] == list(range(200))
