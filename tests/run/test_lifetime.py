"""How runs begin and end, mostly in processes of their own."""

import gc
import os
import signal
import sys
import sysconfig
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.commands import execute, output_of, run_script, script_command, started
from support.helpers import count_own, resident_bytes, write
from support.udfs import PATIENCE, PROCESS, Journal, catch_up, eventually, relay, same, through

import dflowc as df

STUCK = {
    "a Python loop": "through(spin)",
    "a blocking call": "through(nap)",
    "a constructor": "df.graph(lambda x: Spin()(x))",
    "a C++ loop": "df.graph(lambda x: df.cpp_udf(CPP / 'kit.cpp', 'Kit', name='spin')().Spin(x))",
}


@pytest.mark.parametrize("graph", STUCK.values(), ids=STUCK)
def test_ctrl_c_comes_back_names_the_node_and_lets_the_interpreter_exit(graph):
    command = script_command(f"""
        import signal, time
        from dflowc._run import ending
        from support.helpers import CPP
        from support.udfs import through
        ending.GRACE_SECONDS = 0.1
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def spin(_):
            print("stuck", flush=True)
            while True: pass
        def nap(_):
            print("stuck", flush=True)
            time.sleep(1000)
        @df.pyflow(name="spin")
        class Spin:
            def __init__(self): spin(0)
            def __call__(self, x): pass
        {graph}.run(1)
    """)
    with started(command) as process:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGINT
    assert f"interrupted while waiting for {'nap' if 'nap' in graph else 'spin'}" in errors


@pytest.mark.parametrize("placement", ["thread", "process"])
@pytest.mark.parametrize("body", ["return x", "while True: pass", "while True: time.sleep(0)"])
def test_a_script_may_fail_with_its_run_open_and_busy(body, placement):
    result = run_script(f"""
        import time
        from dflowc._run import ending
        from support.udfs import same, through
        ending.GRACE_SECONDS = 0.1
        def work(x):
            {body}
        run = through(same, work, placement={placement!r}).start()
        futures = [run.submit(np.zeros(900)) for _ in range(5000)]
        raise KeyError
    """)
    assert result.returncode == 1
    assert all("did not return" in line for line in result.stderr.rpartition("KeyError\n")[2].splitlines())


def test_a_forked_child_cannot_harm_the_run_and_may_start_its_own():
    printed = output_of("""
        import os
        from support.helpers import raises
        from support.udfs import same, through
        with through(same).start() as run:
            kept = run(np.arange(3))
            if (child := os.fork()) == 0:
                with raises("runtime.closed", "forked"):
                    run(1)
                del kept
                sys.exit(through(same).run(5))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), run(2))
    """)
    assert printed == "5 2\n"


def test_a_graph_may_start_while_its_module_is_imported_unless_a_node_needs_that_import(tmp_path):
    write(
        tmp_path / "eager.py",
        """
        import dflowc as df
        from support.helpers import raises
        from support.udfs import same, through

        print(through(same).run("works"))

        def importing(_):
            import eager

        with raises("runtime.deadlock", "importing imports eager"):
            through(importing).run(1)
        """,
    )
    assert output_of("import eager", cwd=tmp_path) == "works\n"


def test_print_and_pdb_work_in_a_udf(tmp_path):
    script = write(
        tmp_path / "debugged.py",
        """
        import dflowc as df

        @df.pyflow
        def relay(x):
            print("printed")
            breakpoint()
            return x

        print(df.graph(lambda x: relay(x)).run(21))
        """,
    )
    result = execute(sys.executable, script, input="p x * 2\nc\n")
    assert result.stdout.startswith("printed\n") and result.stdout.endswith("(Pdb) 42\n(Pdb) 21\n"), result


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="the GIL cannot be off")
def test_a_free_threaded_python_gets_its_gil_back_or_is_refused():
    script = "print(df.graph(lambda x: df.pyflow(abs)(x)).run(-1), sys._is_gil_enabled())"
    assert output_of(script, env={"PYTHON_GIL": ""}) == "1 True\n"
    result = run_script(script, env={"PYTHON_GIL": "0"})
    assert result.stdout == "" and "misconfig.option: dflowc needs the GIL" in result.stderr


@df.pyflow
class Relay:
    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("graph", "starts"),
    [
        (df.graph(lambda x: relay(Relay()(relay(x)))), 500),
        (through(same, **PROCESS), int(os.environ.get("DFLOWC_TEST_STARTS", "10"))),
    ],
    ids=["thread", "process"],
)
def test_many_starts_and_closes_under_load_leave_nothing(graph, starts):
    def cycle(count):
        for _ in range(count):
            run = graph.start(queue_depth=2)
            futures = [run.submit(np.zeros(10_000)) for _ in range(10)]
            futures[2].result()
            run.close()

    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:dflowc")

    cycle(1 + starts // 10)
    gc.collect()
    threads, descriptors, mapped, memory = count_own("task"), count_own("fd"), mappings(), resident_bytes()
    cycle(starts)
    gc.collect()
    # The kernel lists a thread for a moment after it has been joined.
    eventually(lambda: count_own("task") <= threads)
    assert count_own("fd") == descriptors and mappings() <= mapped
    assert resident_bytes() - memory < 16 << 20


def test_a_closed_run_is_collected_even_if_its_udf_refers_to_it():
    def make():
        with through(lambda _: run).start() as run:
            return weakref.ref(run)

    gone = make()
    gc.collect()
    assert gone() is None


def test_memory_stays_flat_over_a_million_messages():
    items = [np.zeros(16, np.float32)] * 100_000
    with through(same, lambda x: x[:8].copy(), same).start() as run:
        assert sum(1 for _ in run.map(items)) == len(items)
        memory = resident_bytes()
        for _ in range(9):
            assert sum(1 for _ in run.map(items)) == len(items)
        assert resident_bytes() - memory < 2 << 20


def _switches():
    counts = 0
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("dflow-"):
            counts += int((task / "status").read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0])
    return counts


def test_an_idle_graph_sleeps():
    result = run_script("""
        import time
        from support.udfs import same, through
        from run.test_lifetime import _switches
        with through(*[same] * 8).start() as run:
            list(run.map(range(1000)))
            switches, cpu = _switches(), time.process_time()
            time.sleep(2)
            print(_switches() - switches, time.process_time() - cpu)
    """, env={"OPENBLAS_NUM_THREADS": "1"})  # fmt: skip
    switches, cpu = map(float, result.stdout.split())
    assert switches < 30 and cpu < 0.02


def test_ctrl_c_at_any_line_of_a_start_leaves_no_thread_behind():
    result = run_script("""
        import itertools, os
        from support.udfs import eventually, same, through
        graph = through(same)
        graph.run(1)
        count_threads = lambda: len(os.listdir("/proc/self/task"))
        threads = count_threads()

        def interrupt(frame, event, _):
            if frame.f_code.co_qualname not in ("Run.__init__", "Machine.start"):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt

        for stop in itertools.count():
            lines = itertools.count()
            sys.settrace(interrupt)
            try:
                graph.start().close()
                break
            except KeyboardInterrupt:
                eventually(lambda: count_threads() <= threads)
        print(stop > 10)
    """)
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.any_placement
def test_ctrl_c_comes_back_and_names_the_node_that_loops():
    begun = Journal()

    def spin(_):
        begun.append(True)
        while True:
            pass

    def interrupt():
        eventually(lambda: begun)
        catch_up()
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught, through(spin).start() as run:
        threading.Thread(target=interrupt).start()
        run(1)
    assert caught.value.__notes__ == ["dflowc: interrupted while waiting for spin"]
    assert "closed" in repr(run)
