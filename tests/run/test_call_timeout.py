"""Calls that outlive their node's `call_timeout`, and what `run.health()` says meanwhile."""

import gc
import os
import re
import signal
import time

import numpy as np
import pytest
from support.helpers import (
    codes,
    deploy_file,
    everywhere,
    in_executors,
    is_running,
    on_threads_and_executors,
    pid_of,
    raises,
)
from support.udfs import (
    NEVER,
    PATIENCE,
    PROCESS,
    Gate,
    Journal,
    Row,
    apply,
    echo,
    eventually,
    one_node,
    relay,
    results,
    same,
    through,
    values,
)

import dflowc as df
from dflowc import flow_func as ff
from dflowc._run import ending

# Long enough for a quick call on a loaded machine.
LIMIT = 0.5
TIMEOUT = "runtime.timeout"


def check_no_buffer_is_left(run):
    gc.collect()
    eventually(lambda: run.stats()["debug"]["live_buffers"] == run.stats()["debug"]["live_messages"] == 0)


@everywhere
def test_a_hung_call_fails_alone_and_the_calls_behind_it_are_made_once(where, caplog):
    gate, calls = Gate(2), Journal()

    def work(array):
        calls.append(int(array[0]))
        gate(int(array[0]))
        return array + 1

    with through(work, same, call_timeout=LIMIT, placement=where).start() as run:
        futures = [run.submit(np.full(100_000, number)) for number in range(6)]
        with raises(TIMEOUT, "work timed out: a call took longer than call_timeout=0.5") as caught:
            futures[2].result(PATIENCE)
        assert isinstance(caught.value, TimeoutError)
        assert (caught.value.node, caught.value.trans_id) == ("work", 3)
        gate.open()
        assert [int(each.result(PATIENCE)[0]) for each in futures if each is not futures[2]] == [
            1,
            2,
            4,
            5,
            6,
        ]
        eventually(lambda: run.health().ok)
        del futures, caught
    check_no_buffer_is_left(run)
    stats = run.stats()
    assert calls == range(6) and (stats["finished"], stats["failed"], stats["dropped"]) == (5, 0, 1)
    assert [node["timeouts"] for node in stats["nodes"].values()] == [1, 0]
    assert stats["nodes"]["work"]["restarts"] == (where != "thread")
    assert "call_timeout=0.5, so transaction 3 is dropped" in caplog.text
    assert "timed out: calls of work" in run.explain()


def test_health_reports_a_thread_until_it_returns():
    gate = Gate("hang")
    # The quick nodes around it would otherwise be called inline, by one worker.
    graph = df.graph(lambda x: relay(apply.options(name="slow", call_timeout=LIMIT)(relay(x), gate)))
    with graph.start() as run:
        assert list(run.map(range(500))) == list(range(500))
        assert run.health().ok and run.health().problems == []
        with raises(TIMEOUT, "slow"):
            run("hang")
        waiting, health = run.submit("next"), run.health()
        assert not health.ok and not health and not waiting.done()
        assert health.problems[0].startswith(
            "slow is still in a call that has outlived its call_timeout, at udfs.py"
        )
        assert health.problems[1:] == ["slow has no live replica: a thread cannot be stopped"]
        gate.open()
        assert waiting.result(PATIENCE) == "next" and run.health().ok
    assert run.health().problems == [f"the run of {graph.name} is closed"]


def test_explain_calls_a_thread_stuck_as_soon_as_its_call_has_timed_out():
    gate = Gate("hang")
    with df.graph(lambda x: apply.options(call_timeout=0.05)(x, gate)).start() as run:
        with raises(TIMEOUT):
            run("hang")
        assert run.explain().startswith("stuck: apply has been running")
        gate.open()


def test_health_reports_a_failed_run_and_leaves_the_failure_to_be_raised():
    with raises("runtime.executor_died"), through(os._exit, **PROCESS).start() as run:
        run.push(3)
        eventually(lambda: "has failed" in str(run.health().problems))
        assert not run.health().ok and "exited with status 3" in run.health().problems[0]


def test_other_replicas_go_on_and_the_stream_ends_without_the_hung_thread():
    gate = Gate(1)
    with through(gate, call_timeout=LIMIT, replicas=2).start() as run:
        for number in range(50):
            run.push(number)
        run.close_input()
        assert values(run) == [0, *range(2, 50)]
        run.wait(PATIENCE)
        assert run.health().problems == ["gate is still in a call that has outlived its call_timeout"]
        gate.open()


