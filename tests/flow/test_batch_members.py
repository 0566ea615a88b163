"""What each member of a batch is told, and what becomes of it when the batch fails."""

import collections
import logging
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import NEVER, Journal, through

import dflowc as df

pytestmark = pytest.mark.any_placement


@df.pyflow
def function(items: list, body):
    return body(items)


@df.pyflow
def sink(items: list, body) -> None:
    return body(items)


@df.pyflow
def two_outputs(items: list, body) -> tuple[list, list]:
    return body(items)


@df.pyflow
class Stateful:
    def __call__(self, items: list, body):
        return body(items)


KINDS = {
    "function": lambda x, body, batch: function.options(batch=batch)(x, body),
    "class": lambda x, body, batch: Stateful.options(batch=batch)()(x, body),
    "sink": lambda x, body, batch: sink.options(batch=batch)(x, body),
    "two outputs": lambda x, body, batch: two_outputs.options(batch=batch)(x, body),
}


def one_batch(kind, body, items, retry=None):
    """The outcomes, the node's figures, and the run's explanation."""
    graph = df.graph(lambda x: KINDS[kind](x, body, df.Batch(len(items), NEVER, retry=retry)))
    with graph.start() as run:
        futures = [run.submit(item, stream_id=index, user_data=b"all") for index, item in enumerate(items)]
        outcomes = [future.exception() or future.result() for future in futures]
    [stats] = run.stats()["nodes"].values()
    return outcomes, stats, run.explain()


def failed(outcomes):
    return [isinstance(outcome, df.DflowError) for outcome in outcomes]


@pytest.mark.parametrize(
    ("kind", "retry", "is_retried"),
    [
        ("function", None, True),
        ("function", False, False),
        ("class", None, False),
        ("class", True, True),
        ("sink", None, False),
        ("sink", True, True),
    ],
)
def test_members_are_tried_again_only_where_no_effect_is_repeated(kind, retry, is_retried, caplog):
    calls = Journal()
    outcomes, stats, explanation = one_batch(
        kind, lambda items: calls.append(items) or [1 // item for item in items], [1, 0, 2], retry
    )
    assert calls == [[1, 0, 2], *([[1], [0], [2]] if is_retried else [])]
    assert failed(outcomes) == [not is_retried, True, not is_retried]
    assert (stats["retries"], stats["errors"]) == ((3, 1) if is_retried else (0, 3))
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert ["tried again" in each and "ZeroDivisionError" in each for each in warnings] == [True] * is_retried
    assert ("retried: batches of" in explanation) == is_retried


@pytest.mark.parametrize("kind", ["function", "class", "sink"])
@pytest.mark.parametrize("container", [list, lambda items: np.array(items, object)])
def test_an_exception_in_a_members_place_fails_only_that_member(kind, container):
    outcomes, stats, _ = one_batch(
        kind, lambda items: container([item or KeyError("no such row") for item in items]), [1, 0, 2]
    )
    assert outcomes[::2] == ([None, None] if kind == "sink" else [1, 2])
    assert (outcomes[1].code, outcomes[1].trans_id) == ("runtime.udf_failed", 2)
    assert isinstance(outcomes[1].__cause__, KeyError) and "no such row" in str(outcomes[1])
    assert (stats["calls"], stats["errors"], stats["retries"]) == (1, 1, 0)


def test_an_exception_in_one_output_withholds_the_members_other_outputs():
    outcomes, _, _ = one_batch("two outputs", lambda items: (items, [ValueError(), "b"]), [1, 2])
    assert failed(outcomes) == [True, False] and outcomes[1] == (2, "b")


@pytest.mark.parametrize("result", [ValueError("lost"), [ValueError("lost")]])
def test_an_exception_that_is_no_one_members_fails_a_sinks_whole_batch(result):
    outcomes, _, _ = one_batch("sink", lambda items: result, [1, 2])
    assert all("lost" in str(outcome) for outcome in outcomes)


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("kind", "result", "words"),
    [
        ("function", (np.zeros(2), np.ones(2)), "tuple[A, B]"),
        ("function", Pair([1, 2], [3, 4]), "tuple[A, B]"),
        ("two outputs", [("a", 1), ("b", 2)], "return a tuple of 2"),
        ("function", None, "-> None"),
        *(("function", each, "one array or list") for each in ({0: 1, 1: 2}, "ab", b"ab", {1, 2})),
    ],
)
def test_a_result_that_could_be_dealt_out_wrongly_fails_without_a_second_call(kind, result, words):
    outcomes, stats, _ = one_batch(kind, lambda items: result, [1, 2])
    assert all(outcome.code == "runtime.udf_failed" and words in str(outcome) for outcome in outcomes)
    assert stats["calls"] == 1


@pytest.mark.parametrize(
    "body", [lambda xs: tuple(zip(xs, xs, strict=True)), lambda xs: list(np.array([xs, xs]).T)]
)
def test_several_outputs_may_be_a_tuple_of_tuples_or_a_list_of_arrays(body):
    assert one_batch("two outputs", body, [1, 2])[0] == [(1, 2), (1, 2)]


def test_each_member_has_its_own_context_and_the_batch_has_what_they_share():
    def body(items):
        context = df.context()
        with raises("misconfig.graph_shape", "stream_id", ".members"):
            _ = context.stream_id
        assert isinstance(context, df.Context) and context == df.context() and "stream_id=2" in repr(context)
        return [(each.stream_id, each.trans_id, context.user_data, each.log.name) for each in context.members]

    outcomes, _, _ = one_batch("function", body, "abc", retry=False)
    assert outcomes == [(index, index + 1, b"all", "dflowc.function") for index in range(3)]


def test_a_stacked_batch_has_members_too():
    def names(batch):
        return [member.attributes["name"] for member in df.context().members]

    with through(names, batch=df.Batch(2, NEVER)).start() as run:
        futures = [run.submit(np.zeros(1), attributes={"name": name}) for name in "ab"]
        assert [future.result() for future in futures] == ["a", "b"]


def test_outside_a_batch_a_call_is_its_own_only_member():
    assert through(lambda x: [each.stream_id for each in df.context().members]).run(0, stream_id=7) == [7]


def test_a_member_that_misses_its_spec_fails_alone_before_a_class_is_called():
    Row = Annotated[np.ndarray, df.Spec(np.float64, "n")]

    @df.pyflow(batch=df.Batch(4, NEVER))
    class Sizes:
        def __call__(self, rows: list[Row]):
            return [len(rows)] * len(rows)

    with df.graph(lambda x: Sizes()(x)).start() as run:
        rows = [np.zeros(1), np.zeros((1, 1)), np.zeros(3), "text"]
        first, matrix, third, text = run.map(rows, return_exceptions=True)
    assert (first, third, matrix.code, text.code) == (2, 2, "misconfig.type", "misconfig.type")
    assert "float64[1 1]" in str(matrix) and run.stats()["nodes"]["Sizes"]["retries"] == 0
