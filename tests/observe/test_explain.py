"""`run.explain()`: what a stalled run waits for, and which node is the bottleneck."""

import logging
import os
import re
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import execute
from support.helpers import ROOT, raises
from support.udfs import PATIENCE, Gate, eventually, fail_on_bad, pair, relay, same, through, zipped

import dflowc as df
from dflowc._observe.bottleneck import find_bottleneck
from dflowc._run import limits
from dflowc._run.run import explainer_of


def without_figures(text):
    return [
        " ".join(re.sub(r"\d+(\.\d+)?( [mu]?s\b| (Ki)?B\b)?", "N", line).split())
        for line in text.splitlines()
    ]


def story(run):
    """The opening lines of `explain()`, without their figures and hints. "stuck" reads as "waiting"."""
    lines = without_figures(run.explain().partition("\n\n")[0].replace("stuck:", "waiting:"))
    return [line for line in lines if not line.startswith("hint:")]


@pytest.mark.any_placement
def test_a_stuck_call_is_named_with_its_line_and_all_that_waits_for_it():
    gate = Gate()

    def hold(x):
        return gate(x)

    with df.graph(lambda x: pair(relay(x), through(hold)(x))).start(queue_depth=1) as run:
        for number in range(20):
            run.submit(number, trans_id=70 + number)
        eventually(lambda: run.explain().startswith("stuck:"))
        first, place, *rest = run.explain().splitlines()
        assert re.match(
            r"stuck: hold has been running for \d+\.\d s on transaction 70; pair.* wait for it", first
        )
        assert re.search(r"at udfs\.py:\d+", place)
        assert "pair has waited N for its input from hold in transaction N" in without_figures(
            "\n".join(rest)
        )
        assert any(line.startswith("  the caller has waited") for line in rest)
        gate.open()


@pytest.mark.any_placement
def test_a_starved_join_is_followed_up_to_the_input_that_it_lacks():
    with df.graph(lambda left, right: pair(left, relay(right))).start() as run:
        run.push(1, input="left", trans_id=7)
        assert story(run) == [
            "waiting: the input right has been awaited for N; relay and pair wait for it",
            "relay has waited N for its input from right",
            "pair has waited N for its input from relay in transaction N",
        ]
        assert "in transaction 7" in run.explain()


@pytest.mark.any_placement
def test_backpressure_is_followed_down_to_the_output_that_nobody_pulls():
    with df.graph(lambda x: {"boxes": relay(relay(x))}).start(queue_depth=1) as run:
        expected = [
            "waiting: output 'boxes' has been full for N, and nobody pulls it; relay_N and relay wait for it",
            "relay_N has waited N for room in output 'boxes'",
            "relay has waited N for room in relay_N",
        ]
        eventually(lambda: not run.try_push(0) and story(run) == expected)


@pytest.mark.any_placement
def test_a_queue_function_that_reads_only_one_of_two_branches_is_no_deadlock():
    @df.pyflow
    def lopsided(first: df.Queue, second: df.Queue):
        for _ in first:
            pass
        yield from second

    @df.pyflow(outputs=2)
    def fork(x):
        return x, x

    run = df.graph(lambda x: lopsided(*fork(x))).start(queue_depth=1)
    for _ in range(500):
        run.push(0, timeout=PATIENCE)
        assert "deadlock" not in run.explain()
    run.close()


@pytest.mark.any_placement
def test_a_batch_that_is_not_full_says_so():
    run = through(same, batch=df.Batch(4, timeout=PATIENCE)).start()
    run.submit(np.zeros(1))
    eventually(lambda: story(run) == ["waiting: same has waited N for its batch to fill"])
    run.close()


@pytest.mark.any_placement
def test_timeouts_and_failures_carry_the_explanation():
    gate = Gate()
    with through(fail_on_bad, gate).start() as run:
        with raises("runtime.udf_failed") as failed:
            run("bad")
        assert re.search(r"^fail_on_bad +1 +1 ", failed.value.report["explain"], re.MULTILINE)
        run.submit("good")
        gate.await_entry()
        with raises("runtime.timeout", "gate is still running", "fail_on_bad -> gate") as late:
            run("late", timeout=0.01)
        assert late.value.report["explain"].splitlines()[0] in str(late.value)
        gate.open()


