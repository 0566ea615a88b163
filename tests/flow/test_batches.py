"""Batches, replicas and overflow."""

import random
import threading
import time
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import (
    NEVER,
    PATIENCE,
    Gate,
    Journal,
    apply,
    count_up,
    emit,
    eventually,
    pair,
    relay,
    same,
    through,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement


class Sizes(Journal):
    __name__ = "sizes"

    def __call__(self, batch):
        self.append(len(batch))
        return batch


@df.pyflow
def on_list(items: list, function):
    return function(items)


def test_ten_items_make_batches_of_4_4_2_whatever_the_queue_depth():
    sizes = Sizes()
    graph = df.graph(lambda x: apply.options(batch=df.Batch(4, NEVER))(relay(x), sizes))
    with graph.start(queue_depth=1) as run:
        futures = [run.submit(np.full(2, value)) for value in range(10)]
    assert sizes == [4, 4, 2]
    assert [future.result().tolist() for future in futures] == [[value] * 2 for value in range(10)]


def test_a_batch_waits_no_longer_than_its_timeout_and_scalars_come_back_as_scalars():
    result = through(same, batch=df.Batch(np.int64(100), 0.01)).run(np.float32(2))
    assert type(result) is np.float32 and result == 2


def test_a_batch_does_not_wait_once_backpressure_has_stopped_its_input():
    @df.graph
    def graph(n):
        items = count_up(n)
        # Two branches of which one must wait for the batch, and has no join to make room in.
        batched = on_list.options(batch=df.Batch(50, NEVER))(items, same)
        return zipped(items, batched)

    @df.pyflow
    def zipped(a: df.Queue, b: df.Queue):
        yield from zip(a, b, strict=True)

    with graph.start(queue_depth=2) as run:
        run.push(20)
        assert run.pull(timeout=PATIENCE).value == (0, 0)
        run.close_input()
        assert values(run) == [(item, item) for item in range(1, 20)]


def test_a_diamond_does_not_limit_a_batch():
    sizes = Sizes()
    graph = df.graph(lambda x: pair(x, on_list.options(batch=df.Batch(8, NEVER))(x, sizes)))
    with graph.start(queue_depth=1) as run:
        assert list(run.map(range(24))) == [(item, item) for item in range(24)]
    assert sizes == [8, 8, 8]


def test_only_equal_shapes_and_dtypes_share_a_batch():
    shapes = Journal()
    arrays = [
        np.zeros(1),
        np.zeros(2),
        np.array(["a"]),
        np.ones(1),
        np.ones(2),
        np.array(["b"]),
        np.zeros(1, "f4"),
    ]
    with through(lambda batch: shapes.append(batch.shape) or batch, batch=df.Batch(2, NEVER)).start() as run:
        futures = [run.submit(array) for array in arrays]
    assert [future.result().tolist() for future in futures] == [array.tolist() for array in arrays]
    assert shapes == [(2, 1), (2, 2), (2, 1), (1, 1)]


def test_a_batch_has_lists_stacks_constants_several_outputs_and_specs_that_describe_it():
    Rows = Annotated[np.ndarray, df.Spec(np.float64, "n 2")]

    @df.pyflow(batch=df.Batch(2, NEVER))
    def label(rows: Rows, names: list[str], suffix) -> tuple[Rows, list]:
        return rows * 2, [name + suffix if name else df.SKIP for name in names]

    @df.graph
    def graph(row: Annotated[np.ndarray, df.Spec(np.float64, "2")], name):
        return label(row, name, "!")

    with graph.start() as run:
        results = list(run.map([np.ones(2), np.zeros(2)], ["a", ""]))
    assert [(row.tolist(), name) for row, name in results] == [([2, 2], "a!"), ([0, 0], df.SKIP)]
    assert not df.graph(lambda x: label(label(x, x, "")[0], x, "")).validate().issues


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda xs: [1 // x for x in xs], "ZeroDivisionError"),
        (lambda xs: [1 for x in xs if x], "0 results for a batch of 1"),
    ],
)
def test_one_bad_member_costs_its_neighbours_nothing(function, words):
    with df.graph(lambda x: on_list.options(batch=df.Batch(3, NEVER))(x, function)).start() as run:
        first, error, last = run.map([1, 0, 1], return_exceptions=True)
        assert (first, error.code, error.node, last) == (1, "runtime.udf_failed", "on_list", 1)
        assert words in str(error) and run.stats()["nodes"]["on_list"]["errors"] == 1


