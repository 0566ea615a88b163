"""`file_sink` keeps times and pixel shapes, and writes a file for each clip."""

import json
import os
import sys

import numpy as np
import pytest
from support.commands import dflowc, execute, run_script
from support.helpers import ROOT, raises, write
from support.video import decode, ffmpeg, make_clip, probe, writing

import dflowc as df

pytestmark = pytest.mark.heavy
SUFFIXES = ("mp4", "mkv", "webm")


def times_of(path):
    done = execute("ffprobe", "-v", "error", "-select_streams", "v", "-show_frames", "-of", "json", path)
    assert (done.returncode, done.stderr) == (0, "")
    return [float(frame["best_effort_timestamp_time"]) for frame in json.loads(done.stdout)["frames"]]


def levels_of(path):
    return [round(frame.mean() / 20) for frame in decode(path, 16, 16)]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def send(run, level, source, **meta):
    return run(np.full((16, 16, 3), 20 * level, np.uint8), attributes={"source": str(source)}, **meta)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("given", "kept"),
    [
        pytest.param([0, 0.04, 0.5, 0.51, 3], None, id="variable"),
        pytest.param([1.4, 1.44, 3, 4.5], None, id="late start"),
        pytest.param([90000.5, 90000.6], None, id="very late start"),
        pytest.param([2.5], None, id="one frame"),
        pytest.param([-0.1, 0, 0.1], [0, 0.1, 0.2], id="negative"),
        pytest.param([1.8e9, 1.8e9 + 0.1, 1.8e9 + 2], [0, 0.1, 2], id="wall clock"),
        pytest.param([0, 0.1, 0.1, 0.05, 0.3], [0, 0.1, 0.1, 0.1, 0.3], id="jitter"),
        pytest.param([0, 1, 0, 1], [0, 1, 1.25, 2.25], id="restart"),
    ],
)
def test_frames_keep_their_times_and_none_is_lost(tmp_path, suffix, given, kept):
    path = tmp_path / f"a.{suffix}"
    with writing(path).start() as run:
        for level, time in enumerate(given):
            send(run, level, "", start_time=time, end_time=time + 0.25)
    times = times_of(path)
    assert times == pytest.approx(kept or given, abs=0.0021) and times == sorted(set(times))
    assert levels_of(path) == list(range(len(given)))
    # An MP4 counts its length from its first frame, and Matroska from 0.
    ends = [float(probe(path)["duration"]) + start for start in (0, times[0])]
    assert pytest.approx(times[-1] + 0.25, abs=0.002) in ends


def test_a_pause_that_an_mp4_cannot_hold_is_left_out_and_a_time_that_is_none_fails_alone(tmp_path, caplog):
    with writing(tmp_path / "a.mp4").start() as run:
        for time in (0, 17000, 86400):
            send(run, 0, "", start_time=time, end_time=time + 1)
            with raises("misconfig.type", "give the sink an fps"):
                send(run, 0, "", start_time=1e18)
    assert times_of(tmp_path / "a.mp4") == [0, 17000, 17001] and "is left out" in caplog.text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_pixel_aspect_ratio_and_the_colours_are_tagged(tmp_path, suffix):
    with writing(tmp_path / f"a.{suffix}").start() as run:
        with raises("misconfig.type", "pixel_aspect_ratio", "4:0"):
            run(np.zeros((48, 64, 3), np.uint8), attributes={"pixel_aspect_ratio": "4:0"})
        run(np.zeros((48, 64, 3), np.uint8), attributes={"pixel_aspect_ratio": "5:4"})
    found = probe(tmp_path / f"a.{suffix}")
    tags = [found[name] for name in ("sample_aspect_ratio", "color_range", "color_space")]
    assert tags == ["5:4", "tv", "bt470bg"]


