"""Who waits for whom under each `order`, when a transaction is slow, hung, unread or cancelled."""

import itertools

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import (
    PATIENCE,
    Gate,
    Journal,
    apply,
    count_up,
    emit,
    eventually,
    fail_on_bad,
    pair,
    relay,
    results,
    through,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])
free_orders = pytest.mark.parametrize("order", ["stream", "none"])


@df.pyflow(batch=df.Batch(4))
def batched(items: list):
    return items


@df.pyflow
class Replica:
    def __call__(self, _):
        return df.context().replica


@pytest.mark.parametrize(
    ("order", "early", "late"),
    [
        ("run", [], ["slow", "same stream", "other stream"]),
        ("stream", ["other stream"], ["slow", "same stream"]),
        ("none", ["other stream", "same stream"], ["slow"]),
    ],
)
def test_who_waits_behind_a_slow_call(order, early, late):
    gate = Gate("slow")
    with through(gate, replicas=3).start(order=order) as run:
        run.push("slow", stream_id="a")
        gate.await_entry()
        run.push("same stream", stream_id="a")
        run.push("other stream", stream_id="b")
        eventually(lambda: run.stats()["nodes"]["gate"]["calls"] >= 2)
        assert sorted(run.pull(timeout=PATIENCE).value for _ in early) == early
        eventually(lambda: run.stats()["in_flight"] == len(late))
        with raises("runtime.timeout"):
            run.pull(timeout=0)
        gate.open()
        run.close_input()
        assert values(run) == late


SHAPES = {
    "a chain": lambda x, slow: relay(slow(relay(x))),
    "a join": lambda x, slow: apply(
        pair(relay(x), slow(x)), lambda both: both[0] if len({*both}) == 1 else both
    ),
    "a batch": lambda x, slow: batched(slow(batched(x))),
    "items": lambda x, slow: apply(df.gather(slow(emit(apply(x, lambda x: [x])))), lambda xs: xs[0]),
    "a merge": lambda x, slow: apply(df.gather(df.merge(relay(x), slow(x))), lambda xs: xs[1]),
}


@free_orders
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("depth", [1, 16])
def test_a_hung_call_costs_the_others_only_its_replica(order, shape, depth):
    gate = Gate("hung")
    graph = df.graph(lambda x: SHAPES[shape](x, lambda x: apply.options(replicas=2)(x, gate)))
    with graph.start(order=order, queue_depth=depth) as run:
        hung = run.submit("hung", stream_id=0)
        gate.await_entry()
        assert results([run.submit(n, stream_id=1 + n % 3) for n in range(100)]) == list(range(100))
        assert not hung.done()
        gate.open()
        assert hung.result() == "hung"


@pytest.mark.parametrize("shape", SHAPES)
def test_what_waits_behind_a_hung_call_leaves_room_for_other_streams(shape):
    gate = Gate("hung")
    graph = df.graph(lambda x: SHAPES[shape](x, lambda x: apply.options(replicas=2)(x, gate)))
    with graph.start(order="stream", queue_depth=2) as run:
        stalled = [run.submit(value, stream_id="stalled") for value in ["hung", *range(200)]]
        gate.await_entry()
        assert results([run.submit(n, stream_id=n % 3) for n in range(100)]) == list(range(100))
        assert not any(future.done() for future in stalled)
        gate.open()
        assert results(stalled) == ["hung", *range(200)]


@free_orders
def test_the_branches_of_a_join_may_hold_different_transactions(order):
    left, right = Gate(0), Gate(1)
    slow = apply.options(replicas=2)
    with df.graph(lambda x: pair(slow(x, left), slow(x, right))).start(order=order, queue_depth=1) as run:
        first, second = run.submit(0, stream_id=0), run.submit(1, stream_id=1)
        left.await_entry()
        right.await_entry()
        assert run(2, stream_id=2, timeout=PATIENCE) == (2, 2)
        right.open()
        assert second.result(PATIENCE) == (1, 1) and not first.done()
        left.open()
        assert first.result(PATIENCE) == (0, 0)


@every_order
def test_a_transaction_s_items_keep_their_order_through_replicas(order):
    gate = Gate(0)
    with df.graph(lambda n: apply.options(replicas=3)(count_up(n), gate)).start(order=order) as run:
        samples = run.stream(6)
        eventually(lambda: run.stats()["nodes"]["apply"]["calls"] >= 2)
        gate.open()
        assert [(each.data_label, each.value) for each in samples] == [(n, n) for n in range(6)]


@free_orders
def test_an_unread_stream_holds_back_only_its_own_generator(order):
    graph = df.graph(lambda n: relay(count_up.options(replicas=2)(n)))
    with graph.start(order=order, queue_depth=2) as run:
        unread = run.stream(10**9, stream_id=0)
        assert next(unread).value == 0
        assert [run(3, stream_id=1, timeout=PATIENCE) for _ in range(50)] == [[0, 1, 2]] * 50
        assert run.stats()["nodes"]["relay"]["calls"] < 150 + 20
        assert [each.value for each in itertools.islice(unread, 50)] == list(range(1, 51))
        unread.close()


@pytest.mark.parametrize("order", ["run", "stream"])
def test_a_failure_keeps_its_place(order):
    gate = Gate("slow")
    with through(gate, fail_on_bad, replicas=2).start(order=order) as run:
        for value in ("slow", "bad", "last"):
            run.push(value)
        eventually(lambda: run.stats()["nodes"]["gate"]["calls"] >= 2)
        gate.open()
        assert run.pull(timeout=PATIENCE).value == "slow"
        with raises("runtime.udf_failed", "a bad item"):
            run.pull(timeout=PATIENCE)
        assert run.pull(timeout=PATIENCE).value == "last"


