"""Objects whose procs feed each other, which serve `concurrency` transactions at a time."""

import numpy as np
import pytest
from support.udfs import (
    PATIENCE,
    Gate,
    apply,
    count_up,
    echo,
    eventually,
    fail_on_bad,
    pair,
    relay,
    results,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])


@df.pyflow
class Slot:
    def put(self, x):
        self.value = x
        return x

    def get(self, _):
        return self.value


def around(function, **options):
    """`function` runs between a slot's `put` and its `get`."""

    @df.graph
    def graph(x):
        slot = Slot.options(**options)()
        return slot.get(apply.options(replicas=4)(slot.put(x), function))

    return graph


def submit_all(run, inputs):
    return [run.submit(value, stream_id=index) for index, value in enumerate(inputs)]


@every_order
@pytest.mark.parametrize(("options", "inside"), [({}, 1), ({"replicas": 2}, 2)])
def test_a_later_put_does_not_overtake_a_get(order, options, inside):
    gate = Gate()
    with around(gate, **options).start(order=order) as run:
        futures = submit_all(run, range(40))
        gate.await_entry(inside)
        assert run.stats()["nodes"]["Slot"]["calls"] == inside
        gate.open()
        assert results(futures) == list(range(40))
        assert list(run.map(range(40))) == list(range(40))


@every_order
def test_concurrency_lets_that_many_overlap(order):
    gate = Gate()
    with around(gate, concurrency=3).start(order=order) as run:
        futures = submit_all(run, range(10))
        gate.await_entry(3)
        assert sorted(gate.seen) == [0, 1, 2] and run.stats()["nodes"]["Slot"]["calls"] == 3
        gate.open()
        assert set(results(futures)) <= set(range(2, 10))


@every_order
def test_a_transaction_that_fails_skips_or_is_cancelled_frees_the_object(order):
    gate = Gate("hung")
    with around(lambda x: df.SKIP if x == "skip" else fail_on_bad(gate(x))).start(order=order) as run:
        hung, cancelled, *others = submit_all(run, ["hung", "cancelled", "bad", "skip", "good"])
        gate.await_entry()
        assert cancelled.cancel() and hung.cancel()
        assert results(others) == ["runtime.udf_failed", df.SKIP, "good"]
        gate.open()


@every_order
def test_two_transactions_cannot_hold_one_object_each(order):
    left, right = Gate(0), Gate(1)
    slow = apply.options(replicas=2)

    @df.graph
    def graph(x):
        a, b = Slot(), Slot()
        both = pair(a.put(slow(x, left)), b.put(slow(x, right)))
        return a.get(both), b.get(both)

    with graph.start(order=order, queue_depth=1) as run:
        futures = submit_all(run, range(30))
        left.await_entry()
        right.await_entry()
        left.open()
        right.open()
        assert results(futures) == [(n, n) for n in range(30)]


@every_order
def test_the_object_is_held_for_all_of_a_transaction_s_items(order):
    @df.graph
    def graph(n):
        slot = Slot()
        return slot.get(relay(count_up(slot.put(n))))

    with graph.start(order=order, queue_depth=1) as run:
        assert results(submit_all(run, [5, 0, 30, 2])) == [[5] * 5, [], [30] * 30, [2] * 2]


@every_order
def test_a_batch_between_two_procs_does_not_wait_for_transactions_that_cannot_come(order):
    batched = df.pyflow(lambda x: x, batch=df.Batch(4, 1000.0))
    graph = df.graph(lambda x: (lambda slot: slot.get(batched(slot.put(x))))(Slot()))
    with graph.start(order=order) as run:
        assert list(run.map(np.arange(50))) == list(range(50))


@every_order
def test_procs_that_do_not_feed_each_other_are_not_held(order):
    gate = Gate()
    graph = df.graph(lambda x: (lambda slot: (slot.put(x), slot.get(apply(x, gate))))(Slot()))
    with graph.start(order=order) as run:
        futures = submit_all(run, range(5))
        eventually(lambda: run.stats()["nodes"]["Slot"]["calls"] == 5)
        gate.open()
        assert [got for _, got in results(futures)] == [4] * 5


@pytest.mark.parametrize("order", ["run", "stream"])
@pytest.mark.parametrize("link", [echo, lambda x: df.count_batch(x, 1)], ids=["queue", "window"])
def test_the_rule_does_not_reach_across_a_window_or_a_queue_function(order, link):
    gate = Gate()
    graph = df.graph(lambda x: (lambda slot: slot.get(apply(link(slot.put(x)), gate)))(Slot()))
    with graph.start(order=order) as run:
        for n in range(5):
            run.push(np.int64(n), timeout=PATIENCE)
        eventually(lambda: run.stats()["nodes"]["Slot"]["calls"] == 5)
        gate.open()
        run.close_input()
        assert values(run) == [4] * 5