@pytest.mark.any_placement
def test_a_stall_is_logged_once_for_each_cause_and_an_idle_run_is_none(monkeypatch, caplog):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)

    def stalls():
        return [each.message.splitlines()[1] for each in caplog.records if "has stalled" in each.message]

    gate = Gate()
    with caplog.at_level(logging.WARNING, "dflowc"), through(gate).start(queue_depth=1) as run:
        time.sleep(0.3)
        assert not stalls()
        run.push(0)
        eventually(stalls)
        # A new wait behind the same cause, which lasts as long.
        with raises("runtime.timeout"):
            while True:
                run.push(0, timeout=0.3)
        assert len(stalls()) == 1 and "gate has been running" in stalls()[0]
        gate.open()
        eventually(lambda: not run.try_push(0) and any("output 0 has been full" in each for each in stalls()))
        assert len(stalls()) == 2


@pytest.mark.any_placement
def test_the_bottleneck_is_the_node_that_sleeps():
    def nap(x):
        time.sleep(0.02)
        return x

    with through(same, nap).start() as run:
        assert run.explain().startswith("idle: no node has been called")
        list(run.map(range(25)))
    assert story(run)[:2] == [
        "bottleneck: nap is busy N% of the time, at N a call; it mostly waits, and does not compute",
        "try replicas=N, so that its waits overlap",
    ]


@pytest.mark.any_placement
def test_a_node_that_sleeps_in_some_calls_is_not_taken_to_compute():
    def miss(x):
        time.sleep(0.03 * (x % 4 == 3))

    with through(miss).start() as run:
        list(run.map(range(24)))
    assert "it mostly waits" in run.explain()


@pytest.mark.any_placement
def test_a_source_that_waits_is_not_blamed_for_a_node_that_cannot_keep_up():
    @df.pyflow
    def camera():
        while True:
            time.sleep(0.002)
            yield 0.05

    with df.graph(lambda: through(time.sleep)(camera())).start(overflow="latest") as run:
        for _ in range(12):
            run.pull(timeout=PATIENCE)
        lines = story(run)
    assert (
        lines[0].startswith("bottleneck: sleep is busy") and lines[-1] == "N of N transactions were dropped"
    )


def test_after_a_replacement_the_old_code_is_not_blamed():
    def second(x):
        time.sleep(0.01)

    def first(x):
        time.sleep(0.04)

    with df.graph(lambda x: df.pyflow(second, outputs=1)(df.pyflow(first)(x))).start() as run:
        list(run.map(range(10)))
        run.replace("first", same)
        list(run.map(range(10)))
    assert run.explain().startswith("bottleneck: second") and run.stats()["nodes"]["first"]["busy_time"] > 0.4


@pytest.mark.any_placement
def test_a_queue_function_that_lacks_one_input_names_it():
    with df.graph(lambda a, b: zipped(a, b)).start() as run:
        run.push(1, input="a")
        eventually(
            lambda: story(run)[0] == "waiting: the input b has been awaited for N; zipped waits for it"
        )


def test_a_call_that_kills_its_executor_has_its_time_and_the_blame():
    def die(x):
        time.sleep(0.1)
        os._exit(3)

    with raises("runtime.executor_died") as died, through(same, die, placement="process").start() as run:
        run(1)
    assert died.value.report["explain"].startswith("failed: die ended the run")
    assert run.stats()["nodes"]["die"]["max_call_time"] > 0.08


@pytest.mark.parametrize("is_fed_alone", [False, True])
def test_a_join_that_keeps_giving_up_is_not_waiting_for_long(is_fed_alone):
    gate, join = Gate(), pair.options(align=df.Align(timeout=0.02))
    with df.graph(lambda a, b: join(a, through(gate)(b))).start(queue_depth=1000) as run:
        for _ in range(60):
            run.push(0, input="a") if is_fed_alone else run.push(0, 0)
            time.sleep(0.005)
        dropped = run.stats()["nodes"]["pair"]["dropped"]
        start = time.monotonic()
        run.push(0, input="a") if is_fed_alone else run.push(0, 0)
        eventually(lambda: run.stats()["nodes"]["pair"]["dropped"] > dropped)
        age = explainer_of(run).snapshot().calls[1].activity_age
        assert age <= time.monotonic() - start + 0.1
        gate.open()


def verdict(
    graph,
    busy,
    *,
    cores=8,
    quota=None,
    cpu_share=1.0,
    starved=0.0,
    call_time=0.01,
    full_output=0.0,
    **run_figures,
):
    """The advice for a run of 10 s with these figures, since measured ones would depend on the machine."""
    with graph.start() as run:
        run(np.zeros(2, np.float32))
    snapshot = explainer_of(run).snapshot()
    snapshot.cores, snapshot.cpu_quota, snapshot.active_span = cores, quota, 10.0
    snapshot.working_time = run_figures.get("active_time", 10.0)
    snapshot.run = SimpleNamespace(
        **{"most_in_flight": 16, "unadmitted_for": -1, "dropped": 0, **run_figures}
    )
    snapshot.busy_shares = np.divide(busy, snapshot.working_time) / [
        each.replicas for each in snapshot.layout.nodes
    ]
    snapshot.full_shares[-1] = full_output / snapshot.working_time
    for node in snapshot.nodes:
        node.cpu_share, node.sleep_share, node.mean_call_time = cpu_share, 1 - cpu_share - starved, call_time
    return "\n".join(find_bottleneck(snapshot))


