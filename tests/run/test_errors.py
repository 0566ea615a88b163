"""The error contract."""

import gc
import json
import pickle
import sys
import threading

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import apply, eventually, fail_on_bad, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


def test_a_failure_has_its_node_transaction_cause_and_source_line():
    with through(same, fail_on_bad).start() as run:
        with raises(
            "runtime.udf_failed", "ValueError: a bad item", 'raise ValueError("a bad item")'
        ) as caught:
            run("bad", trans_id=9)
        assert run("good") == "good"
    error = caught.value
    assert (error.node, error.trans_id, type(error.__cause__)) == ("fail_on_bad", 9, ValueError)
    assert json.loads(json.dumps(error.report))["hint"]
    assert "dflowc/" not in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _: throw(UnpicklableError(1, 2)), "UnpicklableError: 1 and 2"),
        (lambda _: throw(UnprintableError()), "UnprintableError"),
        (lambda _: throw(StopIteration("early")), "StopIteration: early"),
        (lambda _: throw(KeyboardInterrupt()), "KeyboardInterrupt"),
        (lambda _: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_any_exception_reaches_the_caller(function, words):
    with raises("runtime.udf_failed", words, "test_errors.py"):
        through(function).run(1)


@pytest.mark.parametrize(
    ("result", "words"), [((1, 2, 3), "3 values"), ("ab", "one str"), (None, "one None")]
)
def test_a_wrong_number_of_results(result, words):
    with raises("runtime.udf_failed", "has 2 outputs", words, "udfs.py:"):
        df.graph(lambda x: apply.options(outputs=2)(x, same)).run(result)


def test_pull_raises_a_failure_once_and_in_its_place():
    with through(fail_on_bad, same).start() as run:
        for value in ("a", "bad", "c"):
            run.push(value)
        assert run.pull().value == "a"
        with raises("runtime.udf_failed") as caught:
            run.pull()
        assert caught.value.trans_id == 2
        assert run.pull().value == "c"


def test_of_two_failing_branches_the_first_is_raised_and_the_other_logged(caplog):
    graph = df.graph(lambda x: (apply.options(name="first")(x, fail_on_bad), apply(x, fail_on_bad)))
    with raises("runtime.udf_failed", "first raised"):
        graph.run("bad")
    assert "apply raised" in caplog.text


@pytest.mark.parametrize("send", [df.Run.push, df.Run.submit])
def test_failures_that_nobody_received_are_logged_and_the_first_is_raised_on_leaving(send, caplog):
    with raises("runtime.udf_failed") as caught, through(fail_on_bad).start() as run:
        run(1)
        for _ in range(2):
            send(run, "bad")
    assert caught.value.trans_id in ((2,) if send is df.Run.push else (2, 3))
    assert caplog.text.count("runtime.udf_failed") == 2


def test_wait_raises_an_unseen_failure_once():
    with through(fail_on_bad).start() as run:
        run.push("bad")
        run.close_input()
        with raises("runtime.udf_failed"):
            run.wait()
        run.wait()


def test_a_future_that_is_kept_may_be_read_after_the_run(caplog):
    with through(fail_on_bad).start() as run:
        future = run.submit("bad")
    assert future.exception(0).code == "runtime.udf_failed"
    del future
    assert caplog.text == ""


@df.pyflow
class Fragile:
    def __init__(self, breaks, closed):
        self.breaks, self.closed = breaks, closed
        if breaks == "init":
            raise OSError("no such camera")

    def __call__(self, x):
        return x

    def close(self):
        self.closed.append(self.breaks)
        if self.breaks == "close":
            raise OSError("cannot flush")


def test_a_failing_constructor_fails_the_start_and_is_not_closed():
    closed = []
    with raises("runtime.init_failed", "OSError: no such camera", "test_errors.py") as caught:
        df.graph(lambda x: Fragile("init", closed)(x)).start()
    assert caught.value.node == "Fragile" and isinstance(caught.value.__cause__, OSError) and closed == []


@pytest.mark.shares_memory
def test_a_failing_close_is_raised_and_the_others_are_closed():
    closed = []
    with raises("runtime.udf_failed", "could not be closed", "cannot flush"):
        df.graph(lambda x: Fragile("never", closed)(Fragile("close", closed)(x))).run(1)
    assert sorted(closed) == ["close", "never"]


@pytest.mark.shares_memory
@pytest.mark.parametrize("wait", [lambda run: run(0), lambda run: run.submit(0).result()])
def test_a_udf_that_waits_for_its_own_run_gets_a_deadlock_error(wait):
    with through(lambda x: x and wait(run)).start() as run:
        with raises("runtime.deadlock", "its own run"):
            run(1)
        assert run(0) == 0


@pytest.mark.shares_memory
def test_a_udf_may_close_its_own_run():
    with through(lambda _: run.close()).start() as run, raises("runtime.closed"):
        run(1)


def test_the_failure_of_a_stream_that_is_never_read_is_raised_on_leaving(caplog):
    with raises("runtime.udf_failed"), through(fail_on_bad).start() as run:
        samples = run.stream("bad")
        eventually(lambda: run.stats()["failed"] == 1)
    del samples
    assert caplog.text.count("runtime.udf_failed") == 1


def test_what_an_unfinished_map_read_ahead_is_logged_and_not_raised(caplog):
    with through(fail_on_bad).start() as run:
        results = run.map(["a", "bad"])
        assert next(results) == "a"
    assert caplog.text.count("runtime.udf_failed") == 1


def test_errors_do_not_keep_their_inputs_in_the_pool():
    block = np.zeros(1 << 20, np.uint8)
    with through(lambda x: 1 // 0).start(memory_limit=8 << 20) as run:
        errors = list(run.map([block] * 40, return_exceptions=True))
        assert {error.code for error in errors} == {"runtime.udf_failed"}
        gc.disable()
        try:
            for _ in range(40):
                try:
                    run.submit(block).result()
                except df.DflowError as error:
                    assert error.code == "runtime.udf_failed"
        finally:
            gc.enable()
