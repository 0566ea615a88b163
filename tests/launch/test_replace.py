"""`run.replace`, on threads and in executors."""

import itertools
import os
import signal
import threading
from typing import Annotated

import numpy as np
import pytest
from support.helpers import CPP, count_own, is_running, pid_of, raises
from support.udfs import PATIENCE, Gate, Journal, apply, count_up, echo, eventually, relay, same, through

import dflowc as df

PLACES = {"thread": {}, "process": {"placement": "process"}, "group": {"placement": "process", "group": "g"}}
ON_RAY = {"ray": {"placement": "ray"}, "ray-group": {"placement": "ray", "group": "g"}}


@pytest.fixture(params=[*PLACES, *(pytest.param(name, marks=pytest.mark.ray) for name in ON_RAY)])
def place(request):
    return (PLACES | ON_RAY)[request.param]


@df.pyflow
class Stamp:
    def __init__(self, version, closed=None):
        self.version, self.closed = 10 // version and version, closed

    def __call__(self, x):
        return x, self.version

    def second(self, x):
        return *x, self.version

    def close(self):
        if self.closed is not None:
            self.closed.append(self.version)


def test_code_changes_between_two_transactions_and_none_is_lost(place):
    closed, is_done = Journal(), threading.Event()

    @df.graph
    def graph(n):
        stamp = Stamp.options(replicas=2, **place)(1, closed)
        return stamp.second(relay(stamp(count_up(n))))

    with graph.start(queue_depth=2) as run:

        def swap():
            for version in (2, 3):
                finished = run.stats()["finished"]
                eventually(lambda finished=finished: run.stats()["finished"] > finished + 20)
                run.replace("Stamp", Stamp, version, closed=closed)
            is_done.set()

        threading.Thread(target=swap).start()
        versions = []
        for items in run.map(itertools.takewhile(lambda _: not is_done.is_set(), itertools.repeat(3))):
            versions.append(items[0][1])
            assert items == [(number, versions[-1], versions[-1]) for number in range(3)]
        assert closed == [1, 1, 2, 2] and run(1) == [(0, 3, 3)]
        assert versions == sorted(versions) and {1, 2} <= set(versions)
        assert run.stats()["nodes"]["Stamp"]["calls"] == 6 * len(versions) + 2


def test_a_function_keeps_its_constants_and_its_options(place):
    with through(same, replicas=2, **place).start() as run:
        before = run.stats()["nodes"]["same"]["pids"]
        run.replace("same", lambda x, function: (function(x), df.context().replica))
        assert set(run.map([1] * 20)) == {(1, 0), (1, 1)}
        run.replace("same", apply, str)
        assert run(1) == "1"
        run.suspend("same")
        run.replace("same", apply)
        with raises("runtime.suspended"):
            run(1)
        if place == PLACES["process"]:
            eventually(lambda: not any(map(is_running, before)))


def test_cpp_and_python_replace_each_other(place):
    with df.graph(lambda x: relay.options(**place)(x)).start() as run:
        run.replace("relay", df.cpp_udf(CPP / "scale.cpp", "Scale"), factor=2.0)
        assert run(np.ones(1, np.float32)).tolist() == [2]
        with raises("runtime.init_failed"):
            run.replace("relay", df.cpp_udf(CPP / "scale.cpp", "Scale"))
        run.replace("relay", Stamp, 4)
        assert run(0) == (0, 4)


