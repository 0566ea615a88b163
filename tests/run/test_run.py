"""The calls of a Run."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import os
import threading
import time

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, Journal, apply, eventually, fail_on_bad, relay, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


@df.graph
def two_outputs(x):
    return {"plus": relay(x), "minus": apply(x, lambda x: -x)}


def test_many_threads_each_get_their_own_result():
    with through(same, lambda x: x * 2).start(queue_depth=2) as run:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(run, range(3000))) == list(range(0, 6000, 2))
        assert run.stats()["finished"] == 3000


def test_submit_never_blocks_and_keeps_the_order():
    gate = Gate()
    with through(gate).start(queue_depth=1) as run:
        futures = [run.submit(value) for value in range(500)]
        assert isinstance(futures[0], concurrent.futures.Future) and not futures[0].done()
        gate.open()
    assert [future.result(0) for future in futures] == gate.seen == list(range(500))


def test_submit_suits_asyncio():
    async def main(run):
        futures = (asyncio.wrap_future(run.submit(value)) for value in ("a", "bad", "c"))
        return await asyncio.gather(*futures, return_exceptions=True)

    with through(fail_on_bad).start() as run:
        first, error, last = asyncio.run(main(run))
    assert (first, error.code, last) == ("a", "runtime.udf_failed", "c")


def test_no_further_call_starts_after_a_cancellation_or_a_timeout():
    gate, below = Gate(), Journal()
    with through(gate, below.append).start(queue_depth=1) as run:
        running = run.submit("running")
        gate.await_entry()
        queued, waiting = run.submit("queued"), run.submit("waiting", timeout=0.01)
        assert running.cancel() and queued.cancel()
        assert not concurrent.futures.wait([running, queued, waiting], PATIENCE).not_done
        assert isinstance(waiting.exception(), TimeoutError)
        with raises("runtime.timeout", "gate is still running") as caught:
            run("late", timeout=0.01)
        assert isinstance(caught.value, TimeoutError) and caught.value.node == "gate"
        gate.open()
        run("wanted")
        assert (gate.seen, below) == (["running", "wanted"], ["wanted"])
        assert run.stats()["dropped"] == 4


@pytest.mark.shares_memory
def test_stream_gives_each_sample_as_it_is_produced_and_closing_it_cancels():
    gate, below = Gate(), []
    with df.graph(lambda x: (apply(apply(x, gate), below.append), relay(x))).start() as run:
        samples = run.stream("a")
        first = next(samples)
        assert (first.output, first.value) == (1, "a")
        samples.close()
        run.stream("never read").close()
        gate.open()
        assert sorted(sample.output for sample in run.stream("b")) == [0, 1]
    assert below == ["b"]


@pytest.mark.parametrize("wrap", [list, iter])
def test_map_keeps_the_order_and_the_place_of_failures(wrap):
    with df.graph(lambda x, _: apply(x, fail_on_bad)).start() as run:
        results = list(run.map(wrap(["a", "bad", "c"]), wrap(range(9)), return_exceptions=True))
        assert (results[0], results[1].code, results[2]) == ("a", "runtime.udf_failed", "c")
        strict = run.map(wrap(["a", "bad", "bad", "d"]), wrap(range(9)))
        assert next(strict) == "a"
        with raises("runtime.udf_failed"):
            next(strict)


def test_map_is_lazy_and_reads_a_bounded_way_ahead():
    numbers = itertools.count()
    with through(same).start(queue_depth=2) as run:
        results = run.map(numbers)
        assert run.stats()["pushed"] == 0
        assert list(itertools.islice(results, 100)) == list(range(100))
        results.close()
        assert run.stats()["pushed"] <= 110


def test_a_slow_iterable_delays_no_finished_result_and_its_error_keeps_its_place():
    received = threading.Event()

    def items():
        yield 1
        assert received.wait(PATIENCE)
        yield 2
        raise KeyError("the iterable broke")

    with through(same).start() as run:
        results = run.map(items())
        assert next(results) == 1
        received.set()
        assert next(results) == 2
        with pytest.raises(KeyError):
            next(results)


def test_a_map_whose_iterable_is_blocked_ends_with_its_run():
    is_released = threading.Event()
    with through(same).start() as run:
        results = run.map(itertools.chain([1], iter(is_released.wait, True)), return_exceptions=True)
        assert next(results) == 1
    with raises("runtime.closed"):
        next(results)
    is_released.set()


def test_push_and_pull_by_output():
    with two_outputs.start() as run:
        assert [run.push(1), run.push(2, trans_id=7), run.push(3, trans_id=7), run.push(4)] == [1, 7, 7, 2]
        assert run(5) == {"plus": 5, "minus": -5}
        run.close_input()
        assert [run.pull("minus").value for _ in range(4)] == [-1, -2, -3, -4]
        assert run.pull(1) is None
        assert [(sample.output, sample.trans_id, sample.value) for sample in run] == [
            ("plus", 1, 1), ("plus", 7, 2), ("plus", 7, 3), ("plus", 2, 4),
        ]  # fmt: skip
        with raises("misconfig.option", "'plus', 'minus'"):
            run.pull("times")
        with raises("runtime.closed", "input"):
            run.push(6)


def test_pushing_without_pulling_is_bounded_and_the_timeout_names_the_output():
    with through(same).start(queue_depth=2) as run:
        for value in range(5):
            run.push(value, timeout=PATIENCE)
        eventually(lambda: run.stats()["nodes"]["same"]["state"] == "RepublishOutputData")
        assert not run.try_push(5)
        with raises("runtime.timeout", "output 0 is full"):
            run.push(5, timeout=0.01)
        assert run("past them") == "past them"
        assert not run.try_push(5)
        assert [run.pull().value for _ in range(5)] == list(range(5))
        with raises("runtime.timeout"):
            run.pull(timeout=0)
        assert run.try_push(5)


def test_pulling_one_output_sets_the_other_aside_up_to_the_memory_limit():
    def push_all(run):
        with raises("resource.memory"):
            for value in itertools.count():
                run.push(value)

    with two_outputs.start(queue_depth=1, memory_limit=100_000) as run:
        pusher = threading.Thread(target=push_all, args=(run,))
        pusher.start()
        pulled = []
        with raises("resource.memory", "unread samples of output 0"):
            while True:
                pulled.append(run.pull("minus").value)
        pusher.join()
    assert len(pulled) > 100 and pulled == [-value for value in range(len(pulled))]


@pytest.mark.shares_memory
def test_the_limit_holds_for_samples_that_come_between_two_pulls_of_the_other_output():
    has_begun, may_end = threading.Semaphore(0), threading.Semaphore(0)

    def late(x):
        has_begun.release()
        assert may_end.acquire(timeout=PATIENCE)
        return x

    graph = df.graph(lambda x: (apply(x, late), apply(x, lambda _: has_begun.acquire(timeout=PATIENCE))))
    with contextlib.closing(graph.start(memory_limit=100_000, max_in_flight=1)) as run:

        def push_all():
            with contextlib.suppress(df.DflowError):
                while True:
                    run.push(0, timeout=PATIENCE)

        (pusher := threading.Thread(target=push_all)).start()
        with raises("resource.memory", "unread samples of output 0"):
            for count in range(1, 1000):
                run.pull(1, timeout=PATIENCE)
                may_end.release()
                eventually(lambda count=count: run.stats()["edges"][-2]["messages"] >= count)
    pusher.join()


def test_a_blocked_caller_does_not_hold_the_gil():
    with through(same, same, same).start(queue_depth=1) as run:

        def push_all():
            for value in range(10_000):
                run.push(value)
            run.close_input()

        threading.Thread(target=push_all).start()
        assert [sample.value for sample in run] == list(range(10_000))


@pytest.mark.parametrize(
    ("stages", "quick_calls"),
    [(6, 0), pytest.param(os.cpu_count() + 4, 500, marks=pytest.mark.shares_memory)],
)
def test_stages_that_block_overlap_also_beyond_the_cores(stages, quick_calls):
    waiting = Journal()

    def stage(number):
        def meet(item):
            # Only when the pipeline is full does each stage hold the item that it waits with.
            if item == stages - 1 - number:
                waiting.append(number)
                eventually(lambda: len(list(waiting)) == stages)
            return item

        return meet

    with through(*map(stage, range(stages))).start() as run:
        assert list(run.map([-1] * quick_calls)) == [-1] * quick_calls
        assert list(run.map(range(stages + 1))) == list(range(stages + 1))


def test_metadata_reaches_the_udf_and_the_sample():
    meta = {
        "trans_id": 2**64 - 1,
        "user_data": bytes(range(64)),
        "attributes": {"cámara": '"1"'},
        "start_time": 1.5,
        "end_time": 2.0,
        "flags": df.Flag.EOS | df.Flag.SEG,
        "stream_id": -3,
    }
    with through(same, lambda _: df.context()).start() as run:
        run.push(None, **meta)
        before = time.time()
        run.push(None)
        given, stamped = run.pull(), run.pull()
    for holder in (given, given.value):
        assert {name: getattr(holder, name) for name in meta} == meta
    assert (given.value.replica, given.value.device, given.value.log.name) == (0, "cpu", "dflowc.lambda")
    assert before <= stamped.start_time == stamped.end_time == stamped.value.start_time <= time.time()
    assert (stamped.user_data, stamped.attributes, stamped.flags, stamped.stream_id) == (b"", {}, 0, 0)


def test_outside_a_run_the_context_has_defaults():
    context = df.context()
    assert (context.trans_id, context.attributes, context.replica, context.device) == (0, {}, 0, "cpu")
    assert context.alloc((2, 3), np.uint8).shape == (2, 3)


@pytest.mark.parametrize(
    "meta",
    [{"user_data": bytes(65)}, {"user_data": "a"}, {"attributes": {"a": 1}}, {"trans_id": -1}, {"flags": 4},
     {"start_time": float("nan")}, {"colour": 1}, {"timeout": -1}, {"timeout": "1"}],
    ids=repr,
)  # fmt: skip
def test_bad_metadata_is_refused(meta):
    with through(same).start() as run, raises("misconfig.option", *meta):
        run(1, **meta)


def test_the_wrong_number_of_values_is_refused():
    with through(same).start() as run, raises("misconfig.graph_shape", "chain(x) takes 1"):
        run(1, 2)


def test_leaving_normally_finishes_what_was_admitted():
    seen = Journal()
    with through(same, seen.append).start(queue_depth=4) as run:
        for value in range(12):
            run.push(value)
    assert seen == list(range(12)) and run.stats()["finished"] == 12


def test_leaving_by_an_exception_cancels():
    gate = Gate()
    with pytest.raises(KeyError), through(gate).start() as run:
        futures = [run.submit(value) for value in range(5)]
        gate.await_entry()
        futures[-1].add_done_callback(lambda _: gate.open())
        raise KeyError
    assert gate.seen == [0]
    assert [future.exception().code for future in futures] == ["runtime.closed"] * 5


def test_wait_returns_once_the_stream_has_ended():
    gate = Gate()
    with through(gate).start(queue_depth=1) as run:
        run.push(1)
        run.push(2)
        run.close_input()
        with raises("runtime.timeout", "gate"):
            run.wait(0.01)
        gate.open()
        run.wait()
        assert [sample.value for sample in run] == [1, 2]


@pytest.mark.shares_memory
def test_close_is_idempotent_wakes_waiters_and_leaves_a_stuck_node_behind(caplog):
    gate = Gate()
    run = through(gate).start()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiters = [pool.submit(run, 1), pool.submit(run.pull), pool.submit(run.wait)]
        gate.await_entry()
        run.close(timeout=0)
        assert [waiter.exception(PATIENCE).code for waiter in waiters] == ["runtime.closed"] * 3
    assert "gate did not return" in caplog.text
    run.close()
    gate.open()
    with raises("runtime.closed"):
        run(1)


@pytest.mark.parametrize("timeout", [np.float32(PATIENCE), float("inf")])
def test_close_takes_any_timeout_that_a_call_takes(timeout):
    run = through(same).start()
    assert run(1, timeout=timeout) == 1
    for bad in (-1, "1", float("nan")):
        with raises("misconfig.option", "a timeout is"):
            run.close(bad)
    run.close(timeout)
    assert "closed" in repr(run)


def test_a_suspended_node_discards_its_input():
    with through(same).start() as run:
        run.suspend("same")
        assert run.stats()["nodes"]["same"]["state"] == "Suspend"
        run.push(1)
        with raises("runtime.suspended", "same"):
            run(2)
        run.resume("same")
        assert run(3) == 3 and run.stats()["dropped"] == 2
        with raises("misconfig.option", "its nodes are same"):
            run.suspend("other")


@pytest.mark.shares_memory
def test_stats_are_json():
    with through(fail_on_bad, same).start() as run:
        list(run.map(["a", "bad", "c"], return_exceptions=True))
        stats = json.loads(json.dumps(run.stats()))
    assert [stats[key] for key in ("pushed", "finished", "failed", "dropped")] == [3, 2, 1, 0]
    wanted = {"state": "Ready", "calls": 3, "errors": 1, "dropped": 0, "restarts": 0, "pids": [os.getpid()]}
    assert {key: stats["nodes"]["fail_on_bad"][key] for key in wanted} == wanted
    assert stats["nodes"]["same"]["calls"] == 2


@pytest.mark.parametrize("options", [{}, {"batch": df.Batch(1)}])
def test_what_an_abandoned_map_read_ahead_is_not_raised_even_if_it_fails_during_the_close(options, caplog):
    gate = Gate()

    def open_once_closed():
        with raises("runtime.closed"):
            run.wait()
        gate.open()

    with through(lambda x: fail_on_bad(gate("bad")) if x.any() else x, **options).start() as run:
        results = run.map([np.zeros(1), np.ones(1)])
        next(results)
        gate.await_entry()
        results.close()
        threading.Thread(target=open_once_closed).start()
    assert "a bad item" in caplog.text
