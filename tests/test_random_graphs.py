"""Seeded random graphs, with random delays, failures and queue depths, against a sequential interpreter.

A part is a random graph from one stream to one. In the interpreter, a stream within one transaction is a dict from labels
to values: WHOLE is the label of a message that is no item, and GAP the value of an item that was skipped.
"""

import contextlib
import gc
import math
import os
import random
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import PATIENCE

import dflowc as df
from dflowc._binding.native import lib

SEEDS = range(int(os.environ.get("DFLOWC_TEST_SEEDS", "150")))
PROCESS_SEEDS = range(len(SEEDS), len(SEEDS) + int(os.environ.get("DFLOWC_TEST_PROCESS_SEEDS", "6")))
RAY_SEEDS = range(1000, 1000 + int(os.environ.get("DFLOWC_TEST_RAY_SEEDS", "6")))
# Each with the share of its nodes that executors run.
CASES = [
    *((seed, 0) for seed in SEEDS),
    *((seed, (1, 0.5)[seed % 2]) for seed in PROCESS_SEEDS),
    *(pytest.param(seed, (1, 1, 0.7)[seed % 3], marks=pytest.mark.ray) for seed in RAY_SEEDS),
]
WHOLE, GAP = -1, df.SKIP


@dataclass(frozen=True)
class Rule:
    """A function of its arguments that looks random."""

    salt: int
    skips: float = 0
    fails: float = 0
    delays: float = 0

    def __call__(self, *values):
        mixed = hash((self.salt, *(-1 if value is None else int(value) for value in values))) % 1_000_003
        if random.random() < self.delays:
            time.sleep(random.random() / 2000)
        if mixed % 101 < 101 * self.fails:
            raise ValueError(mixed)
        return df.SKIP if mixed % 103 < 103 * self.skips else np.int64(mixed)

    def items(self, value):
        return (self(value, index) for index in range(hash((self.salt, int(value))) % 5))


@df.pyflow
def one(x, rule):
    return rule(x)


@df.pyflow
class Stateful:
    """It also checks that each replica sees its transactions in order."""

    last = 0

    def __call__(self, x, rule):
        assert df.context().trans_id >= self.last
        self.last = df.context().trans_id
        return rule(x)


@df.pyflow
def in_list(xs: list, rule):
    return [rule(x) for x in xs]


@df.pyflow
def in_stack(xs, rule):
    return list(map(rule, xs))


@df.pyflow
def expand(x, rule):
    yield from rule.items(x)


@df.pyflow
def both(x, y, rule):
    return rule(x, y)


@df.pyflow
def either(x, y: int | None, rule):
    return rule(x, y)


@df.pyflow
def fold(xs, rule):
    return rule(*xs)


@df.pyflow
def count_from(start, count):
    yield from map(np.int64, range(start, start + count))


@df.pyflow
def running_total(queue: df.Queue):
    total = 0
    for value in queue:
        total += value
        if value % 3:
            yield total
    yield total + np.int64(1)


def values_of(stream):
    return [value for value in stream.values() if value is not GAP]


def interpret_join(first, second, rule, is_optional):
    labels = sorted({*first, *second} - {WHOLE}) or [WHOLE]
    pairs = {label: [each.get(label, each.get(WHOLE, GAP)) for each in (first, second)] for label in labels}
    results = {
        label: GAP if x is GAP or (y is GAP and not is_optional) else rule(x, None if y is GAP else y)
        for label, (x, y) in pairs.items()
    }
    return {label: value for label, value in results.items() if label != WHOLE or value is not GAP}


def interpret(kind, rule, inputs, is_carrier):
    first = inputs[0]
    if kind in ("both", "either"):
        return interpret_join(*inputs, rule, kind == "either")
    if kind == "expand":
        items = (item for value in values_of(first) for item in rule.items(value))
        return dict(enumerate(item for item in items if item is not df.SKIP))
    if kind == "gather":
        total = GAP if is_carrier and not values_of(first) else rule(*values_of(first))
        return {} if total is GAP else {WHOLE: total}
    if kind == "merge":
        ordered = sorted(
            (label, port, value) for port, each in enumerate(inputs) for label, value in each.items()
        )
        return dict(enumerate(value for _, _, value in ordered if value is not GAP))
    results = {label: GAP if value is GAP else rule(value) for label, value in first.items()}
    return {label: value for label, value in results.items() if label != WHOLE or value is not GAP}