def test_eos_another_source_and_the_end_each_finish_a_file(tmp_path):
    with writing(tmp_path / "new/{stem}/{stem}.mp4", 25).start() as run:
        send(run, 1, "a.avi", flags=df.Flag.EOS)
        assert probe(tmp_path / "new/a/a.mp4")["nb_frames"] == "1"
        send(run, 2, "b.avi")
        send(run, 3, "c.avi")
        assert probe(tmp_path / "new/b/b.mp4")["nb_frames"] == "1"
        # Merged streams take turns.
        for level in (4, 5):
            send(run, level, "rtsp://camera.invalid/d.sdp?x=/y", stream_id=1)
            send(run, level, "c.avi")
    found = {path.name: levels_of(path) for path in tmp_path.rglob("*.mp4")}
    assert found == {"a.mp4": [1], "b.mp4": [2], "c.mp4": [3, 4, 5], "d.mp4": [4, 5]}


def test_a_stem_is_only_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stems = ['a "b" \\ %d\n', "{stem}", "é漢😀", os.fsdecode(b"\xff"), "tcp:x", "-y", "a.b"]
    with writing("{stem}{0}.mkv").start() as run:
        for stem in stems:
            send(run, 1, f"clips/{stem}.avi")
        for source in ("", "clips/", "...avi", "a\0b.avi"):
            with raises("misconfig.option", "names no file"):
                send(run, 1, source)
    assert names_in(tmp_path) == sorted(f"{stem}{{0}}.mkv" for stem in stems)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_copy_replaces_only_an_earlier_copy_of_its_own_clip(tmp_path, suffix, caplog):
    clip = make_clip(tmp_path / f"b.{suffix}")
    original = clip.read_bytes()
    for first, sources in ((1, ["a.avi", "x/a.mov", "b.avi"]), (4, ["b.avi", "x/a.mov", "a.avi"])):
        with writing(tmp_path / f"{{stem}}.{suffix}").start() as run:
            for level, source in enumerate(sources, first):
                send(run, level, source)
            with raises("misconfig.option", "which the run reads"):
                send(run, 0, clip)
    found = {path.stem: levels_of(path) for path in tmp_path.iterdir() if path != clip}
    assert found == {"a": [6], "a-2": [5], "b-2": [4]} and clip.read_bytes() == original
    assert f"is written to {tmp_path}/a-2.{suffix}" in caplog.text


def test_an_earlier_copy_that_the_run_reads_after_its_clip_is_put_back(tmp_path):
    graph, copy = writing(tmp_path / "{stem}_new.mp4"), tmp_path / "a_new.mp4"
    with graph.start() as run:
        send(run, 1, "a.avi")
    with graph.start() as run:
        send(run, 2, "a.avi", flags=df.Flag.EOS)
        assert levels_of(copy) == [2]
        for _ in range(2):
            with raises("misconfig.option", "a_new.partial.mp4"):
                send(run, 0, copy)
        send(run, 3, "b.avi")
    found = {path.stem: levels_of(path) for path in tmp_path.iterdir()}
    assert found == {"a_new": [1], "a_new.partial": [2], "b_new": [3]}


@pytest.mark.parametrize(("name", "count"), [("a.mp4", 200), ("a.mp4", 10), ("a.mkv", 10)])
def test_a_write_that_fails_midway_or_at_the_end_is_a_coded_error(tmp_path, name, count):
    script = f"""
        import resource
        noise = np.random.default_rng(0).integers(0, 256, ({count}, 48, 64, 3), np.uint8)
        try:
            with df.graph(lambda x: df.video.file_sink(x, {str(tmp_path / name)!r}, 25)).start() as run:
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
                list(run.map(noise))
        except df.DflowError as error:
            print(error.code)
        """
    assert run_script(script).stdout == "resource.memory\n" and names_in(tmp_path) == [name]


def test_one_file_joins_clips_and_does_not_replace_one_that_comes_later(tmp_path):
    clips = [make_clip(tmp_path / name, seconds=0.2) for name in ("a.mp4", "b.mp4")]
    original = clips[1].read_bytes()
    graph = df.graph(lambda path: df.video.file_sink(df.video.frames(path), clips[1]))
    with raises("misconfig.option", "b.partial.mp4"), graph.start() as run:
        list(run.map(clips))
    assert clips[1].read_bytes() == original
    assert times_of(tmp_path / "b.partial.mp4") == pytest.approx(np.arange(10) / 25)


