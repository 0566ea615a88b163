"""The examples, and the package as users install it."""

import itertools
import re
import shutil
import sys
import threading
from pathlib import Path

import audio_windows
import decode_folder
import detect_crop_classify as coin_counting
import four_cameras
import numpy as np
import photo_stats
import pytest
import retrieval
import scatter_gather
import semantic_search
import skimage
from support.commands import execute, succeed
from support.helpers import ROOT
from support.udfs import PATIENCE, Gate


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("my_udf", "[0.2, 0.8, 0.8]\n"),
        ("token_stream", "the runtime keeps order and says\nit says why and the\n"),
    ],
)
def test_an_example_prints(name, printed):
    assert succeed(sys.executable, ROOT / f"examples/{name}.py") == printed


def test_prepared_photos_have_the_bits_of_numpy():
    lines = succeed(sys.executable, ROOT / "examples/prepare_photos.py").splitlines()
    assert len(lines) == 5 and all(re.search(r"\dx as fast, the same bits$", line) for line in lines)


def test_detect_crop_classify_agrees_with_plain_calls():
    coins = skimage.data.coins()
    frames = [coins, np.zeros_like(coins), coins[:160]] * 3
    crops = [[coin_counting.crop(frame, box) for box in coin_counting.detect(frame)] for frame in frames]
    labels = [[coin_counting.classify(crop[None])[0] for crop in each] for each in crops]
    assert len(labels[0]) > 20 and labels[1] == []
    with coin_counting.count_coins.start() as run:
        assert list(run.map(frames)) == list(map(coin_counting.report, frames, labels))


def test_audio_windows_follow_the_notes():
    expected = [440] * 3 + [660] * 4 + [880] * 3
    np.testing.assert_allclose(audio_windows.track_pitch.run(), expected, atol=3)


def test_three_cameras_deliver_every_frame_while_the_fourth_is_stalled(monkeypatch):
    monkeypatch.setattr(four_cameras, "FRAME_RATE", 1000)
    stalls, resume = threading.Semaphore(0), threading.Event()

    def stall():
        stalls.release()
        resume.wait(PATIENCE)

    # The source goes silent while the call still blocks, and before its frames have used up their room.
    monkeypatch.setattr(four_cameras, "SILENT_FRAME", four_cameras.BLOCKING_FRAME + 2)
    frames = list(range(four_cameras.FRAMES))
    with four_cameras.watch.bind(stall=stall).start() as run:
        samples = [run.pull(timeout=PATIENCE) for _ in range(3 * len(frames) + four_cameras.BLOCKING_FRAME)]
        assert stalls.acquire(timeout=PATIENCE) and stalls.acquire(timeout=PATIENCE)
        resume.set()
        assert [each.value for each in run] == frames[four_cameras.BLOCKING_FRAME :]
    for camera in (0, 1, 3):
        assert [each.value for each in samples if each.stream_id == camera] == frames


def test_four_cameras_reports_each_camera_under_both_orders():
    printed = succeed(sys.executable, ROOT / "examples/four_cameras.py")
    assert re.findall(r"camera (\d): 60 frames", printed) == list("01230123")


def test_one_slow_reply_delays_no_other_query():
    gate, (slow, *others) = Gate(), retrieval.QUERIES
    with retrieval.vector_database(lambda: gate(0)) as url, retrieval.retrieve.bind(url=url).start() as run:
        held = run.submit(slow)
        gate.await_entry()
        answers = [future.result(PATIENCE) for future in list(map(run.submit, others))]
        assert not held.done()
        gate.open()
        assert [held.result(PATIENCE), *answers] == [retrieval.PASSAGES[index] for index in (2, 4, 3, 0)]


def test_retrieval_prints_each_answer():
    assert len(succeed(sys.executable, ROOT / "examples/retrieval.py").splitlines()) == len(retrieval.QUERIES)


def test_scatter_gather_agrees_with_numpy():
    images = np.random.default_rng(1).integers(0, 256, (30, 40, 60), np.uint8)
    with scatter_gather.band_sums.start() as run:
        assert list(run.map(images)) == images.reshape(30, 4, -1).sum(axis=2).tolist()


def test_photo_stats_agrees_with_scikit_image():
    photo = skimage.data.chelsea()
    grey = photo @ photo_stats.LUMA
    edges = 4 * np.hypot(skimage.filters.sobel_h(grey), skimage.filters.sobel_v(grey))[1:-1, 1:-1]
    report = photo_stats.photo_stats.run(photo)
    assert report["sharpness"] == round(float(edges.mean()), 3)
    assert report["edges"] == f"{(edges > 0.5).mean():.1%}"


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_semantic_search_gives_the_vectors_of_a_plain_loop():
    texts = [text for _, text in semantic_search.read_passages()]
    with semantic_search.embed.start() as run:
        vectors = np.stack(list(run.map(texts)))
        scores = vectors @ run("why is my array read-only?")
    np.testing.assert_allclose(vectors, semantic_search.embed_in_a_loop(texts), atol=1e-5)
    assert "read-only" in texts[scores.argmax()]


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # By way of the source distribution, which must therefore be whole too.
        succeed(sys.executable, "-m", "build", ROOT, "--outdir", tmp_path / "dist", timeout=500)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    succeed(programs / "pip", "install", requirement, timeout=500)
    for name in ("my_udf.py", "photo_stats.py", "sobel.cpp", "audio_windows.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)

    outside = {"cwd": tmp_path, "timeout": 500, "env": {"DFLOWC_CACHE_DIR": str(tmp_path / "cache")}}
    for name in ("my_udf", "photo_stats"):
        succeed(programs / "dflowc", "build", f"{name}.py", **outside)
        (tmp_path / f"{name}.py").unlink()
    assert succeed(programs / "python", "audio_windows.py", **outside).startswith("[440")
    script = """if True:
        import dflowc as df, numpy as np
        white = np.full((4, 4, 3), 255, np.uint8)
        print(df.__file__, df.load("generated/my_udf").run(white), df.load("generated/photo_stats").run(white)["colour"])
    """
    package, *results = succeed(programs / "python", "-c", script, **outside).split()
    assert Path(package).is_relative_to(tmp_path) and results == ["1.0", "#ffffff"]


def test_decode_folder_skips_bad_files_and_outlives_an_executor(tmp_path):
    photos = decode_folder.sample_photos()
    for copy, photo in itertools.product(range(6), photos):
        (tmp_path / f"{copy}-{photo.name}").symlink_to(photo)
    (tmp_path / "empty.png").touch()
    (tmp_path / "cut short.JPG").write_bytes(photos[-1].read_bytes()[:5000])
    result = execute(sys.executable, ROOT / "examples/decode_folder.py", tmp_path, "--kill-one")
    assert result.returncode == 0 and "was killed by SIGKILL" in result.stderr, result.stderr
    assert "skipped cut short.JPG" in result.stdout and "skipped empty.png" in result.stdout
    assert (
        f"decoded {6 * len(photos)} of {6 * len(photos) + 2} files; 1 executor(s) restarted" in result.stdout
    )
