"""Mixed messages through threads and executors, with random failures, kills, swaps, suspensions, hangs and cancellations.

A third of the transactions run under each order.

Usage: python soak.py [TRANSACTIONS [SEED]]
"""

import asyncio
import collections
import contextlib
import dataclasses
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import dflowc as df
from dflowc._binding.native import lib

ROUND = 5000
ORDERS = ("run", "stream", "none")
STREAM_IDS = (1, 2, 3, "north", "south")
MOST_GROWTH = 32 << 20
CALL_TIMEOUT = 0.5
# Of a transaction that has no bad number. On a loaded machine, any call may time out.
MISHAPS = {"runtime.executor_died", "runtime.state_lost", "runtime.suspended", "runtime.timeout"}


@dataclasses.dataclass
class Box:
    number: int


def message(number):
    if number % 499 == 0:
        return np.full(number % 100_000 + 1, number)
    kinds = (int, np.int64, Box, lambda n: np.full(16, n), lambda n: {"n": n}, lambda n: b"%d" % n)
    return kinds[number % 6](number)


def number_of(value):
    if isinstance(value, np.ndarray):
        assert value[0] == value[-1]
        return int(value[0])
    return value.number if isinstance(value, Box) else value["n"] if isinstance(value, dict) else int(value)


def is_bad(number):
    return number % 1009 == 7


def hangs_in(number):
    return {1234: "check", 2345: "fetch", 4321: "join"}.get(number % 50_021)


def interrupts(number):
    """Only among those of a round that are submitted, and so have a stream of their own."""
    return number % ROUND < ROUND // 25 and number % 67 == 0


@df.pyflow(placement="process", restarts=1000, replicas=2, call_timeout=CALL_TIMEOUT)
def check(value):
    number = number_of(value)
    if is_bad(number):
        raise ValueError("a bad number")
    if hangs_in(number) == "check":
        time.sleep(3600)
    if interrupts(number):
        df.context().cancel_earlier()
    return value


@df.pyflow(placement="process", restarts=1000)
def read(value):
    return number_of(value)


@df.batched(max_size=8)
def spell(digits):
    return digits


@df.pyflow
async def digits(number):
    for digit in range(number % 3):
        yield await spell(digit)


@df.pyflow(placement="process", restarts=1000, call_timeout=CALL_TIMEOUT)
async def fetch(number):
    await asyncio.sleep(3600 if hangs_in(number) == "fetch" else 0.001 * (number % 101 == 0))
    return number


@df.pyflow(per="stream", idle=0.01, placement="process", restarts=1000, concurrency=4)
class Session:
    def __init__(self):
        self.stream_id, self.last = df.context().stream_id, -1

    async def __call__(self, number):
        assert df.context().stream_id == self.stream_id and number > self.last
        self.last = number
        return number


@df.pyflow(batch=df.Batch(8))
def double(items: list):
    return [2 * item for item in items]


@df.pyflow(call_timeout=CALL_TIMEOUT)
def join(value, number, doubled, northern: int | None):
    assert northern == (number if df.context().stream_id == "north" else None)
    while hangs_in(number) == "join" and not df.context().cancelled:
        time.sleep(0.01)
    return number_of(value), number, sum(doubled)


@df.graph
def mixture(value, *, has_sessions=False):
    number = read(check(value))
    number = Session()(number) if has_sessions else number
    return join(value, number, df.gather(double(digits(fetch(number)))), df.select(number, "north"))


