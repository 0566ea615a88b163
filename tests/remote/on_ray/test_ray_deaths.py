"""Losing an actor, or a whole host."""

import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.cluster import host_name, living_actors
from support.commands import script_command
from support.helpers import codes, pid_of, raises
from support.udfs import PATIENCE, Gate, Journal, apply, eventually, same, through

import dflowc as df

pytestmark = pytest.mark.ray


def noting(journal, fatal=None):
    def note(x):
        journal.append(number := int(np.ravel(x)[0]))
        if number == fatal:
            os.abort()
        return x

    return note


@pytest.mark.parametrize(("victim", "size"), [(0, 1), (1, 1), (2, 1), (1, 100_000)])
def test_a_crash_in_a_chain_fails_only_its_own_call_and_repeats_none(victim, size):
    journals = [Journal() for _ in range(3)]
    stages = [noting(journal, 150 if at == victim else None) for at, journal in enumerate(journals)]
    with through(*stages, placement="ray", restarts=1).start() as run:
        results = list(run.map([np.full(size, number) for number in range(400)], return_exceptions=True))
    error = results.pop(150)
    assert (error.code, error.report["signal"]) == ("runtime.executor_died", "SIGABRT")
    assert error.node == list(run.stats()["nodes"])[victim]
    assert "in note" in str(error)
    rest = [*range(150), *range(151, 400)]
    if size == 1:
        assert [each[0] for each in results] == rest
        assert journals == [list(range(400)) if at <= victim else rest for at in range(3)]
    else:
        # Large results that it had not handed over go with it.
        assert [each[0] for each in results[150:]] == rest[150:] and journals[victim] == list(range(400))
        assert all(
            np.all(each == number) or each.code == error.code
            for number, each in zip(rest, results, strict=True)
        )


def test_results_that_fill_message_batches_do_not_overrun_the_journal():
    def grow(number):
        if number == 900:
            os.abort()
        return np.full(8000, number)

    with through(grow, lambda x: int(x[0]), placement="ray", restarts=1).start() as run:
        results = codes(run.map(range(1200), return_exceptions=True))
    assert results == [*range(900), "runtime.executor_died", *range(901, 1200)]


def test_a_message_batch_that_is_lost_with_its_sender_is_not_overtaken_by_the_next():
    journal, sent = Journal(), Journal()

    def send(number):
        if number == 1:
            import ray

            remote = ray.actor.ActorMethod._remote

            def lose_the_first(method, *args, **kwargs):
                """As Ray does to a large one, if its sender dies before it is fetched."""
                if sent:
                    ray.get(remote(method, *args, **kwargs))
                sent.append(True)

            ray.actor.ActorMethod._remote = lose_the_first
        if 1 < number < 4:
            eventually(lambda: len(list(sent)) >= number - 1)
        if number == 3:
            os.abort()
        return number

    with through(send, noting(journal), placement="ray", restarts=1).start() as run:
        run(0)
        assert codes(run.map(range(1, 5), return_exceptions=True)) == [1, 2, "runtime.executor_died", 4]
    assert journal == [0, 1, 2, 4]