def test_a_run_ends_though_work_waits_for_a_hung_thread(monkeypatch, caplog):
    monkeypatch.setattr(ending, "GRACE_SECONDS", 0.1)
    with through(lambda _: eventually(lambda: False), call_timeout=0.01).start() as run:
        futures = [run.submit(number) for number in range(3)]
    assert results(futures) == [TIMEOUT, "runtime.closed", "runtime.closed"]
    assert "ends without 2 transaction(s) that wait for lambda" in caplog.text


def test_a_run_that_ends_waits_for_the_replicas_that_still_work(monkeypatch):
    monkeypatch.setattr(ending, "GRACE_SECONDS", 0.05)

    def work(number):
        eventually(lambda: number)
        time.sleep(0.1)
        return number

    with through(work, call_timeout=LIMIT, replicas=2).start() as run:
        futures = [run.submit(number) for number in range(10)]
    assert results(futures) == [TIMEOUT, *range(1, 10)]


@in_executors
def test_an_executor_is_replaced_each_time_even_if_it_holds_the_gil(where):
    def match(size):
        return bool(re.match(r"(a+)+$", "a" * size + "b"))

    with through(match, call_timeout=LIMIT, placement=where).start() as run:
        first = pid_of(run, "match")
        assert codes(run.map([100, 100, 1], return_exceptions=True)) == [TIMEOUT, TIMEOUT, False]
        assert run.stats()["nodes"]["match"]["restarts"] == 2 and run.health().ok
        eventually(lambda: not is_running(first))


def test_an_executor_that_is_stopped_is_replaced_too():
    def freeze(x):
        return signal.raise_signal(signal.SIGSTOP) if x == "stop" else x

    with through(freeze, call_timeout=LIMIT, **PROCESS).start() as run:
        assert codes(run.map(["a", "stop", "b"], return_exceptions=True)) == ["a", TIMEOUT, "b"]


def test_health_reports_an_executor_that_is_starting_again():
    starts, gate = Journal(), Gate(2)

    class Slow:
        def __init__(self):
            starts.append(None)
            gate(len(list(starts)))

        def __call__(self, seconds):
            time.sleep(seconds)

    with one_node(Slow, call_timeout=LIMIT, **PROCESS).start() as run:
        with raises(TIMEOUT):
            run(NEVER)
        assert run.health().problems == ["node has no live replica: its executor is starting"]
        gate.open()
        assert run(0) is None and run.health().ok


def test_the_other_nodes_of_a_group_lose_only_what_they_had_begun():
    hung, bystander = Gate("hang"), Gate("wait")
    group = {"group": "both", **PROCESS}

    @df.graph
    def graph(x):
        return apply.options(**group)(apply.options(call_timeout=LIMIT, **group)(x, hung), bystander)

    with graph.start() as run:
        futures = [run.submit("wait")]
        bystander.await_entry()
        futures += [run.submit("hang"), run.submit("fine")]
        assert results(futures) == ["runtime.executor_died", TIMEOUT, "fine"]
        assert "a call in it outlived its call_timeout" in str(futures[0].exception())


@everywhere
def test_time_behind_other_calls_does_not_count(where):
    def nap(seconds):
        time.sleep(seconds)
        return seconds

    naps = [0] * 20 + [LIMIT / 10] * 14
    with through(nap, call_timeout=LIMIT, placement=where).start() as run:
        assert list(run.map(naps)) == naps


@everywhere
def test_each_step_of_a_generator_is_timed_and_waiting_for_room_is_not(where):
    gate = Gate(8)

    def items(count):
        yield from map(gate, range(count))

    with one_node(items, call_timeout=LIMIT, placement=where).start(queue_depth=1) as run:
        samples = run.stream(20)
        assert next(samples).value == 0
        time.sleep(1.5 * LIMIT)
        assert [next(samples).value for _ in range(7)] == list(range(1, 8))
        with raises(TIMEOUT, "a step took longer"):
            next(samples)
        gate.open()
        assert run(3) == [0, 1, 2]
    check_no_buffer_is_left(run)


@on_threads_and_executors
def test_a_generator_that_hangs_as_it_is_closed_times_out(where):
    gate = Gate()

    def items(count):
        try:
            yield from range(count)
        except GeneratorExit:
            gate(None)

    with one_node(items, call_timeout=LIMIT, placement=where).start() as run:
        samples = run.stream(10**9)
        next(samples)
        samples.close()
        eventually(lambda: run.stats()["nodes"]["node"]["timeouts"] == 1)
        gate.open()
        assert run(2) == [0, 1]


