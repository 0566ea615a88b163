"""The `dflowc` command: `build`, `check`, `run`, `doctor` and `clean`."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli import dflowc_here, fails, indexed_files, json_results
from support.commands import dflowc, succeed
from support.helpers import contents, write
from support.udfs import PATIENCE

import dflowc as df

PIPELINE = """
    import numpy as np
    import dflowc as df

    @df.pyflow
    def relay(x):
        if isinstance(x, str) and x == "bad":
            raise ValueError("[bold]no[/bold]")
        return x

    @df.pyflow
    def times(x, factor):
        return x * factor

    @df.graph
    def part(x, *, by):
        return times(x, by)

    @df.graph
    def whole(x, *, factor=2):
        return part(relay(x), by=factor)

    if __name__ == "__main__":
        raise SystemExit("not when imported")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "my_udf.py", PIPELINE)


def test_build_writes_a_bundle_and_check_finds_it_stale(project, tmp_path):
    built = dflowc("build", "my_udf.py", "--set", "factor=5")
    assert built.stdout == "built 2 UDFs and 1 graph in generated/my_udf\n"
    assert df.load("generated/my_udf").run(3) == 15
    assert dflowc_here("build", "my_udf.py", "--check").returncode == 0

    before = (tmp_path / "generated/my_udf/relay/relay.cpp").read_bytes()
    project.write_text(project.read_text().replace("def relay(x):", "def relay(x, extra=1):"))
    stale = dflowc_here("build", "my_udf.py", "--check")
    fails(stale, "stale")
    assert "+  ok = ok && frame.Take(1);  // extra" in stale.stdout
    assert (tmp_path / "generated/my_udf/relay/relay.cpp").read_bytes() == before


def test_emit_only_needs_no_compiler(tmp_path):
    assert dflowc("build", "my_udf.py", "--emit-only", "-o", "out", env={"CXX": "absent"}).returncode == 0
    assert contents(tmp_path / "out/relay").keys() == {"relay.cpp", "CMakeLists.txt", "config.json"}
    fails(dflowc_here("run", "out"), "io.file_not_found", "not built")
    fails(dflowc("build", "my_udf.py", "-o", "other", env={"CXX": "absent"}), "build.toolchain")
    assert not (tmp_path / "other").exists()


def test_a_file_with_one_udf_loads_as_that_udf(tmp_path):
    (tmp_path / "json.py").write_bytes(
        "\ufeffimport dflowc as df\r\n@df.pyflow\r\ndef relay(x): return x\r\n".encode()
    )
    succeed(sys.executable, "-P", "-m", "dflowc", "build", "json.py")
    assert df.load("generated/json").run(1) == 1


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("x = 1\ndef broken(:\n", ["build.compile", "bad.py:2", "SyntaxError"]),
        ("\nimport absent_module\n", ["build.compile", "bad.py:2", "ModuleNotFoundError"]),
        ("import dflowc as df\ndf.pyflow(abs, colour=1)\n", ["misconfig.option", "bad.py:2"]),
        ("x = 1\n", ["defines no UDF"]),
        (None, ["io.file_not_found", "bad.py"]),
    ],
)
def test_a_bad_file_gets_a_coded_error_and_no_bundle(tmp_path, text, fragments):
    if text is not None:
        (tmp_path / "bad.py").write_text(text)
    fails(dflowc_here("build", "bad.py"), *fragments)
    assert not (tmp_path / "generated").exists()


def test_check_lists_every_issue(project):
    assert dflowc("check", "my_udf.py").stdout == "my_udf.py: no issues\n"
    project.write_text(
        project.read_text().replace("part(relay(x), by=factor)", "print('noise') or relay(), times(x)")
    )
    result = dflowc("check", "my_udf.py", "--json", "--set", "by=1")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert [issue["node"] for issue in report["issues"]] == ["relay", "times"]


def test_run_feeds_every_kind_of_file_in_order_and_writes_the_results(tmp_path):
    folder = tmp_path / "my inputs"
    write(folder / "README.txt", "skipped")
    np.save(folder / "2.npy", np.arange(3))
    np.savez(folder / "10.npz", any_name=np.ones(1))
    Image.new("L", (2, 1), 10).save(folder / "11.PNG")
    (tmp_path / "lines.jsonl").write_bytes('\ufeff"é"\r\n\r\n[1]'.encode())

    result = dflowc("run", "my_udf.py", "-i", folder, "lines.jsonl", "-o", "out", "--set", "factor=3")
    assert result.returncode == 0 and "skipping 1 other file" in result.stderr
    assert "2.npy: int64[3] [0, 3, 6]" in result.stdout and "5 transactions" in result.stdout
    table = result.stdout.split("\n\n")[1].splitlines()[1:]
    assert [line.split()[:3] for line in table] == [["relay", "5", "0"], ["times", "5", "0"]]
    arrays = [np.load(tmp_path / f"out/00000{number}.npy").tolist() for number in (1, 2, 3)]
    assert arrays == [[0, 3, 6], [3], [[[30] * 3] * 2]]
    assert json_results("out") == ["ééé", [1] * 3]


