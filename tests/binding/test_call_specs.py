"""Specs that a wrapper cannot check alone: names that a constant fixes, and what a queue gives."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import Journal, emit

import dflowc as df

pytestmark = pytest.mark.any_placement

Row = Annotated[np.ndarray, df.Spec(np.floating, "n")]
ONE, THREE = np.ones(1), np.ones(3)


@df.pyflow
class Rows:
    def __init__(self, closed=None):
        self.closed = closed

    def add(self, row: Row | None, offset: Row) -> Row:
        return offset if row is None else row + offset

    def make(self, sizes, like: Row) -> Iterator[tuple[int, Row]]:
        try:
            yield from ((size, np.ones(size)) for size in sizes)
        finally:
            self.closed.append(sizes)


def test_each_call_holds_its_streams_to_the_sizes_of_its_own_constants():
    @df.graph
    def graph(x, y):
        rows = Rows()
        return rows.add(x, ONE), rows.add(offset=THREE, row=y)

    with graph.start() as run:
        assert [each.tolist() for each in run(None, THREE)] == [[1], [2, 2, 2]]
        with raises("misconfig.type", "Rows.add(row)", "received  float64[3]", "n is already 1") as caught:
            run(THREE, THREE)
        assert "Traceback" not in str(caught.value) and caught.value.node == "Rows"
        with raises("misconfig.type", "what y gives", "n is already 3"):
            run(ONE, ONE)


def test_a_generator_s_items_are_held_to_them_and_it_is_closed():
    closed = Journal()
    with df.graph(lambda sizes: Rows(closed).make(sizes, THREE)).start() as run:
        assert run([3, 3])[0] == [3, 3]
        with raises("misconfig.type", "its own annotation", "output 1", "n is already 3"):
            run([3, 2, 3])
        assert closed == [[3, 3], [3, 2, 3]]


@pytest.mark.parametrize("native", [False, True])
def test_a_function_does_not_broadcast_past_a_name(native):
    Vector = Annotated[np.ndarray, df.Spec(np.float64, "n")]

    @df.pyflow(native=native)
    def add(row: Vector, offset: Vector) -> Vector:
        return row + offset

    with df.graph(lambda x: add(x, ONE)).start() as run:
        assert run(ONE).tolist() == [2]
        with raises("misconfig.type", "float64[3]"):
            run(THREE)


def test_what_a_queue_gives_is_checked():
    @df.pyflow
    def lengths(rows: Annotated[df.Queue, df.Spec(np.floating, "n")]):
        yield len(rows.get())
        with raises("misconfig.type", "lengths(rows)", "received  str"):
            rows.get()
        yield from map(len, rows)

    assert df.graph(lambda: lengths(emit([ONE, "text", THREE]))).run() == [1, 3]
    with raises("runtime.node_failed", "expected  floating[n]", "received  int"):
        df.graph(lambda: lengths(emit([7]))).run()
