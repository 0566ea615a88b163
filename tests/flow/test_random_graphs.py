"""Seeded random graphs, with random delays, failures and queue depths, against the sequential interpreter."""

import collections
import contextlib
import dataclasses
import gc
import math
import os
import random
import threading

import numpy as np
import pytest
from support.interpreter import (
    FAILED,
    GAP,
    Transaction,
    allowed_outcomes,
    count_given_up,
    in_promised_order,
    interpret_calls,
    interpret_interruptions,
    interpret_objects,
    interpret_sources,
    interpret_window,
)
from support.random_graphs import (
    Memory,
    Part,
    Rule,
    await_on,
    both,
    expand,
    fold,
    hang_on,
    interpret_queue,
    interrupt_on,
    one,
    remember,
    replay,
    replay_later,
    running_total,
)
from support.udfs import PATIENCE, Gate, Journal, apply, eventually, pair, relay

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
ORDERS = ["run", "stream", "none"]
STREAM_IDS = [0, 4, -8, "door"]


def outcome(future):
    """Its result, or its error's code."""
    error = future.exception(PATIENCE)
    if error is None:
        return future.result()
    assert error.code != FAILED or isinstance(error.__cause__, ValueError), error
    return FAILED if error.code == FAILED else error.code


def random_limits(rng):
    return {"queue_depth": rng.choice([1, 2, 16]), "max_in_flight": rng.choice([None, None, 1, 2, 7])}


def pull_all(run, feed=None):
    """Every sample's stream id and value, while `feed` pushes on another thread."""

    def feed_and_close():
        feed()
        run.close_input()

    if feed:
        threading.Thread(target=feed_and_close).start()
    pulled = []
    while True:
        try:
            sample = run.pull(timeout=PATIENCE)
        except df.DflowError as error:
            assert isinstance(error.__cause__, ValueError), error
            continue
        if sample is None:
            return pulled
        pulled.append((sample.stream_id, sample.value))