class Part:
    def __init__(self, rng, share, kind, fails, *, has_ids_in_order=True):
        self.share, self.placement = share, kind
        self.replicas = rng.choice([1, 1, 2]) if kind == "ray" else None
        self.steps = []
        # A merge's labels depend on what it happened to get, so nothing joins on them.
        joinable = [0]
        kinds = ["one", "in_list", "in_stack", "expand", "both", "either", "gather", "merge"]
        # More that form chains.
        kinds += ["one"] * 6 if kind == "ray" else []
        for stream in range(1, rng.randint(2, 9)):
            kind = rng.choice(kinds + ["stateful"] * has_ids_in_order)
            inputs = (
                [rng.choice(joinable), rng.choice(joinable)] if kind in ("both", "either", "merge") else []
            )
            inputs = inputs or [max(rng.randrange(stream), rng.randrange(stream))]
            self.add(rng, kind, inputs, fails)
            if kind in ("expand", "gather") or (kind != "merge" and inputs[0] in joinable):
                joinable.append(stream)
        self.add(rng, "gather", [len(self.steps)], fails)

    def add(self, rng, kind, inputs, fails):
        rule = Rule(
            rng.getrandbits(30), rng.choice([0, 0.3]), rng.choice([0, fails]), rng.choice([0, 0, 0.2])
        )
        options = {"queue_depth": rng.choice([None, 1, 2]), "replicas": rng.choice([1, 1, 2, 3])}
        if self.placement == "ray":
            options["replicas"] = self.replicas if rng.random() < 0.8 else rng.choice([1, 2])
        options["balance"] = rng.choice([None, None, "stream"])
        if kind.startswith("in_"):
            options["batch"] = df.Batch(rng.randint(1, 6), rng.choice([0, 0.001]))
        if self.share and rng.random() < self.share:
            # In groups, so that a graph starts a few executors and not dozens.
            options.update(placement=self.placement, group=rng.choice("ab"))
        self.steps.append((kind, rule, inputs, options))

    def wire(self, x):
        streams = [x]
        for kind, rule, inputs, options in self.steps:
            given = [streams[index] for index in inputs]
            if kind == "merge":
                streams.append(df.merge(*given))
            elif kind == "gather":
                streams.append(fold.options(**options)(df.gather(*given), rule))
            elif kind == "stateful":
                streams.append(Stateful.options(**options)()(*given, rule))
            else:
                streams.append(globals()[kind].options(**options)(*given, rule))
        return streams[-1]

    def interpret(self, value, is_carrier=False):
        """Raises ValueError if the transaction fails."""
        streams = [{} if value is df.SKIP else {WHOLE: value}]
        for kind, rule, inputs, _ in self.steps:
            streams.append(interpret(kind, rule, [streams[index] for index in inputs], is_carrier))
        return streams[-1].get(WHOLE, df.SKIP)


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
        # An error and its traceback are a cycle.
        gc.collect()
    assert run.stats()["debug"]["live_buffers"] == run.stats()["debug"]["live_messages"] == 0


@pytest.fixture
def remote(request):
    return "ray" if request.node.get_closest_marker("ray") else "process"


@pytest.fixture(autouse=True)
def vigilant(monkeypatch):
    """The watchdog is to find a lost wake-up before the next message makes it good."""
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
    # Closed and not left: that would raise the failure of a transaction that was cancelled too late to prevent it.
    with contextlib.closing(graph.start(queue_depth=rng.choice([1, 2, 16]))) as run:
        futures = [run.submit(value, stream_id=rng.randrange(4)) for value in values]
        # Some are cancelled, which must not disturb the others.
        kept = [index for index, future in enumerate(futures) if rng.random() > 0.1 or not future.cancel()]
        assert [outcome(futures[index].result, PATIENCE) for index in kept] == [
            expected[index] for index in kept
        ]
        del futures
    check_empty(run)


def interpret_window(transactions, size, rule):
    members = []
    for value, is_carrier in transactions:
        members += [] if value is df.SKIP else [value]
        if len(members) == size:
            yield rule(*members), is_carrier
            members = []
        else:
            yield df.SKIP, is_carrier
    if members:
        yield rule(*members), True


def interpret_queue(transactions):
    return (
        (total, False) for total in running_total(value for value, _ in transactions if value is not df.SKIP)
    )


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_a_graph_of_sources_windows_and_queues(seed, share, remote):
    rng = random.Random(seed)
    count, rule = rng.randint(0, 50), Rule(rng.getrandbits(30))
    origin = rng.choice(["push", "source", "two sources", "two inputs", "merged sources"])
    # A merge of orders interleaves them as they come, so nothing that depends on the order may follow it.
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
        transactions = [(part.interpret(value, is_carrier), is_carrier) for value, is_carrier in linked]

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