def test_the_clips_of_merged_frames_nodes_each_stay_in_one_file(tmp_path):
    clips = [make_clip(tmp_path / f"{stem}.avi", seconds=1) for stem in "abcd"]

    @df.graph
    def copy(left, right):
        df.video.file_sink(
            df.merge(df.video.frames(left), df.video.frames(right)), tmp_path / "out/{stem}.mkv"
        )

    with copy.start() as run:
        for future in [run.submit(*clips[:2]), run.submit(*clips[2:])]:
            future.result()
    assert {path.stem: len(times_of(path)) for path in (tmp_path / "out").iterdir()} == dict.fromkeys(
        "abcd", 25
    )


def test_the_command_gives_each_input_clip_a_copy(tmp_path):
    make_clip(tmp_path / "a.avi", "-vf", "setsar=2", seconds=0.2)
    write(
        tmp_path / "copier.py",
        "import dflowc as df\ncopy = df.graph(lambda x: df.video.file_sink(x, 'out/{stem}.mkv'))",
    )
    done = dflowc("run", "copier.py", "-i", "a.avi", cwd=tmp_path)
    assert done.returncode == 0 and names_in(tmp_path / "out") == ["a.mkv"], done.stderr
    assert times_of(tmp_path / "out/a.mkv") == pytest.approx(np.arange(5) / 25)
    assert probe(tmp_path / "out/a.mkv")["sample_aspect_ratio"] == "2:1"


def test_the_example_annotates_mixed_clips_with_their_own_timing(tmp_path):
    clips, copies = tmp_path / "clips", tmp_path / "copies"
    clips.mkdir()
    uneven = ("-vf", "select='not(mod(n,4))+eq(n,1)'", "-fps_mode", "passthrough")
    made = {
        "film": make_clip(clips / "film.mov", "-r", "24000/1001", size="160x120"),
        "film-2": make_clip(clips / "film.webm", "-r", 30),
        "uneven": make_clip(clips / "uneven.mkv", *uneven),
        "wide": make_clip(clips / "wide.avi", "-vf", "setsar=2"),
        "late": make_clip(clips / "late.ts"),
        "odd": make_clip(clips / "odd.gif", "-vf", "scale=61:47", "-r", 10),
        "trimmed": clips / "trimmed.mp4",
    }
    ffmpeg("-ss", 0.3, "-i", made["film"], "-c", "copy", made["trimmed"])
    (clips / "junk.mp4").write_text("no video")
    done = execute(sys.executable, ROOT / "examples/video/annotate_clips.py", clips, copies)
    assert done.returncode == 1 and "junk.mp4" in done.stderr and "7 of 8 clips" in done.stdout, done.stderr
    assert names_in(copies) == sorted(f"{stem}.mp4" for stem in made)
    for stem, clip in made.items():
        # A source counts from the start of its file, as ffmpeg does.
        expected = np.subtract(times_of(clip), float(probe(clip)["start_time"]))
        assert times_of(copies / f"{stem}.mp4") == pytest.approx(expected, abs=1e-5), stem
    assert probe(copies / "wide.mp4")["sample_aspect_ratio"] == "2:1"
    change = np.abs(np.int16(decode(copies / "film.mp4", 120, 160)) - decode(made["film"], 120, 160))
    assert change[:, :10].mean() > 40 and change[:, 30:].mean() < 8


def test_the_example_gives_each_camera_a_video_with_its_own_trail(tmp_path):
    done = execute(sys.executable, ROOT / "examples/video/track_cameras.py", tmp_path)
    assert sorted(done.stdout.splitlines()) == [f"camera {each}: 50 sightings" for each in range(3)], (
        done.stderr
    )
    assert done.returncode == 0 and names_in(tmp_path) == [f"camera-{each}.mp4" for each in range(3)]
    for index, (first, last) in enumerate([(68, 126), (34, 92), (68, 126)]):
        frames = np.int16(decode(tmp_path / f"camera-{index}.mp4", 120, 160))
        rows, columns = np.nonzero(frames[-1, ..., 0] - frames[-1, ..., 1] > 128)
        assert len(frames) == 50 and np.abs(rows - 30 * (index + 1)).max() <= 3
        assert [columns.min(), columns.max()] == pytest.approx([first - 2, last + 2], abs=2)
