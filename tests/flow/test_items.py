"""How a join pairs items: with their ancestors, by label, and across the gaps that `yield df.SKIP` leaves."""

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, apply, count_up, emit, eventually, maybe, pair, relay, results

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream", "none"])


@df.pyflow
def split(text, separator=None):
    yield from (df.SKIP if part == "-" else part for part in text.split(separator))


@df.pyflow(batch=df.Batch(3, 0.001), replicas=2)
def batched(items: list):
    return items


@df.pyflow
def together(*values):
    return values


@every_order
@pytest.mark.parametrize("depth", [1, 16])
@pytest.mark.parametrize(
    "between", [lambda x: x, relay.options(replicas=3), batched], ids=["nothing", "replicas", "batch"]
)
def test_an_item_joins_each_of_its_ancestors(order, depth, between):
    @df.graph
    def graph(text):
        line = split(text, "/")
        word = split(between(line))
        return together(between(emit(word)), text, between(line), word)

    texts = ["ab c/def", "", "/a//b c d/", "x" * 40 + " y/z"] * 3
    with graph.start(order=order, queue_depth=depth) as run:
        assert results([run.submit(text, stream_id=index % 2) for index, text in enumerate(texts)]) == [
            [
                (letter, text, line, word)
                for line in text.split("/")
                for word in line.split()
                for letter in word
            ]
            for text in texts
        ]


def test_what_a_join_gives_still_descends_from_the_same_items():
    @df.graph
    def graph(text):
        line = split(text, "/")
        word = split(line)
        letter = emit(apply(pair(line, word), lambda both: both[1]))
        return pair(line, pair(word, letter))

    assert graph.run("ab c/d") == [
        ("ab c", ("ab", "a")),
        ("ab c", ("ab", "b")),
        ("ab c", ("c", "c")),
        ("d", ("d", "d")),
    ]


def test_a_join_s_label_is_its_deepest_input_s_and_stays_a_flat_count():
    graph = df.graph(lambda text: (lambda line: pair(line, split(line)))(split(text, "/")))
    with graph.start() as run:
        assert [each.data_label for each in run.stream("a b//c - d")] == [0, 1, 2, 4]


@every_order
def test_a_parent_without_children_gives_a_call_only_if_the_child_is_optional(order):
    @df.graph
    def graph(text):
        line = split(text, "/")
        word = split(line)
        return pair(line, word), maybe(line, word), maybe(word, line), df.gather(maybe(line, emit(word)))

    with graph.start(order=order, queue_depth=1) as run:
        required, optional, optional_parent, grandchildren = run("/a b/ /c/")
    assert required == [("a b", "a"), ("a b", "b"), ("c", "c")]
    assert (
        optional
        == grandchildren
        == [("", None), ("a b", "a"), ("a b", "b"), (" ", None), ("c", "c"), ("", None)]
    )
    assert optional_parent == [("a", "a b"), ("b", "a b"), ("c", "c")]


def test_a_whole_message_gets_its_call_when_a_childless_item_ends_its_optional_partner():
    # The second transaction's generator ends behind the first's, so its only item and its end go out together.
    gate = Gate("a")

    @df.pyflow(replicas=2)
    def lines(text):
        yield df.SKIP if gate(text) == "-" else text

    with df.graph(lambda text: maybe(text, split(lines(text)))).start() as run:
        futures = [run.submit("a"), run.submit("-")]
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["lines"]["calls"] == 2)
        gate.open()
        assert [future.result(PATIENCE) for future in futures] == [[("a", "a")], [("-", None)]]


def test_the_children_of_a_parent_that_was_skipped_on_the_way_lack_it():
    @df.graph
    def graph(text):
        line = split(text, "/")
        kept, word = apply(line, lambda line: df.SKIP if "b" in line else line), split(line)
        return pair(word, kept), maybe(word, kept), maybe(line, split(kept))

    assert graph.run("a/b c/d") == (
        [("a", "a"), ("d", "d")],
        [("a", "a"), ("b", None), ("c", None), ("d", "d")],
        [("a", "a"), ("b c", None), ("d", "d")],
    )


def test_items_of_which_neither_descends_from_the_other_pair_by_label():
    @df.graph
    def graph(text):
        line = split(text, "/")
        return pair(split(line), emit(line)), pair(line, emit(text))

    assert graph.run("ab/c") == ([("ab", "a"), ("c", "b")], [("ab", "a"), ("c", "b")])


def test_a_skipped_item_uses_up_its_label():
    graph = df.graph(lambda a, b: (pair(split(a), split(b)), maybe(split(a), split(b)), df.gather(split(b))))
    assert graph.run("a b c d", "- B - D") == (
        [("b", "B"), ("d", "D")],
        [("a", None), ("b", "B"), ("c", None), ("d", "D")],
        ["B", "D"],
    )