@pytest.mark.parametrize(
    ("options", "busy", "figures", "expected", "absent"),
    [
        (
            {},
            (0.1, 9.9),
            {},
            ["relay_2 is busy 99%", "native=True", 'replicas=8, placement="process"'],
            "batch",
        ),
        ({"placement": "process"}, (3, 9.9), {}, ["try replicas=3, to use more cores"], "placement"),
        ({"placement": "process"}, (9, 9.9), {"cores": 2}, ["no core is left", "native=True"], "replicas="),
        ({}, (2.5, 9.9), {"cpu_share": 0.01}, ["try replicas=4, so that", "df.Batch"], "process"),
        ({}, (9, 9.9), {"cpu_share": 0.52}, ["the GIL, at which relay_2 and relay", '"process"'], "replicas"),
        (
            {"replicas": 2},
            (0.1, 19),
            {"cpu_share": 0.52},
            ["the threads of relay_2 take turns"],
            "replicas=",
        ),
        (
            {},
            (0.1, 9.9),
            {"cpu_share": 0.2, "starved": 0.8},
            ["computes, and it is starved", "80%"],
            "replicas",
        ),
        ({}, (0.1, 9.9), {"cpu_share": 0.5, "starved": 0.5}, ["starved of a core"], "replicas"),
        ({}, (9, 9.9), {"cpu_share": 0.1, "starved": 0.4}, ["starved of a core"], "replicas"),
        ({}, (0.1, 9.9), {"cpu_share": 0.25, "cores": 1, "quota": 0.25}, ["quota of 0.25 CPU"], "replicas"),
        (
            {"replicas": 4},
            (0.1, 39),
            {"cpu_share": 0.25, "cores": 1},
            ["it computes, and no core"],
            "replicas",
        ),
        ({}, (2.5, 9.9), {"cpu_share": 0.01, "starved": 0.4}, ["mostly waits", "replicas=4"], "starved"),
        ({}, (4, 6), {"most_in_flight": 1}, ["relay_2 is busy 60%", "run.map()"], "replicas"),
        ({}, (1, 1.1), {"call_time": 3e-7}, ["passing messages on", "df.Batch"], "replicas"),
        (
            {},
            (0.1, 1.9),
            {"active_time": 2.0},
            ["the caller, who leaves the run idle 80%", "relay_2"],
            "replicas",
        ),
        ({}, (0.1, 1.9), {"active_time": 2.0, "unadmitted_for": 0}, ["relay_2 is busy 95%"], "caller"),
        ({"replicas": 16}, (1, 20), {"cpu_share": 0.01}, ["no one node", "more transactions"], "replicas="),
        ({"replicas": 4, "balance": "stream"}, (1, 10), {"cpu_share": 0.01}, ["more streams"], "replicas="),
        (
            {"batch": df.Batch(8, 0.05)},
            (0, 1e-4),
            {"active_time": 0.06, "unadmitted_for": 0},
            ["1.0 of 8"],
            "busy",
        ),
        ({}, (1, 2), {"full_output": 8.0}, ["the reader of output 0, which is full 80%"], "replicas"),
    ],
)
def test_the_advice_follows_from_where_the_time_goes(options, busy, figures, expected, absent):
    text = verdict(df.graph(lambda x: relay.options(**options)(relay(x))), busy, **figures)
    assert all(fragment in text for fragment in expected) and absent not in text, text


@pytest.mark.parametrize("example", ["slow_lookup.py", "stuck_lock.py"])
def test_the_docs_show_what_the_examples_print(example):
    page = (ROOT / "docs" / "debugging.md").read_text(encoding="utf-8")
    shown = page.partition(f"$ python examples/{example}\n")[2].partition("```")[0]
    done = execute(sys.executable, ROOT / "examples" / example)
    assert (done.returncode, done.stderr) == (0, "")
    assert without_figures(done.stdout) == without_figures(shown)
    assert re.findall(r"\w+\.py:\d+", done.stdout) == re.findall(r"\w+\.py:\d+", shown)
