"""dflow-exec's folder of results, and how it ends."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.cli import dflowc_here, entries, fails, indexed_files, on_a_small_disk
from support.commands import execute, started
from support.helpers import CPP, contents, write
from support.udfs import PATIENCE, eventually

OUT = Path("out")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = f"""
        import dflowc as df

        Closing = df.cpp_udf({str(CPP / "closing.cpp")!r}, "Closing")
        pair = df.graph(lambda x: {{"a": x, "b": Closing().Relay(x)}})
        counted = df.graph(lambda: Closing().Count())
    """
    folder = tmp_path_factory.mktemp("closing")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert dflowc_here("build", write(folder / "a-job.py", source), "-o", "bundle").returncode == 0
    return [folder / "bundle/build/dflow-exec", folder / "bundle"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for number in (1, 2, 3):
        np.save(f"in/{number}.npy", number)


def command(program, *flags):
    return [*program, "--graph", "pair", "-i", "in", "-o", OUT, *flags]


def run(program, *flags):
    return execute(*command(program, *flags), errors="replace")


def numbers_run(result):
    return sorted({int(line[:6]) for line in result.stdout.splitlines()})


def results():
    return {
        Path(source).stem: int(np.load(OUT / name)) for name, source in indexed_files(OUT) if ".b." in name
    }


def test_a_failed_transaction_has_a_line_and_no_file(program):
    Path("fail-2").touch()
    Path("in/3.npy").write_text("text")
    assert run(program).returncode == 1 and results() == {"1": 1}
    assert [
        (each["number"], each["outcome"], each.get("error", {}).get("code")) for each in entries(OUT)
    ] == [
        (1, "done", None),
        (2, "failed", "runtime.udf_failed"),
        (3, "failed", "io.parse"),
    ]


def test_earlier_results_are_refused_and_overwrite_removes_only_them(program):
    run(program)
    users = ["000002.checked.json", "000004.checked.json", "000009.bin", "202401.json", "notes.txt"]
    for name in (*users, "000004.bin"):
        (OUT / name).touch()
    before = contents(OUT)
    Path("in/1.npy").unlink()
    fails(run(program), "misconfig.option", "--overwrite")
    fails(run(program, "--overwrite", "--resume"), status=2)
    assert contents(OUT) == before
    assert run(program, "--overwrite").returncode == 0
    for name in users:
        (OUT / name).unlink()
    assert results() == {"2": 2, "3": 3}
    write(OUT / "index.jsonl", json.dumps({"mine": 1}))
    fails(run(program, "--overwrite"), "is not an index")


def test_resume_runs_what_is_new_changed_damaged_or_torn(program):
    odd = os.fsdecode(b'caf\xe9 "\\\n\xc3\xa9\xed\xa0\x80')
    for name, value in {"4": 4, odd: 5, "z": 6}.items():
        np.save(f"in/{name}.npy", value)
    run(program)
    Path("in/1.npy").unlink()
    np.save("in/0.npy", 0)
    np.save("in/2.npy", 20)
    os.truncate(OUT / "000003.b.npy", 10)
    os.truncate(OUT / "index.jsonl", (OUT / "index.jsonl").stat().st_size - 9)
    assert numbers_run(run(program, "--resume")) == [2, 3, 6, 7]
    assert results() == {"0": 0, "1": 1, "2": 20, "3": 3, "4": 4, odd: 5, "z": 6}
    again = run(program, "--resume")
    assert (again.returncode, again.stdout) == (0, "")
    fails(execute(*program, "--graph", "counted", "-o", OUT, "--resume"), "Closing is a source")


def test_a_second_run_is_refused_and_resume_goes_on_after_a_kill(program):
    Path("hold-2").touch()
    with started(command(program), stdout=subprocess.DEVNULL):
        eventually((OUT / ".dflowc-draft-000002.a.npy").exists)
        fails(run(program, "--overwrite"), "another run is writing")
    assert sorted(path.name for path in OUT.glob("0*")) == ["000001.a.npy", "000001.b.npy"]
    Path("hold-2").unlink()
    assert numbers_run(run(program, "--resume")) == [2, 3] and results() == {"1": 1, "2": 2, "3": 3}


def test_a_full_disk_leaves_no_part_of_a_result(program):
    np.save("in/2.npy", np.zeros(12_500, np.int64))
    assert "resource.memory: cannot write out/000002" in on_a_small_disk(OUT, *command(program)).stderr
    assert results() == {"1": 1, "3": 3}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_closes_the_nodes_and_then_has_its_usual_effect(program, number):
    counting = [*program, "--graph", "counted", "-o", OUT]
    with started(counting, stdout=subprocess.DEVNULL) as process:
        assert process.stderr.readline() == "running\n"
        process.send_signal(number)
        assert (process.wait(PATIENCE), process.stderr.read()) == (-number, "closed\n")
    assert results() == {}


def test_a_source_that_dies_gives_status_1(program):
    Path("die").touch()
    fails(execute(*program, "--graph", "counted", "-o", OUT), "Closing failed", "closed")
    assert results() == {}
