"""`dflowc run -o`: earlier results, the index, whole results, resuming and strict JSON."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import dflowc_here, entries, fails, indexed_files, on_a_small_disk, strict
from support.commands import started, succeed
from support.helpers import FIXTURES, contents, write

from dflowc._cli import inputs

PIPELINE = """
    import os, pathlib, time
    import numpy as np
    import dflowc as df

    @df.pyflow
    def apply(x, function):
        return function(x)

    def tenfold(x):
        with open("calls", "a") as calls:
            print(int(x), file=calls)
        while pathlib.Path(f"hold-{x}").exists():
            time.sleep(0.01)
        if pathlib.Path(f"fail-{x}").exists():
            raise ValueError("told to fail")
        return int(x) * 10

    @df.graph
    def main(x, *, unused=0):
        return apply(x, tenfold)

    @df.graph
    def two(x):
        return {"a": apply(x, str), "b": apply(x, lambda text: eval(text))}

    @df.graph
    def windows(x):
        return df.count_batch(apply(x, np.atleast_1d), 2)

    @df.pyflow
    def counter():
        yield from range(3)

    @df.graph
    def counted():
        return counter()

    @df.pyflow
    class Broken:
        def __init__(self):
            raise ValueError("no weights")

        def __call__(self, x):
            return x
