"""Specs inside list[...], and inside df.Queue[...]."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import Row, emit, same, taking, values

import dflowc as df

pytestmark = pytest.mark.any_placement

Bytes = Annotated[np.ndarray, df.Spec(np.uint8, "n")]
SHORT, LONG, BAD = np.zeros(1, np.float32), np.zeros(2, np.float32), np.zeros(2, np.uint8)


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "received"),
    [
        (list[Row], [SHORT, LONG], [SHORT, BAD], "uint8[2] at [1]"),
        (list[Row], [], [None], "None at [0]"),
        (list[Row], np.stack([LONG, LONG]), "text", "str"),
        (Sequence[Row], (SHORT,), (BAD,), "uint8[2] at [0]"),
        (tuple[Row, ...], (SHORT,), (BAD,), "uint8[2] at [0]"),
        (list[Row] | None, None, [BAD], "uint8[2] at [0]"),
        (list[Row | None], [None, SHORT], None, "None"),
        (list[list[Row]], [[SHORT], []], [[SHORT, BAD]], "uint8[2] at [0][1]"),
        ("list['Row']", [SHORT], [BAD], "uint8[2] at [0]"),
    ],
)
def test_each_item_is_checked(annotation, good, bad, received):
    take = taking(annotation)
    with df.graph(lambda x: take(x)).start() as run:
        assert run(good) == "taken"
        with raises("misconfig.type", "list[float32[n]]", "take(x)") as caught:
            run(bad)
    assert caught.value.report["received"] == received


def test_what_a_gather_gives_is_checked_also_in_a_batch_and_a_bundle(tmp_path):
    @df.pyflow(batch=df.Batch(2, 1000))
    def count(groups: list[list[Row]]):
        return [len(rows) for rows in groups]

    df.graph(lambda x: count(df.gather(emit(x)))).save(tmp_path)
    with df.load(tmp_path).start() as run:
        good, bad = run.map([[SHORT, LONG], [SHORT, BAD]], return_exceptions=True)
    assert (good, bad.code, bad.report["received"]) == (2, "misconfig.type", "uint8[2] at [1]")


def test_a_name_that_an_array_fixes_holds_for_every_item():
    @df.pyflow
    def nearest(rows: list[Row], query: Row) -> list[Row]:
        return [SHORT]

    with df.graph(lambda rows, query: nearest(rows, query)).start() as run:
        assert len(run([SHORT], SHORT)) == 1
        with raises("misconfig.type", "cannot take", "n is already 2"):
            run([LONG, SHORT], LONG)
        with raises("misconfig.type", "its own annotation", "n is already 2"):
            run([LONG], LONG)


def test_in_a_batch_a_name_is_one_size_for_each_member():
    @df.pyflow(batch=df.Batch(4, 1000))
    def pick(rows: list[Row], masks: list[Row] | None) -> list[Row | ValueError]:
        return [SHORT for _ in rows]

    with df.graph(lambda row, mask: pick(row, mask)).start() as run:
        results = list(
            run.map([SHORT, SHORT, LONG, SHORT], [SHORT, LONG, LONG, None], return_exceptions=True)
        )
    assert results[0].shape == results[3].shape == (1,)
    assert "cannot take" in str(results[1]) and "its own annotation" in str(results[2])


def test_what_a_generator_yields_is_checked():
    @df.pyflow
    def groups(x) -> Iterator[list[Row]]:
        yield x

    with df.graph(lambda x: groups(x)).start() as run:
        assert len(run([SHORT])) == 1
        with raises("misconfig.type", "its own annotation"):
            run([BAD])


def test_what_a_queue_gives_is_checked():
    @df.pyflow
    def read(rows: df.Queue[Row], groups: df.Queue[list[Row]]):
        for queue in (rows, groups, rows, groups):
            try:
                yield len(queue.get())
            except df.DflowError as error:
                yield error.code

    with df.graph(lambda row, group: read(row, group)).start() as run:
        run.push(LONG, [LONG])
        run.push(BAD, [BAD])
        run.close_input()
        assert values(run) == [2, 1, "misconfig.type", "misconfig.type"]


def test_constants_and_a_graphs_inputs_are_checked():
    take = taking(list[Row])
    [issue] = df.graph(lambda x: take([BAD])).validate().issues
    assert issue.code == "misconfig.type" and "uint8[2] at [0]" in issue.detail

    @df.graph
    def graph(rows: list[Row]):
        return rows

    with raises("misconfig.type", "uint8[2] at [1]"):
        graph.run([SHORT, BAD])


@pytest.mark.parametrize(
    ("given", "between", "wanted", "batch", "is_valid"),
    [
        (Row, df.gather, list[Row], None, True),
        (Bytes, df.gather, list[Row], None, False),
        (Row, df.gather, Row, None, False),
        (Row, same, list[Row], df.Batch(2), True),
        (Bytes, same, list[Row], df.Batch(2), False),
        (list[Bytes], same, list[Row], None, False),
        (Bytes, df.gather, list[list[Row]], df.Batch(2), False),
        (Bytes, same, df.Queue[Row], None, False),
    ],
)
def test_edges_are_compared_before_the_start(given, between, wanted, batch, is_valid):
    take = taking(wanted).options(batch=batch)

    @df.graph
    def graph(x: given):
        return take(between(x))

    assert [issue.code for issue in graph.validate().issues] == ([] if is_valid else ["misconfig.type"])
