"""Runs that are still open when their program exits or gets a signal."""

import contextlib
import signal
import sys

import pytest
from support.commands import output_of, run_script, script_command, started
from support.udfs import PATIENCE

SINK = """
    import os, signal, threading, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    @df.pyflow
    class Save:
        def __init__(self, flush=0): self.flush = flush
        def __call__(self, x) -> None:
            time.sleep(0.005)
            print(1 // x and x, flush=True)
        def close(self):
            print("closing", flush=True)
            time.sleep(self.flush)
            print("closed")
    @df.pyflow
    def ones():
        while True:
            yield 1
"""


@pytest.mark.parametrize(
    "program",
    [
        "run = graph.start(); feed(run)",
        "feed(graph.start())",
        "run = graph.start(); feed(run); sys.exit()",
        "with graph.start() as run: feed(run); sys.exit(0)",
        # Python 3.12 starts no thread in an exit hook.
        *["import atexit; atexit.register(lambda: feed(graph.start())); df.graph(lambda x: x).run(0)"]
        * (sys.version_info[:2] != (3, 12)),
    ],
)
def test_a_program_that_ends_with_its_run_open_loses_nothing(program):
    result = run_script(f"""{SINK}
    graph = df.graph(lambda x: Save()(x))
    feed = lambda run: [run.push(1) for _ in range(10)]
    {program}
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n" * 10 + "closing\nclosed\n", "")


def test_a_multiprocessing_worker_that_ends_with_its_run_open_loses_nothing():
    result = run_script(f"""{SINK}
    import multiprocessing
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    def forward(x):
        results.put(x)
        return x
    def work():
        run = df.graph(lambda x: Save()(df.pyflow(forward)(x))).start()
        run(1)
        feed = lambda: (threading.main_thread().join(), [run.push(1) for _ in range(9)])
        threading.Thread(target=feed).start()
    worker = context.Process(target=work)
    worker.start(), worker.join()
    print(worker.exitcode, sum(results.get(timeout={PATIENCE}) for _ in range(10)))
    """)
    assert (result.stdout, result.stderr) == ("1\n" * 10 + "closing\nclosed\n0 10\n", "")


def test_at_exit_a_run_finishes_before_the_older_run_and_the_folder_that_it_uses():
    result = run_script(f"""{SINK}
    import tempfile
    folder = tempfile.TemporaryDirectory()
    older = df.graph(lambda x: Save()(x)).start()
    def forward(x) -> None:
        time.sleep(0.005)
        older.push(int(os.path.isdir(folder.name)))
    newer = df.graph(lambda x: df.pyflow(forward)(x)).start()
    [newer.push(1) for _ in range(10)]
    """)
    assert (result.returncode, result.stdout.count("1")) == (0, 10), result.stderr


@pytest.mark.parametrize(("errors", "status"), [("raise", 1), ("log", 0)])
def test_a_failure_that_nobody_is_left_to_receive_fails_the_program(errors, status):
    result = run_script(f"""{SINK}
    run = df.graph(lambda x: Save()(x)).start(errors={errors!r})
    run.push(0)
    """)
    assert (result.returncode, result.stdout) == (status, "closing\nclosed\n")
    assert result.stderr.count("runtime.udf_failed") == 1


def test_an_uncaught_exception_cancels_an_open_run_and_an_unread_stream_does_not_hold_the_exit_up():
    result = run_script(f"""{SINK}
    run = df.graph(lambda x: Save()(x)).start()
    futures = [run.submit(1) for _ in range(100_000)]
    raise KeyError
    """)
    assert (
        result.returncode == 1 and result.stdout.endswith("closed\n") and result.stdout.count("1") < 100_000
    )
    result = run_script("""
        import itertools
        from support.udfs import emit
        samples = df.graph(lambda x: emit(x)).start().stream(itertools.count())
        print(next(samples).value)
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_a_source_that_is_blocked_for_good_does_not_hold_the_exit_up():
    result = run_script("""
        import threading
        from dflowc._run import ending
        ending.GRACE_SECONDS = ending._LAST_SECONDS = 0.1
        is_blocked = threading.Event()
        def listen():
            is_blocked.set()
            yield threading.Event().wait()
        run = df.graph(lambda: df.pyflow(listen)()).start()
        is_blocked.wait()
    """)
    assert result.returncode == 0 and "listen did not return" in result.stderr


@contextlib.contextmanager
def running(program, until):
    """Gives the process once it has printed a line that ends in `until`."""
    command = script_command(SINK + program)
    with started(command) as process:
        assert any(line.endswith(f"{until}\n") for line in process.stdout), process.stderr.read()
        yield process


def signalled(program, *numbers, until="1"):
    with running(program, until) as process:
        for number in numbers:
            process.send_signal(number)
        printed = process.stdout.read()
        return process.wait(PATIENCE), printed, process.stderr.read()


@pytest.mark.parametrize(
    ("number", "placement", "program"),
    [
        (signal.SIGTERM, "thread", "graph.run()"),
        (signal.SIGHUP, "process", "graph.run()"),
        (signal.SIGINT, "process", "graph.run()"),
        (signal.SIGTERM, "thread", "list(graph.start())"),
        (signal.SIGINT, "process", "run = graph.start(); time.sleep(100)"),
        (
            signal.SIGTERM,
            "thread",
            "thread = threading.Thread(target=graph.run); thread.start(); thread.join()",
        ),
    ],
)
def test_a_signal_closes_the_nodes_and_then_has_its_usual_effect(number, placement, program):
    status, printed, _ = signalled(
        f"""
    graph = df.graph(lambda: Save.options(placement={placement!r})(0.3)(ones()))
    {program}
    print("the program went on", flush=True)
    """,
        number,
    )
    assert status == -number and printed.endswith("closed\n") and "went on" not in printed


def test_a_signal_closes_every_run_even_if_it_comes_twice():
    status, printed, _ = signalled(
        """
    runs = [df.graph(lambda: Save(flush)(ones())).start() for flush in (0, 0.5)]
    print("ready", flush=True)
    time.sleep(100)
    """,
        signal.SIGTERM,
        signal.SIGHUP,
        until="ready",
    )
    assert status in (-signal.SIGTERM, -signal.SIGHUP) and printed.count("closed") == 2


def test_no_run_starts_after_a_signal_so_none_can_put_it_off():
    result = run_script("""
        import signal, threading
        from support.udfs import same, through
        has_tried = threading.Event()
        class Waits:
            def __call__(self, x): ...
            def close(self): has_tried.wait()
        run = df.graph(lambda x: df.pyflow(Waits)()(x)).start()
        signal.raise_signal(signal.SIGTERM)
        try:
            later = through(same).start()
        except df.DflowError as error:
            print(error.code, "SIGTERM" in str(error))
        has_tried.set()
    """)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "runtime.closed True\n"), result.stderr


