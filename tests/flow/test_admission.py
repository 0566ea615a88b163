"""What gets into a run, and when: `max_in_flight`, `max_waiting`, overflow by stream, and pushing before pulling."""

import threading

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
    eventually,
    relay,
    results,
    same,
    through,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])


def load(run):
    stats = run.stats()
    return stats["in_flight"], stats["waiting"]


@df.pyflow
def batch_sizes(items: list):
    return [len(items)] * len(items)


@every_order
def test_max_in_flight_caps_what_is_admitted(order):
    gate = Gate()
    with through(gate, replicas=4).start(order=order, max_in_flight=3) as run:
        futures = [run.submit(n, stream_id=n) for n in range(10)]
        gate.await_entry(3)
        assert load(run) == (3, 7) and sorted(gate.seen) == [0, 1, 2]
        assert not run.try_push(10, stream_id=10)
        gate.open()
        assert results(futures) == list(range(10))
    assert load(run) == (0, 0)


@every_order
def test_by_default_one_stream_fills_every_replica(order):
    gate = Gate()
    with through(gate, replicas=6).start(order=order, queue_depth=1) as run:
        futures = [run.submit(n) for n in range(20)]
        gate.await_entry(6)
        gate.open()
        assert results(futures) == list(range(20))


@every_order
def test_by_default_one_stream_fills_a_large_batch(order):
    graph = df.graph(lambda x: batch_sizes.options(batch=df.Batch(300, NEVER))(relay(x)))
    with graph.start(order=order, queue_depth=1) as run:
        assert results([run.submit(n) for n in range(600)]) == [300] * 600


@every_order
def test_a_batch_starts_when_max_in_flight_keeps_it_from_filling(order):
    graph = df.graph(lambda x: batch_sizes.options(batch=df.Batch(8, NEVER))(relay(x)))
    with graph.start(order=order, max_in_flight=3) as run:
        futures = [run.submit(n, stream_id=n) for n in range(9)]
        assert results(futures[:3]) == [3] * 3
        run.close_input()


def test_a_stream_takes_a_place_only_while_it_holds_fewer_than_are_free():
    gate = Gate()
    with through(gate).start(order="stream", max_in_flight=16) as run:
        futures, admitted = [], []
        for stream_id in "abcde":
            futures += [run.submit(n, stream_id=stream_id) for n in range(10)]
            admitted.append(load(run)[0])
        gate.open()
        assert admitted == [8, 12, 14, 15, 16]
        assert results(futures) == list(range(10)) * 5


def test_streams_are_admitted_in_turn():
    gate = Gate()
    with through(gate).start(order="stream", max_in_flight=1) as run:
        futures = [run.submit("first", stream_id="z")]
        futures += [run.submit(f"{name}{n}", stream_id=name) for name in "abc" for n in range(3)]
        gate.open()
        results(futures)
    assert gate.seen == ["first", *(f"{name}{n}" for n in range(3) for name in "abc")]


@pytest.mark.parametrize("overflow", ["drop_newest", "drop_oldest", "latest"])
def test_overflow_drops_from_the_stream_that_is_full(overflow):
    gate = Gate("hung")
    with through(gate, replicas=2).start(
        order="stream", overflow=overflow, max_in_flight=8, queue_depth=4
    ) as run:
        stalled = [run.submit("hung", stream_id="stalled")]
        gate.await_entry()
        for n in range(50):
            stalled.append(run.submit(n, stream_id="stalled"))
            assert run(n, stream_id="live", timeout=PATIENCE) == n
        gate.open()
        hung, *outcomes = results(stalled)
    kept = [each for each in outcomes if each != "runtime.dropped"]
    assert hung == "hung" and len(kept) <= 3 + 4 and run.stats()["dropped"] == 50 - len(kept)
    assert (49 in kept) == (overflow != "drop_newest")


@every_order
@pytest.mark.parametrize("max_waiting", [0, 3])
def test_beyond_max_waiting_a_call_fails_at_once(order, max_waiting):
    gate = Gate()
    with through(gate).start(order=order, max_in_flight=1, max_waiting=max_waiting) as run:
        futures = [run.submit(n, stream_id=n) for n in range(1 + max_waiting)]
        assert results([run.submit("refused")]) == ["runtime.overloaded"]
        with raises("runtime.overloaded"):
            run("refused")
        assert load(run) == (1, max_waiting) and run.stats()["dropped"] == 2
        gate.open()
        assert results(futures) == list(range(1 + max_waiting))
        assert run("later") == "later"


