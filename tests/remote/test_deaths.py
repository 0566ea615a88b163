"""Executors that die, and drivers that do."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.commands import script_command, started
from support.helpers import codes, is_running, pid_of, raises
from support.udfs import PATIENCE, PROCESS, Gate, Journal, apply, count_up, eventually, same, through

import dflowc as df

DIED = "runtime.executor_died"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_on_bad(x):
    return die() if x == "bad" else x


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (die, "SIGKILL"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
def test_a_death_names_the_node_the_signal_and_the_end_of_its_stderr(crash, words):
    def fragile(_):
        print("last words", file=sys.stderr)
        crash()

    with through(same, fragile, **PROCESS).start() as run:
        survivor = pid_of(run, "same")
        with raises(DIED, "fragile failed", words, "last words") as caught:
            list(run.map(range(50), return_exceptions=True))
        assert caught.value.node == "fragile"
        for call in (lambda: run(1), run.pull, run.wait):
            with raises(DIED, words):
                call()
    assert not is_running(survivor)


def test_a_death_during_init_fails_the_start_or_counts_as_a_restart():
    attempts = Journal()

    @df.pyflow(**PROCESS)
    class Fragile:
        def __init__(self):
            attempts.append(1)
            if len(list(attempts)) < 4:
                die()

        def __call__(self, x):
            return x

    with raises(DIED, "Fragile", "SIGKILL"):
        df.graph(lambda x: Fragile.options(restarts=1)()(x)).start()
    assert attempts == [1, 1]
    with df.graph(lambda x: Fragile.options(restarts=1)()(x)).start() as run:
        assert (run(1), run.stats()["nodes"]["Fragile"]["restarts"]) == (1, 1)


def test_a_constructor_that_fails_after_a_restart_fails_the_run():
    lives = Journal()

    @df.pyflow(restarts=3, **PROCESS)
    class Once:
        def __init__(self):
            assert not lives, "the camera is gone"
            lives.append(1)

        def __call__(self, x):
            return die_on_bad(x)

    with df.graph(lambda x: Once()(x)).start() as run, raises("runtime.init_failed", "the camera is gone"):
        list(run.map(["bad", "good"], return_exceptions=True))


def test_only_what_was_begun_fails_and_restarts_are_counted_in_a_row():
    with through(die_on_bad, restarts=1, **PROCESS).start() as run:
        results = list(run.map(["a", "bad", "b", "c", "bad", "d"], return_exceptions=True))
        assert codes(results) == ["a", DIED, "b", "c", DIED, "d"]
        assert (results[1].trans_id, results[1].report["signal"]) == (2, "SIGKILL")
        assert run.stats()["nodes"]["die_on_bad"]["restarts"] == 2
        with raises(DIED):
            list(run.map(["bad", "bad", "e"], return_exceptions=True))
        with raises(DIED):
            run("f")


def test_an_idle_executor_s_death_fails_nothing_and_is_logged(caplog):
    with through(same, restarts=1, **PROCESS).start() as run:
        os.kill(first := pid_of(run, "same"), signal.SIGKILL)
        eventually(lambda: not is_running(first))
        assert run(1) == 1 and pid_of(run, "same") != first
    assert "was killed by SIGKILL; starting it again" in caplog.text


def test_a_group_s_death_is_blamed_on_the_node_that_was_running():
    with through(same, die_on_bad, group="g", **PROCESS).start() as run, raises(DIED) as caught:
        run("bad")
    assert caught.value.node == "die_on_bad"


def test_a_batch_that_kills_its_executor_is_not_tried_again():
    calls = Journal()

    @df.pyflow(batch=df.Batch(3, PATIENCE), restarts=1, **PROCESS)
    def batched(items: list):
        calls.append(items)
        return list(map(die_on_bad, items))

    with df.graph(lambda x: batched(x)).start() as run:
        results = list(run.map(["a", "bad", "b", "c", "d", "e"], return_exceptions=True))
    assert codes(results) == [DIED] * 3 + ["c", "d", "e"]
    assert len(list(calls)) == 2


def test_a_generator_that_is_cut_off_between_two_items_fails_its_transaction():
    graph = df.graph(lambda n: count_up.options(restarts=1, **PROCESS)(n))
    with graph.start(queue_depth=1) as run:
        samples = run.stream(1000)
        next(samples)
        os.kill(pid_of(run, "count_up"), signal.SIGKILL)
        with raises(DIED, "SIGKILL"):
            list(samples)
        assert run(2) == [0, 1]


def test_a_source_and_a_queue_function_begin_again():
    lives = Journal()

    @df.pyflow(restarts=1, **PROCESS)
    def camera():
        lives.append(1)
        yield len(list(lives))
        if lives == [1]:
            die()

    with df.graph(lambda: camera()).start() as run:
        assert run.pull(timeout=PATIENCE).value == 1
        with raises(DIED):
            run.pull(timeout=PATIENCE)
        assert (run.pull(timeout=PATIENCE).value, run.pull(timeout=PATIENCE)) == (2, None)

    @df.pyflow(restarts=1, **PROCESS)
    def total(queue: df.Queue):
        yield from itertools.accumulate(queue)

    with df.graph(lambda x: total(x)).start() as run:
        run.push(5)
        assert run.pull(timeout=PATIENCE).value == 5
        os.kill(pid_of(run, "total"), signal.SIGKILL)
        with raises(DIED):
            run.pull(timeout=PATIENCE)
        run.push(2)
        assert run.pull(timeout=PATIENCE).value == 2


def test_a_source_that_always_dies_uses_up_its_restarts():
    @df.pyflow(restarts=2, **PROCESS)
    def reader():
        yield 1
        die()

    with raises(DIED, "3 deaths in a row, and restarts=2"), df.graph(lambda: reader()).start() as run:
        for _ in run:
            pass
    assert run.stats()["nodes"]["reader"]["restarts"] == 2


def test_an_idle_executor_that_is_killed_as_the_run_closes_fails_nothing():
    with through(same, restarts=1, **PROCESS).start() as run:
        os.kill(pid := pid_of(run, "same"), signal.SIGSTOP)
        # Until all its threads have stopped, one may begin to close the node, and a death there is a failure.
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
        threading.Timer(0.05, os.kill, (pid, signal.SIGKILL)).start()
    assert run.stats()["failed"] == 0 and not is_running(pid)


def test_what_a_dead_executor_had_started_ends_with_it():
    with through(lambda _: subprocess.Popen(["sleep", "1000"]).pid, restarts=1, **PROCESS).start() as run:
        child = run(None)
        os.kill(pid_of(run, "lambda"), signal.SIGKILL)
        eventually(lambda: not is_running(child))


def test_an_object_that_died_with_its_group_fails_its_transaction():
    gate = Gate()
    together = apply.options(group="g", restarts=1, **PROCESS)
    graph = df.graph(lambda x: together.options(name="reader")(together(x, lambda x: [x]), gate))
    with graph.start() as run:
        futures = [run.submit(value) for value in range(3)]
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["apply"]["calls"] == 3)
        os.kill(pid_of(run, "reader"), signal.SIGKILL)
        assert [future.exception().code for future in futures] == [DIED] * 3
        gate.open()
        assert run(3) == [3]


def test_close_kills_an_executor_that_does_not_return(caplog):
    gate = Gate()
    run = through(gate, **PROCESS).start()
    future = run.submit(1)
    gate.await_entry()
    run.close(timeout=0)
    assert future.exception().code == "runtime.closed" and not is_running(pid_of(run, "gate"))
    assert "gate did not return, and was killed" in caplog.text


def test_a_crash_in_close_is_raised():
    @df.pyflow(**PROCESS)
    class Fragile:
        def __call__(self, x):
            return x

        def close(self):
            die()

    with raises(DIED, "Fragile"):
        df.graph(lambda x: Fragile()(x)).run(1)


@contextlib.contextmanager
def stuck_driver(stuck):
    command = script_command(f"""
        import ctypes, os, signal
        from dflowc._run import ending
        from support.udfs import same, through
        ending.GRACE_SECONDS = 0.5
        def spin(_):
            print(os.getpid())
            {stuck}
        through(same, spin, placement="process").run(1)
    """)
    with started(command) as process:
        yield process, int(process.stdout.readline().split()[1])


STUCK = ["while True: pass", "ctypes.PyDLL(None).pause()"]


@pytest.mark.parametrize("stuck", STUCK)
def test_executors_do_not_outlive_a_killed_driver(stuck):
    with stuck_driver(stuck) as (driver, executor):
        driver.kill()
        eventually(lambda: not is_running(executor))


def test_what_a_udf_started_does_not_outlive_a_killed_driver_even_one_that_has_forked():
    command = script_command("""
        import os, subprocess
        from support.udfs import through
        run = through(lambda _: subprocess.Popen(["sleep", "100"]).pid, placement="process").start()
        child = run(None)
        if os.fork() == 0:
            print(child, flush=True)
        sys.stdin.read()
    """)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        child = int(driver.stdout.readline())
        assert is_running(child)
        driver.kill()
        eventually(lambda: not is_running(child))


@pytest.mark.parametrize("stuck", STUCK)
def test_ctrl_c_comes_back_and_names_the_node(stuck):
    with stuck_driver(stuck) as (driver, executor):
        driver.send_signal(signal.SIGINT)
        _, errors = driver.communicate(timeout=PATIENCE)
    assert driver.returncode == -signal.SIGINT and "interrupted while waiting for spin" in errors
    assert not is_running(executor)


def pattern(number):
    size = (10, 3000, 5000, 70_000, 1 << 20)[number % 5] + number % 7
    return (np.arange(size) * (number + 1) % 251).astype(np.uint8)


def test_executors_are_killed_at_random_under_load_and_every_delivered_byte_is_right(caplog):
    def in_place_of_a_copy(x):
        out = df.context().alloc(x.shape, x.dtype)
        return np.invert(x, out=out)

    @df.pyflow
    def halves(x):
        yield from (x[: len(x) // 2], x[len(x) // 2 :])

    @df.graph
    def graph(x):
        options = {"restarts": 1000, "env": {"OPENBLAS_NUM_THREADS": "1"}, **PROCESS}
        x = apply.options(replicas=2, **options)(x, in_place_of_a_copy)
        parts = apply.options(**options)(halves.options(**options)(x), lambda part: {"part": ~part})
        return apply.options(**options)(
            df.gather(parts), lambda each: np.concatenate([one["part"] for one in each])
        )

    caplog.set_level("CRITICAL", "dflowc")
    rng, is_done = random.Random(0), threading.Event()
    patterns = [pattern(number) for number in range(35)]

    def kill_at_random():
        for _ in range(int(os.environ.get("DFLOWC_TEST_KILLS", "15"))):
            # Half come during a flow, and half during the restart that the last one caused.
            finished = run.stats()["finished"]
            if rng.random() < 0.5:
                eventually(lambda finished=finished: run.stats()["finished"] > finished + 100)
            time.sleep(rng.random() / 20)
            with contextlib.suppress(ProcessLookupError):
                os.kill(
                    rng.choice([pid for node in stats_of_executors() for pid in node["pids"]]), signal.SIGKILL
                )
        is_done.set()

    def stats_of_executors():
        return [node for node in run.stats()["nodes"].values() if node["pids"] != [os.getpid()]]

    with graph.start() as run:
        threading.Thread(target=kill_at_random).start()
        feed = itertools.takewhile(lambda _: not is_done.is_set(), itertools.cycle(patterns))
        failed = 0
        for sent, result in zip(itertools.cycle(patterns), run.map(feed, return_exceptions=True)):
            failed += isinstance(result, df.DflowError)
            assert result.code == DIED if isinstance(result, df.DflowError) else np.array_equal(result, sent)
        del result
        restarts = sum(node["restarts"] for node in stats_of_executors())
        assert failed == run.stats()["failed"] <= restarts + 1 and restarts > 0
        # An error and its traceback form a reference cycle, which holds the failed call's inputs.
        eventually(lambda: gc.collect() >= 0 and run.stats()["debug"]["used_bytes"] == 0)
