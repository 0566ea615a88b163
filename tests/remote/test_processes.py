"""Executors: what crosses to them, where they run, and what comes back."""

import contextlib
import ctypes
import dataclasses
import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.helpers import execute, is_running, raises, run_script, write
from support.udfs import PATIENCE, Gate, Journal, apply, count_up, eventually, relay, same, through, values

import dflowc as df

PROCESS = {"placement": "process"}
BIG = 1 << 20


def place_in_shared_memory(array):
    """Its offset in the run's memfd, which is the same in every process."""
    start = array.__array_interface__["data"][0]
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, *_ = line.split()
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= start < high and "memfd:dflowc" in line:
            return int(offset, 16) + start - low
    return None


def shared_bytes():
    return sum(path.stat().st_blocks * 512 for path in memfds())


def memfds():
    for path in Path("/proc/self/fd").iterdir():
        # The runtime's monitor opens and closes files of its own meanwhile.
        with contextlib.suppress(FileNotFoundError):
            if str(path.readlink()).startswith("/memfd:dflowc "):
                return [path]
    return []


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


def test_a_tensor_passes_from_alloc_to_the_caller_without_a_copy():
    places = Journal()

    def note(x):
        places.append(place_in_shared_memory(x))
        return x[64:]

    def make(_):
        return note(df.context().alloc(BIG, np.uint8))

    with through(note, note, **PROCESS).start() as run:
        array = run.alloc(BIG, np.uint8)
        first = place_in_shared_memory(array)
        run(array)
        assert places == [first, first + 64]
    with through(make, note, **PROCESS).start() as run:
        result = run(None)
    *_, made, passed = places
    assert (passed, place_in_shared_memory(result)) == (made + 64, made + 128) and result.flags.writeable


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


def test_kept_inputs_and_results_stall_nothing_and_outlive_the_run():
    @df.pyflow(**PROCESS)
    class Keep:
        def __init__(self):
            self.kept = []

        def __call__(self, x):
            self.kept.append(x)
            assert all(
                (each == number).all()
                for number, each in enumerate(self.kept[-50:], max(len(self.kept) - 50, 0))
            )
            return x * 2

    with df.graph(lambda x: Keep()(x)).start(queue_depth=4) as run:
        results = list(run.map([np.full(2000, value) for value in range(400)]))
    del run
    gc.collect()
    assert all((result == 2 * value).all() for value, result in enumerate(results))


def test_sizes_may_keep_changing_in_bounded_memory():
    rng = np.random.default_rng(0)
    sizes = [1000, 200_000_000, 1000, *rng.integers(1, 4 * BIG, 300)]
    with through(lambda x: x[::-1], same, **PROCESS).start(queue_depth=2) as run:
        arrays = (np.full(size, number % 251, np.uint8) for number, size in enumerate(sizes))
        for number, result in enumerate(run.map(arrays)):
            assert len(result) == sizes[number] and result.min() == result.max() == number % 251
        del result
        eventually(lambda: shared_bytes() < 4 * BIG)
        assert run.stats()["debug"]["used_bytes"] == 0


def test_a_small_memory_limit_holds_a_fast_executor_back_and_refuses_only_what_cannot_fit():
    def slow(x):
        time.sleep(0.002)
        return len(x)

    with through(lambda size: np.ones(size, np.uint8), slow, **PROCESS).start(memory_limit=8 * BIG) as run:
        results = list(run.map([BIG] * 40 + [9 * BIG] + [BIG] * 40, return_exceptions=True))
        with raises("resource.memory", "memory_limit of 8,388,608"):
            run(np.zeros(9 * BIG, np.uint8))
    error = results.pop(40)
    assert results == [BIG] * 80 and (error.code, error.node) == ("resource.memory", "lambda")


def test_a_record_may_be_longer_than_its_ring():
    @df.graph
    def graph(n):
        items = apply(count_up(n), lambda number: np.full(500, number))
        return relay.options(**PROCESS)(df.gather(items))

    assert [array[0] for array in graph.run(3000)] == list(range(3000))


def test_arrays_inside_an_object_go_out_of_band_and_stay_writable():
    def change(record):
        assert place_in_shared_memory(record["big"]) is not None
        record["big"] += 1
        return record

    result = through(change, change, **PROCESS).run({"big": np.zeros(BIG), "small": np.arange(3)})
    assert (
        (result["big"] == 2).all() and result["big"].flags.writeable and result["small"].tolist() == [0, 1, 2]
    )


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_cannot_cross_fails_alone():
    def make(x):
        return {"lock": threading.Lock(), "unloadable": Unloadable()}.get(x, x)

    for graph in (
        df.graph(lambda x: apply.options(**PROCESS)(x, make)),
        df.graph(lambda x: relay.options(**PROCESS)(apply(x, make))),
    ):
        with graph.start() as run:
            good, lock, unloadable, also = run.map(
                ["good", "lock", "unloadable", "also"], return_exceptions=True
            )
        assert (good, lock.code, unloadable.code, also) == ("good", "build.pickle", "build.pickle", "also")
        assert "lock cannot pass between processes" in str(lock)