@every_order
def test_a_cancelled_call_gives_up_its_place_among_the_waiting(order):
    gate = Gate()
    with through(gate).start(order=order, max_in_flight=1, max_waiting=1) as run:
        running, waiting = run.submit("running"), run.submit("cancelled")
        assert waiting.cancel()
        successor = run.submit("successor")
        gate.open()
        assert results([running, successor]) == ["running", "successor"]
    assert gate.seen == ["running", "successor"]


@every_order
def test_map_paces_itself_within_the_limits(order):
    with through(same).start(order=order, max_in_flight=2, max_waiting=0) as run:
        assert list(run.map(range(200))) == list(range(200))


@every_order
def test_max_in_flight_holds_a_source_back(order):
    gate = Gate()
    graph = df.graph(lambda: apply.options(replicas=4)(count_up(50), gate))
    with graph.start(order=order, max_in_flight=2) as run:
        gate.await_entry()
        assert load(run)[0] <= 2
        gate.open()
        assert sorted(values(run)) == list(range(50))


@every_order
@pytest.mark.parametrize("limits", [{}, {"max_in_flight": 1}, {"queue_depth": 1}])
def test_everything_may_be_pushed_before_anything_is_pulled(order, limits):
    with df.graph(lambda n: (relay(n), count_up(n))).start(order=order, **limits) as run:
        for _ in range(300):
            run.push(2)
        run.close_input()
        samples = list(run)
    assert [each.value for each in samples if each.output == 0] == [2] * 300
    assert sorted(each.value for each in samples if each.output == 1) == [0] * 300 + [1] * 300


@every_order
def test_one_thread_may_push_and_pull_in_rounds(order):
    with through(same).start(order=order, queue_depth=2) as run:
        for _ in range(3):
            for n in range(100):
                run.push(n)
            assert sorted(run.pull(timeout=PATIENCE).value for _ in range(100)) == list(range(100))


@every_order
def test_what_is_set_aside_for_a_push_keeps_to_the_memory_limit(order):
    made = Journal()
    graph = through(lambda n: made.append(n) or np.ones(1 << 20, np.uint8))
    with raises("resource.memory"), graph.start(order=order, memory_limit=16 << 20) as run:
        for n in range(200):
            run.push(n)
    assert len(list(made)) < 40


@every_order
def test_unread_samples_hold_back_a_push_that_has_a_timeout(order):
    with through(same).start(order=order, queue_depth=2) as run, raises("runtime.timeout"):
        for n in range(200):
            run.push(n, timeout=0.05)


@every_order
def test_once_another_thread_has_pulled_unread_samples_hold_a_push_back(order):
    with through(same).start(order=order, queue_depth=2) as run:
        pulled = threading.Event()

        def feed():
            run.push(0)
            assert pulled.wait(PATIENCE)
            for n in range(1, 300):
                run.push(n)
            run.close_input()

        threading.Thread(target=feed).start()
        assert run.pull(timeout=PATIENCE).value == 0
        pulled.set()
        eventually(lambda: run.stats()["waiting"] == 1)
        for count in range(2, 301):
            run.pull(timeout=PATIENCE)
            assert run.stats()["pushed"] < count + 50


def test_a_stalled_stream_s_frames_leave_memory_for_the_pushes_of_others():
    gate = Gate("stalled")

    def measure(frame):
        gate(df.context().stream_id)
        return frame.size

    graph = df.graph(lambda frame: apply.options(replicas=2, balance="stream")(frame, measure))
    frame = np.zeros(3 << 20, np.uint8)
    with graph.start(order="stream", memory_limit=32 << 20) as run:
        assert [run.try_push(frame, stream_id="stalled") for _ in range(6)] == [True] * 5 + [False]
        for _ in range(8):
            run.push(frame, stream_id="live", timeout=PATIENCE)
            assert run.pull(timeout=PATIENCE).stream_id == "live"
        gate.open()