def test_what_cannot_be_stacked_or_split_says_so():
    with raises("misconfig.type", "list[...]"):
        through(same, batch=df.Batch(2)).run("text")
    with raises("runtime.udf_failed", "one array or list"):
        through(np.sum, batch=df.Batch(2)).run(np.ones(1))


@pytest.mark.shares_memory
def test_replicas_run_together_and_results_keep_their_order():
    together = threading.Barrier(4)

    def work(x):
        if x < 4:
            together.wait(PATIENCE)
        time.sleep(random.random() / 1000)
        return x, df.context().replica

    with through(work, replicas=4).start() as run:
        results = list(run.map(range(300)))
        assert [x for x, _ in results] == list(range(300))
        assert {replica for _, replica in results} == {0, 1, 2, 3}
        assert run.stats()["nodes"]["work"]["calls"] == 300


@df.pyflow
class Memory:
    def put(self, x):
        self.kept = getattr(self, "kept", set()) | {x}
        return x

    def has(self, x):
        return x in self.kept, df.context().replica


@pytest.mark.parametrize("balance", [None, "stream"])
def test_one_transaction_uses_one_replica_and_a_balanced_stream_always_the_same(balance):
    @df.graph
    def graph(x):
        memory = Memory.options(replicas=3, balance=balance)()
        return memory.has(memory.put(x))

    with graph.start() as run:
        results = [future.result() for future in [run.submit(x, stream_id=x % 2 - 1) for x in range(60)]]
    assert all(found for found, _ in results)
    assert len({replica for _, replica in results[::2]}) == (1 if balance else 3)


@pytest.mark.parametrize(
    ("overflow", "kept"),
    [("drop_newest", [0, 1, 2, 3]), ("drop_oldest", [0, 7, 8, 9]), ("latest", [0, 9, 8])],
)
def test_overflow_drops_whole_transactions_and_counts_them(overflow, kept):
    gate = Gate()
    with through(gate, same).start(queue_depth=3, overflow=overflow) as run:
        run.push(0)
        gate.await_entry()
        assert [run.push(value, stream_id=value % 2) for value in range(1, 10)] == list(range(2, 11))
        gate.open()
        run.close_input()
        assert values(run) == kept
    assert (run.stats()["pushed"], run.stats()["dropped"]) == (10, 10 - len(kept))


def test_a_drop_is_raised_to_its_own_caller_and_map_is_never_dropped():
    gate = Gate()
    with through(gate).start(overflow="latest") as run:
        running = run.submit(0)
        gate.await_entry()
        replaced, latest = run.submit(1), run.submit(2)
        assert replaced.exception(PATIENCE).code == "runtime.dropped"
        gate.open()
        assert (running.result(), latest.result()) == (0, 2)
        assert list(run.map(range(500))) == list(range(500))


@pytest.mark.parametrize("overflow", ["drop_newest", "drop_oldest", "latest"])
def test_a_source_that_may_drop_is_never_held_up(overflow):
    gate = Gate()
    with df.graph(lambda: apply(emit(range(1000)), gate)).start(queue_depth=2, overflow=overflow) as run:
        eventually(lambda: run.stats()["pushed"] == 1000)
        gate.open()
        pulled = values(run)
    assert pulled == sorted(pulled) and (pulled[-1] == 999) == (overflow != "drop_newest")
    assert run.stats()["dropped"] == 1000 - len(pulled) >= 997


@pytest.mark.shares_memory
def test_memory_is_bounded_by_the_queues_and_not_by_the_stream():
    peak = []

    def note(x):
        peak.append(run.stats()["debug"]["used_bytes"])
        return len(x)

    @df.graph
    def graph(n):
        blocks = apply(count_up(n), lambda _: df.context().alloc(10_000, np.uint8))
        rare = apply(blocks, lambda x: df.SKIP)
        return apply(df.merge(apply.options(batch=df.Batch(4), replicas=2)(blocks, same), rare), note)

    with graph.start(queue_depth=2) as run:
        assert run(5000) == [10_000] * 5000
    assert max(peak) < 100 * 10_000
