"""dflow-exec and the commands give the same results under every order, and no batch waits for input in vain."""

import runpy

import numpy as np
import pytest
from support.cli import dflowc_here, json_results
from support.commands import execute
from support.helpers import CPP, contents, write
from support.udfs import NEVER

import dflowc as df

Kit = df.cpp_udf(CPP / "kit.cpp", "Kit")
orders = pytest.mark.parametrize("order", ["stream", "none"])

PIPELINE = """
    import time
    import dflowc as df

    @df.pyflow(replicas=3)
    def items(n):
        for each in range(n % 7):
            time.sleep(0.001 * (n % 3))
            yield df.SKIP if each == 2 else each

    @df.pyflow(replicas=2)
    def add(n, item):
        return n + item

    @df.graph(order={order!r})
    def pipeline(n):
        return df.gather(add(n, items(n)))
"""


def exec_results(graph, count, folder):
    """The result files of dflow-exec for the inputs 0 to `count - 1`."""
    graph.save(folder / "bundle")
    (folder / "in").mkdir()
    for number in range(count):
        np.save(folder / f"in/{number}.npy", np.int64(number))
    result = execute(folder / "bundle/build/dflow-exec", "bundle", "-i", "in", "-o", "out", cwd=folder)
    assert result.returncode == 0, result
    return {name: data for name, data in contents(folder / "out").items() if name.endswith(".npy")}


@orders
def test_dflow_exec_reads_in_order_what_finishes_out_of_order(order, tmp_path):
    # Each transaction gives more items than a queue holds, so those that nobody reads yet hold their senders back.
    def wire(x):
        x = Kit.options(replicas=3)().Relay(x)
        for _ in range(6):
            x = Kit.options(replicas=2, queue_depth=2)().Twice(x)
        return x

    expected = exec_results(df.graph(wire), 40, tmp_path / "run")
    assert len(expected) == 40 * 64
    assert exec_results(df.graph(wire, order=order), 40, tmp_path / order) == expected


@pytest.mark.parametrize("size", [4, 300])
def test_no_batch_of_dflow_exec_waits_for_its_timeout(size, tmp_path):
    graph = df.graph(lambda x: Kit.options(batch=df.Batch(size, NEVER))().Relay(x))
    assert len(exec_results(graph, 310, tmp_path)) == 310


@pytest.mark.parametrize("size", [4, 100])
def test_no_batch_of_dflowc_run_waits_for_its_timeout(size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"import dflowc as df\n@df.pyflow(batch=df.Batch({size}, {NEVER}))\ndef same(x: list): return x"
    write(tmp_path / "batched.py", code)
    write(tmp_path / "in.jsonl", "".join(f"{number}\n" for number in range(70)))
    result = dflowc_here("run", "batched.py", "-i", "in.jsonl", "-o", "out")
    assert result.returncode == 0 and json_results("out") == list(range(70)), result


@orders
def test_the_commands_agree_with_the_order_of_the_run(order, tmp_path, monkeypatch):
    def succeed(*arguments):
        result = dflowc_here(*arguments)
        assert result.returncode == 0, result
        return result.stdout

    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.jsonl", "".join(f"{number}\n" for number in range(80)))
    file = write(tmp_path / f"under_{order}.py", PIPELINE.format(order=order))
    reference = write(tmp_path / f"beside_{order}.py", PIPELINE.format(order="run"))
    succeed("run", file, "-i", "in.jsonl", "-o", "out")
    assert json_results("out") == [[n + each for each in range(n % 7) if each != 2] for n in range(80)]
    with runpy.run_path(file)["pipeline"].start(dump="dump") as run:
        for number in range(80):
            run.push(number, stream_id=f"camera {number % 3}")
    for node in ("items", "add", "gather"):
        assert succeed("replay", "dump", "--node", node).endswith("\n80 equal\n")
    succeed("test", reference, "-i", "in.jsonl", "--golden", "golden", "--update")
    succeed("test", file, "-i", "in.jsonl", "--golden", "golden")
