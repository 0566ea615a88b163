"""Windows over streams with odd items, changes of shape and many ids."""

import numpy as np
import pytest
from support.udfs import PATIENCE, emit, eventually

import dflowc as df

SHAPES = {"a": (2,), "b": (3,), "c": (2, 2)}


def items(kinds):
    """An array for each letter, filled with its position."""
    return [np.full(SHAPES[kind], position) for position, kind in enumerate(kinds)]


def drain(run):
    """The positions in each window, and the ids of the transactions that failed."""
    run.close_input()
    windows, failed = [], []
    while True:
        try:
            sample = run.pull(timeout=PATIENCE)
        except df.DflowError as error:
            assert error.code == "misconfig.type"
            failed.append(error.trans_id)
            continue
        if sample is None:
            return windows, failed
        windows.append([int(member.flat[0]) for member in sample.value])


def through_window(window, pushed):
    with df.graph(lambda x: window(x)).start(queue_depth=64) as run:
        for position, item in enumerate(pushed):
            run.push(item, trans_id=position, start_time=position, end_time=position + 1)
        windows, failed = drain(run)
    stats = run.stats()
    assert stats["failed"] == len(failed) and stats["finished"] + stats["dropped"] + len(failed) == len(
        pushed
    )
    return windows, failed, stats


@pytest.mark.parametrize(
    "window",
    [
        lambda x: df.count_batch(x, 3),
        lambda x: df.count_batch(x, 3, slide_stride=1),
        lambda x: df.time_batch(x, 3),
    ],
)
def test_one_odd_item_costs_only_itself_wherever_it_falls(window):
    for odd in range(8):
        windows, failed, _ = through_window(window, items("a" * odd + "b" + "a" * (7 - odd)))
        assert {position for each in windows for position in each} == set(range(8)) - set(failed)
        assert failed == [odd] or (failed == [] and [odd] in windows)


@pytest.mark.parametrize(
    ("kinds", "expected", "expected_failures"),
    [
        ("aabbbb", [[0, 1], [2, 3, 4], [5]], []),
        ("aaaabbb", [[0, 1, 2], [3], [4, 5, 6]], []),
        ("aabbaaa", [[0, 1], [2, 3], [4, 5, 6]], []),
        ("baaa", [[0], [1, 2, 3]], []),
        ("abcaa", [[0, 3, 4]], [1, 2]),
        ("bacaa", [[0], [1, 3, 4]], [2]),
        ("aab", [[0, 1]], [2]),
        ("ba", [[0], [1]], []),
    ],
)
def test_a_stream_that_changes_its_shape_goes_on(kinds, expected, expected_failures):
    assert through_window(lambda x: df.count_batch(x, 3), items(kinds))[:2] == (expected, expected_failures)


def test_every_item_is_accounted_for_when_no_two_are_alike():
    windows, failed, _ = through_window(
        lambda x: df.count_batch(x, 3), [np.full(n + 1, n) for n in range(30)]
    )
    assert sorted(failed + [position for [position] in windows]) == list(range(30))


@pytest.mark.parametrize("odd", [np.zeros(5), "text"])
def test_an_odd_item_does_not_cost_the_other_items_of_its_transaction(odd):
    with df.graph(lambda x: df.count_batch(emit(x), 50)).start(queue_depth=1) as run:
        good = items("a" * 50)
        run.push([*good[:2], odd, *good[2:]])
        assert drain(run) == ([list(range(50))], [1])
    assert (run.stats()["failed"], run.stats()["finished"]) == (1, 0)


def test_a_timeout_settles_an_item_that_was_set_aside():
    with df.graph(lambda x: df.count_batch(emit(x), 3, timeout=0.01)).start() as run:
        run.push(items("ab"))
        assert [run.pull(timeout=PATIENCE).value.shape for _ in range(2)] == [(1, 2), (1, 3)]


def test_a_dropped_remainder_is_counted():
    windows, _, stats = through_window(lambda x: df.time_batch(x, 3, drop_remainder=True), items("a" * 5))
    assert windows == [[0, 1, 2]]
    assert stats["dropped"] == stats["nodes"]["time_batch"]["dropped"] == 2


def test_closing_a_run_counts_an_item_that_was_set_aside_as_dropped():
    run = df.graph(lambda x: df.count_batch(x, 3)).start()
    for item in items("ab"):
        run.push(item)
    eventually(lambda: run.stats()["nodes"]["count_batch"]["calls"] == 2 and run.stats()["finished"] == 1)
    run.close()
    assert (run.stats()["finished"], run.stats()["dropped"]) == (1, 1)


def test_closing_a_run_counts_the_members_that_never_went_out():
    run = df.graph(lambda x: df.count_batch(x, 3, slide_stride=2)).start()
    for item in items("aaaa"):
        run.push(item)
    run.push(np.zeros(2), stream_id=1)
    eventually(lambda: run.stats()["finished"] == 5)
    run.close()
    assert run.stats()["nodes"]["count_batch"]["dropped"] == 2


def test_open_streams_go_out_oldest_first_and_finished_ones_keep_nothing():
    with df.graph(lambda x: df.count_batch(x, 3)).start() as run:
        for stream in range(100):
            run.push(np.zeros(1), stream_id=stream)
            run.push(np.zeros(2), stream_id=stream, flags=df.Flag.EOS)
            assert [run.pull(timeout=PATIENCE).stream_id for _ in range(2)] == [stream] * 2
        eventually(lambda: run.stats()["debug"]["live_messages"] == 0)
        streams = list(range(5000, 0, -1))
        for stream in streams:
            run.push(np.zeros(1), stream_id=stream)
        run.close_input()
        assert [sample.stream_id for sample in run] == streams
