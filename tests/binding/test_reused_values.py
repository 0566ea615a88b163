"""A gathered list that a join reuses for each item costs its length once, and not once for each call."""

from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import count_up

import dflowc as df
from dflowc.compiler import port_spec

Row = Annotated[np.ndarray, df.Spec(np.float64, "n")]
PLACES = ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)]


@df.pyflow(placement="thread")
def rows(count, width):
    for index in range(count):
        yield np.full(width, float(index))


def visit(item, everything):
    everything.append(None)
    return len(everything), float(everything[item][-1])


def visit_each(items: list, lists: list):
    return list(map(visit, items, lists))


def joined(reader, width):
    return df.graph(lambda n: reader(count_up.options(placement="thread")(n), df.gather(rows(n, width))))


@pytest.mark.parametrize("width", [2, 20_000])
@pytest.mark.parametrize("batch", [None, df.Batch(7)])
@pytest.mark.parametrize("where", PLACES)
def test_the_calls_of_a_transaction_share_one_list(where, batch, width):
    reader = df.pyflow(visit_each if batch else visit, placement=where, batch=batch)
    counts = [10, 3, 12, 1, 9]
    with joined(reader, width).start() as run:
        for count, found in zip(counts, run.map(counts), strict=True):
            assert found == [(count + 1 + item, item) for item in range(count)]


def test_the_list_that_an_executor_keeps_takes_no_room_from_the_next_transaction():
    reader = df.pyflow(visit, placement="process")
    with joined(reader, 100_000).start(memory_limit=20 << 20) as run:
        assert [run(10)[-1] for _ in range(5)] == [(20, 9)] * 5


def measure(item, everything: list[Row]):
    return len(everything)


def measure_each(items: list, lists: list[list[Row]]):
    return list(map(len, lists))


@pytest.mark.parametrize("batch", [None, df.Batch(7)])
def test_its_spec_is_checked_once(batch, monkeypatch):
    checked, accepts = [], port_spec._sizes_fixed_by
    reader = df.pyflow(measure_each if batch else measure, placement="thread", batch=batch)
    with joined(reader, 2).start() as run:
        monkeypatch.setattr(port_spec, "_sizes_fixed_by", lambda *args: checked.append(1) or accepts(*args))
        assert [run(50), run(50)] == [[50] * 50] * 2
    assert len(checked) == 100


@pytest.mark.any_placement
def test_its_spec_is_checked_again_when_an_item_names_another_size():
    @df.pyflow
    def growing(count):
        yield from (np.zeros(2), np.zeros(2), np.zeros(3))

    @df.pyflow
    def compare(item: Row, everything: list[Row]):
        return 0

    with raises("misconfig.type", "n is already 3"):
        df.graph(lambda n: compare(growing(n), df.gather(rows(n, 2)))).run(4)