def test_a_udf_that_cannot_be_pickled_is_refused_before_anything_starts():
    lock = threading.Lock()
    with raises("build.pickle", "a constant given to lambda cannot be pickled"):
        through(lambda x: lock, **PROCESS).start()
    with raises("build.load", "could not be loaded in its executor", "ValueError"):
        df.graph(lambda x: apply.options(**PROCESS)(x, Unloadable())).start()


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"replicas": 2, "balance": "stream"}])
def test_within_a_group_an_object_goes_by_reference_and_is_let_go(options):
    freed = Journal()

    class Handle:
        def __init__(self, number):
            self.number, self.lock, self.pid = number, threading.Lock(), os.getpid()

        def __del__(self):
            freed.append(self.number)

    @df.graph
    def graph(n):
        together = apply.options(group="g", **PROCESS, **options)
        handles = together(together(count_up(n), Handle), same)
        return together(
            df.gather(handles), lambda each: [one.number for one in each if one.pid == os.getpid()]
        )

    with graph.start() as run:
        futures = [run.submit(3, stream_id=number) for number in range(10)]
        assert [future.result() for future in futures] == [[0, 1, 2]] * 10
        eventually(lambda: len(list(freed)) == 30)


def test_a_class_of_the_project_crosses_once_and_stays_itself():
    @dataclasses.dataclass
    class Box:
        size: int
        table = "x" * 100_000

        def grown(self):
            return Box(self.size + 1)

    method = Box.grown
    with through(
        lambda box: box.grown(), same, lambda box: (isinstance(box, Box), box), **PROCESS
    ).start() as run:
        assert run(Box(0)) == (True, Box(1))
        allocations = run.stats()["debug"]["allocations"]
        assert all(run(Box(size)) == (True, Box(size + 1)) for size in range(100))
        assert (
            run.stats()["debug"]["cached_bytes"] < 100_000
            and run.stats()["debug"]["allocations"] < allocations + 20
        )
        run.push(Box(7))
    assert Box.grown is method and run.pull().value == (True, Box(8))


def test_a_script_needs_no_main_guard_and_its_bundle_no_sibling_module(tmp_path):
    write(tmp_path / "project" / "sibling.py", "def triple(x):\n    return 3 * x\n")
    script = write(
        tmp_path / "project" / "script.py",
        """
        import dataclasses
        import dflowc as df
        import sibling

        @dataclasses.dataclass
        class Point:
            x: int

        @df.pyflow(placement="process", restarts=1, env={"A": "b"})
        class Move:
            def __call__(self, x):
                import os
                return Point(sibling.triple(x)), os.environ["A"], os.getppid()

        graph = df.graph(lambda x: Move()(x))
        print("started")
        print(isinstance(graph.run(2)[0], Point))
        graph.save("bundle")
        """,
    )
    result = execute(sys.executable, script, cwd=tmp_path)
    assert result.stdout == "started\nTrue\n", result.stderr
    (tmp_path / "project" / "sibling.py").unlink()
    point, variable, parent = df.load((tmp_path / "bundle").rename(tmp_path / "moved")).run(5)
    assert (point.x, variable, parent) == (15, "b", os.getpid())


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


def test_a_forked_child_has_its_own_results_and_does_not_harm_the_run():
    result = run_script("""
        import os, threading
        from support.udfs import same, through
        lock = threading.Lock()
        lock.acquire()
        with through(same, placement="process").start() as run:
            kept = run(np.full(100_000, 1))
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                assert "memfd:dflowc" not in open("/proc/self/maps").read()
                sys.exit(int(kept.sum() != 100_000))
            del kept
            other = run(np.full(100_000, 2))
            os.write(writer, b"x")
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), run(other).sum())
    """)
    assert (result.returncode, result.stdout) == (0, "0 200000\n"), result.stderr


def test_a_udf_may_fork_workers_of_its_own():
    def in_a_pool(x):
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return sum(pool.map(abs, x.tolist()))

    with through(in_a_pool, **PROCESS).start() as run:
        assert list(run.map([np.full(1000, -1)] * 2)) == [1000] * 2


def test_many_starts_and_closes_leave_nothing():
    def count(folder):
        return len(list(Path("/proc/self", folder).iterdir()))

    def cycle():
        run = through(same, **PROCESS).start(queue_depth=2)
        futures = [run.submit(np.zeros(10_000)) for _ in range(10)]
        futures[2].result()
        run.close()

    cycle()
    gc.collect()
    threads, descriptors, mappings = (
        count("task"),
        count("fd"),
        Path("/proc/self/maps").read_text().count("memfd:dflowc"),
    )
    for _ in range(int(os.environ.get("DFLOWC_TEST_STARTS", "10"))):
        cycle()
    gc.collect()
    eventually(lambda: count("task") <= threads)
    assert (
        count("fd") == descriptors and Path("/proc/self/maps").read_text().count("memfd:dflowc") <= mappings
    )