@everywhere
def test_a_batch_times_out_whole_and_is_not_tried_again(where):
    gate, calls = Gate(4), Journal()

    def batched(items: list):
        calls.append(items)
        if 4 in map(gate, items):
            raise ValueError("too late to matter")
        return items

    with one_node(batched, batch=df.Batch(3, NEVER), call_timeout=LIMIT, placement=where).start() as run:
        futures = [run.submit(number) for number in range(9)]
        assert results(futures[:6]) == [0, 1, 2, TIMEOUT, TIMEOUT, TIMEOUT]
        gate.open()
        assert results(futures[6:]) == [6, 7, 8]
    assert calls == [[0, 1, 2], [3, 4, 5], [6, 7, 8]] and run.stats()["nodes"]["node"]["retries"] == 0


@everywhere
def test_an_object_with_several_procs_goes_on(where):
    gate = Gate("hang")

    @df.pyflow(call_timeout=LIMIT, placement=where)
    class Slot:
        def put(self, x):
            self.value = x

        def get(self, _):
            return gate(self.value)

    with df.graph(lambda x: (slot := Slot()).get(slot.put(x))).start() as run:
        futures = [run.submit(each) for each in ("a", "hang", "b")]
        assert results(futures[:2]) == ["a", TIMEOUT]
        gate.open()
        assert futures[2].result(PATIENCE) == "b"


@everywhere
def test_a_source_that_hangs_dies(where):
    gate = Gate(3)

    @df.pyflow(call_timeout=LIMIT, placement=where)
    def camera():
        yield from map(gate, range(10))

    run = df.graph(lambda: relay(camera())).start(errors="log")
    with raises(TIMEOUT, "camera timed out", "the rest of its data is lost") as caught, run:
        received = values(run)
        gate.open()
    assert received == [0, 1, 2] and caught.value.report["ends_source"]
    assert (run.stats()["finished"], run.stats()["failed"]) == (3, 1)


@on_threads_and_executors
def test_a_call_that_stays_pending_times_out_and_costs_no_executor(where):
    class Waiting:
        @ff.proc_wrapper(outputs=1)
        def proc(self, context, inputs):
            if inputs[0].get_tensor().get_data()[0]:
                return ff.FLOW_FUNC_ERR_PROC_PENDING
            return context.set_output(0, "done")

    node = df.pyflow(Waiting, call_timeout=LIMIT, placement=where)
    with df.graph(lambda x: node().proc(x)).start() as run:
        assert codes(run.map([np.ones(1), np.zeros(1)], return_exceptions=True)) == [TIMEOUT, "done"]
        assert run.stats()["nodes"]["Waiting"]["restarts"] == 0


def test_a_native_node_with_a_timeout_is_not_fused():
    @df.pyflow(native=True)
    def double(x: Row):
        return x * 2

    with df.graph(lambda x: double.options(call_timeout=PATIENCE)(double(x))).start() as run:
        assert run(np.ones(2, np.float32)).tolist() == [4, 4]
        assert "fused" not in [edge["last_type"] for edge in run.stats()["edges"]]


def test_a_bundle_keeps_it_and_a_deploy_file_overrides_it(tmp_path):
    through(time.sleep, call_timeout=0.01).save(tmp_path / "bundle")
    loaded = df.load(tmp_path / "bundle")
    assert "call_timeout=0.01" in loaded.describe()
    with loaded.start() as run, raises(TIMEOUT):
        run(LIMIT)
    with loaded.start(deploy=deploy_file(tmp_path, sleep={"call_timeout": None})) as run:
        assert run(0.05) is None


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "1", True])
def test_only_seconds_are_taken(seconds):
    with raises("misconfig.option", "call_timeout must be seconds above 0"):
        relay.options(call_timeout=seconds)


def test_nodes_that_cannot_be_timed_are_refused(tmp_path):
    with raises("misconfig.option", "Queue function", "a node of its own"):
        df.graph(lambda x: echo.options(call_timeout=1)(x)).start()
    with raises("misconfig.option", "a gather cannot hang"):
        df.graph(lambda x: df.gather(x)).start(deploy=deploy_file(tmp_path, gather={"call_timeout": 1}))
    group = {"group": "both", **PROCESS}
    with raises("misconfig.option", "would start this video sink's executor again"):
        timed = relay.options(call_timeout=1, **group)
        df.graph(lambda x: df.video.file_sink(timed(x), tmp_path / "out.mp4", fps=1, **group)).start()