"""
OUT = Path("out")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a-job.py", PIPELINE)


def lines(*values):
    Path("in.jsonl").write_text("".join(f"{json.dumps(value)}\n" for value in values))


def arguments(*flags, graph="main", given=("in.jsonl",), out=OUT):
    return ["run", "a-job.py", "--graph", graph, *(["-i", *given] if given else []), "-o", str(out), *flags]


def run(*flags, **options):
    Path("calls").write_text("")
    return dflowc_here(*arguments(*flags, **options))


def calls():
    return sorted(map(int, Path("calls").read_text().split()))


def results():
    return {source: strict((OUT / name).read_text()) for name, source in indexed_files(OUT)}


def by_line(*values):
    return {f"in.jsonl:{number}": value for number, value in enumerate(values, 1)}


def test_the_index_has_a_line_for_each_transaction():
    Path("in.jsonl").write_text("1\n\n2\n{oops\n")
    Path("fail-2").touch()
    assert run().returncode == 1
    assert [(each["number"], each["source"], each["outcome"], each["files"]) for each in entries(OUT)] == [
        (1, "in.jsonl:1", "done", {"000001.json": 3}),
        (2, "in.jsonl:3", "failed", {}),
        (3, "in.jsonl:4", "failed", {}),
    ]
    assert [each["error"]["code"] for each in entries(OUT)[1:]] == ["runtime.udf_failed", "io.parse"]


def test_earlier_results_are_refused_and_overwrite_removes_only_them():
    lines(1, 2, 3)
    run()
    users = {"notes.txt": b"a", "202401.json": b"b", "20240101.npy": b"c", "000002.checked.json": b"d"}
    for name, content in users.items():
        (OUT / name).write_bytes(content)
    before = contents(OUT)
    lines(7)
    fails(run(), "misconfig.option", "--overwrite", "--resume")
    fails(run("--overwrite", graph="Broken"), "no weights")
    assert contents(OUT) == before and calls() == []
    assert run("--overwrite").returncode == 0
    assert contents(OUT) == {
        **users,
        "000001.json": b"70\n",
        "index.jsonl": (OUT / "index.jsonl").read_bytes(),
    }


@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
def test_numbered_files_of_the_user_stay(option):
    data_set = [OUT / f"00000{number}.npy" for number in range(6)]
    for path in data_set:
        write(path, "mine")
    lines(1, 2)
    assert run().returncode == 0
    added = [OUT / name for name in ("000002.truth.json", "000003.truth.json", "000500.json")]
    for path in (*added, OUT / "000003.json"):
        write(path, "mine")
    assert run(option).returncode == 0
    assert all(path.read_text() == "mine" for path in (*data_set, *added))
    assert not (OUT / "000003.json").exists()


def test_results_without_an_index_can_be_overwritten_but_not_resumed():
    lines(1)
    write(OUT / "000004.json", "0")
    fails(run(), "holds results")
    fails(run("--resume"), "has no index.jsonl")
    assert run("--overwrite").returncode == 0 and results() == by_line(10)


def test_a_folder_of_nothing_but_failures_needs_no_flag():
    lines("no number")
    assert run().returncode == 1
    lines(1)
    assert run().returncode == 0 and results() == by_line(10)


@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
def test_a_users_own_index_is_never_replaced(flags):
    lines(1)
    write(OUT / "index.jsonl", '{"mine": 1}\n')
    fails(run(*flags), "is not an index")
    assert contents(OUT) == {"index.jsonl": b'{"mine": 1}\n'}


def test_the_flags_need_a_folder_and_exclude_each_other():
    lines(1)
    fails(run("--overwrite", "--resume"), status=2)
    fails(dflowc_here("run", "a-job.py", "-i", "in.jsonl", "--resume"), status=2)


def test_one_runs_results_are_the_next_ones_inputs():
    lines(1, 2, 3, 4)
    run(graph="windows")
    assert inputs.expand([OUT]) == ([OUT / "000001.npy", OUT / "000002.npy"], [])


def test_a_transaction_with_an_output_that_cannot_be_written_writes_none():
    lines("1", "object()")
    fails(run(graph="two"), "cannot write result 2")
    assert sorted(contents(OUT)) == ["000001.a.json", "000001.b.json", "index.jsonl"]


def test_a_full_disk_leaves_no_part_of_a_result():
    lines("bytes(100_000)", "bytes(100_000)", "1")
    result = on_a_small_disk(OUT, sys.executable, "-m", "dflowc", *arguments(graph="two"))
    assert "in.jsonl:2: resource.memory" in result.stderr
    assert [each["outcome"] for each in entries(OUT)] == ["done", "failed", "done"]
    assert [name for name in contents(OUT) if "000002" in name] == []


def test_an_index_that_cannot_be_written_ends_the_run_and_takes_the_result_back(monkeypatch):
    def write_until_full(descriptor, content, write=os.write):
        if b'"number":2' in bytes(content):
            write(descriptor, content[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, content)

    lines(1, 2, 3)
    monkeypatch.setattr(os, "write", write_until_full)
    fails(run(), "resource.memory", "index.jsonl", "--resume")
    assert results() == by_line(10)


def test_a_second_run_is_refused_and_resume_goes_on_after_a_kill():
    lines(*range(1, 101))
    Path("hold-20").touch()
    command = [sys.executable, "-u", "-m", "dflowc", *arguments()]
    with started(command) as first:
        assert any(line.startswith("in.jsonl:19:") for line in first.stdout)
        for flags in ((), ("--overwrite",), ("--resume",)):
            fails(run(*flags), "another run is writing")
    assert first.returncode == -signal.SIGKILL
    Path("hold-20").unlink()
    assert run("--resume").returncode == 0
    assert calls() == list(range(20, 101)) and results() == by_line(*range(10, 1010, 10))
    assert [each["number"] for each in entries(OUT)] == list(range(1, 101))


def test_resume_repeats_what_is_failed_missing_cut_short_or_torn():
    lines(1, 2, 3, 4, 5, 6)
    Path("fail-2").touch()
    run()
    Path("fail-2").unlink()
    (OUT / "000003.json").unlink()
    (OUT / "000004.json").write_text("4")
    (OUT / ".dflowc-draft-000007.json").write_text("7")
    os.truncate(OUT / "index.jsonl", (OUT / "index.jsonl").stat().st_size - 30)
    assert run("--resume").returncode == 0
    assert calls() == [2, 3, 4, 6] and results() == by_line(10, 20, 30, 40, 50, 60)
    assert all(each["source"] == f"in.jsonl:{each['number']}" for each in entries(OUT))
    assert "skipped 6 inputs" in run("--resume").stdout and calls() == []


@pytest.mark.parametrize(
    ("now", "called", "removed"),
    [
        ((9, 1, 2, 2, 3), [9], {}),
        ((3, 2, 1, 2), [], {}),
        ((1, 8, 2, 3), [8], {}),
        ((1, 2, 2, 3, 2), [2], {}),
        ((2, 2, 3), [], {"in.jsonl:1 (removed)": 10}),
    ],
)
def test_resume_follows_lines_that_were_added_moved_changed_or_removed(now, called, removed):
    lines(1, 2, 2, 3)
    run()
    lines(*now)
    for expected in (called, []):
        assert run("--resume").returncode == 0
        assert calls() == expected and results() == by_line(*(value * 10 for value in now)) | removed


def test_resume_follows_files_by_their_content():
    Path("in").mkdir()
    for name, value in {"b": 2, "c": 3, "d": 4, "e": 5}.items():
        np.save(f"in/{name}.npy", value)
    run(given=["in"])
    np.save("in/a.npy", 1)
    Path("in/b.npy").unlink()
    before = Path("in/c.npy").stat()
    np.save("in/c.npy", 7)
    os.utime("in/c.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime("in/d.npy", (0, 0))
    assert "also keeps 1 result" in run("--resume", given=["in"]).stderr
    assert calls() == [1, 7]
    assert results() == {"in/a.npy": 10, "in/b.npy": 20, "in/c.npy": 70, "in/d.npy": 40, "in/e.npy": 50}
    assert run("--resume", given=[Path("in").absolute()]).returncode == 0 and calls() == []
    moved = shutil.move(OUT, Path("in/deeper"))
    assert run("--resume", given=[Path("in").absolute()], out=moved).returncode == 0 and calls() == []


def test_a_large_file_is_known_by_its_size_and_time(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_HASHED", 10)
    np.save("a.npy", 1)
    run(given=["a.npy"])
    assert run("--resume", given=["a.npy"]).returncode == 0 and calls() == []
    np.save("a.npy", 2)
    os.utime("a.npy", (0, 0))
    assert run("--resume", given=["a.npy"]).returncode == 0 and results() == {"a.npy": 20}


def test_a_changed_input_that_fails_keeps_no_earlier_result():
    lines(1, 2)
    run()
    lines(1, "no number")
    assert run("--resume").returncode == 1 and results() == by_line(10)


def test_a_file_name_that_is_not_utf_8_is_resumed():
    np.save(name := os.fsdecode(b'caf\xe9 "\n.npy'), 1)
    run(given=[name])
    assert run("--resume", given=[name]).returncode == 0 and calls() == [] and results() == {name: 10}


@pytest.mark.heavy
def test_resume_goes_on_inside_a_video_and_repeats_one_that_changed():
    def film(frames):
        source = ["-f", "lavfi", "-i", "testsrc=size=64x48", "-frames:v", frames, "-pix_fmt", "yuv420p"]
        succeed("ffmpeg", "-y", *source, "a.mp4")

    write(Path("a-job.py"), "import dflowc as df\nmain = df.graph(lambda x: x)\n")
    film("6")
    run(given=["a.mp4"])
    whole = contents(OUT)
    (OUT / "index.jsonl").write_bytes(b"".join(whole["index.jsonl"].splitlines(keepends=True)[:4]))
    assert "2 transactions" in run("--resume", given=["a.mp4"]).stdout and contents(OUT) == whole
    film("3")
    assert "3 transactions" in run("--resume", given=["a.mp4"]).stdout and len(contents(OUT)) == 4


def test_resume_is_refused_where_it_cannot_be_right():
    lines(1, 2)
    run()
    before = contents(OUT)
    os.mkfifo("pipe.jsonl")
    fails(run("--resume", graph="windows"), "cannot resume", "is a window")
    fails(run("--resume", graph="counted", given=()), "cannot resume: counter is a source")
    fails(run("--resume", graph="two"), "holds results of a-job.py:main")
    fails(run("--resume", "--set", "unused=1"), "this is a-job.py:main --set unused=1")
    fails(run("--resume", given=["pipe.jsonl"]), "not a regular file")
    assert contents(OUT) == before


def test_an_index_of_version_1_is_resumed_and_a_newer_one_refused():
    lines(1, 2)
    write(OUT / "000001.json", "10\n")
    shutil.copy(FIXTURES / "index-1.jsonl", OUT / "index.jsonl")
    assert run("--resume").returncode == 0 and calls() == [2] and results() == by_line(10, 20)
    write(OUT / "index.jsonl", '{"format_version":2}\n')
    fails(run("--overwrite"), "misconfig.version")


def test_json_has_null_for_nan_and_the_infinities():
    cases = {
        "float('nan')": None,
        "{'NaN': ['-Infinity', (-float('inf'), 1e308, 2**70)]}": {"NaN": ["-Infinity", [None, 1e308, 2**70]]},
        "[np.float16('inf'), np.float32('nan'), np.longdouble('nan'), np.longdouble(2)]": [
            None,
            None,
            None,
            2,
        ],
        "[np.array([[np.nan, 1]], 'f4'), np.array([np.inf], 'g')]": [[[None, 1]], [None]],
        "np.array([float('nan'), 'a'], object)": [None, "a"],
        "__import__('dataclasses').make_dataclass('Box', ['score'])(np.nan)": {"score": None},
    }
    lines(*cases)
    assert run(graph="two").returncode == 0
    assert [strict(path.read_text()) for path in sorted(OUT.glob("*.b.json"))] == list(cases.values())


def test_a_new_project_that_does_not_fit_the_disk_leaves_no_file():
    script = 'head -c 140k /dev/zero > out/filler && "$0" -m dflowc new out/project'
    assert "resource.memory" in on_a_small_disk(OUT, "sh", "-c", script, sys.executable).stderr
    assert contents(OUT / "project") == {}
