"""The figures of `run.stats()`. A lower bound on a time holds on any machine, so no test has an upper one."""

import json
import time

import numpy as np
import pytest
from support.udfs import PATIENCE, Gate, count_up, echo, emit, eventually, pair, relay, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement

# The coarse clock's longest tick.
TICK = 0.01


def edges_of(run):
    return {(edge["from"], edge["to"]): edge for edge in run.stats()["edges"]}


def test_call_times_are_ordered_and_the_rare_slow_call_is_the_maximum():
    with through(time.sleep).start() as run:
        list(run.map([0.002] * 20 + [0.06] + [0.002] * 20))
    node = run.stats()["nodes"]["sleep"]
    assert node["calls"] == 41
    assert 0.002 <= node["min_call_time"] <= node["median_call_time"] < 0.06 <= node["max_call_time"]
    assert 0.05 <= node["p99_call_time"] <= node["max_call_time"]
    assert node["busy_time"] == pytest.approx(41 * node["mean_call_time"])
    assert node["busy_time"] >= 0.14


@pytest.mark.parametrize("place", range(100, 103))
def test_a_long_call_among_quick_ones_is_seen_though_only_a_sample_of_those_is_timed(place):
    def nap(seconds):
        if seconds:
            time.sleep(seconds)

    with through(nap).start() as run:
        list(run.map([0] * place + [0.05] + [0] * 100))
    node = run.stats()["nodes"]["nap"]
    assert node["max_call_time"] >= 0.05 - TICK > node["median_call_time"]


def test_waits_are_counted_while_they_last_and_the_clocks_stop_with_the_run():
    gate = Gate()
    with df.graph(lambda x: relay.options(name="below")(through(same, gate)(x))).start(queue_depth=2) as run:
        futures = [run.submit(number) for number in range(12)]
        eventually(lambda: run.stats()["nodes"]["same"]["room_wait_time"] > 0.05)
        nodes, edges = run.stats()["nodes"], edges_of(run)
        assert nodes["below"]["input_wait_time"] >= 0.05 and nodes["gate"]["busy_time"] > 0
        assert nodes["gate"]["room_wait_time"] == nodes["below"]["room_wait_time"] == 0
        assert edges["same", "gate"]["room_wait_time"] >= 0.05 - TICK
        assert (edges["same", "gate"]["queued"], edges["same", "gate"]["capacity"]) == (2, 2)
        gate.open()
        assert [future.result(PATIENCE) for future in futures] == list(range(12))
    stats = run.stats()
    assert stats["elapsed"] >= stats["active_time"] >= 0.05 - TICK
    assert (
        1 < edges_of(run)["same", "gate"]["mean_queued"] <= edges_of(run)["same", "gate"]["max_queued"] == 2
    )
    time.sleep(2 * TICK)
    assert {**run.stats(), "debug": None} == {**stats, "debug": None}


def test_each_edge_has_its_messages_bytes_and_last_shape():
    @df.graph
    def graph(image, count):
        return {"both": pair(relay(image), df.gather(count_up(count))), "same": image}

    with graph.start() as run:
        assert edges_of(run)["image", "relay"]["last_type"] is None
        run(np.zeros((4, 5, 3), np.uint8), 2)
        run(np.zeros((2, 2), np.float32), 3)
    assert json.loads(json.dumps(run.stats())) == run.stats()
    keys = ("port", "messages", "last_type", "last_dtype", "last_shape")
    assert {name: tuple(edge[key] for key in keys) for name, edge in edges_of(run).items()} == {
        ("image", "relay"): (0, 2, "tensor", "float32", [2, 2]),
        ("count", "count_up"): (0, 2, "object", None, None),
        ("count_up", "gather"): (0, 5, "object", None, None),
        ("relay", "pair"): (0, 2, "tensor", "float32", [2, 2]),
        ("gather", "pair"): (1, 2, "list", None, None),
        ("pair", None): ("both", 2, "object", None, None),
        ("image", None): ("same", 2, "tensor", "float32", [2, 2]),
    }
    assert edges_of(run)["relay", "pair"]["bytes"] == 60 + 16


def test_copies_are_put_down_to_whoever_made_them():
    def flip(x):
        return x[::-1]

    array = np.zeros(1 << 16, np.uint8)
    with through(same, flip).start() as run:
        for _ in range(3):
            run(array)
        run(run.alloc(array.shape, array.dtype))
    stats = run.stats()
    counts = [(each["copies"], each["copied_bytes"]) for each in (stats, *stats["nodes"].values())]
    assert counts == [(3, 3 << 16), (0, 0), (4, 4 << 16)]


def test_what_comes_too_late_for_a_join_is_dropped_on_its_edge():
    gate = Gate()
    join = pair.options(align=df.Align(timeout=0.01))
    with df.graph(lambda x: join(x, through(gate)(x))).start() as run:
        run.push(1)
        eventually(lambda: run.stats()["nodes"]["pair"]["dropped"] == 1)
        gate.open()
    assert [edges_of(run)[sender, "pair"]["dropped"] for sender in ("x", "gate")] == [0, 1]


def test_a_queue_function_is_not_busy_while_it_waits_for_its_queue():
    with df.graph(lambda x: echo(x)).start() as run:
        eventually(lambda: run.stats()["nodes"]["echo"]["input_wait_time"] > 0.1)
        before = run.stats()["nodes"]["echo"]
        eventually(lambda: run.stats()["nodes"]["echo"]["input_wait_time"] > 0.15)
        assert run.stats()["nodes"]["echo"]["busy_time"] == before["busy_time"]
        run.push(1)
        assert run.pull(timeout=PATIENCE).value == 1


def test_a_source_that_nobody_reads_waits_for_room():
    with df.graph(lambda: emit(range(1000))).start(queue_depth=2) as run:
        eventually(lambda: run.stats()["nodes"]["emit"]["room_wait_time"] > 0.03)
        assert run.stats()["nodes"]["emit"]["input_wait_time"] == 0
        assert run.explain().splitlines()[0].endswith("and nobody pulls it; emit waits for it")
