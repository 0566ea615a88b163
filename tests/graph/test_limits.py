"""Each limit of docs/python-api.md: what is at it works, and what is past it is refused."""

import inspect
import itertools

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import apply, relay, same, through

import dflowc as df
from dflowc import flow_func as ff

PORTS, DEPTH = 1024, 2**20


@df.pyflow
def count(*streams):
    return len(streams)


def with_inputs(number):
    def first(*streams):
        return streams[0]

    names = (f"x{at}" for at in range(number))
    first.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    )
    return df.graph(first)


def with_annotated_outputs(number):
    def spread(x) -> tuple[(int,) * number]:
        return (x,) * number

    return df.graph(lambda x: df.pyflow(spread)(x)[0])


def with_low_level_outputs(number):
    @df.pyflow
    class Spread:
        @ff.proc_wrapper(outputs=number)
        def spread(self, context, inputs):
            pass

    return df.graph(lambda x: Spread().spread(x)[0])


WIDE = {
    "inputs of a call": lambda number: df.graph(lambda x: count(*[x] * number)),
    "inputs of a merge": lambda number: df.graph(lambda x: df.merge(*[x] * number)),
    "inputs of a graph": with_inputs,
    "outputs of a graph": lambda number: df.graph(lambda x: (x,) * number),
    "outputs by annotation": with_annotated_outputs,
    "outputs of a low-level proc": with_low_level_outputs,
}


@pytest.mark.parametrize("make", WIDE.values(), ids=WIDE)
def test_inputs_and_outputs(make):
    assert make(PORTS).validate().ok
    with raises("misconfig.graph_shape", "has 1,025", "the limit is 1,024", "test_limits.py:"):
        make(PORTS + 1).start()


def test_a_graph_that_is_at_the_limits_runs():
    widest = df.graph(lambda x: (count.options(replicas=1024, queue_depth=DEPTH)(*[x] * PORTS),) * PORTS)
    with widest.start(queue_depth=DEPTH) as run:
        assert run(np.zeros((1,) * 32), user_data=bytes(64)) == (PORTS,) * PORTS


def test_nodes():
    nodes = []
    with raises("misconfig.graph_shape", "10,000"):
        df.graph(lambda x: nodes.extend(relay(x) for _ in itertools.count())).start()
    assert len(nodes) == 10_000


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("outputs", int, PORTS),
        ("replicas", int, 1024),
        ("queue_depth", int, DEPTH),
        ("batch", df.Batch, DEPTH),
        ("align", lambda size: df.Align(max_cache=size), DEPTH),
    ],
)
def test_options(name, make, limit):
    assert name in repr(relay.options(**{name: make(limit)}))
    with raises("misconfig.option", name, f"{limit:,}"):
        relay.options(**{name: make(limit + 1)})


def test_the_depth_of_a_run_and_the_size_of_a_window():
    with raises("misconfig.option", "queue_depth", "1,048,576"):
        through(same).start(queue_depth=DEPTH + 1)
    assert df.graph(lambda x: df.count_batch(x, DEPTH)).validate().ok
    with raises("misconfig.option", "batch_size", "1,048,576"):
        df.graph(lambda x: df.count_batch(x, DEPTH + 1)).start()


@pytest.mark.any_placement
def test_a_transaction_that_is_past_a_limit_fails_alone():
    def make(shape):
        return np.broadcast_to(np.uint8(0), shape), df.context().attributes

    with df.graph(lambda x: apply.options(outputs=2)(x, make)).start(memory_limit=4 << 20) as run:
        for value, meta, code, *words in [
            (np.zeros((1,) * 33), {}, "misconfig.type", "33 axes", "the limit is 32"),
            ((1,) * 33, {}, "misconfig.type", "the limit is 32"),
            (1, {"user_data": bytes(65)}, "misconfig.option", "the limit is 64"),
            (np.zeros(5 << 20, np.uint8), {}, "resource.memory", "memory_limit"),
            (1, {"attributes": {"a": "x" * (5 << 20)}}, "resource.memory", "memory_limit"),
        ]:
            with raises(code, *words):
                run(value, **meta)
        attributes = {"a": "x" * 300_000}
        array, arrived = run((1,) * 32, attributes=attributes)
        assert (array.ndim, arrived) == (32, attributes)


def test_what_is_not_copied_may_be_larger_than_the_memory_limit():
    with through(same, lambda raw: np.ones(len(raw), np.uint8)).start(memory_limit=1 << 20) as run:
        assert len(run(bytes(2 << 20))) == 2 << 20


def test_a_batch_of_the_highest_rank_says_that_it_has_no_room_for_an_axis():
    graph = through(same, batch=df.Batch(2))
    assert graph.run(np.zeros((1,) * 31)).ndim == 31
    with raises("misconfig.type", "no room for another axis"):
        graph.run(np.zeros((1,) * 32))