def test_the_old_code_goes_on_if_the_new_is_refused(place, tmp_path):
    Floats, Ints = (Annotated[np.ndarray, df.Spec(dtype)] for dtype in (np.float32, np.int32))

    def of_ints(x: Ints):
        return x

    def two(x) -> tuple[int, int]:
        return x, x

    (tmp_path / "bad.cpp").write_text("not C++")

    @df.graph
    def graph(x: Floats):
        return Stamp.options(**place)(1)(x)

    with graph.start() as run:
        for code, udf, *args in [
            ("misconfig.type", of_ints),
            ("misconfig.graph_shape", two),
            ("misconfig.graph_shape", count_up),
            ("misconfig.graph_shape", Stamp),
            ("misconfig.option", 5),
            ("build.compile", df.cpp_udf(tmp_path / "bad.cpp", "Bad")),
            ("runtime.init_failed", Stamp, 0),
        ]:
            with raises(code):
                run.replace("Stamp", udf, *args)
            assert run(np.zeros(1, np.float32))[1] == 1
        with raises("misconfig.option", "no node"):
            run.replace("nobody", Stamp, 1)
    with raises("runtime.closed"):
        run.replace("Stamp", Stamp, 1)


def test_new_code_that_crashes_in_its_constructor_harms_nothing():
    class Crash(Stamp):
        def __init__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    with df.graph(lambda x: Stamp.options(placement="process", restarts=5)(1)(x)).start() as run:
        with raises("runtime.executor_died", "SIGKILL"):
            run.replace("Stamp", Crash)
        assert run(0) == (0, 1)


def test_a_class_that_has_changed_may_replace_itself(place):
    class Model:
        weight = 1

        def __call__(self, x):
            return x * self.weight

    with df.graph(lambda x: df.pyflow(Model, **place)()(x)).start() as run:
        assert run(3) == 3
        Model.weight = 2
        run.replace("Model", Model)
        assert run(3) == 6


def test_a_restart_runs_the_new_code(place):
    with df.graph(
        lambda x: Stamp.options(**{"placement": "process", **place}, restarts=1)(1)(x)
    ).start() as run:
        run.replace("Stamp", Stamp, 2)
        os.kill(pid := pid_of(run, "Stamp"), signal.SIGKILL)
        eventually(lambda: not is_running(pid))
        assert run(0) == (0, 2)


def test_the_old_code_serves_until_the_new_is_ready_and_a_close_ends_the_wait(place):
    gate = Gate()

    class Slow(Stamp):
        def __init__(self):
            super().__init__(gate(2))

    run = df.graph(lambda x: Stamp.options(**place)(1)(x)).start()
    refusals = []

    def swap():
        with raises("runtime.closed") as caught:
            run.replace("Stamp", Slow)
        refusals.append(caught)

    threading.Thread(target=swap).start()
    gate.await_entry()
    assert run(0, timeout=PATIENCE) == (0, 1)
    closer = threading.Thread(target=run.close)
    closer.start()
    eventually(lambda: refusals)
    gate.open()
    closer.join()


def test_unpulled_samples_and_a_waiting_batch_do_not_hold_a_replacement_up(place):
    def negated(n):
        yield from range(0, -n, -1)

    with df.graph(lambda n: count_up.options(**place)(n)).start(queue_depth=2) as run:
        run.push(50)
        eventually(lambda: run.stats()["nodes"]["count_up"]["state"] == "RepublishOutputData")
        run.replace("count_up", negated)
        assert run.pull().value == 0
        assert [run.pull().value for _ in range(49)] == list(range(1, 50))
        assert run(2) == [0, -1]
    with through(same, batch=df.Batch(8, 1000), **place).start() as run:
        future = run.submit(np.ones(1))
        run.replace("same", apply, np.negative)
        run.close_input()
        assert abs(future.result(PATIENCE)) == 1


def test_sources_queue_functions_and_built_ins_are_refused():
    with df.graph(lambda: df.gather(echo(count_up(1)))).start() as run:
        for node in ("count_up", "echo", "gather"):
            with raises("misconfig.graph_shape", "cannot be replaced"):
                run.replace(node, relay)


def test_many_replacements_leave_no_thread_behind():
    with df.graph(lambda x: Stamp(1)(x)).start() as run:
        before = count_own("task")
        for version in range(200):
            run.replace("Stamp", Stamp, version % 9 + 1)
            assert run(0) == (0, version % 9 + 1)
        eventually(lambda: count_own("task") <= before)