def test_a_journal_is_not_read_until_its_executor_has_died():
    from dflowc._remote.ray.journal import recover

    script = """
        from dflowc._remote.ray.journal import Journal
        print((journal := Journal()).path, flush=True)
        sys.stdin.read()
        journal.memory[:12] = (4).to_bytes(8, "little") + b"late"
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor() as pool, subprocess.Popen(script_command(script), **pipes) as executor:
        recovered = pool.submit(recover, path := executor.stdout.readline().strip(), 0)
        eventually(lambda: not Path(path).exists())
    assert recovered.result() == (b"late", "")


def test_a_crash_is_noticed_though_a_forked_child_lives_on():
    gate = Gate()

    def crash(_):
        if os.fork() == 0:
            try:
                gate(0)
            finally:
                os._exit(0)
        os.abort()

    with through(crash, placement="ray").start() as run:
        try:
            with raises("runtime.executor_died", "SIGABRT"):
                run(0, timeout=PATIENCE / 2)
        finally:
            gate._opened.append(True)


def test_without_restarts_a_death_ends_the_run():
    with through(same, placement="ray").start() as run:
        os.kill(pid_of(run, "same"), signal.SIGKILL)
        with raises("runtime.executor_died", "same", "its Ray actor", "died"):
            run(1)
    assert living_actors() == []


def test_a_crash_in_a_constructor_fails_the_start():
    @df.pyflow(placement="ray")
    class Crash:
        def __init__(self):
            signal.raise_signal(signal.SIGSEGV)

        def __call__(self, x):
            return x

    with raises("runtime.executor_died", "Crash", "SIGSEGV", "in __init__"):
        df.graph(lambda x: Crash()(x)).start()


def test_a_generator_and_a_batch_fail_whole_and_the_run_goes_on():
    def items(number):
        yield number
        if number == 1:
            os.abort()

    def batch(numbers: list):
        if 3 in numbers:
            os.abort()
        return numbers

    there = {"placement": "ray", "restarts": 1}
    graph = df.graph(lambda x: df.pyflow(batch, batch=df.Batch(1), **there)(df.pyflow(items, **there)(x)))
    with graph.start() as run:
        died = "runtime.executor_died"
        assert codes(run.map(range(5), return_exceptions=True)) == [[0], died, [2], died, [4]]


@pytest.mark.parametrize("seed", range(int(os.environ.get("DFLOWC_TEST_RAY_KILLS", "2"))))
def test_whichever_actors_are_killed_each_transaction_has_one_outcome_and_no_call_is_made_twice(seed):
    rng, journals = random.Random(seed), [Journal() for _ in range(4)]
    size, replicas = rng.choice([1, 1, 20_000]), seed % 2 + 1
    groups = rng.choice(["abcd", "abab", "aabc"]) if replicas == 1 else "aabb"

    @df.graph
    def graph(x):
        for journal, group in zip(journals, groups, strict=True):
            x = apply.options(placement="ray", restarts=9, group=group, replicas=replicas)(x, noting(journal))
        return x

    def kill():
        for _ in range(3):
            before = run.stats()["finished"] + rng.randrange(100, 500)
            eventually(lambda before=before: run.stats()["finished"] > before)
            victims = rng.sample(sorted(pids()), rng.choice([1, 1, 2]))
            for pid in victims:
                os.kill(pid, signal.SIGKILL)
            kills.append(len(victims))
            # A dead actor's pid is shown until its successor has one, and its node's state need not say that it is down.
            eventually(lambda victims=victims: pids().isdisjoint(victims))
            eventually(lambda: sum(restarts.values()) >= sum(kills) if (restarts := by_group()) else False)
            eventually(lambda: all(node["state"] != "InitFlowFunc" for node in run.stats()["nodes"].values()))

    def pids():
        return {pid for node in run.stats()["nodes"].values() for pid in node["pids"]}

    def by_group():
        return {
            group: node["restarts"] for group, node in zip(groups, run.stats()["nodes"].values(), strict=True)
        }

    def numbers():
        number = 0
        while killer.is_alive():
            yield np.full(size, number)
            number += 1

    kills = []
    with graph.start() as run:
        (killer := threading.Thread(target=kill)).start()
        results = [
            each if isinstance(each, Exception) else int(each[0])
            for each in run.map(numbers(), return_exceptions=True)
        ]
    assert len(kills) == 3
    assert all(each in (number, "runtime.executor_died") for number, each in enumerate(codes(results)))
    for seen in map(list, journals):
        assert len(seen) == len(set(seen)) and (replicas > 1 or seen == sorted(seen))


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_lost_host_fails_what_it_was_handed_and_its_nodes_go_on_elsewhere(cluster, size):
    gate, journal = Gate(), Journal()

    def on(resource):
        return apply.options(placement="ray", restarts=1, resources={resource: 0.1}, queue_depth=2)

    @df.graph
    def graph(x):
        x = on("worker")(
            on("head")(x, np.copy), lambda x: gate(0) if x[0] >= 20 and host_name() == "doomed" else x
        )
        return on("head")(on("worker")(x, noting(journal)), lambda x: int(x[0])), on("worker")(x, host_name)

    with cluster.host("doomed", "worker") as doomed, graph.start() as run, cluster.host("spare", "worker"):
        futures = [run.submit(np.full(size, number)) for number in range(60)]
        futures[19].result()
        gate.await_entry()
        cluster.kill(doomed)
        outcomes = codes(each.exception() or each.result() for each in futures)
        assert "was lost with its host" in str(futures[20].exception())
        run.close()
    lost = outcomes.count("runtime.executor_died")
    # The credit of a chain of two.
    assert 1 <= lost <= 4
    assert outcomes == [
        *((n, "doomed") for n in range(20)),
        *outcomes[20 : 20 + lost],
        *((n, "spare") for n in range(20 + lost, 60)),
    ]
    assert journal == [*range(20), *range(20 + lost, 60)]


def test_a_restart_for_which_no_host_is_left_ends_the_run(cluster, monkeypatch):
    monkeypatch.setenv("DFLOWC_RAY_TIMEOUT", "4")
    with (
        cluster.host("only") as only,
        through(same, placement="ray", restarts=5, resources={"only": 1}).start() as run,
    ):
        cluster.kill(only)
        with raises("runtime.executor_died", "could not be started again", "needs only=1"):
            run.wait()
        assert run.stats()["nodes"]["same"]["restarts"] == 1
