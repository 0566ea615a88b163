"""EOS and SEG reach a window even if their transaction fails, skips, is dropped or is cancelled."""

import numpy as np
import pytest
from support.udfs import PATIENCE, Gate, apply, emit, eventually, pair, relay

import dflowc as df

pytestmark = [
    pytest.mark.any_placement,
    pytest.mark.parametrize("order", ["run", "stream"]),
    pytest.mark.parametrize("flag", [df.Flag.EOS, df.Flag.SEG]),
]


def decode(x):
    return df.SKIP if x == "skip" else np.int64(x)


def windows(run):
    run.close_input()
    return [sample.value.tolist() for sample in run]


@df.pyflow(batch=df.Batch(3, 0.001))
def batched(items: list):
    return items


ABOVE = {
    "a call": lambda x: apply(x, decode),
    "replicas and a batch": lambda x: batched(apply.options(replicas=3)(x, decode)),
    "a join": lambda x: apply(pair(apply(x, decode), x), lambda both: both[0]),
    "a generator": lambda x: emit(apply(apply(x, decode), lambda x: [x])),
    "a merge": lambda x: df.merge(apply(x, decode), apply(x, lambda _: df.SKIP)),
}


@pytest.mark.parametrize("above", ABOVE)
@pytest.mark.parametrize("last", ["bad", "skip"])
def test_a_transaction_that_fails_or_skips_still_flushes(order, flag, above, last):
    graph = df.graph(lambda x: relay(df.count_batch(ABOVE[above](x), 4)))
    with graph.start(order=order, errors="log") as run:
        for value in (1, 2, last, 5, 6, 7, 8):
            run.push(value, **({"flags": flag} if value == last else {}))
        assert windows(run) == [[1, 2], [5, 6, 7, 8]]
    assert (run.stats()["pushed"], run.stats()["failed"]) == (7, last == "bad")


def test_a_failed_transaction_flushes_windows_in_series_and_only_its_own_stream_s(order, flag):
    graph = df.graph(lambda x: df.count_batch(apply(df.count_batch(apply(x, decode), 2), np.sum), 2))
    with graph.start(order=order, errors="log") as run:
        for value, stream_id in [(1, "a"), (10, "b"), ("bad", "a"), (2, "a"), (20, "b")]:
            run.push(value, stream_id=stream_id, **({"flags": flag} if value == "bad" else {}))
        assert sorted(windows(run)) == [[1], [2], [30]]


@pytest.mark.parametrize("overflow", ["drop_newest", "drop_oldest", "latest"])
def test_a_transaction_that_overflow_drops_still_flushes(order, flag, overflow):
    gate = Gate(1)
    graph = df.graph(lambda x: df.count_batch(apply(apply(x, gate), decode), 100))
    with graph.start(order=order, overflow=overflow, max_in_flight=1, queue_depth=1) as run:
        run.push(1)
        gate.await_entry()
        run.push(2, flags=flag)
        run.push(3)
        gate.open()
        assert run.pull(timeout=PATIENCE).value.tolist() == [1]
        eventually(lambda: run.stats()["in_flight"] == run.stats()["waiting"] == 0)
        run.push(4)
        assert windows(run) == [[4] if overflow == "drop_newest" else [3, 4]]


def test_a_transaction_that_is_cancelled_in_mid_call_still_flushes(order, flag):
    gate = Gate(2)
    graph = df.graph(lambda x: df.count_batch(apply(apply.options(replicas=2)(x, gate), decode), 4))
    with graph.start(order=order, errors="log") as run:
        run.push(1)
        eventually(lambda: run.stats()["finished"] == 1)
        run.push(2, flags=flag)
        gate.await_entry()
        assert run.cancel(stream_id=0) == 1
        run.push(3)
        gate.open()
        assert windows(run) == [[1], [3]]


def test_a_transaction_that_a_suspended_node_discards_still_flushes(order, flag):
    with df.graph(lambda x: df.count_batch(apply(x, decode), 4)).start(order=order) as run:
        run.push(1)
        eventually(lambda: run.stats()["finished"] == 1)
        run.suspend("apply")
        run.push(2, flags=flag)
        eventually(lambda: run.stats()["dropped"] == 1)
        run.resume("apply")
        run.push(3)
        assert windows(run) == [[1], [3]]
