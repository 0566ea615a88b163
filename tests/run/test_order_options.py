"""Choosing an order and admission limits: where they are given, what keeps them, and what they refuse."""

import json
import pickle
import threading

import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, echo, eventually, relay, same, through

import dflowc as df


@df.pyflow
class Slot:
    def put(self, x):
        self.value = x
        return x

    def get(self, _):
        return self.value


def holding(gate, **options):
    """A graph with two replicas, in which only the input "held" waits for the gate."""
    return through(lambda x: gate(x) if x == "held" else x, replicas=2, **options)


def assert_overtakes(run, gate):
    held = run.submit("held", stream_id=1)
    gate.await_entry()
    assert run("free", stream_id=2, timeout=PATIENCE) == "free" and not held.done()
    gate.open()
    assert held.result() == "held"


@pytest.mark.parametrize("order", ["stream", "none"])
def test_the_order_comes_from_start_or_else_from_the_graph(order):
    gate = Gate()
    with holding(gate).start(order=order) as run:
        assert_overtakes(run, gate)
    gate = Gate()
    graph = df.graph(order=order)(lambda x: holding(gate)(x))
    assert f"order={order!r}" in graph.describe() and order in graph.to_dot()
    with graph.start() as run:
        assert_overtakes(run, gate)


def test_start_can_restore_the_order_of_the_run():
    gate = Gate()
    with df.graph(lambda x: holding(gate)(x), order="none").start(order="run") as run:
        _, free = run.submit("held"), run.submit("free")
        eventually(lambda: 'order="run" keeps every later transaction behind it' in run.explain())
        assert not free.done()
        gate.open()


def test_a_bundle_and_a_pickle_keep_order_and_concurrency(tmp_path):
    @df.graph(order="none")
    def graph(x):
        slot = df.pyflow(Slot, concurrency=3)()
        return slot.get(slot.put(x))

    graph.save(tmp_path / "bundle")
    [stored] = json.loads((tmp_path / "bundle/graph.json").read_text())["graphs"]
    assert (stored["order"], stored["nodes"][0]["concurrency"]) == ("none", 3)
    loaded = pickle.loads(pickle.dumps(df.load(tmp_path / "bundle")))
    assert loaded.describe() == graph.describe() and loaded.run(5) == 5
    assert "order='stream'" in pickle.loads(pickle.dumps(df.graph(same, order="stream"))).describe()


@pytest.mark.parametrize(
    "options",
    [{"order": "fifo"}, {"order": 1}, {"max_in_flight": 0}, {"max_in_flight": 1.0}, {"max_waiting": -1}],
    ids=str,
)
def test_a_wrong_setting_is_refused(options):
    with raises("misconfig.option", f"{next(iter(options))} must be"):
        through(same).start(**options)


def test_a_wrong_default_order_is_refused_at_once():
    with raises("misconfig.option", "order must be one of run, stream, none"):
        df.graph(order="any")


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        (lambda x: df.count_batch(x, 2), "a window"),
        (lambda x: df.time_batch(x, 1.0), "a window"),
        (lambda x: echo(x), "a Queue function"),
        (lambda x: relay.options(replicas=2, balance="stream")(x), 'balance="stream"'),
        (lambda x: df.video.file_sink(x, "out.mp4"), "a video sink"),
    ],
)
def test_no_order_refuses_what_needs_one(wire, reason):
    with raises("misconfig.option", reason, 'use order="stream"'):
        df.graph(wire).start(order="none")
    assert reason in str(df.graph(wire, order="none").validate())
    assert df.graph(wire, order="stream").validate().ok


@pytest.mark.parametrize(
    "wire",
    [
        lambda slot, x: slot.put(x),
        lambda slot, x: (slot.put(x), slot.get(x)),
        lambda slot, x: slot.get(echo(slot.put(x))),
        lambda slot, x: slot.get(df.count_batch(slot.put(x), 2)),
    ],
)
def test_concurrency_is_refused_unless_procs_feed_each_other(wire):
    with raises("misconfig.option", "one proc feeds another", "replicas"):
        df.graph(lambda x: wire(df.pyflow(Slot, concurrency=2)(), x)).start()


