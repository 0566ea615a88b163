"""Executors: where nodes run, how they start and stop, what they print, and which signals they ignore."""

import atexit
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.helpers import is_running, raises
from support.udfs import (
    PATIENCE,
    PROCESS,
    Gate,
    Journal,
    apply,
    count_up,
    eventually,
    one_node,
    relay,
    same,
    through,
    values,
)

import dflowc as df


def test_each_replica_has_an_executor_unless_a_group_shares_them():
    def where(x):
        return [*x, (os.getpid(), df.context().replica)]

    @df.graph
    def graph(x):
        x = apply.options(name="alone", replicas=2, **PROCESS)(x, where)
        x = apply.options(name="first", replicas=2, group="g", **PROCESS)(x, where)
        return apply.options(name="second", group="g", **PROCESS)(x, where)

    with graph.start() as run:
        results = list(run.map([[]] * 40))
        pids = {name: node["pids"] for name, node in run.stats()["nodes"].items()}
    assert len({*pids["alone"], *pids["first"], os.getpid()}) == 5 and pids["second"] == pids["first"][:1]
    for name, places in zip(pids, zip(*results, strict=True), strict=True):
        assert set(places) == {(pid, replica) for replica, pid in enumerate(pids[name])}
    assert not any(is_running(pid) for each in pids.values() for pid in each)


def test_executors_go_on_while_the_driver_holds_the_gil():
    seen, gate = Journal(), Gate()
    with through(gate, same, seen.append, **PROCESS).start() as run:
        for value in range(10):
            run.push(np.int64(value))
        interval = sys.getswitchinterval()
        sys.setswitchinterval(10 * PATIENCE)
        try:
            # A library call that keeps the GIL, until the last stage has all ten.
            gate.open()
            script = f"until [ $(wc -l < {seen._path}) = 10 ]; do sleep 0.01; done"
            assert ctypes.PyDLL(None).system(f"timeout {PATIENCE} sh -c '{script}'".encode()) == 0
        finally:
            sys.setswitchinterval(interval)


def test_a_udf_in_an_executor_may_run_a_graph_of_its_own():
    @df.pyflow
    class Double:
        def __call__(self, x):
            return 2 * x

    inner = df.graph(lambda x: Double.options(**PROCESS)()(x))
    assert through(lambda x: inner.run(x), **PROCESS).run(4) == 8


def test_prints_and_logs_reach_the_driver_marked_with_the_node(capsys, caplog):
    def talk(x):
        print("to stdout", x)
        print("to stderr", file=sys.stderr)
        os.write(1, b"unfinished \xff")
        df.context().log.info("count %d", 5)
        logging.getLogger("theirs").warning("100%% %s", threading.Lock)
        logging.getLogger("theirs").debug("too quiet")
        return x

    caplog.set_level("INFO")
    through(talk, **PROCESS).run(1)
    assert capsys.readouterr() == ("[talk] to stdout 1\n[talk] unfinished \ufffd\n", "[talk] to stderr\n")
    assert [(record.name, record.getMessage()[:11]) for record in caplog.records] == [
        ("dflowc.talk", "count 5"),
        ("theirs", "[talk] 100%"),
    ]
    through(print, lambda x: print("second"), group="g", **PROCESS).run("first")
    assert capsys.readouterr().out == "[print] first\n[lambda] second\n"


