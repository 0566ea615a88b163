"""Generators, sources and gather."""

import itertools
import threading
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, apply, count_up, emit, evens, eventually, maybe, pair, relay, values

import dflowc as df

pytestmark = pytest.mark.any_placement


def test_an_output_below_a_generator_is_a_list_and_gather_makes_one():
    @df.graph
    def graph(n):
        items = count_up(n)
        return items, df.gather(apply(items, evens)), df.gather(n), apply(df.gather(items), len)

    with graph.start() as run:
        assert list(run.map([0, 1, 3])) == [([], [], [0], 0), ([0], [0], [1], 1), ([0, 1, 2], [0, 2], [3], 3)]


def test_labels_are_counted_through_the_whole_transaction():
    graph = df.graph(lambda n: apply(count_up(count_up(n)), lambda x: (df.context().data_label, x)))
    with graph.start() as run:
        assert list(run.map([4, 3])) == [list(enumerate([0, 0, 1, 0, 1, 2])), list(enumerate([0, 0, 1]))]


@pytest.mark.shares_memory
def test_a_generator_is_held_back_by_its_reader_and_closed_by_a_cancellation():
    made, closed = [], threading.Event()

    def forever():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed.set()

    with df.graph(lambda x: relay(emit(x))).start(queue_depth=2) as run:
        samples = run.stream(forever())
        eventually(lambda: run.stats()["nodes"]["emit"]["state"] == "RepublishOutputData")
        assert len(made) <= 7
        assert [sample.value for sample in itertools.islice(samples, 100)] == list(range(100))
        samples.close()
        assert closed.wait(PATIENCE)
        assert run("ab") == ["a", "b"]


@pytest.mark.shares_memory
def test_a_failure_ends_its_generator_and_keeps_its_place_among_the_items():
    def two_then_fail():
        yield from (1, 2)
        raise ValueError("no third")

    with df.graph(lambda x: apply(emit(x), lambda x: 6 // x)).start() as run:
        samples = run.stream(two_then_fail())
        assert [next(samples).value for _ in range(2)] == [6, 3]
        with raises("runtime.udf_failed", "no third"):
            next(samples)
        with raises("runtime.udf_failed", "ZeroDivisionError"):
            run(itertools.count())
        assert run([3]) == [2]


def test_a_generator_s_annotation_gives_its_outputs_and_specs():
    Row = Annotated[np.ndarray, df.Spec(np.int64, "n")]

    @df.pyflow
    def rows(row: Row, sizes) -> Iterator[tuple[Row, int]]:
        for size in sizes:
            yield row[:size], size

    with df.graph(lambda row, sizes: rows(row, sizes)[1]).start() as run:
        with raises("misconfig.type", "n is already 3"):
            run(np.arange(3), [3, 2])
        assert run(np.arange(3), [3, 3]) == [3, 3]


def test_a_generator_has_one_thread_and_its_object_is_released_at_a_yield():
    @df.pyflow
    class Tally:
        def __init__(self):
            self.seen, self.threads = 0, set()

        def items(self, n):
            for number in range(n):
                self.threads.add(threading.get_ident())
                yield number

        def note(self, _):
            self.seen += 1
            return self.seen, len(self.threads | {threading.get_ident()})

    @df.graph
    def graph(n):
        tally = Tally()
        return tally.note(tally.items(n))

    with graph.start(queue_depth=1) as run:
        assert run(50) == [(number, 1) for number in range(1, 51)]


def test_gathered_arrays_are_each_reader_s_own():
    def rows(n):
        return df.gather(apply(count_up(n), lambda x: np.full(2, x)))

    first, second = df.graph(lambda n: (lambda list_: (list_, list_))(rows(n))).run(2)
    first[0] += 5
    assert [each.tolist() for each in (*first, *second)] == [[5, 5], [1, 1], [0, 0], [1, 1]]


def test_each_item_of_a_source_is_a_transaction_and_each_source_counts_its_own():
    graph = df.graph(lambda: df.merge(emit("abc"), emit("xy")))
    with graph.start() as run:
        for call in (run, run.submit, run.stream, run.map, run.push):
            with raises("misconfig.graph_shape", "pull()"):
                call()
        samples = sorted((sample.stream_id, sample.trans_id, sample.value) for sample in run)
    assert samples == [(0, 1, "a"), (0, 2, "b"), (0, 3, "c"), (1, 1, "x"), (1, 2, "y")]
    assert run.stats()["finished"] == 5


def test_run_gives_a_list_of_what_the_sources_made():
    assert df.graph(lambda: pair(count_up(3), relay("constant"))).run() == [(n, "constant") for n in range(3)]
    graph = df.graph(lambda: (lambda x: {"x": x, "even": apply(x, evens)})(count_up(2)))
    assert graph.run() == [{"x": 0, "even": 0}, {"x": 1, "even": df.SKIP}]


def test_below_a_source_and_a_generator_a_result_is_a_list_however_many_items_it_has():
    graph = df.graph(lambda: (lambda n: (n, count_up(n)))(count_up(3)))
    assert graph.run() == [(0, []), (1, [0]), (2, [0, 1])]
    with raises("misconfig.option", "takes no timeout="):
        graph.run(timeout=1)


def test_an_endless_source_is_bounded_and_stops_when_the_input_closes(pytestconfig):
    numbers = itertools.count()
    with df.graph(lambda: relay(emit(numbers))).start(queue_depth=2) as run:
        eventually(lambda: run.stats()["nodes"]["relay"]["state"] == "RepublishOutputData")
        run.close_input()
        pulled = values(run)
    # In an executor, the source has credit for another queue's worth.
    most = 7 if pytestconfig.option.placement == "thread" else 9
    assert pulled == list(range(len(pulled))) and len(pulled) <= most


@pytest.mark.shares_memory
def test_wait_outwaits_a_source_and_raises_its_failure():
    def breaking():
        yield from range(100)
        raise OSError("unplugged")

    with df.graph(lambda: emit(breaking())).start(queue_depth=1) as run:
        with raises("runtime.udf_failed", "unplugged") as caught:
            run.wait(PATIENCE)
        assert caught.value.trans_id == 101 and values(run) == list(range(100))


def test_what_one_yield_gives_stays_together():
    graph = df.graph(lambda x: maybe(*reversed(emit.options(outputs=2)(x))))
    assert graph.run([(0, "a"), (df.SKIP, "b"), df.SKIP, (2, "c")]) == [("a", 0), ("b", None), ("c", 2)]


def test_a_source_that_runs_no_bytecode_lets_other_threads_run(placement):
    with df.graph(lambda: relay(emit(itertools.count()))).start(overflow="latest") as run:
        eventually(lambda: run.stats()["dropped"] > (100 if "ray" in placement else 100_000))


def test_a_reader_that_waits_does_not_let_its_generator_run_ahead():
    gate, numbers = Gate(), iter(range(10**9))
    with df.graph(lambda x: emit(apply(x, gate))).start(queue_depth=2) as run:
        samples = run.stream(numbers)
        threading.Timer(0.01, gate.open).start()
        next(samples)
        eventually(lambda: run.stats()["nodes"]["emit"]["state"] == "RepublishOutputData")
        assert next(numbers) <= 4
        samples.close()