def test_bad_inputs_cost_the_others_nothing(tmp_path):
    write(tmp_path / "lines.jsonl", '"bad"\n{oops\n"good"\n')
    write(tmp_path / "text.npy", "text")
    write(tmp_path / "text.jpg", "text")
    result = dflowc("run", "my_udf.py", "-i", "text.npy", "-i", "text.jpg", "lines.jsonl", "-o", "out")
    fails(
        result, "text.npy: io.parse", "text.jpg: codec.failed", "[bold]no[/bold]", "lines.jsonl:2: io.parse"
    )
    assert [path.name for path in (tmp_path / "out").glob("0*")] == ["000005.json"]
    fails(dflowc_here("run", "my_udf.py", "-i", "absent.npy"), "io.file_not_found")


def test_a_graph_of_several_inputs_and_outputs(tmp_path):
    write(tmp_path / "pair.py", "import dflowc as df\nswap = df.graph(lambda a, b: {'../b': b, 'a': a})\n")
    np.savez(tmp_path / "pair.npz", b=np.array(2), a=np.array(1))
    assert dflowc("build", "pair.py").returncode == 0
    assert dflowc("run", "generated/pair", "-i", "pair.npz", "-o", "out").returncode == 0
    written = {path.name: np.load(path) for path in (tmp_path / "out").glob("0*")}
    assert written == {"000001.a.npy": 1, "000001.b.npy": 2}


@pytest.mark.parametrize(
    "arguments", [["build"], ["fly"], ["run", "my_udf.py"], ["check", "my_udf.py", "--set", "x"]]
)
def test_wrong_usage_exits_with_2(arguments):
    fails(dflowc_here(*arguments), status=2)


def test_progress_shows_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "DFLOWC_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "dflowc", "build", "my_udf.py"]
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.DEVNULL, env=environment) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as file, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += file.read(4096)
        assert process.wait(PATIENCE) == 0
    assert b"building relay, times" in shown


def test_doctor():
    assert "a Python and a C++ UDF build and run" in dflowc("doctor").stdout
    result = dflowc("doctor", env={"CXX": "absent"})
    assert result.returncode == 1 and "FAILED  compiler" in result.stdout


def test_clean_empties_the_cache_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DFLOWC_CACHE_DIR", str(tmp_path))
    dflowc("build", "my_udf.py")
    assert dflowc("clean").stdout.startswith("removed 2 builds")
    assert not list((tmp_path / "libraries").iterdir()) and df.load("generated/my_udf").run(1) == 2


def test_run_writes_each_sample_of_a_graph_that_does_not_answer(tmp_path):
    write(
        tmp_path / "pairs.py",
        """
        import dflowc as df

        @df.pyflow
        def pairs(queue: df.Queue):
            yield from map(list, zip(queue, queue))

        pipeline = df.graph(lambda x: pairs(x))
        """,
    )
    write(tmp_path / "lines.jsonl", '"é"\n2\noops\n3\n4\n')
    result = dflowc("run", "pairs.py", "-i", "lines.jsonl", "-o", "out", env={"PYTHONIOENCODING": "ascii"})
    fails(result, "lines.jsonl:3: io.parse")
    assert json_results("out") == [["é", 2], [3, 4]] and len(indexed_files(Path("out"))) == 2


def test_any_numpy_scalar_is_written_as_json(tmp_path):
    source = """
        import numpy as np, dflowc as df

        @df.pyflow
        def describe(x):
            return {"count": np.int8(x), "when": np.datetime64(x, "ns")}
    """
    write(tmp_path / "in.jsonl", "3\n")
    result = dflowc("run", write(tmp_path / "f.py", source), "-i", "in.jsonl", "-o", "out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "out/000001.json").read_bytes()) == {"count": 3, "when": 3}


def test_run_shows_its_figures_live_on_a_terminal_and_plainly_in_a_pipe(tmp_path):
    gate = tmp_path / "gate"
    source = write(
        tmp_path / "held.py",
        f"""
        import pathlib, time
        import dflowc as df

        @df.pyflow(name="[bold]held[/]")
        def held(x):
            while not pathlib.Path({str(gate)!r}).exists():
                time.sleep(0.001)
            return x
        """,
    )
    arguments = ("run", source, "-i", write(tmp_path / "lines.jsonl", "1\n2\n3\n"))
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "dflowc", *arguments]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        try:
            while not re.search(rb"x -> \[bold\]held\[/\] +3 +2/16", shown):
                shown += os.read(ours, 4096)
        finally:
            gate.touch()
            with contextlib.suppress(OSError):
                while os.read(ours, 4096):
                    pass
            os.close(ours)
    assert process.returncode == 0
    piped = dflowc(*arguments)
    assert re.search(r"^\[bold\]held\[/\] +3 ", piped.stdout, re.MULTILINE) and "bottleneck: " in piped.stdout
    assert "\x1b" not in piped.stdout + piped.stderr
