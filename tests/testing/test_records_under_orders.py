"""Dumps, goldens, traces and `dflowc run` where transactions pass each other, and where an item is skipped."""

import json

import pytest
from support.cli import dflowc_here, json_results
from support.helpers import raises, unpack, write
from support.udfs import Gate, count_up, pair, relay, through

import dflowc as df
from dflowc._testing.dumps import find_dump
from dflowc._testing.replaying import Replay, recorded_calls

orders = pytest.mark.parametrize("order", ["stream", "none"])


def replay_of(folder, graph, node):
    dump = find_dump(folder, node)
    return Replay(dump, graph, recorded_calls(dump, node), 0, 0)


def outcomes(folder, graph, node):
    return [each.outcome for each in replay_of(folder, graph, node).verdicts(lambda _: True)]


def overtaking(gate):
    @df.graph
    def graph(n):
        held = through(lambda x: gate(x) if x == 3 else x, replicas=2)(n)
        return df.gather(pair(n, count_up(held)))

    return graph


def overtake(run, gate):
    """The first transaction finishes last. All have one trans_id, so only their own order tells them apart."""
    first = run.submit(3, stream_id="slow", trans_id=1)
    gate.await_entry()
    for n in (1, 2):
        assert run(n, stream_id=n, trans_id=1) == [(n, each) for each in range(n)]
    gate.open()
    assert len(first.result()) == 3


@orders
def test_a_dump_replays_transactions_that_passed_each_other(order, tmp_path):
    gate = Gate()
    graph = overtaking(gate)
    with graph.start(order=order, dump=tmp_path) as run:
        overtake(run, gate)
    for node in ("lambda", "count_up", "pair", "gather"):
        assert outcomes(tmp_path, graph, node) == ["equal"] * 3


@orders
def test_a_trace_has_every_call_of_transactions_that_passed_each_other(order, tmp_path):
    gate = Gate()
    with overtaking(gate).start(order=order, trace=tmp_path / "trace.json") as run:
        overtake(run, gate)
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert sum(each["ph"] == "X" and each["name"] == "pair" for each in events) == 6


def test_a_replayed_node_sees_the_name_of_its_stream(tmp_path):
    graph = through(lambda _: df.context().stream_id)
    with graph.start(dump=tmp_path) as run:
        assert [run(0, stream_id=name) for name in ("größe", "", 4)] == ["größe", "", 4]
    assert outcomes(tmp_path, graph, "lambda") == ["equal"] * 3


def test_an_object_with_concurrency_replays(tmp_path):
    @df.pyflow(concurrency=2)
    class Table:
        def put(self, x):
            return x

        def get(self, x):
            return -x

    graph = df.graph(lambda x: (table := Table()).get(relay(table.put(x))))
    with graph.start(dump=tmp_path) as run:
        assert list(run.map(range(3))) == [0, -1, -2]
    assert outcomes(tmp_path, graph, "Table") == ["equal"] * 6


def test_skipped_items_replay_with_their_labels(tmp_path):
    @df.pyflow
    def odd(n):
        yield from (each if each % 2 else df.SKIP for each in range(n))

    graph = df.graph(lambda n: through(lambda _: df.context().data_label)(odd(n)))
    with graph.start(dump=tmp_path) as run:
        assert run(5) == [1, 3]
    assert outcomes(tmp_path, graph, "odd") == outcomes(tmp_path, graph, "lambda") == ["equal"]


def test_a_join_of_items_with_their_own_items_is_refused(tmp_path):
    graph = df.graph(lambda n: pair(line := count_up(n), count_up(line)))
    with graph.start(dump=tmp_path) as run:
        assert run(3) == [(1, 0), (2, 0), (2, 1)]
    assert outcomes(tmp_path, graph, "count_up_2") == ["equal"]
    with raises("misconfig.graph_shape", "pair cannot be replayed", "which item each came from"):
        outcomes(tmp_path, graph, "pair")


def test_records_from_before_a_skip_used_up_a_label_still_compare(tmp_path, monkeypatch):
    """The fixture has goldens of format 1 and a dump of format 2, and must never be made again."""
    monkeypatch.chdir(unpack("skips-1", tmp_path))
    assert dflowc_here("test", "pipeline.py", "--golden", "golden").returncode == 0
    for node in ("odd", "double", "gather"):
        result = dflowc_here("replay", "dump", "--node", node, "--code", "pipeline.py")
        assert result.returncode == 0 and "2 equal" in result.stdout, result
    write(tmp_path / "edited.py", (tmp_path / "pipeline.py").read_text().replace("2 * x", "3 * x"))
    result = dflowc_here("test", "edited.py", "--golden", "golden")
    assert result.returncode == 1 and "double differs in transaction 1" in result.stdout


def test_the_command_takes_an_order_and_each_result_keeps_its_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        tmp_path / "passing.py",
        """
        import threading
        import dflowc as df

        passed = threading.Event()

        @df.pyflow(replicas=2)
        def hold(x):
            assert x != 0 or passed.wait(60)
            return x

        @df.pyflow
        def release(x):
            passed.set()
            return 10 * x

        @df.graph
        def pipeline(x):
            return release(hold(x))
        """,
    )
    write(tmp_path / "in.jsonl", "0\n1\n2\n")
    result = dflowc_here("run", "passing.py", "-i", "in.jsonl", "-o", "out", "--order", "none")
    assert result.returncode == 0 and json_results("out") == [0, 10, 20], result
    assert "order must be one of" in dflowc_here("run", "passing.py", "--order", "any").stderr


def test_a_dump_replays_an_object_for_each_stream(tmp_path):
    @df.pyflow(per="stream", replicas=2)
    class Total:
        total = 0

        def __call__(self, x):
            self.total += x
            return self.total

    graph = df.graph(lambda x: df.select(Total()(x), "door"))
    with graph.start(order="stream", dump=tmp_path) as run:
        for x, stream_id in enumerate(["door", 1, "door", "door", 1]):
            run(x + 1, stream_id=stream_id, flags=df.Flag.EOS if x == 2 else df.Flag(0))
    assert outcomes(tmp_path, graph, "Total") == ["equal"] * 5
    assert not list(replay_of(tmp_path, graph, "Total").caveats())
