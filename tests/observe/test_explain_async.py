"""What `run.explain()` and traces say of nodes that have an event loop."""

import asyncio
import itertools
import json
import time

import pytest
from support.udfs import NEVER, PATIENCE, Gate, eventually, one_node

import dflowc as df

pytestmark = pytest.mark.any_placement


def verdict_after(run, inputs):
    for future in [run.submit(each) for each in inputs]:
        future.result(PATIENCE)
    return run.explain().partition("\n\n")[0]


async def nap(seconds):
    await asyncio.sleep(seconds)


def test_a_blocking_call_is_told_from_one_that_awaits():
    async def block(seconds):
        time.sleep(seconds)

    with one_node(block, concurrency=8).start() as run:
        verdict = verdict_after(run, [0.1] * 8)
    assert verdict.startswith("bottleneck: the event loop of node, which is busy or blocked")
    assert "try await asyncio.to_thread" in verdict
    with one_node(nap, concurrency=2).start() as run:
        verdict = verdict_after(run, [0.1] * 16)
    assert verdict.startswith("bottleneck: concurrency=2 keeps further calls of node from starting")


def test_an_order_that_keeps_calls_behind_a_slow_one_is_named():
    with one_node(nap, concurrency=16).start() as run:
        verdict = verdict_after(run, [0.8] + [0.001] * 60)
    assert verdict.startswith('bottleneck: order="run" keeps transactions behind the slow calls of node')


def test_a_stuck_task_is_shown_at_its_await():
    async def fetch(_):
        await asyncio.sleep(NEVER)

    run = one_node(fetch, concurrency=2).start()
    for number in range(5):
        run.submit(number)
    eventually(lambda: run.explain().startswith("stuck: node has been running"))
    text = run.explain()
    run.close()
    assert "on transaction 1" in text and "inside sleep of tasks.py: await asyncio.sleep(NEVER)" in text
    assert "concurrency=2 keeps further calls of node from starting" in text and "blocking" not in text


def test_a_call_that_blocks_its_loop_is_shown_at_its_line():
    async def block(x):
        return gate(x)

    gate = Gate()
    with one_node(block, concurrency=2).start() as run:
        run.submit(0)
        eventually(lambda: run.explain().startswith("stuck:"))
        text = run.explain()
        gate.open()
    assert "blocking its event loop, and so every other call, at udfs.py" in text


def test_calls_that_overlap_have_tracks_of_their_own(tmp_path):
    with df.graph(lambda x: df.pyflow(nap)(x)).start(trace=tmp_path / "trace.json") as run:
        list(run.map([0.01] * 100))
    events = json.loads((tmp_path / "trace.json").read_text())
    calls = sorted((each["tid"], each["ts"], each["dur"]) for each in events if each["name"] == "nap")
    assert len(calls) == 100
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 0.001 for a, b in itertools.pairwise(calls))
    assert {tid for tid, *_ in calls} <= {each["tid"] for each in events if each["name"] == "thread_name"}