def test_idle_executors_sleep():
    def ticks(pid):
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]))

    with through(same, same, env={"OPENBLAS_NUM_THREADS": "1"}, **PROCESS).start() as run:
        list(run.map(range(1000)))
        pids = [os.getpid(), *(node["pids"][0] for node in run.stats()["nodes"].values())]
        before = sum(map(ticks, pids))
        time.sleep(1)
        assert sum(map(ticks, pids)) - before <= 3


def test_a_module_that_a_udf_imports_in_its_body_is_one_module(tmp_path):
    write(tmp_path / "shapes.py", "class Box: pass\n")
    script = write(
        tmp_path / "script.py",
        """
        import dflowc as df
        import shapes

        @df.pyflow(placement="process")
        def early(box):
            return shapes.Box() if isinstance(box, shapes.Box) else None

        @df.pyflow(placement="process")
        def late(box):
            from shapes import Box
            return isinstance(box, Box), Box()

        is_box, box = df.graph(lambda x: late(early(x))).run(shapes.Box())
        print(is_box, type(box) is shapes.Box)
        """,
    )
    result = execute(sys.executable, script)
    assert result.stdout == "True True\n", result.stderr


def test_a_child_that_a_udf_forks_keeps_its_input():
    gate, seen = Gate(), Journal()

    def in_the_background(x):
        if x[0] == 1 and os.fork() == 0:
            gate(None)
            seen.append((int(x.sum()), place_in_shared_memory(x)))
            os._exit(0)

    with through(in_the_background, **PROCESS).start() as run:
        for value in range(1, 5):
            run(np.full(BIG, value, np.uint8))
        gate.open()
        eventually(lambda: seen)
    assert seen == [(BIG, None)]


def test_an_executor_may_print_much_before_it_reads_a_large_udf(capsys):
    table = np.arange(BIG)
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


def test_a_module_may_start_executors_as_it_is_imported_unless_they_import_it(tmp_path):
    write(
        tmp_path / "eager.py",
        """
        import os
        from support.udfs import same, through

        # Should the check fail, the executors' executors stop here.
        depth = os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "."
        assert len(depth) < 3

        def importing(_):
            import eager

        if depth == ".":
            print(through(same, placement="process").run("works"))
        through(importing, placement="process").run(1)
        """,
    )
    script = """
        from support.helpers import raises
        with raises("runtime.deadlock", "importing: an executor imports eager"):
            import eager
    """
    result = run_script(script, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "works\n"), result.stderr


def test_executors_start_while_another_thread_holds_a_lock_that_they_need(tmp_path, monkeypatch):
    # A forked executor would find the lock of this import taken, by a thread that it does not have.
    write(tmp_path / "locked.py", "import sys\ngetattr(sys, 'hold_import', int)(0)\nANSWER = 42\n")
    gate = Gate()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "hold_import", gate, raising=False)

    def answer(_):
        import locked

        return locked.ANSWER

    holder = threading.Thread(target=answer, args=(None,))
    holder.start()
    try:
        gate.await_entry()
        assert through(answer, **PROCESS).run(None, timeout=PATIENCE) == 42
    finally:
        gate.open()
        holder.join()
        del sys.modules["locked"]


def test_a_message_that_a_small_dev_shm_could_not_hold_does_not_go_there():
    def look(x):
        return place_in_shared_memory(x), int(x[-1]), "/dev/shm" in Path("/proc/self/maps").read_text()

    place, last, uses_dev_shm = through(same, look, **PROCESS).run(np.ones(65 * BIG, np.uint8))
    assert place is not None and last == 1 and not uses_dev_shm


def test_a_udf_of_a_notebook_runs_in_an_executor_and_from_a_moved_bundle(tmp_path):
    cells = [
        "import dataclasses, os\n@dataclasses.dataclass\nclass Point:\n    x: int",
        "@df.pyflow(placement='process')\ndef move(x):\n    return Point(scale(x)), os.getppid()",
        "def scale(x):\n    return 3 * x",
        "graph = df.graph(lambda x: move(x))\nprint(graph.run(2) == (Point(6), os.getpid()))\ngraph.save('bundle')",
    ]
    # As a kernel runs them: in __main__, under the names of files that do not exist.
    script = f"for at, cell in enumerate({cells!r}): exec(compile(cell, f'<cell {{at}}>', 'exec'))"
    result = run_script(script, cwd=tmp_path)
    assert result.stdout == "True\n", result.stderr
    point, parent = df.load((tmp_path / "bundle").rename(tmp_path / "moved")).run(5)
    assert (point.x, parent) == (15, os.getpid())


def test_a_package_that_a_udf_imports_relatively_in_its_body_is_the_drivers(tmp_path):
    write(tmp_path / "shop/__init__.py", "")
    write(tmp_path / "shop/shapes.py", "class Box: ...")
    udfs = """
        import dflowc as df

        @df.pyflow(placement="process")
        def is_box(x):
            from .shapes import Box
            return isinstance(x, Box)

        graph = df.graph(lambda x: is_box(x))
    """
    write(tmp_path / "shop/udfs.py", udfs)
    script = "from shop import shapes, udfs; print(udfs.graph.run(shapes.Box()))"
    assert execute(sys.executable, "-c", script, cwd=tmp_path).stdout == "True\n"
