"""`dflowc run` over a folder of videos, some of them bad."""

import collections
from pathlib import Path

import pytest
from support.cli import dflowc_here, entries
from support.helpers import contents, write
from support.video import make_clip

pytestmark = pytest.mark.heavy


def test_a_bad_video_costs_only_itself_and_the_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("clip_job.py"), "import dflowc as df\nmain = df.graph(lambda x: x)\n")
    good, out = ["a.wmv", "d.MTS", "e.y4m", "f.m2v", "~g.mp4"], Path("out")
    for name in good:
        make_clip(tmp_path / name, seconds=0.2)
    Path("b.mp4").touch()
    whole = make_clip(tmp_path / "c.mov", "-c:v", "mjpeg", "-movflags", "faststart").read_bytes()
    Path("c.mov").write_bytes(whole[: len(whole) // 2])
    command = ["run", "clip_job.py", "-i", ".", "-o", out]

    def outcomes():
        return collections.Counter(
            (each["source"].partition(":")[0], each["outcome"]) for each in entries(out)
        )

    assert dflowc_here(*command).returncode == 1
    counts, first = outcomes(), contents(out)
    before_the_cut = counts["c.mov", "done"]
    assert 0 < before_the_cut < 25
    assert counts == {(name, "done"): 5 for name in good} | {
        ("b.mp4", "failed"): 1,
        ("c.mov", "done"): before_the_cut,
        ("c.mov", "failed"): 1,
    }
    # As if the run had been killed inside a video, after the bad ones.
    (out / "index.jsonl").write_bytes(b"".join(first["index.jsonl"].splitlines(keepends=True)[:-7]))
    resumed = dflowc_here(*command, "--resume")
    assert resumed.returncode == 1 and "9 transactions" in resumed.stdout
    assert outcomes() == counts
    assert {**contents(out), "index.jsonl": b""} == {**first, "index.jsonl": b""}
