"""Native functions beside NumPy, XLA, Numba and OpenCV, all on one core; their compile time; and their memory.

Ours is timed through a whole `run(x)`, with its hand-overs between threads. Each side has its input in its own memory.
Words on the command line choose the cases whose names hold them.
"""

import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from _measure import at_most, medians, report_speedup, timed
from _rows import Row, report
from build_time import ONE_FILE, build_one_file

import dflowc as df

CORES = os.sched_getaffinity(0)
# Before the peers count the cores.
os.sched_setaffinity(0, {max(CORES)})
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
from _kernels import Case, cases  # noqa: E402


def graph_of(case: Case) -> df.Graph:
    udf = df.pyflow(case.function, native=True)
    return df.graph((lambda x: udf(x)) if len(case.inputs) == 1 else (lambda x, y: udf(x, y)))


def in_pool(run: df.Run, array: np.ndarray) -> np.ndarray:
    own = run.alloc(array.shape, array.dtype)
    own[...] = array
    return own


def repeated(call: Callable[[], Any]) -> Callable[[], float]:
    return lambda: statistics.median(timed(call)() for _ in range(9))


def compare(case: Case) -> float:
    """Gives how many times as fast as XLA we are."""
    compiled, on_device = jax.jit(case.xla), jax.device_put(case.inputs)
    with graph_of(case).start() as run:
        calls = {
            "ours": functools.partial(run, *(in_pool(run, each) for each in case.inputs)),
            "NumPy": lambda: np.ascontiguousarray(case.function(*case.inputs)),
            "XLA": lambda: compiled(*on_device).block_until_ready(),
            "Numba": functools.partial(case.numba, *case.inputs),
            **({"OpenCV": functools.partial(case.opencv, *case.inputs)} if case.opencv else {}),
        }
        expected = calls["NumPy"]().astype(np.float64)
        for name, call in calls.items():
            np.testing.assert_allclose(
                call(), expected, 0, 1e-6 if name == "ours" else case.tolerance, err_msg=name
            )
        times = dict(zip(calls, medians(*map(repeated, calls.values()), rounds=7), strict=True))
    ours = times.pop("ours")
    for name, theirs in times.items():
        report_speedup(case.name, name, 1 if name == "NumPy" else None, theirs, ours)
    return times["XLA"] / ours


def on_all_cores(case: Case) -> None:
    timers = []
    runs = []
    for cores in ({max(CORES)}, CORES):
        os.sched_setaffinity(0, cores)
        runs.append(run := graph_of(case).start())
        timers.append(repeated(functools.partial(run, *(in_pool(run, each) for each in case.inputs))))
    one, many = medians(*timers, rounds=7)
    for run in runs:
        run.close()
    report_speedup(f"{case.name}, on {len(CORES)} cores", "one core", None, one, many)


def cold_start(case: Case) -> None:
    def start_cold() -> None:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["DFLOWC_CACHE_DIR"] = cache
            graph_of(case).start().close()

    at_most(f"{case.name}, cold start", ONE_FILE, 3, timed(build_one_file), timed(start_cold))


def least_memory(case: Case) -> None:
    """The pool refuses what is past its limit, and a kernel has no other memory but a few KiB of stack."""
    least = sum(each.nbytes for each in (*case.inputs, case.function(*case.inputs)))
    for percent in (102, 110, 125, 150, 200, 400):
        try:
            with graph_of(case).start(memory_limit=least * percent // 100) as run:
                run(*case.inputs)
        except df.DflowError as error:
            if error.code != "resource.memory":
                raise
        else:
            report(Row(f"{case.name}, memory", f"{percent}% of its inputs and output", is_met=percent <= 125))
            return
    raise MemoryError(case.name)


def main() -> None:
    chosen = [case for case in cases() if any(word in case.name for word in sys.argv[1:] or [""])]
    mean = statistics.geometric_mean([compare(case) for case in chosen])
    report(Row("kernels, geometric mean", "", "XLA", ratio=mean, target=1, is_met=mean >= 1))
    for measure in (on_all_cores, least_memory, cold_start):
        for case in chosen:
            measure(case)


if __name__ == "__main__":
    main()
