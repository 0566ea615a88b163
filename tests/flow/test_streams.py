"""Generators, sources, gather, merge and joins."""

import itertools
import threading
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, Journal, apply, count_up, emit, eventually, pair, relay, same, values

import dflowc as df

pytestmark = pytest.mark.any_placement


@df.pyflow
def maybe(x, y: int | None):
    return x, y


def evens(x):
    return df.SKIP if x % 2 else x


def test_an_output_below_a_generator_is_a_list_and_gather_makes_one():
    @df.graph
    def graph(n):
        items = count_up(n)
        return items, df.gather(apply(items, evens)), df.gather(n), apply(df.gather(items), len)

    with graph.start() as run:
        assert list(run.map([0, 1, 3])) == [([], [], [0], 0), ([0], [0], [1], 1), ([0, 1, 2], [0, 2], [3], 3)]


def test_labels_are_counted_through_the_whole_transaction():
    graph = df.graph(lambda n: apply(count_up(count_up(n)), lambda x: (df.context().data_label, x)))
    with graph.start() as run:
        assert list(run.map([4, 3])) == [list(enumerate([0, 0, 1, 0, 1, 2])), list(enumerate([0, 0, 1]))]


def test_a_join_reuses_what_has_no_generator_above_it_and_matches_labels():
    @df.graph
    def graph(n):
        items = count_up(n)
        even = apply(items, evens)
        return pair(n, items), pair(items, even), maybe(items, even)

    with graph.start(queue_depth=1) as run:
        assert run(3) == ([(3, 0), (3, 1), (3, 2)], [(0, 0), (2, 2)], [(0, 0), (1, None), (2, 2)])
        assert run(0) == ([], [], [])


def test_5000_items_are_joined_with_their_own_gather():
    @df.graph
    def graph(n):
        items = relay(count_up(n))
        return pair(items, apply(df.gather(items), sum))

    with graph.start(queue_depth=1) as run:
        assert list(run.map([5000, 2])) == [[(item, 12497500) for item in range(5000)], [(0, 1), (1, 1)]]


def test_merge_puts_routed_items_back_in_order():
    @df.graph
    def graph(n):
        items = count_up(n)
        merged = df.merge(apply(items, lambda x: -x if x % 2 else df.SKIP), apply(items, evens))
        return merged, pair(items, merged), df.merge(apply(n, evens), apply(n, lambda x: df.SKIP))

    assert graph.run(4) == ([0, -1, 2, -3], [(0, 0), (1, -1), (2, 2), (3, -3)], 4)
    with raises("misconfig.graph_shape", "df.gather"):
        df.graph(lambda x: df.merge(x, x)).run(1)


@pytest.mark.shares_memory
def test_a_generator_is_held_back_by_its_reader_and_closed_by_a_cancellation():
    made, closed = [], threading.Event()

    def forever():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed.set()

    with df.graph(lambda x: relay(emit(x))).start(queue_depth=2) as run:
        samples = run.stream(forever())
        eventually(lambda: run.stats()["nodes"]["emit"]["state"] == "RepublishOutputData")
        assert len(made) <= 7
        assert [sample.value for sample in itertools.islice(samples, 100)] == list(range(100))
        samples.close()
        assert closed.wait(PATIENCE)
        assert run("ab") == ["a", "b"]