def results_of(transactions):
    return [(each.stream_id, each.value) for each in transactions if each.has_value]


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
    order = rng.choice(ORDERS)
    admission = {
        "overflow": rng.choice(["block"] * 9 + ["drop_newest", "drop_oldest", "latest"]),
        "max_waiting": rng.choice([None] * 6 + [0, 20]),
    }
    # "latest" admits the streams in turn, and so not in the order of their trans_ids.
    id_order = "stream" if (order, admission["overflow"]) == ("run", "latest") else order
    first, second = (Part(rng, share, remote, 0.03, order, id_order, STREAM_IDS) for _ in range(2))
    inputs = [Transaction(np.int64(rng.getrandbits(20)), rng.choice(STREAM_IDS)) for _ in range(60)]
    expected = list(interpret_calls(interpret_calls(inputs, first.interpret), second.interpret))
    timeouts = [rng.random() / 200 if rng.random() < 0.05 else None for _ in inputs]
    cancelled_stream, cancelled_after = rng.choice(STREAM_IDS), rng.randrange(2 * len(inputs))

    graph = df.graph(lambda x: second.wire(first.wire(x)))
    # Leaving `with run` would raise the failure of a transaction that was cancelled too late, and close() does not.
    with contextlib.closing(graph.start(order=order, **admission, **random_limits(rng))) as run:
        futures, cancelled_count = [], 0
        for index, each in enumerate(inputs):
            futures.append(run.submit(each.value, stream_id=each.stream_id, timeout=timeouts[index]))
            if index == cancelled_after:
                cancelled_count = run.cancel(stream_id=cancelled_stream)
        # Some are cancelled, which must not disturb the others.
        kept = [index for index, future in enumerate(futures) if rng.random() > 0.1 or not future.cancel()]
        outcomes = [outcome(futures[index]) for index in kept]
        del futures
        for index, received in zip(kept, outcomes, strict=True):
            is_cancelled = inputs[index].stream_id == cancelled_stream and index <= cancelled_after < len(
                inputs
            )
            allowed = allowed_outcomes(
                expected[index].value,
                **admission,
                has_timeout=timeouts[index] is not None,
                is_stream_cancelled=is_cancelled,
            )
            assert any(type(each) is type(received) and each == received for each in allowed), (
                index,
                received,
                allowed,
            )

    # A future that was cancelled may have been counted in any way before that.
    unknown, stats = len(inputs) - len(kept), run.stats()
    counts = collections.Counter(
        "failed" if each is FAILED else "dropped" if isinstance(each, str) else "finished"
        for each in outcomes
    )
    assert all(0 <= stats[key] - counts[key] <= unknown for key in ("finished", "failed", "dropped"))
    assert 0 <= cancelled_count - [str(each) for each in outcomes].count("runtime.cancelled") <= unknown
    assert (stats["pushed"], stats["waiting"], stats["in_flight"]) == (len(inputs), 0, 0)
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_a_graph_of_sources_windows_and_queues(seed, share, remote):
    rng = random.Random(seed)
    order, rule = rng.choice(ORDERS), Rule(rng.getrandbits(30))
    origin = rng.choice(["push", "source", "two sources", "joins of joins", "two inputs", "merged sources"])
    gaps = rng.choice([0, 0.2]) if origin not in ("push", "two inputs") else 0
    a, b, c = (
        [GAP if rng.random() < gaps else np.int64(rng.getrandbits(20)) for _ in range(rng.randint(0, 60))]
        for _ in range(3)
    )
    # Merged sources interleave unpredictably, so nothing that depends on their order may follow.
    is_ordered = origin != "merged sources" and order != "none"
    parts = [
        Part(rng, share, remote, 0, order, order if is_ordered and index == 0 else "none")
        for index in range(rng.randint(1, 4) if is_ordered else 1)
    ]
    # The size of a window, which may be to the end of the stream; or 0 for a Queue function.
    links = [rng.choice([0, 1, 2, 3, 4, math.inf]) for _ in parts[1:]]
    placed = {"placement": remote, "group": "a"} if share == 1 else {}
    source, total = (
        (replay_later if seed % 3 == 0 else replay).options(**placed),
        running_total.options(**placed),
    )

    def wire(x):
        x = parts[0].wire(x)
        for link, part in zip(links, parts[1:], strict=True):
            if link:
                x = fold(df.time_batch(x, -1) if link == math.inf else df.count_batch(x, link), rule)
            x = part.wire(x if link else total(x))
        return x

    def joins_of_joins():
        x, y, z = source(a), source(b), source(c)
        return wire(both(both(x, y, rule), both(z, y, rule), rule))

    def feed():
        for index in range(max(len(a), len(b))):
            for name, values in {"x": a, "y": b if origin == "two inputs" else []}.items():
                if index < len(values):
                    run.push(values[index], input=name if origin == "two inputs" else None)

    joined = interpret_sources(rule, a, b)
    function, starts = {
        "push": (wire, a),
        "source": (lambda: wire(source(a)), a),
        "two sources": (lambda: wire(both(source(a), source(b), rule)), joined),
        "joins of joins": (joins_of_joins, interpret_sources(rule, joined, interpret_sources(rule, c, b))),
        "merged sources": (lambda: wire(df.merge(source(a), source(b))), a + b),
        "two inputs": (lambda x, y: wire(both(x, y, rule)), joined),
    }[origin]
    # A source's gap only uses up an id, so even a gather gives nothing for it.
    starts = [value for value in starts if value is not GAP]
    transactions = interpret_calls(map(Transaction, starts), parts[0].interpret)
    for link, part in zip(links, parts[1:], strict=True):
        linked = interpret_window(transactions, link, rule) if link else interpret_queue(transactions)
        transactions = interpret_calls(linked, part.interpret)
    expected = [value for _, value in results_of(transactions)]

    with df.graph(function).start(order=order, **random_limits(rng)) as run:
        pulled = [value for _, value in pull_all(run, feed if origin in ("push", "two inputs") else None)]
    assert pulled == expected if is_ordered else sorted(pulled) == sorted(expected)
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_streams_with_flags_and_failures_above_windows(seed, share, remote):
    rng = random.Random(seed)
    order = rng.choice(ORDERS)
    part = Part(rng, share, remote, 0, order, stream_ids=STREAM_IDS)
    # Every failure is on the only path to the windows. On a side branch, timing would decide whether they got the value.
    before, after = (Rule(rng.getrandbits(30), 0.15, rng.choice([0, 0.15]), 0.2) for _ in range(2))
    sizes = [] if order == "none" else [rng.randint(1, 5) for _ in range(rng.randint(0, 2))]
    rule, replicas = Rule(rng.getrandbits(30), delays=0.2), rng.randint(1, 3)
    inputs = [
        Transaction(np.int64(rng.getrandbits(20)), rng.choice(STREAM_IDS), flushes=rng.random() < 0.15)
        for _ in range(60)
    ]

    @df.graph
    def graph(x):
        x = one.options(replicas=replicas)(part.wire(one(x, before)), after)
        for size in sizes:
            x = fold.options(replicas=replicas)(df.count_batch(x, size), rule)
        return x

    def feed():
        for each in inputs:
            flags = {"flags": rng.choice([df.Flag.EOS, df.Flag.SEG])} if each.flushes else {}
            run.push(each.value, stream_id=each.stream_id, **flags)

    transactions = interpret_calls(interpret_calls(inputs, lambda each: before(each.value)), part.interpret)
    transactions = list(
        interpret_calls(transactions, lambda each: after(each.value) if each.has_value else GAP)
    )
    failures = sum(each.value is FAILED for each in transactions)
    for size in sizes:
        transactions = interpret_window(transactions, size, rule)

    with graph.start(order=order, **random_limits(rng)) as run:
        pulled = pull_all(run, feed)
    # The windows that the end of the input flushes come in no promised order among the streams.
    promised = "stream" if sizes else order
    assert in_promised_order(promised, pulled) == in_promised_order(promised, results_of(transactions))
    assert (run.stats()["failed"], run.stats()["dropped"]) == (failures, 0)
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES)
def test_an_object_for_each_stream(seed, share, remote):
    rng = random.Random(seed)
    order, journal = rng.choice(ORDERS[:2]), Journal()
    part = Part(rng, share, remote, 0, order, stream_ids=STREAM_IDS)
    # Every failure is on the only path to the objects, as it is above windows.
    before, rule = (Rule(rng.getrandbits(30), 0.15, rng.choice([0, 0.1]), 0.2) for _ in range(2))
    items, total = Rule(rng.getrandbits(30)), Rule(rng.getrandbits(30))
    proc = rng.choice(["plain", "generator", "later", "generator_later"])
    has_items, has_two_procs = rng.random() < 0.5, rng.random() < 0.3
    # Timing decides whether the items behind a failed one are still called.
    rule = dataclasses.replace(rule, fails=0) if has_items else rule
    memory = Memory.options(
        replicas=rng.randint(1, 3),
        concurrency=None if proc == "plain" else rng.choice([None, 2, 5]),
        **({"placement": remote, "group": "a"} if share else {}),
    )
    flags = rng.choices([df.Flag(0), df.Flag.EOS, df.Flag.SEG], [6, 2, 1], k=60)
    inputs = [
        Transaction(np.int64(rng.getrandbits(20)), rng.choice(STREAM_IDS), ends=each == df.Flag.EOS)
        for each in flags
    ]

    @df.graph
    def graph(x):
        x, instance = part.wire(one(x, before)), memory(journal)
        x = getattr(instance, proc)(expand(x, items) if has_items else x, rule)
        return fold(df.gather(instance.relay(x) if has_two_procs else x), total)

    def interpret(transaction, seen):
        given = [transaction.value] * transaction.has_value
        given = [item for x in given for item in items.items(x)] if has_items else given
        return total(*(each for x in given if (each := remember(seen, x, rule)) is not GAP))

    above = interpret_calls(interpret_calls(inputs, lambda each: before(each.value)), part.interpret)
    expected, closed = interpret_objects(above, interpret)
    with graph.start(order=order, **random_limits(rng)) as run:
        futures = [
            run.submit(each.value, stream_id=each.stream_id, flags=flag)
            for each, flag in zip(inputs, flags, strict=True)
        ]
        assert list(map(outcome, futures)) == [each.value for each in expected]
        del futures
    assert in_promised_order("stream", journal) == in_promised_order("stream", closed)
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES[::3])
def test_a_join_that_gives_up(seed, share, remote):
    rng = random.Random(seed)
    order, has_items, drop = rng.choice(ORDERS), rng.random() < 0.5, rng.random() < 0.5
    align = df.Align(rng.choice([None, 0.0002, 0.002]), rng.choice([1, 3, 1024]), drop)
    items, left, right = (Rule(rng.getrandbits(30), delays=rng.choice([0, 0.2, 1])) for _ in range(3))
    branch = one.options(replicas=rng.randint(1, 3), **({"placement": remote, "group": "a"} if share else {}))
    inputs = [np.int64(rng.getrandbits(20)) for _ in range(40)]

    @df.graph
    def graph(x):
        x = expand(x, items) if has_items else x
        return df.gather(pair.options(align=align)(branch(x, left), branch(x, right)))

    with graph.start(order=order, **random_limits(rng)) as run:
        futures = [run.submit(value, stream_id=rng.choice(STREAM_IDS)) for value in inputs]
        outcomes = list(map(outcome, futures))
    given_up = 0
    for value, received in zip(inputs, outcomes, strict=True):
        expected = [(left(x), right(x)) for x in (items.items(value) if has_items else [value])]
        is_dropped = received == "runtime.dropped"
        assert not is_dropped or (drop and not has_items)
        given_up += count_given_up(expected, [] if is_dropped else received, drop)
    assert run.stats()["dropped"] == outcomes.count("runtime.dropped")
    assert run.stats()["nodes"]["pair"]["dropped"] == (given_up if drop else 0)