@every_order
def test_an_item_is_joined_before_its_parent_s_generator_has_ended(order):
    gate = Gate("b")

    @df.pyflow
    def letters(word):
        yield from map(gate, word)

    graph = df.graph(lambda text: (lambda word: pair(word, letters(word)))(split(text)))
    with graph.start(order=order) as run:
        samples = run.stream("x ab")
        assert [next(samples).value for _ in range(2)] == [("x", "x"), ("ab", "a")]
        gate.open()
        assert [each.value for each in samples] == [("ab", "b")]


@every_order
def test_a_failure_among_the_children_costs_one_transaction(order):
    @df.graph
    def graph(text):
        line = split(text, "/")
        return df.gather(pair(line, apply(split(line), int)))

    with graph.start(order=order, queue_depth=1) as run:
        futures = [run.submit(text) for text in ("1 2/3", "4/5 x 6/7", "8")]
        assert results(futures) == [[("1 2", 1), ("1 2", 2), ("3", 3)], "runtime.udf_failed", [("8", 8)]]


@every_order
def test_20_000_items_join_their_parents_and_their_own_gather(order, placement):
    count = 20_000 if placement == "thread" else 2000

    @df.pyflow
    def describe(parent, child, everything):
        return parent, child, len(everything)

    @df.graph
    def graph(n):
        parent = count_up(n)
        child = count_up(apply(parent, lambda n: n % 3))
        return describe(parent, child, df.gather(child))

    expected = [(parent, child) for parent in range(count) for child in range(parent % 3)]
    with graph.start(order=order, queue_depth=1) as run:
        assert run(count) == [(*each, len(expected)) for each in expected]


@every_order
def test_items_that_wait_for_their_own_gather_fail_at_the_memory_limit(order):
    @df.graph
    def graph(n):
        frame = apply(count_up(n), lambda _: np.ones(1 << 20, np.uint8))
        return apply(pair(frame, df.gather(apply(frame, len))), lambda both: len(both[1]))

    with graph.start(order=order, memory_limit=32 << 20) as run:
        with raises("resource.memory"):
            run(500, timeout=PATIENCE)
        assert run.stats()["nodes"]["apply"]["calls"] < 100
        assert run(3, timeout=PATIENCE) == [3, 3, 3]


@every_order
def test_a_slow_branch_of_a_join_holds_the_generator_back(order):
    gate = Gate(0)
    graph = df.graph(lambda n: (lambda item: pair(item, apply(item, gate)))(relay(count_up(n))))
    with graph.start(order=order, queue_depth=2) as run:
        future = run.submit(1000)
        gate.await_entry()
        eventually(lambda: run.stats()["nodes"]["count_up"]["state"] == "RepublishOutputData")
        assert run.stats()["nodes"]["relay"]["calls"] < 50
        gate.open()
        assert future.result(PATIENCE) == [(n, n) for n in range(1000)]


SLOW_PARTNERS = {
    "a call": lambda n, gate: relay(apply(n, gate)),
    "a call with another reader": lambda n, gate: (lambda y: (relay(y), y)[1])(apply(n, gate)),
    "a generator": lambda n, gate: emit(apply(n, lambda n: map(gate, range(n)))),
    "a gather of other items": lambda n, gate: df.gather(apply(count_up(n), gate)),
}


@pytest.mark.parametrize("partner", SLOW_PARTNERS)
@every_order
def test_a_slow_partner_holds_an_unrelated_generator_back(order, partner):
    count = 40
    gate = Gate(0, count)

    @df.pyflow
    def frames(n):
        gate.await_entry()
        yield from (np.full(1 << 20, number, np.uint8) for number in range(n))

    @df.pyflow
    def first_byte(frame, _):
        return int(frame[0])

    def is_held_back_or_has_failed(nodes):
        return nodes["frames"]["state"] == "RepublishOutputData" or nodes["first_byte"]["errors"]

    graph = df.graph(lambda n: first_byte(frames(n), SLOW_PARTNERS[partner](n, gate)))
    with graph.start(order=order, queue_depth=2, memory_limit=16 << 20) as run:
        future = run.submit(count)
        eventually(lambda: is_held_back_or_has_failed(run.stats()["nodes"]))
        gate.open()
        assert future.result(PATIENCE) == list(range(count))


@every_order
def test_a_generator_that_is_held_back_does_not_stop_a_partner_on_its_own_object(order):
    @df.pyflow
    class Clip:
        def frames(self, n):
            yield from range(n)

        def title(self, n):
            return f"{n} frames"

    @df.graph
    def graph(n):
        clip = Clip()
        return pair(clip.frames(n), clip.title(relay(n)))

    with graph.start(order=order, queue_depth=1) as run:
        futures = [run.submit(1500) for _ in range(3)]
        assert results(futures) == [[(number, "1500 frames") for number in range(1500)]] * 3


@every_order
def test_an_endless_result_fails_only_its_own_transaction(order):
    with df.graph(lambda n: count_up(n)).start(order=order, memory_limit=4 << 20) as run:
        with raises("resource.memory", "items of one result"):
            run(10**12)
        assert run(2) == [0, 1]
