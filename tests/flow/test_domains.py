"""Across ordering domains, joins and Queue functions never hang, count what they discard, and bound their memory."""

import collections
import contextlib
import itertools

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, Journal, apply, count_up, echo, emit, eventually, maybe, pair, relay

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])
kept_orders = pytest.mark.parametrize("order", ["run", "stream"])


def pulled(run):
    """Each output's values, with a timeout so that a hang explains itself."""
    outputs = {}
    while sample := run.pull(timeout=PATIENCE):
        outputs.setdefault(sample.output, []).append(sample.value)
    return [outputs[key] for key in sorted(outputs)]


@df.pyflow
def every(queue: df.Queue, step):
    yield from itertools.islice(queue, 0, None, step)


@df.pyflow
def last(queue: df.Queue):
    *_, value = queue
    yield value


@df.pyflow
def frames(count, made):
    for number in range(count):
        made.append(number)
        yield np.ones(1 << 20, np.uint8)


@df.pyflow
def one_then_the_other(first: df.Queue, second: df.Queue):
    yield sum(1 for _ in first), sum(1 for _ in second)


@every_order
@pytest.mark.parametrize("depth", [1, 16])
@pytest.mark.parametrize("lengths", [(10, 200, 200), (200, 10, 200), (200, 200, 10), (0, 200, 50)])
def test_joins_of_joins_end_with_their_shortest_source(order, depth, lengths):
    @df.graph
    def graph():
        a, b, c = map(count_up, lengths)
        return pair(pair(pair(a, b), b), pair(c, a)), relay(b)

    with graph.start(order=order, queue_depth=depth) as run:
        *joined, alone = map(sorted, pulled(run))
    assert [*itertools.chain(*joined)] == [(((n, n), n), (n, n)) for n in range(min(lengths))]
    assert alone == list(range(lengths[1]))