def resident_bytes(run):
    """Of the process that has most of its own. Shared memory is the pool's, which has its limit."""
    # An error and its traceback are a cycle, which holds its round's messages.
    gc.collect()
    sizes = [0]
    for pid in {pid for node in run.stats()["nodes"].values() for pid in node["pids"]}:
        with contextlib.suppress(OSError):
            _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
            sizes.append((int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE"))
    return max(sizes)


def meddle(run, rng, is_over, events):
    nodes = [check, read, fetch, digits, double, join] + [Session] * ("Session" in run.stats()["nodes"])
    while not is_over.wait(rng.uniform(0, 0.3)):
        deed, node = (
            rng.choice(["kill", "swap", "suspend"]),
            rng.choice(nodes),
        )
        name = node.__name__
        if deed == "kill" and node in (check, read, fetch, Session):
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice(run.stats()["nodes"][name]["pids"]), signal.SIGKILL)
        elif deed == "swap":
            run.replace(name, node)
        else:
            deed = "suspend"
            run.suspend(name)
            run.resume(name)
        events[deed] += 1


def judge(number, outcome):
    if isinstance(outcome, df.DflowError):
        assert outcome.code in MISHAPS or (outcome.code == "runtime.udf_failed" and is_bad(number)), outcome
        return outcome.code
    assert not is_bad(number) and not hangs_in(number), number
    assert outcome == (number, number, 2 * (number % 3 == 2)), (number, outcome)
    return "result"


def play_round(run, numbers, rng, outcomes):
    asked, mapped = numbers[: ROUND // 25], numbers[ROUND // 25 :]
    ids, cancelled_id = rng.choices(STREAM_IDS, k=len(asked)), rng.choice(STREAM_IDS)
    futures = [
        run.submit(message(number), stream_id=each, flags=df.Flag.EOS if number % 7 == 0 else df.Flag(0))
        for number, each in zip(asked, ids, strict=True)
    ]
    unseen_cancellations = run.cancel(stream_id=cancelled_id)
    # The last number of each stream that cancels those before it.
    interrupters = {each: number for number, each in zip(asked, ids, strict=True) if interrupts(number)}
    for number, stream_id, future in zip(asked, ids, futures, strict=True):
        if stream_id != cancelled_id and not is_bad(number) and rng.random() < 0.5 and future.cancel():
            outcomes["cancelled"] += 1
        elif getattr(future.exception(60), "code", None) != "runtime.cancelled":
            outcomes[judge(number, future.exception() or future.result())] += 1
        elif stream_id == cancelled_id:
            outcomes["cancelled with its stream"] += 1
            unseen_cancellations -= 1
        else:
            assert number < interrupters[stream_id]
            outcomes["interrupted"] += 1
    assert unseen_cancellations == 0 or (unseen_cancellations < 0 and cancelled_id in interrupters)
    outcomes.update(map(judge, mapped, run.map(list(map(message, mapped)), return_exceptions=True)))


def soak(count, seed, order):
    rng, is_over = random.Random(seed), threading.Event()
    outcomes, events, sizes = collections.Counter(), collections.Counter(), []
    graph = mixture.bind(has_sessions=order != "none")
    # Closed and not left: that would raise the failure of a transaction that was cancelled too late to prevent it.
    with contextlib.closing(graph.start(order=order)) as run, ThreadPoolExecutor(1) as meddler:
        meddling = meddler.submit(meddle, run, random.Random(seed + 1), is_over, events)
        try:
            for start in range(0, count, ROUND):
                play_round(run, range(start, min(start + ROUND, count)), rng, outcomes)
                sizes.append(resident_bytes(run))
        finally:
            is_over.set()
        meddling.result()
    stats = run.stats()
    early, late = max(sizes[: len(sizes) // 4 + 1]), max(sizes)
    messages = sum(edge["messages"] for edge in stats["edges"])
    print(
        f"order={order!r}: {count:,} transactions, {messages:,} messages: {dict(outcomes)}\nmeanwhile: {dict(events)}"
    )
    print(
        f"memory: {early >> 20} MiB in the first quarter, {late >> 20} MiB in all; {stats['debug']['rescues']} rescues"
    )
    assert (
        outcomes.total() == stats["pushed"] == stats["finished"] + stats["failed"] + stats["dropped"] == count
    )
    assert stats["debug"]["rescues"] == 0 and late - early < MOST_GROWTH
    return outcomes


if __name__ == "__main__":
    # So that it finds a lost wake-up before the next message makes it good.
    lib.dfrt_next_tuning.watchdog = 300_000
    logging.getLogger("dflowc").setLevel(logging.CRITICAL)
    start = time.monotonic()
    total, seed = int(sys.argv[1]) if sys.argv[1:] else 2_000_000, int(sys.argv[2]) if sys.argv[2:] else 0
    for order in ORDERS:
        soak(total // len(ORDERS), seed, order)
    print(f"in {time.monotonic() - start:.0f} s")
