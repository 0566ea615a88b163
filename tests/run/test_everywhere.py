"""What must hold in every placement, and is tested in more depth for one of them elsewhere."""

from __future__ import annotations

import gc
import os
import signal
import threading
from typing import TYPE_CHECKING

import numpy as np
import pytest
from support.udfs import Journal, catch_up, eventually, same, through

import dflowc as df

if TYPE_CHECKING:
    from fractions import Fraction

pytestmark = pytest.mark.any_placement


def test_ctrl_c_comes_back_and_names_the_node_that_loops():
    begun = Journal()

    def spin(_):
        begun.append(True)
        while True:
            pass

    def interrupt():
        eventually(lambda: begun)
        catch_up()
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught, through(spin).start() as run:
        threading.Thread(target=interrupt).start()
        run(1)
    assert caught.value.__notes__ == ["dflowc: interrupted while waiting for spin"]
    assert "closed" in repr(run)


def test_a_hundred_queues_of_inputs_and_results_may_be_kept():
    @df.pyflow
    class Keep:
        def __init__(self):
            self.kept = []

        def __call__(self, x):
            self.kept.append(x)
            return x * 2

        def close(self):
            assert [set(each) for each in self.kept] == [{value} for value in range(100)]

    with df.graph(lambda x: Keep()(x)).start(queue_depth=1) as run:
        results = list(run.map([np.full(9000, value) for value in range(100)]))
    del run
    gc.collect()
    assert all((result == 2 * value).all() for value, result in enumerate(results))


def test_small_huge_and_changing_sizes_arrive_in_order_and_their_memory_is_given_back():
    sizes = [1000, 200_000_000, 1000, *np.random.default_rng(0).integers(1, 1 << 20, 100)]
    with through(same).start(queue_depth=2) as run:
        arrays = (np.full(size, number, np.uint8) for number, size in enumerate(sizes))
        arrived = [(len(each), each.min(), each.max()) for each in run.map(arrays)]
        assert arrived == [(size, number, number) for number, size in enumerate(sizes)]
        eventually(lambda: run.stats()["debug"]["used_bytes"] == 0)
        eventually(lambda: run.stats()["debug"]["cached_bytes"] <= 16 << 20)


def test_six_stages_that_block_are_all_in_a_call_at_once():
    waiting = Journal()

    def stage(number):
        def meet(item):
            if item == 5 - number:
                waiting.append(number)
                eventually(lambda: len(list(waiting)) == 6)
            return item

        return meet

    with through(*map(stage, range(6))).start() as run:
        assert list(run.map(range(6))) == list(range(6))


def test_annotations_may_name_what_exists_only_for_type_checking():
    @df.pyflow
    def split(x: Fraction, missing: Fraction | None) -> tuple[Fraction, Fraction | None]:
        return x, missing

    assert df.graph(lambda x, y: dict(zip("ab", split(x, y), strict=True))).run(1, df.SKIP) == {
        "a": 1,
        "b": None,
    }