@pytest.mark.shares_memory
def test_a_failure_ends_its_generator_and_keeps_its_place_among_the_items():
    def two_then_fail():
        yield from (1, 2)
        raise ValueError("no third")

    with df.graph(lambda x: apply(emit(x), lambda x: 6 // x)).start() as run:
        samples = run.stream(two_then_fail())
        assert [next(samples).value for _ in range(2)] == [6, 3]
        with raises("runtime.udf_failed", "no third"):
            next(samples)
        with raises("runtime.udf_failed", "ZeroDivisionError"):
            run(itertools.count())
        assert run([3]) == [2]


def test_a_generator_s_annotation_gives_its_outputs_and_specs():
    Row = Annotated[np.ndarray, df.Spec(np.int64, "n")]

    @df.pyflow
    def rows(row: Row, sizes) -> Iterator[tuple[Row, int]]:
        for size in sizes:
            yield row[:size], size

    with df.graph(lambda row, sizes: rows(row, sizes)[1]).start() as run:
        with raises("misconfig.type", "n is already 3"):
            run(np.arange(3), [3, 2])
        assert run(np.arange(3), [3, 3]) == [3, 3]


def test_a_generator_has_one_thread_and_its_object_is_released_at_a_yield():
    @df.pyflow
    class Tally:
        def __init__(self):
            self.seen, self.threads = 0, set()

        def items(self, n):
            for number in range(n):
                self.threads.add(threading.get_ident())
                yield number

        def note(self, _):
            self.seen += 1
            return self.seen, len(self.threads | {threading.get_ident()})

    @df.graph
    def graph(n):
        tally = Tally()
        return tally.note(tally.items(n))

    with graph.start(queue_depth=1) as run:
        assert run(50) == [(number, 1) for number in range(1, 51)]


def test_gathered_arrays_are_each_reader_s_own():
    def rows(n):
        return df.gather(apply(count_up(n), lambda x: np.full(2, x)))

    first, second = df.graph(lambda n: (lambda list_: (list_, list_))(rows(n))).run(2)
    first[0] += 5
    assert [each.tolist() for each in (*first, *second)] == [[5, 5], [1, 1], [0, 0], [1, 1]]


def test_each_item_of_a_source_is_a_transaction_and_each_source_counts_its_own():
    graph = df.graph(lambda: df.merge(emit("abc"), emit("xy")))
    with graph.start() as run:
        for call in (run, run.submit, run.stream, run.map, run.push):
            with raises("misconfig.graph_shape", "pull()"):
                call()
        samples = sorted((sample.stream_id, sample.trans_id, sample.value) for sample in run)
    assert samples == [(0, 1, "a"), (0, 2, "b"), (0, 3, "c"), (1, 1, "x"), (1, 2, "y")]
    assert run.stats()["finished"] == 5


def test_run_gives_a_list_of_what_the_sources_made():
    assert df.graph(lambda: pair(count_up(3), relay("constant"))).run() == [(n, "constant") for n in range(3)]
    graph = df.graph(lambda: (lambda x: {"x": x, "even": apply(x, evens)})(count_up(2)))
    assert graph.run() == [{"x": 0, "even": 0}, {"x": 1, "even": df.SKIP}]


def test_below_a_source_and_a_generator_a_result_is_a_list_however_many_items_it_has():
    graph = df.graph(lambda: (lambda n: (n, count_up(n)))(count_up(3)))
    assert graph.run() == [(0, []), (1, [0]), (2, [0, 1])]
    with raises("misconfig.option", "takes no timeout="):
        graph.run(timeout=1)


def test_an_endless_source_is_bounded_and_stops_when_the_input_closes():
    numbers = itertools.count()
    with df.graph(lambda: relay(emit(numbers))).start(queue_depth=2) as run:
        eventually(lambda: run.stats()["nodes"]["relay"]["state"] == "RepublishOutputData")
        run.close_input()
        pulled = values(run)
    assert pulled == list(range(len(pulled))) and len(pulled) <= 7


@pytest.mark.shares_memory
def test_wait_outwaits_a_source_and_raises_its_failure():
    def breaking():
        yield from range(100)
        raise OSError("unplugged")

    with df.graph(lambda: emit(breaking())).start(queue_depth=1) as run:
        with raises("runtime.udf_failed", "unplugged") as caught:
            run.wait(PATIENCE)
        assert caught.value.trans_id == 101 and values(run) == list(range(100))


def test_a_failure_below_a_merge_counts_against_its_source_s_transaction(caplog):
    with df.graph(lambda: apply(df.merge(count_up(3), emit([5])), lambda x: 1 // x)).start(
        errors="log"
    ) as run:
        assert sorted(values(run)) == [0, 0, 1]
    assert (run.stats()["finished"], run.stats()["failed"]) == (3, 1)


def test_inputs_fed_alone_are_joined_by_id_and_give_up_at_the_end():
    with df.graph(lambda a, b: (pair(a, b), maybe(a, b))).start() as run:
        for trans_id, value in [(1, "a1"), (2, "a2"), (2, "a2 again"), (3, "a3")]:
            run.push(value, input="a", trans_id=trans_id)
        for trans_id, value in [(2, "b2"), (1, "b1"), (9, "b9"), (2, "b2 again")]:
            run.push(value, input="b", trans_id=trans_id)
        with raises("misconfig.graph_shape", "fed by input"):
            run.push("a", "b")
        with raises("misconfig.option", "a, b"):
            run.push("c", input="c")
        run.close_input()
        samples = list(run)
    joined = [("a2", "b2"), ("a1", "b1"), ("a2 again", "b2 again")]
    assert [sample.value for sample in samples if sample.output == 0] == joined
    assert [sample.value for sample in samples if sample.output == 1] == [*joined, ("a3", None)]
    assert [run.stats()["nodes"][name]["dropped"] for name in ("pair", "maybe")] == [2, 1]


def test_a_starved_join_is_bounded_and_the_timeout_names_the_missing_input():
    with df.graph(lambda left, right: pair(left, right)).start(queue_depth=2) as run:
        pushed = sum(run.try_push(number, input="left") for number in range(2000))
        assert pushed == 1024 + 2
        with raises("runtime.timeout", "pair is waiting for its input from right"):
            run.push(0, input="left", timeout=0.01)
        run.push("first", input="right")
        assert run.pull(timeout=PATIENCE).value == (0, "first")


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize("limit", [{"timeout": 0.01}, {"max_cache": 2}])
def test_align_gives_up_across_orders(limit, drop):
    with df.graph(lambda a, b: pair.options(align=df.Align(**limit, drop=drop))(a, b)).start() as run:
        for value in "abc" if "max_cache" in limit else "a":
            run.push(value, input="a")
        if drop:
            eventually(lambda: run.stats()["dropped"] == 1 == run.stats()["nodes"]["pair"]["dropped"])
        else:
            assert run.pull(timeout=PATIENCE).value == ("a", None)


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize("limit", [{"timeout": 0.01}, {"max_cache": 2}])
def test_align_gives_up_on_a_slow_branch(limit, drop):
    gate, seen = Gate(), Journal()

    @df.graph
    def graph(x):
        return apply(pair.options(align=df.Align(**limit, drop=drop))(relay(x), apply(x, gate)), seen.append)

    with graph.start() as run:
        late = run.submit(1)
        others = [run.submit(value) for value in (2, 3) if "max_cache" in limit]
        eventually(lambda: seen or run.stats()["nodes"]["pair"]["dropped"])
        gate.open()
        assert getattr(late.exception(), "code", None) == ("runtime.dropped" if drop else None)
        assert [other.result() for other in others] == [None] * len(others)
    assert seen == [(1, None)] * (not drop) + [(2, 2), (3, 3)][: len(others)]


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
    with raises(code, words, "test_streams.py:") as caught:
        df.graph(function).start()
    assert caught.value.node is not None


def test_what_one_yield_gives_stays_together():
    graph = df.graph(lambda x: maybe(*reversed(emit.options(outputs=2)(x))))
    assert graph.run([(0, "a"), (df.SKIP, "b"), df.SKIP, (2, "c")]) == [("a", 0), ("b", None), ("c", 2)]


def test_a_source_that_runs_no_bytecode_lets_other_threads_run(placement):
    with df.graph(lambda: relay(emit(itertools.count()))).start(overflow="latest") as run:
        eventually(lambda: run.stats()["dropped"] > (100 if "ray" in placement else 100_000))


def test_a_reader_that_waits_does_not_let_its_generator_run_ahead():
    gate, numbers = Gate(), iter(range(10**9))
    with df.graph(lambda x: emit(apply(x, gate))).start(queue_depth=2) as run:
        samples = run.stream(numbers)
        threading.Timer(0.01, gate.open).start()
        next(samples)
        eventually(lambda: run.stats()["nodes"]["emit"]["state"] == "RepublishOutputData")
        assert next(numbers) <= 4
        samples.close()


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


@pytest.mark.parametrize("drop", [True, False])
def test_align_gives_up_on_one_item_and_not_on_the_rest(drop):
    gate = Gate()

    @df.graph
    def graph(x):
        each = emit(x)
        return pair.options(align=df.Align(max_cache=2, drop=drop))(each, apply(each, gate))

    with graph.start() as run:
        future = run.submit(range(3))
        eventually(lambda: sum(run.stats()["nodes"]["pair"][key] for key in ("calls", "dropped")))
        gate.open()
        assert future.result() == [(0, None)] * (not drop) + [(1, 1), (2, 2)]


@pytest.mark.parametrize("meet", [lambda x: pair(x, count_up(3)), lambda x: df.merge(x, emit([]))])
def test_a_source_s_failure_keeps_its_place_below_a_meeting_of_orders(meet):
    gate = Gate()
    with df.graph(lambda: apply(meet(apply(count_up(3), lambda x: 1 // (x - 1))), gate)).start() as run:
        eventually(lambda: run.stats()["nodes"]["apply"]["calls"] == 3)
        gate.open()
        assert run.pull(timeout=PATIENCE).trans_id == 1
        with raises("runtime.udf_failed") as caught:
            run.pull(timeout=PATIENCE)
        assert (caught.value.trans_id, run.pull(timeout=PATIENCE).trans_id) == (2, 3)
