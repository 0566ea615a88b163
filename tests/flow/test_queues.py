"""Queue functions, which read their inputs at their own pace."""

import itertools
import threading

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, apply, count_up, emit, eventually, pair, relay, same, values

import dflowc as df

pytestmark = pytest.mark.any_placement


@df.pyflow
def differences(queue: df.Queue[int], scale=1):
    for before, after in itertools.pairwise(queue):
        yield (after - before) * scale


def test_a_queue_function_reads_its_own_input_and_failures_pass_it_by():
    with df.graph(lambda x: differences(apply(x, lambda x: 12 // x), scale=10)).start() as run:
        with raises("misconfig.graph_shape", "push() and pull()"):
            run(1)
        for value in (12, 0, 4, 2):
            run.push(value, attributes={"from": str(value)})
        with raises("runtime.udf_failed", "ZeroDivisionError"):
            run.pull()
        run.close_input()
        assert [(each.value, each.trans_id, each.attributes["from"]) for each in run] == [
            (20, 3, "4"),
            (30, 4, "2"),
        ]


def test_a_queue_times_out_ends_and_may_be_left_early():
    @df.pyflow
    def first_of_each(a: df.Queue, b: df.Queue):
        with pytest.raises(TimeoutError):
            a.get(timeout=0.001)
        yield "ready"
        yield list(a), b.get()
        with pytest.raises(EOFError):
            a.get()

    with df.graph(lambda a, b: first_of_each(a, b)).start() as run:
        assert run.pull().value == "ready"
        run.push(1, 2)
        run.push(3, 4)
        run.close_input()
        assert values(run) == [([1, 3], 2)]
    assert run.stats()["dropped"] == 1


def test_a_queue_function_s_own_failure_fails_the_run():
    with raises("runtime.node_failed", "TypeError"), df.graph(lambda x: differences(x)).start() as run:
        run.push(1)
        run.push("a")


def test_other_procs_run_on_the_same_thread_while_a_queue_proc_waits():
    @df.pyflow
    class Mixer:
        def __init__(self):
            self.gain, self.thread = 1, threading.get_ident()

        def set_gain(self, gain):
            self.gain = gain
            return threading.get_ident() == self.thread

        def play(self, queue: df.Queue):
            for value in queue:
                yield value * self.gain, threading.get_ident() == self.thread

        def monitor(self, queue: df.Queue):
            yield from queue

    @df.graph
    def graph(gain, sound):
        mixer = Mixer()
        return mixer.set_gain(gain), mixer.play(sound), mixer.monitor(gain)

    with graph.start() as run:
        for gain in (2, 3):
            run.push(gain, input="gain")
            assert (run.pull(0).value, run.pull(2).value) == (True, gain)
            run.push(10, input="sound")
            assert run.pull(1).value == (10 * gain, True)


@pytest.mark.shares_memory
def test_closing_a_run_ends_its_generators_and_queue_functions():
    ended = []

    def endless():
        try:
            yield from itertools.count()
        finally:
            ended.append("source")

    @df.pyflow
    def reader(queue: df.Queue) -> None:
        list(queue)
        ended.append("reader")

    run = df.graph(lambda: reader(emit(endless()))).start()
    eventually(lambda: run.stats()["finished"] > 0)
    run.close(PATIENCE)
    assert sorted(ended) == ["reader", "source"]


def test_a_graph_of_every_kind_of_node_survives_a_bundle(tmp_path):
    @df.graph
    def graph(n):
        items = apply.options(replicas=2, balance="stream", batch=df.Batch(2, 0.001))(count_up(n), same)
        joined = pair.options(align=df.Align(5.0, 100, False))(n, df.gather(df.merge(items, items)))
        return df.count_batch(differences(apply(joined, lambda both: np.int64(len(both[1])))), 2)

    graph.save(tmp_path)
    assert df.load(tmp_path).describe() == graph.describe()
    with df.load(tmp_path).start() as run:
        for n in (1, 2, 4):
            run.push(np.int64(n))
        assert run.pull(timeout=PATIENCE).value.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        (lambda: count_up.options(replicas=2)(3), "misconfig.option", "count_up: a source"),
        (lambda x: count_up.options(batch=df.Batch(2))(x), "misconfig.option", "count_up: only a call"),
        (lambda x: relay.options(batch=df.Batch(0))(x), "misconfig.option", "relay: batch must be"),
        (lambda x: relay.options(align=df.Align())(x), "misconfig.option", "relay: align is for"),
        (lambda x: relay.options(balance="scatter")(x), "misconfig.option", "relay: balance="),
        (lambda x: df.count_batch(x, 0), "misconfig.option", "count_batch: batch_size"),
        (lambda x: df.count_batch(x, 2, slide_stride=3), "misconfig.option", "count_batch: slide_stride"),
        (lambda x: df.time_batch(x, 0), "misconfig.option", "time_batch: window"),
        (lambda x: df.merge([x, x]), "misconfig.graph_shape", "df.merge takes streams"),
        (lambda x: differences(x, x), "misconfig.graph_shape", "but for scale"),
    ],
)
def test_bad_options_name_the_node(function, code, words):
    with raises(code, words, "test_queues.py:") as caught:
        df.graph(function).start()
    assert caught.value.node is not None


@df.pyflow
def only_evens(queue: df.Queue):
    yield from (value for value in queue if value % 2 == 0)


def test_a_stream_is_joined_with_a_queue_function_that_filters_it():
    graph = df.graph(lambda: (lambda numbers: pair(numbers, relay(only_evens(numbers))))(count_up(200)))
    assert graph.run() == [(value, value) for value in range(0, 200, 2)]


def test_items_are_merged_with_a_queue_function_of_them():
    with df.graph(lambda n: (lambda items: df.merge(items, only_evens(items)))(count_up(n))).start() as run:
        run.push(200)
        run.close_input()
        assert sorted(values(run)) == sorted([*range(200), *range(0, 200, 2)])
    assert run.stats()["finished"] == 1
