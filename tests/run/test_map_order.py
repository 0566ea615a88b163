"""`run.map` under each order, as results finish, and at its two ends."""

import queue

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import NEVER, Gate, Row, eventually, fail_on_bad, relay, same, through

import dflowc as df

from_memory_and_iterator = pytest.mark.parametrize("kind", [list, iter])


def holding_first(gate):
    return through(lambda x: gate(x) if x == 0 else x, replicas=2)


@pytest.mark.any_placement
@from_memory_and_iterator
def test_unordered_results_pass_a_held_one(kind):
    gate = Gate()
    with holding_first(gate).start(order="none") as run:
        results = run.map(kind(range(300)), ordered=False)
        early = [next(results) for _ in range(299)]
        gate.open()
        assert sorted(early) == [(x, x) for x in range(1, 300)] and list(results) == [(0, 0)]


@from_memory_and_iterator
def test_ordered_results_wait_for_a_held_one(kind):
    gate = Gate()

    def open_at_three(x):
        if x == 3:
            gate.open()
        return x

    with df.graph(lambda x: through(open_at_three)(holding_first(gate)(x))).start(order="none") as run:
        assert list(run.map(kind(range(300)))) == list(range(300))


@from_memory_and_iterator
@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_a_failure_has_its_index(kind, order):
    with through(fail_on_bad).start(order=order) as run:
        results = dict(run.map(kind(["a", "bad", "c"]), ordered=False, return_exceptions=True))
        assert (results[0], results[1].code, results[2]) == ("a", "runtime.udf_failed", "c")
        with raises("runtime.udf_failed"):
            list(run.map(kind(["a", "bad", "c"]), ordered=False))
        assert list(run.map(kind([]), ordered=False)) == []


@from_memory_and_iterator
def test_a_refused_item_does_not_wait_for_a_held_one(kind):
    gate = Gate()

    @df.graph(order="none")
    def graph(x: Row):
        return through(gate)(x)

    with graph.start() as run:
        results = run.map(kind([np.ones(1, np.float32), "text"]), ordered=False, return_exceptions=True)
        index, error = next(results)
        assert (index, error.code) == (1, "misconfig.type")
        gate.open()
        assert [index for index, _ in results] == [0]


def test_closing_an_unordered_map_cancels_the_rest():
    gate = Gate()
    with holding_first(gate).start(order="none") as run:
        results = run.map([0, 1], ordered=False)
        assert next(results) == (1, 1)
        results.close()
        gate.open()
    assert (run.stats()["finished"], run.stats()["dropped"]) == (1, 1)


@pytest.mark.any_placement
@from_memory_and_iterator
@pytest.mark.parametrize("order", ["run", "stream", "none"])
@pytest.mark.parametrize("ordered", [True, False])
def test_the_last_batch_does_not_wait(kind, order, ordered):
    batched = relay.options(batch=df.Batch(4, NEVER))
    with df.graph(lambda x: batched(batched(relay(x)))).start(order=order) as run:
        results = list(run.map(kind(np.arange(10)), ordered=ordered))
    assert (results if ordered else [value for _, value in sorted(results)]) == list(range(10))


def test_an_item_that_comes_after_its_map_has_closed_is_counted_and_logged(caplog):
    jobs, asked = queue.Queue(), queue.Queue()

    def take():
        asked.put(True)
        return jobs.get()

    jobs.put(1)
    with through(same).start() as run:
        results = run.map(iter(take, None))
        assert next(results) == 1
        eventually(lambda: asked.qsize() == 2)
        results.close()
        jobs.put(2)
        eventually(lambda: run.stats()["dropped"] == 1)
    assert (run.stats()["pushed"], run.stats()["finished"]) == (2, 1)
    assert "has dropped the item that then came" in caplog.text
