"""`df.video.frames`: a stream of paths in, and each file's frames out."""

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, through
from support.video import decode, make_clip

import dflowc as df

pytestmark = [pytest.mark.heavy, pytest.mark.any_placement]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return make_clip(folder / "a.mp4", seconds=0.2), make_clip(folder / "b.gif", size="32x24", seconds=0.12)


@df.pyflow
def describe(frame):
    now = df.context()
    return frame.shape, round(now.start_time, 3), now.flags, now.attributes, now.user_data, now.stream_id


def test_each_file_is_one_transaction_whose_last_frame_has_eos(clips):
    with df.graph(lambda paths: describe(df.video.frames(paths))).start() as run:
        meta = {"attributes": {"room": "1"}, "user_data": b"x", "stream_id": 3, "flags": df.Flag.EOS}
        futures = [run.submit(clips[0], **meta), run.submit(str(clips[1]))]
        first, second = (each.result(PATIENCE) for each in futures)
    attributes = {"room": "1", "source": str(clips[0])}
    assert first == [((48, 64, 3), at / 25, df.Flag.EOS * (at == 4), attributes, b"x", 3) for at in range(5)]
    assert [each[:3] for each in second] == [
        ((24, 32, 3), at / 25, df.Flag.EOS * (at == 2)) for at in range(3)
    ]


def test_a_bad_file_fails_only_its_transaction(clips, tmp_path):
    whole = make_clip(tmp_path / "cut.mkv").read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    (tmp_path / "notes.txt").write_text("no film\n" * 200)
    bad = {
        "cut.mkv": "codec.failed",
        "notes.txt": "codec.failed",
        "none.mp4": "io.file_not_found",
        "": "io.file_not_found",
    }
    with df.graph(lambda paths: df.video.frames(paths)).start() as run:
        for name, code in bad.items():
            with raises(code, name):
                run.submit(tmp_path / name).result(PATIENCE)
            assert np.array_equal(run.submit(clips[0]).result(PATIENCE), decode(clips[0], 48, 64))
        with raises("runtime.udf_failed", "takes paths"):
            run.submit(3).result(PATIENCE)


def test_a_file_that_is_abandoned_leaves_no_frame_for_the_next(clips, tmp_path):
    long = make_clip(tmp_path / "long.mp4", size="16x16", seconds=8)
    check = through(lambda frame: 1 // (frame.shape[0] - 16))
    with df.graph(lambda paths: check(df.video.frames(paths))).start(queue_depth=1) as run:
        failing, next_one = run.submit(long), run.submit(clips[0])
        with raises("runtime.udf_failed", "ZeroDivisionError"):
            failing.result(PATIENCE)
        assert next_one.result(PATIENCE) == [0] * 5


def test_a_file_that_is_larger_than_the_memory_limit_passes_under_backpressure(clips):
    graph = df.graph(lambda paths: through(np.shape)(df.video.frames(paths, size=(480, 640), fps=1000)))
    with graph.start(queue_depth=2, memory_limit=20 << 20) as run:
        assert run.submit(clips[0]).result(PATIENCE) == [(480, 640, 3)] * 200


def test_a_saved_graph_gives_the_same_frames(clips, tmp_path):
    df.graph(lambda paths: df.video.frames(paths)).save(tmp_path / "bundle")
    with df.load(tmp_path / "bundle").start() as run:
        assert np.array_equal(run.submit(clips[0]).result(PATIENCE), decode(clips[0], 48, 64))


@pytest.mark.parametrize(
    "option", [{"size": 3}, {"size": (0, 4)}, {"size": (2.5, 4)}, {"fps": 0}, {"fps": "1"}]
)
def test_bad_options_are_refused(option):
    with raises("misconfig.option", *option):
        df.graph(lambda paths: df.video.frames(paths, **option)).describe()