def test_a_signal_closes_the_nodes_after_a_passing_handler_has_been_removed():
    result = run_script(f"""{SINK}
    from support.udfs import eventually
    caught = lambda: next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
    with df.graph(lambda x: Save()(x)).start():
        before = caught()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        eventually(lambda: caught() == before)
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "closing\nclosed\n"), result.stderr


def test_the_programs_own_handlers_are_left_alone_and_ours_go_with_the_last_run():
    printed = output_of("""
        import os, signal
        from support.udfs import same, through
        caught = lambda: next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
        through(same).run(1)
        before = caught()
        with through(same).start() as run:
            signal.signal(signal.SIGTERM, lambda *_: print("mine"))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with through(same).start() as run:
            signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGHUP)
            print(run(2))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        through(same).run(1)
        print(caught() == before)
    """)
    assert printed == "mine\n2\nTrue\n"


def test_a_forked_child_is_terminated_at_once():
    printed = output_of("""
        import multiprocessing, time
        from support.udfs import same, through
        with through(same).start() as run:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
            child.start(), child.terminate(), child.join()
            print(child.exitcode, run(2))
    """)
    assert printed == "-15 2\n"


@pytest.mark.heavy
def test_a_udf_that_never_lets_go_of_the_gil_cannot_hold_a_signal_back():
    program = """
    import ctypes
    def hog(x):
        print(1, flush=True)
        ctypes.PyDLL(None).system(b"exec sleep 20 >&- 2>&-")
        os._exit(0)
    df.graph(lambda x: df.pyflow(hog)(x)).run(1)
    """
    assert signalled(program, signal.SIGTERM)[0] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("program", "status"), [("with graph.start(): pass", -signal.SIGINT), ("run = graph.start()", 130)]
)
def test_ctrl_c_stops_the_wait_for_a_close(program, status):
    ended, printed, errors = signalled(
        f"""
    from dflowc._run import ending
    ending.GRACE_SECONDS = 0.1
    graph = df.graph(lambda x: Save(1000)(x))
    {program}
    """,
        signal.SIGINT,
        until="closing",
    )
    assert (ended, printed) == (status, "") and "Save did not return" in errors


def test_an_interrupt_that_a_blocked_udf_never_takes_does_not_hang_a_later_profiler():
    printed = output_of("""
        import contextlib, threading
        from dflowc._run import ending
        from support.udfs import eventually, same, through
        ending.GRACE_SECONDS = 0.05
        def block(_):
            threading.Event().wait()
        with contextlib.suppress(KeyboardInterrupt), through(block).start() as run:
            run.push(1)
            eventually(lambda: "Condition.wait" in run.explain())
            raise KeyboardInterrupt
        sys.setprofile(lambda *_: None)
        print(same(2))
    """)
    assert printed == "2\n"
