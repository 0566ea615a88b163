"""What a call can learn of its transaction's end, and how it cancels those before it."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.helpers import CPP, raises
from support.udfs import (
    NEVER,
    PATIENCE,
    Gate,
    Journal,
    apply,
    catch_up,
    eventually,
    one_node,
    results,
    same,
    through,
)

import dflowc as df
from dflowc import flow_func as ff

pytestmark = pytest.mark.any_placement
CANCELLED = "runtime.cancelled"


class Patient:
    """Given "wait", it returns only once its call is cancelled."""

    __name__ = "patient"

    def __init__(self):
        self.begun = Journal()

    def __call__(self, x):
        context = df.context()
        if x != "wait":
            return context.cancelled
        self.begun.append(context.cancelled)
        eventually(lambda: context.cancelled)
        return x

    def await_entry(self, count=1):
        eventually(lambda: self.begun == [False] * count)


@df.pyflow
class TwoProcs:
    """In an executor, its calls are not sent ahead."""

    def first(self, x):
        return x

    def second(self, x, function):
        return function(x)


@df.pyflow
def first_step(x, function):
    yield function(x)


@df.pyflow
def later_step(x, function):
    yield from range(5)
    yield function(x)


SHAPES = {
    "call": lambda function: through(same, function),
    "proc": lambda function: df.graph(lambda x: (both := TwoProcs()).second(both.first(x), function)),
    "first step": lambda function: df.graph(lambda x: first_step(x, function)),
    "later step": lambda function: df.graph(lambda x: later_step(x, function)),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def last(result):
    return result[-1] if isinstance(result, list) else result


@every_shape
def test_a_call_sees_that_it_is_cancelled_and_the_next_is_not(shape):
    patient = Patient()
    with shape(patient).start() as run:
        for count in (1, 2):
            assert last(run("ask", timeout=PATIENCE)) is False
            future = run.submit("wait", stream_id=7)
            patient.await_entry(count)
            assert future.cancel() if count == 1 else run.cancel(stream_id=7) == 1
        assert last(run("ask", timeout=PATIENCE)) is False


@every_shape
def test_a_call_sees_that_the_run_closes(shape, caplog):
    patient = Patient()
    run = shape(patient).start()
    run.submit("wait")
    patient.await_entry()
    run.close(PATIENCE)
    assert "did not return" not in caplog.text and "AssertionError" not in caplog.text


def test_a_source_sees_that_it_is_to_stop():
    patient = Patient()

    @df.pyflow
    def source():
        yield patient("wait")

    with df.graph(lambda: source()).start() as run:
        patient.await_entry()
        run.close_input()
        assert run.pull(timeout=PATIENCE).value == "wait"


def test_a_batch_is_cancelled_once_all_its_members_are():
    gate, seen = Gate(), Journal()

    def batched(items: list):
        gate(None)
        seen.append([each.cancelled for each in (df.context(), *df.context().members)])
        eventually(lambda: df.context().cancelled)
        seen.append("cancelled")
        return items

    with one_node(batched, batch=df.Batch(2, NEVER)).start() as run:
        first, second = run.submit(1), run.submit(2)
        gate.await_entry()
        first.cancel()
        gate.open()
        eventually(lambda: seen)
        second.cancel()
        eventually(lambda: seen == [[False] * 3, "cancelled"])


@pytest.mark.shares_memory
def test_a_call_sees_its_call_timeout():
    with through(Patient(), call_timeout=0.01).start() as run:
        with raises("runtime.timeout"):
            run("wait")
        eventually(lambda: run.health().ok)


def test_another_thread_may_ask():
    begun = Journal()

    def delegate(x):
        context = df.context()
        begun.append(x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(eventually, lambda: x != "wait" or context.cancelled).result()

    with through(delegate).start() as run:
        future = run.submit("wait")
        eventually(lambda: begun)
        future.cancel()
        assert run("next", timeout=PATIENCE) is None


@pytest.mark.shares_memory
def test_a_context_outlives_its_call_and_its_run():
    kept, gate = [], Gate("wait")
    with through(lambda x: (kept.append(df.context()), gate(x))).start() as run:
        run("done")
        future = run.submit("wait")
        gate.await_entry()
        future.cancel()
        gate.open()
        run("done")
    del run, future
    assert [context.cancelled for context in kept] == [False, True, False]
    with raises("misconfig.graph_shape", "a call that is under way"):
        kept[0].cancel_earlier()
    assert pickle.loads(pickle.dumps(kept[0])) == copy.deepcopy(kept[0]) == kept[0]


def test_outside_a_run_nothing_is_cancelled():
    context = df.context()
    assert (context.cancelled, context.deadline, context.cancel_earlier()) == (False, None, None)


def time_left(_):
    deadline = df.context().deadline
    return deadline and deadline - time.monotonic()


@every_shape
def test_the_deadline_is_the_callers(shape):
    with shape(time_left).start() as run:
        for _ in range(3):
            assert last(run(0)) is None
            assert NEVER - PATIENCE < last(run(0, timeout=NEVER)) <= NEVER + 1
        run.push(0, timeout=NEVER)
        run.close_input()
        assert [sample.value for sample in run][-1] is None


def test_the_deadline_is_the_sooner_of_two():
    with through(time_left, call_timeout=NEVER).start() as run:
        for timeout, expected in [(None, NEVER), (2 * NEVER, NEVER), (NEVER / 2, NEVER / 2)]:
            assert expected - PATIENCE < run(0, timeout=timeout) <= expected + 1


def test_a_batch_has_the_deadline_of_its_most_patient_member():
    def batched(items: list):
        return list(map(time_left, items))

    with one_node(batched, batch=df.Batch(2, NEVER)).start() as run:
        assert results([run.submit(0, timeout=NEVER), run.submit(0)]) == [None, None]
        assert min(results([run.submit(0, timeout=NEVER), run.submit(0, timeout=NEVER / 2)])) > NEVER / 2 + 1


def interrupt(x):
    if x == "stop":
        df.context().cancel_earlier()
    return x


@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_cancel_earlier_cancels_only_the_earlier_ones_of_its_stream(order):
    gate = Gate("held")
    with through(same, interrupt, gate).start(order=order) as run:
        assert run("over", stream_id="ann") == "over"
        futures = [run.submit("held", stream_id="ann")]
        gate.await_entry()
        sent = [("other", "bob"), ("queued", "ann"), ("stop", "ann"), ("later", "ann")]
        futures += [run.submit(x, stream_id=stream_id) for x, stream_id in sent]
        assert results([futures[0], futures[2]]) == [CANCELLED, CANCELLED]
        gate.open()
        assert results(futures) == [CANCELLED, "other", CANCELLED, "stop", "later"]
    assert run.stats()["dropped"] == 2


@every_shape
def test_cancel_earlier_interrupts_a_call_further_down(shape):
    patient, listen = Patient(), shape(interrupt)
    with df.graph(lambda x: apply(listen(x), patient)).start() as run:
        reply = run.submit("wait")
        patient.await_entry()
        assert last(run("stop", timeout=PATIENCE)) is False
        assert results([reply]) == [CANCELLED]


def test_a_member_of_a_batch_cancels_in_its_own_stream():
    gate = Gate("held")

    @df.pyflow(batch=df.Batch(2, NEVER))
    def listen(items: list):
        for item, member in zip(items, df.context().members, strict=True):
            if item == "stop":
                member.cancel_earlier()
        return items

    with df.graph(lambda x: apply(listen(x), gate)).start(order="stream") as run:
        sent = [("held", 1), ("held", 2), ("go on", 1), ("stop", 2)]
        futures = [run.submit(x, stream_id=stream_id) for x, stream_id in sent]
        assert results(futures[1:2]) == [CANCELLED]
        gate.open()
        assert results(futures) == ["held", CANCELLED, "go on", "stop"]


def test_a_source_has_nothing_earlier_to_cancel():
    @df.pyflow
    def source():
        yield interrupt("stop")

    with raises("runtime.udf_failed", "call it in the next node"):
        df.graph(lambda: source()).run()


def test_a_low_level_proc_has_the_same():
    begun = Journal()

    class Listener:
        @ff.proc_wrapper(outputs=1)
        def proc(self, context, inputs):
            begun.append(None)
            if inputs[0].get_tensor().get_data()[0]:
                eventually(context.is_cancelled)
            else:
                context.cancel_earlier()
            return context.set_output(0, (context.is_cancelled(), context.get_deadline()))

    node = df.pyflow(Listener, replicas=2)
    with df.graph(lambda x: node().proc(x)).start() as run:
        first = run.submit(np.ones(1))
        eventually(lambda: begun)
        assert results([run.submit(np.zeros(1)), first]) == [(False, None), CANCELLED]


def test_a_cpp_proc_sees_that_it_is_cancelled(caplog):
    patient = df.cpp_udf(CPP / "patient.cpp", "Patient")
    with df.graph(lambda x: patient()(x)).start() as run:
        future = run.submit(np.ones(1, np.int32))
        eventually(lambda: "it has begun" in caplog.text)
        catch_up()
        future.cancel()
        assert run(np.zeros(1, np.int32), timeout=PATIENCE).tolist() == [0]