def outcomes_of(transactions, early_ends):
    """With the code that `early_ends` has for its index in the place of a transaction's value."""
    return [early_ends.get(index, each.value) for index, each in enumerate(transactions)]


@pytest.mark.parametrize(("seed", "share"), CASES[:3] + CASES[len(SEEDS) :: 3])
@pytest.mark.parametrize("udf", [hang_on, await_on], ids=["plain", "async"])
def test_calls_that_hang(seed, share, remote, udf):
    rng = random.Random(seed)
    order, released = ORDERS[seed % 3], Journal()
    first, second = (Part(rng, share, remote, 0, order) for _ in range(2))
    inputs = [Transaction(np.int64(number), rng.choice(STREAM_IDS)) for number in range(60)]
    hung = rng.sample(range(len(inputs)), 2)
    expected = interpret_calls(interpret_calls(inputs, first.interpret), second.interpret)
    # One replica more than can hang, so that no call needs a thread that does.
    hang = udf.options(call_timeout=0.5, replicas=3, **({"placement": remote} if share else {}))

    @df.graph
    def graph(x):
        # The other branch is at work for a transaction while it hangs, and after it has timed out.
        return pair(second.wire(first.wire(x)), hang(x, hung, released))

    with graph.start(order=order, **random_limits(rng)) as run:
        outcomes = list(map(outcome, [run.submit(each.value, stream_id=each.stream_id) for each in inputs]))
        released.append(True)
    received = [each[0] if isinstance(each, tuple) else each for each in outcomes]
    assert received == outcomes_of(expected, dict.fromkeys(hung, "runtime.timeout"))
    check_empty(run)


