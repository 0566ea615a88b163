"""What `df.count_batch` and `df.time_batch` put in a window, and when they flush it."""

import threading

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, apply, count_up, emit, pair, relay, values

import dflowc as df

pytestmark = pytest.mark.any_placement


def windows(window, pushes):
    """Each push is a value, or a value and its metadata."""
    with df.graph(lambda x: window(x)).start() as run:
        for push in pushes:
            value, meta = push if isinstance(push, tuple) else (push, {})
            run.push(value if value is df.SKIP else np.asarray(value), **meta)
        run.close_input()
        samples = list(run)
    assert run.stats()["pushed"] == len(pushes)
    return [(sample.trans_id, sample.value.tolist()) for sample in samples]


SEG = {"flags": df.Flag.SEG}


@pytest.mark.parametrize(
    ("options", "pushes", "expected"),
    [
        ({}, [1, 2, 3, 4], [(3, [1, 2, 3]), (4, [4])]),
        ({"padding": True}, [1, (2, SEG), 3], [(2, [1, 2, 0]), (3, [3, 0, 0])]),
        ({"slide_stride": 1}, [1, 2, 3, 4], [(3, [1, 2, 3]), (4, [2, 3, 4])]),
        ({"slide_stride": 2}, [1, 2, 3, 4], [(3, [1, 2, 3]), (4, [3, 4])]),
        ({"slide_stride": 1}, [1, 2, (3, {"flags": df.Flag.EOS}), 4], [(3, [1, 2, 3]), (4, [4])]),
        ({}, [1, (df.SKIP, SEG), 2], [(1, [1]), (3, [2])]),
        ({}, [(value, {"stream_id": value % 2}) for value in range(6)] + [(6, {"stream_id": 5}), 7], None),
        ({}, ["a", "b"], [(2, ["a", "b"])]),
    ],
)
def test_count_batch(options, pushes, expected):
    expected = expected or [(5, [0, 2, 4]), (6, [1, 3, 5]), (7, [6]), (8, [7])]
    assert windows(lambda x: df.count_batch(x, 3, **options), pushes) == expected


def frames(count):
    return [
        ([[index, index]], {"start_time": index * 0.1, "end_time": index * 0.1 + 0.1})
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"window": 0.2}, [(2, [[[0, 0]], [[1, 1]]]), (3, [[[2, 2]]])]),
        ({"window": 0.2, "batch_dim": 0, "drop_remainder": True}, [(2, [[0, 0], [1, 1]])]),
        ({"window": -1, "batch_dim": 1}, [(3, [[0, 0, 1, 1, 2, 2]])]),
    ],
)
def test_time_batch(options, expected):
    assert windows(lambda x: df.time_batch(x, **options), frames(3)) == expected


def test_a_window_spans_its_members_times_and_has_the_last_one_s_metadata():
    with df.graph(lambda x: df.time_batch(x, 1.0)).start() as run:
        for index, (value, meta) in enumerate(frames(30)):
            run.push(np.array(value), attributes={"index": str(index)}, **meta)
        seen = [run.pull(timeout=PATIENCE) for _ in range(3)]
    assert [(len(each.value), round(each.start_time), round(each.end_time), each.attributes["index"]) for each in seen] == [
        (10, 0, 1, "9"), (10, 1, 2, "19"), (10, 2, 3, "29"),
    ]  # fmt: skip


@pytest.mark.shares_memory
def test_a_timeout_flushes_each_stream_while_the_source_is_silent():
    resume = threading.Event()

    def stalling():
        yield np.int64(1)
        assert resume.wait(PATIENCE)

    graph = df.graph(lambda: df.count_batch(df.merge(emit(stalling()), emit([np.int64(2)])), 4, timeout=0.01))
    with graph.start() as run:
        assert sorted(run.pull(timeout=PATIENCE).value.tolist() for _ in range(2)) == [[1], [2]]
        resume.set()
        assert values(run) == [] and run.stats()["pushed"] == 2


def test_windows_side_by_side_and_one_below_another_all_flush_at_the_end():
    def graph(x):
        total = apply(pair(df.count_batch(x, 2), df.count_batch(relay(x), 2)), lambda both: np.sum(both))
        return df.count_batch(total, 2)

    assert windows(graph, [1, 2, 3, 4, 5]) == [(4, [6, 14]), (5, [10])]


def test_a_shape_that_cannot_join_fails_alone():
    with df.graph(lambda x: df.count_batch(x, 2)).start() as run:
        for value in (np.zeros(2), np.zeros(3), np.ones(2)):
            run.push(value)
        with raises("misconfig.type", "float64[3] cannot join a window of float64[2]") as caught:
            run.pull()
        assert caught.value.node == "count_batch" and run.pull().value.tolist() == [[0, 0], [1, 1]]


def test_a_flag_flushes_a_window_of_items_for_the_nodes_below():
    pushes = [(np.int64(6), {"flags": df.Flag.EOS}), (np.int64(1), SEG)]
    graph = lambda n: relay(df.count_batch(count_up(apply(n, np.int64)), 4))  # noqa: E731
    assert windows(graph, pushes) == [(1, [0, 1, 2, 3]), (1, [4, 5]), (2, [0])]


@pytest.mark.shares_memory
def test_a_timeout_flushes_a_window_between_two_items():
    resume = threading.Event()

    def stalling():
        yield np.int64(1)
        assert resume.wait(PATIENCE)
        yield np.int64(2)

    with df.graph(lambda x: relay(df.count_batch(emit(x), 4, timeout=0.01))).start() as run:
        run.push(stalling())
        assert run.pull(timeout=PATIENCE).value.tolist() == [1]
        resume.set()
        assert run.pull(timeout=PATIENCE).value.tolist() == [2]


def test_windows_side_by_side_time_out_together():
    graph = df.graph(lambda x: pair(*(df.count_batch(each, 3, timeout=0.002) for each in (x, relay(x)))))
    with graph.start() as run:
        for value in range(20):
            run.push(np.int64(value))
            assert [each.tolist() for each in run.pull(timeout=PATIENCE).value] == [[value], [value]]


def test_the_arguments_of_windows_may_come_from_numpy():
    @df.graph
    def graph(x):
        return df.time_batch(
            df.count_batch(x, np.int64(2), padding=np.True_), np.float32(1), np.int64(0), np.False_
        )

    assert graph.validate().ok