def test_threads_are_divided_among_replicas_unless_the_user_has_set_them(monkeypatch):
    def look(_):
        return [os.environ.get(name) for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MINE")]

    for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    share = str(max(len(os.sched_getaffinity(0)) // 2, 1))
    assert through(look, replicas=2, env={"MINE": "é"}, **PROCESS).run(0) == [share, share, "é"]
    assert through(look, replicas=2, env={"OMP_NUM_THREADS": "7"}, **PROCESS).run(0) == ["7", None, None]


def test_options_that_cannot_hold_are_issues():
    def grouped(first, second):
        return df.graph(lambda x: relay.options(group="g", **second)(relay.options(group="g", **first)(x)))

    for graph, words in [
        (through(same, env={"A": "b"}), 'needs placement="process"'),
        (grouped(PROCESS, {}), "not its placement"),
        (grouped({**PROCESS, "env": {"A": "1"}}, {**PROCESS, "env": {"A": "2"}}), "not its env['A']"),
        (grouped({**PROCESS, "restarts": 1}, {**PROCESS, "restarts": 2}), "not its restarts"),
    ]:
        [issue] = graph.validate().issues
        assert issue.code == "misconfig.option" and words in issue.message
    for options in ({"env": {"A": 1}}, {"env": {"A=": "b"}}, {"restarts": -1}, {"group": ""}):
        with raises("misconfig.option"):
            relay.options(**options)


def test_calls_that_were_sent_ahead_are_revoked_by_a_cancellation_or_a_suspension():
    gate = Gate()
    with through(lambda x: x if x == "first" else gate(x), **PROCESS).start() as run:
        assert run("first") == "first"
        running, cancelled, suspended = (run.submit(value) for value in range(3))
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["lambda"]["queued"] == 2)
        assert cancelled.cancel()
        run.suspend("lambda")
        gate.open()
        assert (running.result(), suspended.exception().code) == (0, "runtime.suspended")
        run.resume("lambda")
        assert run(3) == 3 and gate.seen == [0, 3]


def test_items_that_follow_a_failed_one_are_not_called():
    gate = Gate()
    graph = df.graph(lambda n: apply.options(**PROCESS)(count_up(n), lambda x: x and gate(x) / 0))
    with graph.start() as run:
        assert run(1) == [0]
        future = run.submit(6)
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["apply"]["queued"] >= 4)
        gate.open()
        assert future.exception().code == "runtime.udf_failed" and gate.seen == [1]


def test_closing_ends_a_generator_and_a_queue_function_in_their_executors():
    ended = Journal()

    @df.pyflow(**PROCESS)
    def forever():
        try:
            while True:
                yield 1
        finally:
            ended.append("source")

    @df.pyflow(**PROCESS)
    def echo(queue: df.Queue):
        try:
            yield from queue
        finally:
            ended.append("queue")

    run = df.graph(lambda: echo(forever())).start()
    assert run.pull(timeout=PATIENCE).value == 1
    run.close()
    assert sorted(ended) == ["queue", "source"]
    assert set(values(run)) <= {1}


def test_a_udf_may_fork_workers_of_its_own():
    def in_a_pool(x):
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return sum(pool.map(abs, x.tolist()))

    with through(in_a_pool, **PROCESS).start() as run:
        assert list(run.map([np.full(1000, -1)] * 2)) == [1000] * 2


def test_idle_executors_sleep():
    def ticks(pid):
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]))

    with through(same, same, env={"OPENBLAS_NUM_THREADS": "1"}, **PROCESS).start() as run:
        list(run.map(range(1000)))
        pids = [os.getpid(), *(node["pids"][0] for node in run.stats()["nodes"].values())]
        before = sum(map(ticks, pids))
        time.sleep(1)
        assert sum(map(ticks, pids)) - before <= 3


def test_an_executor_may_print_much_before_it_reads_a_large_udf(capsys):
    table = np.arange(1 << 20)
    assert through(lambda x: int(table[x]), env={"PYTHONVERBOSE": "2"}, **PROCESS).run(5) == 5
    assert len(capsys.readouterr().err) > 1 << 16


def test_a_record_keeps_its_extras_and_a_broken_filter_harms_nothing(caplog, monkeypatch):
    def talk(x):
        logging.getLogger("filtered").warning("hello", extra={"ids": x, "lock": threading.Lock()})
        return x

    monkeypatch.setattr(logging, "raiseExceptions", False)
    monkeypatch.setattr(logging.getLogger("filtered"), "filters", [lambda record: record.ids[0]])
    with through(talk, **PROCESS).start() as run:
        assert list(run.map([[], [1, None]])) == [[], [1, None]]
    [record] = caplog.records
    assert record.ids == [1, None] and "lock" in record.lock


def test_a_resume_takes_back_what_a_suspension_has_not_yet_discarded():
    gate = Gate()
    with through(lambda x: x and gate(x), **PROCESS).start() as run:
        run(0)
        futures = [run.submit(value) for value in (1, 2, 3)]
        gate.await_entry()
        run.suspend("lambda")
        run.resume("lambda")
        gate.open()
        assert [future.result() for future in futures] == [1, 2, 3]


# The signals that end a program, which executors leave to the driver.
ENDING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def test_an_executor_survives_ending_signals_from_its_first_instruction(monkeypatch):
    class SignalledAtOnce(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            for number in ENDING if "dflowc._remote.local_executor" in " ".join(map(str, command)) else ():
                self.send_signal(number)

    monkeypatch.setattr(subprocess, "Popen", SignalledAtOnce)
    with one_node(lambda _: os.getpid(), **PROCESS).start() as run:
        pid = run(0)
        for number in ENDING:
            os.kill(pid, number)
        assert list(run.map(range(20))) == [pid] * 20


def test_what_a_udf_starts_or_forks_is_still_ended_by_sigterm():
    def end_children(_):
        program = subprocess.Popen(["sleep", "60"])
        program.terminate()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        return program.wait(), child.exitcode

    with one_node(end_children, **PROCESS).start() as run:
        assert list(run.map(range(5))) == [(-signal.SIGTERM, -signal.SIGTERM)] * 5


def test_a_death_whose_status_was_discarded_is_not_called_a_clean_exit():
    with one_node(lambda _: os.abort(), **PROCESS).start() as run:
        earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            with pytest.raises(df.DflowError, match=r"(?s)ignores SIGCHLD.*Aborted") as caught:
                run(0)
        finally:
            signal.signal(signal.SIGCHLD, earlier)
    assert caught.value.code == "runtime.executor_died"


def test_an_executor_exits_by_itself_and_so_runs_its_exit_hooks(tmp_path):
    mark = tmp_path / "exited"

    @df.pyflow(placement="process")
    def register(x):
        atexit.register(mark.touch)
        return x

    df.graph(lambda x: register(x)).run(1)
    assert mark.exists()
