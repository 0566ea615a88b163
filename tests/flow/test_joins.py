"""Joins and merges: within a transaction, across ordering domains, and when `df.Align` gives up."""

import pytest
from support.helpers import raises
from support.udfs import (
    PATIENCE,
    Gate,
    Journal,
    apply,
    count_up,
    emit,
    evens,
    eventually,
    maybe,
    pair,
    relay,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement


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
def test_align_gives_up_across_ordering_domains(limit, drop):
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


@pytest.mark.parametrize("combine", [lambda x: pair(x, count_up(3)), lambda x: df.merge(x, emit([]))])
def test_a_source_s_failure_keeps_its_place_below_a_cross_domain_join_or_merge(combine):
    gate = Gate()
    with df.graph(lambda: apply(combine(apply(count_up(3), lambda x: 1 // (x - 1))), gate)).start() as run:
        eventually(lambda: run.stats()["nodes"]["apply"]["calls"] == 3)
        gate.open()
        assert run.pull(timeout=PATIENCE).trans_id == 1
        with raises("runtime.udf_failed") as caught:
            run.pull(timeout=PATIENCE)
        assert (caught.value.trans_id, run.pull(timeout=PATIENCE).trans_id) == (2, 3)