def around(inner, **options):
    @df.graph
    def graph(x):
        slot = df.pyflow(Slot, **options)()
        return slot.get(inner(slot.put(x)))

    return graph


def test_concurrency_lets_that_many_transactions_into_an_object():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    with around(through(lambda _: meeting.wait(), replicas=3), concurrency=3).start() as run:
        assert list(run.map(range(3))) == [2, 2, 2]


def test_explain_names_the_concurrency_that_keeps_transactions_out():
    gate = Gate()
    with around(through(gate, replicas=2)).start(order="none") as run:
        futures = [run.submit(x) for x in range(3)]
        eventually(lambda: "concurrency=1 keeps transactions out of Slot" in run.explain())
        gate.open()
        assert [future.result() for future in futures] == [0, 1, 2]


def test_calls_beyond_the_limits_wait_and_then_fail_as_drops():
    gate = Gate()
    with through(gate, replicas=4).start(order="none", max_in_flight=2, max_waiting=1) as run:
        futures = [run.submit(x) for x in range(4)]
        assert futures.pop().exception(PATIENCE).code == "runtime.overloaded"
        for call in (run, run.push, lambda x: list(run.stream(x))):
            with raises("runtime.overloaded", "max_waiting=1"):
                call(9)
        # Nobody looks at this one, and leaving the block must not raise it.
        run.submit(9)
        stats = run.stats()
        assert (stats["in_flight"], stats["waiting"], stats["dropped"]) == (2, 1, 5)
        eventually(lambda: "max_in_flight=2 admits no more" in run.explain())
        gate.open()
        assert [future.result() for future in futures] == [0, 1, 2]
    stats = run.stats()
    assert (stats["in_flight"], stats["waiting"], stats["failed"]) == (0, 0, 0)
    assert 0 < stats["latency"]["p50"] <= stats["latency"]["p99"] <= stats["latency"]["max"]


def test_a_map_is_never_overloaded_by_its_own_items():
    with through(same).start(max_in_flight=1, max_waiting=0) as run:
        assert list(run.map(range(200))) == list(range(200))


@pytest.mark.any_placement
@pytest.mark.parametrize("order", ["run", "stream", "none"])
@pytest.mark.parametrize("stream_id", [7, "seven"])
def test_cancel_drops_one_stream(order, stream_id):
    gate = Gate()
    with through(gate).start(order=order, max_in_flight=3) as run:
        futures = [run.submit(x, stream_id=stream_id) for x in range(6)]
        samples, other = run.stream(6, stream_id=stream_id), run.submit("other", stream_id=8)
        gate.await_entry()
        assert run.cancel(stream_id=9) == 0 and run.cancel(stream_id=stream_id) == 7
        assert {future.exception(PATIENCE).code for future in futures} == {"runtime.cancelled"}
        with raises("runtime.cancelled"):
            next(samples)
        gate.open()
        assert (other.result(), run("later", stream_id=stream_id)) == ("other", "later")
    assert run.cancel(stream_id=stream_id) == 0
    assert (run.stats()["dropped"], run.stats()["failed"]) == (7, 0)


def test_iterating_passes_over_cancelled_pushes():
    gate = Gate()
    with through(gate).start(order="stream") as run:
        for stream_id in (1, 2, 1):
            run.push(stream_id, stream_id=stream_id)
        assert run.cancel(stream_id=1) == 2
        gate.open()
        run.close_input()
        assert [sample.value for sample in run] == [2]


def test_a_push_is_refused_once_unread_samples_fill_the_memory_limit():
    with through(lambda size: bytearray(size)).start(memory_limit=2**22, queue_depth=2) as run:
        pushed = 0
        with raises("resource.memory", "nobody has pulled", "pull results"):
            while pushed < 1000:
                pushed = run.push(2**16)
        run.close_input()
        assert sum(1 for _ in run) == pushed
