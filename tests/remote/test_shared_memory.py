"""How values cross to executors and back: without a copy, in bounded memory, and safe from forks."""

import contextlib
import dataclasses
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.arrays import place_in_shared_memory
from support.commands import output_of
from support.helpers import raises
from support.udfs import PROCESS, Gate, Journal, apply, count_up, eventually, relay, same, through

import dflowc as df

BIG = 1 << 20


def shared_bytes():
    return sum(path.stat().st_blocks * 512 for path in memfds())


def memfds():
    for path in Path("/proc/self/fd").iterdir():
        # The runtime's monitor opens and closes files of its own meanwhile.
        with contextlib.suppress(FileNotFoundError):
            if str(path.readlink()).startswith("/memfd:dflowc "):
                return [path]
    return []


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
        assert run.stats()["debug"]["cached_bytes"] < 100_000
        assert run.stats()["debug"]["allocations"] < allocations + 20
        run.push(Box(7))
    assert Box.grown is method and run.pull().value == (True, Box(8))


def test_a_forked_child_has_its_own_results_and_does_not_harm_the_run():
    printed = output_of("""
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
    assert printed == "0 200000\n"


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


def test_a_message_that_a_small_dev_shm_could_not_hold_does_not_go_there():
    def look(x):
        return place_in_shared_memory(x), int(x[-1]), "/dev/shm" in Path("/proc/self/maps").read_text()

    place, last, uses_dev_shm = through(same, look, **PROCESS).run(np.ones(65 * BIG, np.uint8))
    assert place is not None and last == 1 and not uses_dev_shm


def test_a_udf_that_cannot_be_pickled_is_refused_before_anything_starts():
    lock = threading.Lock()
    with raises("build.pickle", "a constant given to lambda cannot be pickled"):
        through(lambda x: lock, **PROCESS).start()
    with raises("build.load", "could not be loaded in its executor", "ValueError"):
        df.graph(lambda x: apply.options(**PROCESS)(x, Unloadable())).start()
