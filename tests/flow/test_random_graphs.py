"""Seeded random graphs, with random delays, failures and queue depths, against the sequential interpreter."""

import contextlib
import gc
import math
import os
import random
import threading

import numpy as np
import pytest
from support.interpreter import interpret_window
from support.random_graphs import Part, Rule, both, count_from, fold, interpret_queue, running_total
from support.udfs import PATIENCE

import dflowc as df
from dflowc._binding.native import lib

SEEDS = range(int(os.environ.get("DFLOWC_TEST_SEEDS", "150")))
PROCESS_SEEDS = range(len(SEEDS), len(SEEDS) + int(os.environ.get("DFLOWC_TEST_PROCESS_SEEDS", "6")))
RAY_SEEDS = range(1000, 1000 + int(os.environ.get("DFLOWC_TEST_RAY_SEEDS", "6")))
# Each case is a seed, and the share of the graph's nodes that run in executors.
CASES = [
    *((seed, 0) for seed in SEEDS),
    *((seed, (1, 0.5)[seed % 2]) for seed in PROCESS_SEEDS),
    *(pytest.param(seed, (1, 1, 0.7)[seed % 3], marks=pytest.mark.ray) for seed in RAY_SEEDS),
]


def outcome(function, *args):
    try:
        return function(*args)
    except ValueError:
        return "failed"
    except df.DflowError as error:
        assert isinstance(error.__cause__, ValueError), error
        return "failed"


def check_empty(run):
    if any(run.stats()["debug"][key] for key in ("live_buffers", "live_messages")):
        # An error and its traceback form a reference cycle, which holds the failed call's inputs.
        gc.collect()
    assert run.stats()["debug"]["live_buffers"] == run.stats()["debug"]["live_messages"] == 0


@pytest.fixture
def remote(request):
    return "ray" if request.node.get_closest_marker("ray") else "process"


@pytest.fixture(autouse=True)
def quick_watchdog(monkeypatch):
    """The watchdog must notice a lost wake-up before the next message hides it."""
    monkeypatch.setattr(lib.dfrt_next_tuning, "watchdog", 50_000)


@pytest.fixture(autouse=True)
def quiet(caplog):
    """A logged error would keep its inputs alive."""
    caplog.set_level("CRITICAL", "dflowc")


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_a_graph_that_answers(seed, share, remote):
    rng = random.Random(seed)
    first, second = Part(rng, share, remote, fails=0.03), Part(rng, share, remote, fails=0.03)
    values = [np.int64(rng.getrandbits(20)) for _ in range(60)]
    expected = [outcome(lambda x: second.interpret(first.interpret(x)), value) for value in values]

    graph = df.graph(lambda x: second.wire(first.wire(x)))
    # Leaving `with run` would raise the failure of a transaction that was cancelled too late, and close() does not.
    with contextlib.closing(graph.start(queue_depth=rng.choice([1, 2, 16]))) as run:
        futures = [run.submit(value, stream_id=rng.randrange(4)) for value in values]
        # Some are cancelled, which must not disturb the others.
        kept = [index for index, future in enumerate(futures) if rng.random() > 0.1 or not future.cancel()]
        assert [outcome(futures[index].result, PATIENCE) for index in kept] == [
            expected[index] for index in kept
        ]
        del futures
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_a_graph_of_sources_windows_and_queues(seed, share, remote):
    rng = random.Random(seed)
    count, rule = rng.randint(0, 50), Rule(rng.getrandbits(30))
    origin = rng.choice(["push", "source", "two sources", "two inputs", "merged sources"])
    # Merged sources interleave unpredictably, so nothing that depends on their order may follow.
    is_ordered = origin != "merged sources"
    part_count = rng.randint(1, 4) if is_ordered else 1
    parts = [
        Part(rng, share, remote, fails=0, has_ids_in_order=is_ordered and index == 0)
        for index in range(part_count)
    ]
    # The size of a window, which may be to the end of the stream; or 0 for a Queue function.
    links = [rng.choice([0, 1, 2, 3, 4, math.inf]) for _ in parts[1:]]

    def wire(x):
        x = parts[0].wire(x)
        for link, part in zip(links, parts[1:], strict=True):
            if link:
                x = fold(df.time_batch(x, -1) if link == math.inf else df.count_batch(x, link), rule)
            x = part.wire(x if link else total(x))
        return x

    placed = {"placement": remote, "group": "a"} if share == 1 else {}
    source, total = count_from.options(**placed), running_total.options(**placed)
    graph = df.graph(
        {
            "push": wire,
            "source": lambda: wire(source(0, count)),
            "two sources": lambda: wire(both(source(0, count), source(100, count + 3), rule)),
            "merged sources": lambda: wire(
                df.merge(source(0, count // 3), source(count // 3, count - count // 3))
            ),
            "two inputs": lambda a, b: wire(both(a, b, rule)),
        }[origin]
    )
    starts = [rule(value, 100 + value) if origin.startswith("two") else value for value in range(count)]
    transactions = [(parts[0].interpret(value), False) for value in starts]
    for link, part in zip(links, parts[1:], strict=True):
        linked = interpret_window(transactions, link, rule) if link else interpret_queue(transactions)
        transactions = [
            (part.interpret(value, is_flush_marker), is_flush_marker) for value, is_flush_marker in linked
        ]

    with graph.start(queue_depth=rng.choice([1, 2, 16])) as run:

        def feed():
            for value in range(count):
                if origin == "push":
                    run.push(np.int64(value))
                else:
                    run.push(np.int64(value), input="a")
                    run.push(np.int64(100 + value), input="b")
            run.close_input()

        if origin in ("push", "two inputs"):
            threading.Thread(target=feed).start()
        pulled = [sample.value for sample in iter(lambda: run.pull(timeout=PATIENCE), None)]
    expected = [value for value, _ in transactions if value is not df.SKIP]
    assert pulled == expected if is_ordered else sorted(pulled) == sorted(expected)
    check_empty(run)