@kept_orders
@pytest.mark.parametrize("step", [2, 100])
@pytest.mark.parametrize("limits", [{}, {"queue_depth": 1}, {"max_in_flight": 2}])
def test_two_joins_do_not_hold_back_what_the_other_needs(order, step, limits):
    @df.graph
    def graph():
        a, b = count_up(300), count_up(300)
        return pair(a, b), pair(a, every(b, step)), pair(every(a, step), b)

    with graph.start(order=order, **limits) as run:
        assert pulled(run) == [[(n, n) for n in range(0, 300, each)] for each in (1, step, step)]
    assert [run.stats()["nodes"][name]["dropped"] for name in ("pair", "pair_2")] == [0, 300 - 300 // step]


@kept_orders
def test_a_join_waits_for_a_queue_function_that_reads_everything_first(order):
    with df.graph(lambda: (lambda x: pair(x, last(x)))(count_up(3000))).start(order=order) as run:
        assert pulled(run) == [[(2999, 2999)]]
    assert run.stats()["nodes"]["pair"]["dropped"] == 2999


@kept_orders
@pytest.mark.parametrize("depth", [1, 16])
def test_a_queue_function_may_read_its_inputs_out_of_step(order, depth):
    with df.graph(lambda x: one_then_the_other(x, relay(x))).start(order=order, queue_depth=depth) as run:
        for n in range(2000):
            run.push(n, timeout=PATIENCE)
        run.close_input()
        assert pulled(run) == [[(2000, 2000)]]


@kept_orders
@pytest.mark.parametrize(
    ("cycle", "names"),
    [
        (lambda x: pair(last(apply(x, len)), x), ("pair", "last")),
        (lambda x: one_then_the_other(x, x), ("one_then_the_other",)),
    ],
    ids=["join", "queue"],
)
def test_what_a_cycle_must_buffer_fails_the_run_at_the_memory_limit(order, cycle, names):
    made = Journal()
    graph = df.graph(lambda: cycle(frames(500, made)))
    run = graph.start(order=order, memory_limit=32 << 20)
    with contextlib.closing(run), raises("resource.memory", *names) as caught:
        pulled(run)
    assert caught.value.report["ends_run"] and len(list(made)) < 64


@every_order
def test_a_join_discards_at_once_what_an_ended_input_cannot_match(order):
    graph = df.graph(lambda: apply(pair(count_up(2), frames(200, [])), lambda both: both[0]))
    with graph.start(order=order, memory_limit=32 << 20) as run:
        assert sorted(*pulled(run)) == [0, 1]
    assert run.stats()["nodes"]["pair"]["dropped"] == 198


@every_order
def test_a_slow_source_holds_a_fast_one_back_at_a_join(order):
    gate, made = Gate(0), Journal()
    graph = df.graph(lambda: apply(pair(apply(count_up(100), gate), frames(100, made)), lambda both: both[0]))
    with graph.start(order=order, memory_limit=32 << 20, queue_depth=2) as run:
        gate.await_entry()
        with raises("runtime.timeout"):
            run.pull(timeout=0.1)
        assert len(list(made)) < 32
        gate.open()
        assert sorted(*pulled(run)) == list(range(100))


@every_order
def test_a_source_s_gap_uses_up_an_id(order):
    @df.graph
    def graph():
        whole, gappy = count_up(5), emit([df.SKIP, 1, df.SKIP, df.SKIP, 4])
        return pair(whole, gappy), maybe(whole, gappy), apply(gappy, lambda _: df.context().trans_id)

    with graph.start(order=order) as run:
        required, optional, ids = map(sorted, pulled(run))
    assert (required, ids) == ([(1, 1), (4, 4)], [2, 5])
    assert optional == [(0, None), (1, 1), (2, None), (3, None), (4, 4)]


@every_order
@pytest.mark.parametrize("gap", ["source", "skip", "failure"])
def test_the_partner_of_a_gap_is_let_go_before_the_sources_end(order, gap):
    gate = Gate()

    @df.pyflow
    def gappy():
        yield from [df.SKIP if gap == "source" else 0] * 100
        yield 1
        gate("the end")

    @df.graph
    def graph():
        rare = apply(gappy(), lambda x: x or (df.SKIP if gap == "skip" else 1 // x))
        return apply(pair(rare, frames(101, [])), lambda both: both[0])

    with graph.start(order=order, memory_limit=32 << 20, errors="log") as run:
        assert next(iter(run)).trans_id == 101
        gate.open()


@kept_orders
def test_a_short_window_that_has_no_partner_is_counted(order):
    graph = df.graph(lambda: (lambda x: pair(df.count_batch(x, 4), x))(count_up(np.int64(10))))
    with graph.start(order=order) as run:
        assert [(window.tolist(), x) for window, x in pulled(run)[0]] == [
            ([0, 1, 2, 3], 3),
            ([4, 5, 6, 7], 7),
        ]
    assert run.stats()["nodes"]["pair"]["dropped"] == 1


@kept_orders
def test_windows_that_a_failure_has_put_out_of_step_are_counted(order):
    @df.graph
    def graph():
        x = count_up(np.int64(16))
        return pair(df.count_batch(apply(x, lambda x: x if x != 5 else 1 // 0), 4), df.count_batch(x, 4))

    with graph.start(order=order, errors="log") as run:
        pairs = [[window.tolist() for window in sample.value] for sample in run]
    assert pairs == [[[0, 1, 2, 3]] * 2]
    assert run.stats()["nodes"]["pair"]["dropped"] == 6


@kept_orders
def test_20_000_ids_wait_for_partners_that_come_in_reverse(order, placement):
    count = 20_000 if placement == "thread" else 2000
    graph = df.graph(lambda a, b: pair.options(align=df.Align(max_cache=count))(a, echo(b)))
    with graph.start(order=order) as run:
        for name, ids in (("a", range(count)), ("b", reversed(range(count)))):
            for n in ids:
                run.push(n, input=name, trans_id=n)
        run.close_input()
        assert pulled(run) == [[(n, n) for n in reversed(range(count))]]


@every_order
def test_an_unread_stream_keeps_to_the_memory_limit(order):
    made = Journal()
    with contextlib.closing(
        df.graph(lambda n: frames(n, made)).start(order=order, memory_limit=32 << 20)
    ) as run:
        unread = run.stream(600)
        # The second call needs the generator that the first one holds.
        if order == "none":
            with raises("runtime.timeout"):
                run(1, timeout=0.3)
            unread.close()
        else:
            assert len(run(1, timeout=PATIENCE)) == 1
            with raises("resource.memory"):
                collections.deque(unread, 0)
        assert len(list(made)) < 64


def shots(camera):
    return emit([(camera, number) for number in range(3)])


@pytest.mark.parametrize("filters", [1, 2])
@kept_orders
def test_the_frames_of_merged_sources_meet_their_own_results(order, filters):
    @df.pyflow
    def only(queue: df.Queue, *cameras):
        yield from (shot for shot in queue if shot[0] in cameras)

    @df.graph
    def graph():
        shot = df.merge(shots("a"), shots("b"), shots("c"))
        return pair(shot if filters == 1 else only(shot, "a", "b"), only(shot, "b", "c"))

    with graph.start(order=order) as run:
        pairs = sorted(*pulled(run))
    cameras = "bc" if filters == 1 else "b"
    assert pairs == [((camera, number),) * 2 for camera in cameras for number in range(3)]


def test_streams_that_each_count_their_frames_may_pass_each_other_above_a_join():
    gate = Gate("a")
    graph = df.graph(lambda x: pair(x, echo(apply.options(replicas=2, balance="stream")(x, gate))))
    with graph.start(order="stream") as run:
        for camera in "ab":
            run.push(camera, stream_id=camera, trans_id=1)
        first = run.pull(timeout=PATIENCE).value
        gate.open()
        assert (first, run.pull(timeout=PATIENCE).value) == (("b", "b"), ("a", "a"))


@every_order
def test_two_merges_of_the_same_sources_pair_each_source_with_itself(order):
    gate = Gate(("a", 0))

    @df.graph
    def graph():
        a, b = shots("a"), shots("b")
        late = apply.options(name="late")(b, lambda shot: (gate.await_entry(), shot)[1])
        return pair(df.merge(a, late), df.merge(b, apply(a, gate)))

    with graph.start(order=order) as run:
        early = [run.pull(timeout=PATIENCE).value for _ in range(3)]
        gate.open()
        assert sorted(early) == [(("b", number),) * 2 for number in range(3)]
        assert sorted(*pulled(run)) == [(("a", number),) * 2 for number in range(3)]


@every_order
def test_cancelling_a_stream_reaches_what_waits_for_its_partner(order):
    with df.graph(lambda x, y: pair(x, y)).start(order=order) as run:
        for camera in "ab":
            run.push(camera, input="x", stream_id=camera)
        eventually(lambda: run.stats()["in_flight"] == 0)
        assert [run.cancel(stream_id="a"), run.cancel(stream_id="a")] == [1, 0]
        assert run.stats()["dropped"] == 1
        for number in (1, 2):
            run.push(number, input="y")
        run.close_input()
        assert pulled(run) == [[("b", 2)]]
    assert [run.stats()[key] for key in ("pushed", "finished", "dropped")] == [4, 3, 1]


@kept_orders
def test_cancelling_a_stream_reaches_what_a_queue_function_has_yet_to_read(order):
    @df.pyflow
    def speak(words: df.Queue, gate):
        gate("begin")
        yield from words

    gate = Gate()
    with df.graph(lambda word: speak(word, gate)).start(order=order, queue_depth=3) as run:
        gate.await_entry()
        for word in ("a1", "b1", "a2"):
            run.push(word, stream_id=word[0])
        assert [run.cancel(stream_id="a"), run.cancel(stream_id="a")] == [2, 0]
        run.push("a3", stream_id="a", timeout=PATIENCE)
        gate.open()
        run.close_input()
        assert sorted(*pulled(run)) == ["a3", "b1"]
    assert [run.stats()[key] for key in ("pushed", "finished", "dropped")] == [4, 2, 2]