@pytest.mark.parametrize(("seed", "share"), CASES[::3])
def test_transactions_that_cancel_earlier_ones(seed, share, remote):
    rng = random.Random(seed)
    order, gate = rng.choice(ORDERS), Gate()
    part = Part(rng, share, remote, 0, order)
    inputs = [Transaction(np.int64(number), rng.choice(STREAM_IDS)) for number in range(16)]
    interrupters = rng.sample(range(len(inputs)), 3)
    interrupt = interrupt_on.options(**({"placement": remote, "group": "a"} if share else {}))
    cancelled = interpret_interruptions(inputs, lambda each: each.value in interrupters)

    @df.graph
    def graph(x):
        # The gate keeps every transaction unfinished, wherever it has got to in the other branch. The first
        # node of that one has room for them all, so that none is kept from interrupting.
        x = interrupt(x, interrupters)
        return pair(part.wire(relay(x)), apply(x, gate))

    with graph.start(order=order, queue_depth=64, max_in_flight=64) as run:
        futures = [run.submit(each.value, stream_id=each.stream_id) for each in inputs]
        eventually(lambda: all(futures[index].done() for index in cancelled))
        gate.open()
        received = [each[0] if isinstance(each, tuple) else each for each in map(outcome, futures)]
    expected = interpret_calls(inputs, part.interpret)
    assert received == outcomes_of(expected, dict.fromkeys(cancelled, "runtime.cancelled"))
    check_empty(run)