@pytest.mark.parametrize("order", ["run", "stream"])
def test_cancelling_the_middle_one_does_not_let_the_last_pass_the_first(order):
    gate, seen = Gate("first"), Journal()
    graph = df.graph(lambda x: apply(apply.options(replicas=3)(x, gate), seen.append))
    with graph.start(order=order) as run:
        first, middle, last = (run.submit(value) for value in ("first", "middle", "last"))
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["apply"]["calls"] >= 2)
        assert middle.cancel()
        eventually(lambda: run.stats()["dropped"] == 1)
        gate.open()
        assert results([first, last]) == [None, None]
    assert seen == ["first", "last"]


@every_order
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("how", ["future", "stream"])
def test_a_cancelled_call_that_does_not_return_ends_at_once(order, shape, how):
    gate, seen = Gate("hung"), Journal()

    @df.graph
    def graph(x):
        x = SHAPES[shape](x, lambda x: apply.options(replicas=2)(x, gate))
        return x, apply(x, seen.append)

    with graph.start(order=order, max_in_flight=1) as run:
        hung = run.submit("hung")
        gate.await_entry()
        assert hung.cancel() if how == "future" else run.cancel(stream_id=0) == 1
        assert [run(n, timeout=PATIENCE)[0] for n in range(40)] == list(range(40))
        assert (run.stats()["dropped"], run.stats()["in_flight"]) == (1, 0)
        gate.open()
        assert run("after")[0] == "after"
    assert seen == [*range(40), "after"]


@every_order
def test_a_timed_out_call_that_does_not_return_holds_nobody_back(order):
    gate = Gate("hung")
    with through(gate, replicas=2).start(order=order) as run:
        hung, behind = run.submit("hung", timeout=0.05), run.submit("behind")
        assert results([hung, behind]) == ["runtime.timeout", "behind"]
        gate.open()


@every_order
def test_what_a_cancelled_call_raises_later_is_discarded(order):
    gate = Gate("bad")
    with through(lambda x: fail_on_bad(gate(x))).start(order=order) as run:
        future = run.submit("bad")
        gate.await_entry()
        assert run.cancel(stream_id=0) == 1 and results([future]) == ["runtime.cancelled"]
        gate.open()
        assert run("good") == "good"
    assert [run.stats()[key] for key in ("finished", "failed", "dropped")] == [1, 0, 1]


@every_order
def test_cancelling_a_stream_ends_its_waiting_and_admitted_transactions(order):
    gate = Gate()
    with through(gate).start(order=order, max_in_flight=4) as run:
        futures = [run.submit(n, stream_id="ab"[n % 2]) for n in range(20)]
        gate.await_entry()
        assert [run.cancel(stream_id=each) for each in ("a", "a", "unknown")] == [10, 0, 0]
        assert results(futures[::2]) == ["runtime.cancelled"] * 10
        gate.open()
        assert results(futures[1::2]) == list(range(1, 20, 2))
        assert run("again", stream_id="a") == "again"
    assert run.stats()["dropped"] == 10


@pytest.mark.parametrize("order", ["run", "stream"])
@pytest.mark.parametrize("ids", [(0, 4, 8, 12), ("north", "south", "east", "west"), (-1, 2**40, "0", 0)])
def test_new_streams_get_their_replicas_in_turn_and_keep_them(order, ids):
    with df.graph(lambda x: Replica.options(replicas=4, balance="stream")()(x)).start(order=order) as run:
        first = [run(0, stream_id=each) for each in ids]
        assert sorted(first) == [0, 1, 2, 3]
        assert results([run.submit(0, stream_id=each) for each in ids[::-1] * 10]) == first[::-1] * 10


def test_a_stream_whose_replica_is_busy_does_not_hold_up_those_of_other_replicas():
    gate = Gate("hung")
    with through(gate, replicas=2, balance="stream").start(order="stream", queue_depth=2) as run:
        stalled = [run.submit(value, stream_id="a") for value in ["hung", *range(50)]]
        gate.await_entry()
        assert results([run.submit(n, stream_id="b") for n in range(50)]) == list(range(50))
        gate.open()
        assert results(stalled) == ["hung", *range(50)]


def test_a_stalled_stream_does_not_hold_up_the_windows_of_another():
    gate = Gate(-1)
    graph = df.graph(lambda x: df.count_batch(apply.options(replicas=2)(x, gate), 2))
    with graph.start(order="stream") as run:
        for value, stream_id in [(0, "a"), (-1, "a"), (1, "b"), (2, "b"), (3, "b")]:
            run.push(np.int64(value), stream_id=stream_id)
        assert run.pull(timeout=PATIENCE).value.tolist() == [1, 2]
        run.push(np.int64(4), stream_id="b")
        assert run.pull(timeout=PATIENCE).value.tolist() == [3, 4]
        gate.open()
        assert run.pull(timeout=PATIENCE).value.tolist() == [0, -1]


def test_a_stalled_source_s_call_does_not_hold_up_another_source():
    gate = Gate("hung")
    slow = apply.options(replicas=2)
    graph = df.graph(lambda: slow(df.merge(emit(["hung", *range(500)]), emit(range(500))), gate))
    with graph.start(order="stream") as run:
        pulled = [run.pull(timeout=PATIENCE) for _ in range(500)]
        assert [(each.stream_id, each.value) for each in pulled] == [(1, n) for n in range(500)]
        gate.open()
        assert values(run) == ["hung", *range(500)]


@every_order
def test_20_000_streams_wait_at_once(order, placement):
    count = 20_000 if placement == "thread" else 2000
    gate = Gate(0)
    with through(gate, replicas=2).start(order=order) as run:
        futures = [run.submit(n, stream_id=f"user {n}") for n in range(count)]
        gate.open()
        assert results(futures) == list(range(count))
