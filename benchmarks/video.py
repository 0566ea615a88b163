"""Decoding 1080p H.264 to RGB in Python, beside PyAV and OpenCV; and memory over 10,000 frames."""

import subprocess
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
from _measure import medians, report_speedup, resident_bytes, timed
from _rows import Row, report

import dflowc as df

FRAMES = 500
LONG_FRAMES = 10_000
MOST_GROWTH = 5 * 1920 * 1080 * 3

Size = tuple[int, int] | None


def last_byte(frame: np.ndarray) -> int:
    return int(frame[-1, -1, 0])


look = df.pyflow(last_byte)


@df.graph
def watch(*, clip: Path, size: Size = None) -> df.Stream:
    return look(df.video.source(clip, size=size))


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def with_dflowc(clip: Path, size: Size) -> None:
    """With its start and its close."""
    assert len(watch.bind(clip=clip, size=size).run()) == FRAMES


def with_pyav(clip: Path, size: Size) -> None:
    height, width = size or (None, None)
    with av.open(str(clip)) as container:
        container.streams.video[0].thread_type = "AUTO"
        frames = container.decode(video=0)
        seen = [last_byte(each.to_ndarray(format="rgb24", height=height, width=width)) for each in frames]
    assert len(seen) == FRAMES


def with_opencv(clip: Path, size: Size) -> None:
    capture = cv2.VideoCapture(str(clip))
    for _ in range(FRAMES):
        _, frame = capture.read()
        last_byte(cv2.cvtColor(cv2.resize(frame, size[::-1]) if size else frame, cv2.COLOR_BGR2RGB))
    capture.release()


def compare(name: str, clip: Path, size: Size) -> None:
    pyav, opencv, ours = medians(
        timed(lambda: with_pyav(clip, size), FRAMES),
        timed(lambda: with_opencv(clip, size), FRAMES),
        timed(lambda: with_dflowc(clip, size), FRAMES),
        rounds=3,
    )
    report_speedup(name, "PyAV, with threads", 1.2, pyav, ours)
    report_speedup(name, "OpenCV", 1.2, opencv, ours)


def watch_memory(clip: Path) -> None:
    with watch.bind(clip=clip).start() as run:
        sizes = [resident_bytes() for _ in run]
    early, late = max(sizes[: LONG_FRAMES // 10]), max(sizes)
    finding = f"{early >> 20} MiB in the first tenth, {late >> 20} MiB in all {len(sizes):,} frames"
    report(Row("video, memory", finding, is_met=len(sizes) == LONG_FRAMES and late - early < MOST_GROWTH))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        clip, long_clip = Path(folder, "clip.mp4"), Path(folder, "long.mp4")
        ffmpeg("-f", "lavfi", "-i", "testsrc2=size=1920x1080", "-frames", FRAMES, "-preset", "veryfast", clip)
        ffmpeg("-stream_loop", LONG_FRAMES // FRAMES - 1, "-i", clip, "-c", "copy", long_clip)
        # The first run compiles.
        with_dflowc(clip, None)
        compare("1080p H.264 to RGB", clip, None)
        compare("1080p H.264 to 360x640 RGB", clip, (360, 640))
        watch_memory(long_clip)
