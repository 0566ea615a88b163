"""df.batched: requests that share the steps of their work."""

import asyncio
import decimal

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import NEVER, PATIENCE, Journal, eventually, results

import dflowc as df
from dflowc._udf import batching


def run_all(*awaitables):
    async def main():
        return await asyncio.gather(*awaitables, return_exceptions=True)

    outcomes = asyncio.run(main())
    assert not batching._queues
    return outcomes


def test_single_items_go_in_as_lists_of_at_most_max_size():
    @df.batched(max_size=3)
    def add(left, right):
        steps.append(left)
        return np.add(left, right)

    steps = []
    assert run_all(*(add(x, right=10) for x in range(7))) == list(range(10, 17))
    assert steps == [[0, 1, 2], [3, 4, 5], [6]]


def test_each_object_has_its_own_steps():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @df.batched(max_size=8)
        async def step(self, items):
            await asyncio.sleep(0)
            return [(self.factor * each, len(items)) for each in items]

    double, triple = Scale(2), Scale(3)
    assert run_all(double.step(1), triple.step(1), double.step(2)) == [(2, 2), (3, 1), (4, 2)]


def test_a_raised_exception_fails_the_step_once_and_a_returned_one_its_member():
    @df.batched(max_size=2)
    def step(items):
        steps.append(items)
        if "raise" in items:
            raise KeyError
        return [ValueError() if each == "return" else each for each in items]

    steps = []
    outcomes = run_all(*map(step, ["a", "raise", "return", "b"]))
    assert list(map(type, outcomes)) == [KeyError, KeyError, ValueError, str] and len(steps) == 2


@pytest.mark.parametrize(
    ("result", "gave"),
    [([1], "1 results"), (None, "None"), ("ab", "str"), (([1, 2], [3, 4]), "tuple"), (np.array(2), "int64")],
)
def test_a_result_that_has_not_one_item_for_each_member_fails_them_all(result, gave):
    step = df.batched(max_size=2)(lambda _: result)
    for error in run_all(step(1), step(2)):
        assert error.code == "runtime.udf_failed" and gave in str(error) and "a step of 2" in str(error)


def test_exceptions_that_asyncio_treats_specially_fail_only_their_own_members():
    @df.batched(max_size=2)
    def step(items):
        if isinstance(items[0], type):
            raise items[0]
        return items

    async def request(item):
        try:
            return await step(item)
        except BaseException as error:
            return type(error)

    cancelled = asyncio.CancelledError
    outcomes = run_all(*map(request, [SystemExit, 1, cancelled, 2, StopIteration(), 3, cancelled(), 4]))
    assert outcomes == [SystemExit, SystemExit, cancelled, cancelled, RuntimeError, 3, cancelled, 4]


def test_a_step_goes_on_to_its_end_when_its_members_are_cancelled():
    async def main():
        @df.batched(max_size=1)
        async def step(items):
            began.set()
            await release.wait()
            ended.extend(items)
            return items

        began, release = asyncio.Event(), asyncio.Event()
        first = asyncio.create_task(step("first"))
        await began.wait()
        first.cancel()
        await asyncio.wait([first])
        release.set()
        await step("second")

    ended = []
    assert run_all(main()) == [None] and ended == ["first", "second"]


def test_a_step_waits_for_more_members_and_leaves_out_cancelled_ones():
    async def main():
        step = df.batched(max_size=2, timeout=NEVER)(lambda items: [items] * len(items))
        cancelled = asyncio.create_task(step("cancelled"))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        first = asyncio.create_task(step("first"))
        await asyncio.sleep(0.01)
        assert not first.done()
        return await step("second"), await first

    assert run_all(main()) == [(["first", "second"], ["first", "second"])]
    assert run_all(df.batched(max_size=2, timeout=0.001)(lambda items: items)("alone")) == ["alone"]


def test_a_step_sees_the_context_variables_that_its_members_share():
    async def request(precision):
        decimal.setcontext(decimal.Context(prec=precision))
        return await step(0)

    step = df.batched(max_size=2)(lambda items: [decimal.getcontext().prec] * len(items))
    assert run_all(*map(request, (5, 5, 5, 6))) == [5, 5, 28, 28]


@pytest.mark.parametrize(
    "make",
    [
        lambda: df.batched(0),
        lambda: df.batched(2, timeout=-1),
        lambda: df.batched(list),
        lambda: df.batched(2)(lambda items: (yield items)),
        lambda: df.batched(2)(lambda *, items: items),
    ],
)
def test_bad_uses_are_refused(make):
    with raises("misconfig.option", "df.batched"):
        make()


@df.pyflow(concurrency=8)
class Decode:
    def __init__(self, steps, crowd):
        self.steps, self.crowd = steps, asyncio.Barrier(crowd)

    @df.batched(max_size=8)
    def step(self, states: list[int]) -> list[int]:
        self.steps.append(len(states))
        return [state - 1 for state in states]

    async def __call__(self, state):
        await self.crowd.wait()
        while state := await self.step(state):
            yield state


@pytest.mark.any_placement
def test_steady_requests_share_every_step():
    steps = Journal()
    with df.graph(lambda x: Decode(steps, 8)(x)).start(order="none") as run:
        assert results([run.submit(12) for _ in range(8)]) == [list(range(11, 0, -1))] * 8
    assert steps == [8] * 12


@pytest.mark.any_placement
def test_a_request_whose_reader_is_behind_sits_out():
    steps = Journal()
    with df.graph(lambda x: Decode(steps, 2)(x)).start(order="none") as run:
        unread = run.stream(10**9)
        assert run(1000, timeout=PATIENCE) == list(range(999, 0, -1))
        first, *_, last = steps
        assert (first, last) == (2, 1)
        assert next(unread).value == 10**9 - 1
        unread.close()


@pytest.mark.any_placement
def test_a_batched_function_can_be_a_node():
    square = df.pyflow(df.batched(max_size=4)(lambda items: np.square(items)))
    with df.graph(lambda x: square(x)).start() as run:
        assert list(run.map(range(50))) == [x * x for x in range(50)]


@pytest.mark.any_placement
def test_a_class_may_batch_its_own_calls():
    @df.pyflow(concurrency=4)
    class Square:
        @df.batched(max_size=4)
        def __call__(self, items):
            return np.square(items)

    with df.graph(lambda x: Square()(x)).start() as run:
        assert list(run.map(range(50))) == [x * x for x in range(50)]


@pytest.mark.any_placement
@pytest.mark.parametrize("is_cancelled_first", [False, True])
def test_a_step_that_hangs_is_cancelled_by_the_call_timeout(is_cancelled_first):
    @df.pyflow(concurrency=4, call_timeout=0.5)
    class Service:
        def __init__(self, events):
            self.events = events

        @df.batched(max_size=4)
        async def step(self, items):
            if items == ["hang"]:
                try:
                    self.events.append("began")
                    await asyncio.sleep(NEVER)
                finally:
                    self.events.append("ended")
            return items

        async def __call__(self, item):
            return await self.step(item)

    events = Journal()
    with df.graph(lambda x: Service(events)(x)).start() as run:
        hung = run.submit("hang")
        eventually(lambda: "began" in events)
        if is_cancelled_first:
            hung.cancel()
        eventually(lambda: "ended" in events)
        assert run("next") == "next"
