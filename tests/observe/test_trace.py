"""`trace=`: the trace file that Perfetto opens."""

import collections
import itertools
import json
import os
import time

import numpy as np
import pytest
from support.commands import run_script, script_command, started
from support.helpers import raises
from support.udfs import count_up, echo, emit, eventually, pair, relay, same, through

import dflowc as df


def read(path):
    """The slices in the order of time, and the name of each track."""
    events = json.loads(path.read_text(encoding="utf-8"))
    tracks = {
        (each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"
    }
    return sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"]), tracks


def flows(slices):
    found = collections.defaultdict(list)
    for each in slices:
        if "bind_id" in each:
            found[each["bind_id"]].append(each)
    # Perfetto drops a step of a flow that has not begun.
    assert all([each.get("flow_in", False) for each in flow[:2]] != [True, True] for flow in found.values())
    return list(found.values())


def test_a_transaction_is_followed_across_nodes_and_processes(tmp_path):
    def nap(x):
        time.sleep(0.002)
        return x

    graph = df.graph(lambda x: through(same)(through(nap, placement="process", replicas=2)(relay(x))))
    with graph.start(trace=tmp_path / "new folder" / "trace.json") as run:
        for future in [run.submit(number, trans_id=5) for number in range(20)]:
            future.result()
        pids = run.stats()["nodes"]["nap"]["pids"]
    slices, tracks = read(tmp_path / "new folder" / "trace.json")
    assert [[each["name"] for each in flow] for flow in flows(slices)] == [
        ["admitted", "relay", "nap", "same"]
    ] * 20
    assert {each["args"]["trans_id"] for each in slices} == {5}
    naps = [each for each in slices if each["name"] == "nap"]
    assert {each["pid"] for each in naps} == set(pids) and all(each["dur"] >= 2000 for each in naps)
    assert {each["pid"] for each in slices if each["name"] != "nap"} == {os.getpid()}
    for track in tracks:
        own = [each for each in slices if (each["pid"], each["tid"]) == track]
        assert own and all(a["ts"] + a["dur"] <= b["ts"] + 0.001 for a, b in itertools.pairwise(own))
    assert set(tracks) == {(each["pid"], each["tid"]) for each in slices}


@pytest.mark.any_placement
def test_items_and_the_members_of_a_batch_keep_their_transaction(tmp_path):
    graph = df.graph(lambda n: through(same, batch=df.Batch(4, timeout=0.01))(count_up(n)))
    with graph.start(trace=tmp_path / "t.json") as run:
        list(run.map(np.int64([3, 2])))
    slices, _ = read(tmp_path / "t.json")
    members = [
        [each["args"]["data_label"] for each in flow if each["name"] == "member"] for flow in flows(slices)
    ]
    assert members == [[0, 1, 2], [0, 1]]
    assert sum(each["args"]["batch"] for each in slices if each["name"] == "same") == 5


@pytest.mark.any_placement
def test_sources_cross_domain_joins_and_queue_functions_are_traced(tmp_path):
    with df.graph(lambda: echo(pair(emit("ab"), emit("cd")))).start(trace=tmp_path / "t.json") as run:
        assert len(list(run)) == 2
    slices, tracks = read(tmp_path / "t.json")
    assert [[each["name"] for each in flow][:3] for flow in flows(slices)].count(
        ["admitted", "pair", "echo"]
    ) == 2
    assert {"emit", "emit_2", "echo", "admissions"} <= set(tracks.values())


def test_names_stay_text_and_the_environment_gives_the_default(tmp_path, monkeypatch):
    name = 'größe "}] \\n' + "x" * 300_000
    monkeypatch.setenv("DFLOWC_TRACE", str(tmp_path / "t.json"))
    df.graph(lambda x: relay.options(name=name)(x)).run(1)
    assert [each["name"] for each in read(tmp_path / "t.json")[0]] == ["admitted", name]
    with raises("misconfig.option", "trace must be a path"):
        through(same).start(trace=True)


def test_two_runs_at_once_do_not_share_a_file(tmp_path, caplog):
    with (
        through(same).start(trace=tmp_path / "t.json") as one,
        through(str).start(trace=tmp_path / "t.json") as two,
    ):
        one(1), two(2)
    assert [read(tmp_path / name)[0][-1]["name"] for name in ("t.json", "t-2.json")] == ["same", "str"]
    assert "t-2.json" in caplog.text


@pytest.mark.parametrize("path", ["file/below.json", "."])
def test_a_path_that_cannot_be_written_is_reported_and_the_run_goes_on(tmp_path, caplog, path):
    (tmp_path / "file").touch()
    with through(same).start(trace=tmp_path / path) as run:
        assert list(run.map(range(100))) == list(range(100))
    assert "cannot write the trace" in caplog.text


def test_a_full_disk_ends_the_trace_whole_and_not_the_run(tmp_path):
    done = run_script(
        f"""
        import os, resource, time
        from support.udfs import eventually, same, through
        path = {str(tmp_path / "t.json")!r}
        with through(same).start(trace=path) as run:
            run(0)
            eventually(lambda: os.path.getsize(path) > 400)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
            assert list(run.map(range(20_000))) == list(range(20_000))
        """
    )
    assert done.returncode == 0 and done.stderr.count("cannot write the trace") == 1
    assert len(read(tmp_path / "t.json")[0]) >= 2


def test_a_killed_run_leaves_a_trace_that_opens(tmp_path):
    path = tmp_path / "t.json"
    script = f"""
        import time
        from support.udfs import same, through
        run = through(same).start(trace={str(path)!r})
        run(0)
        time.sleep(100)
        """
    with started(script_command(script)):
        eventually(
            lambda: path.exists() and path.read_text().endswith("}}\n]\n") and "same" in path.read_text()
        )
    assert [each["name"] for each in read(path)[0]] == ["admitted", "same"]
