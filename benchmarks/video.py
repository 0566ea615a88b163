"""Decoding 1080p H.264 into a Python node, beside the same pipeline in gst-launch; and memory over 10,000 frames."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from _measure import at_least, launch_seconds, resident_bytes, timed
from _rows import Row, report

import dflowc as df

FRAMES = 500
LONG_FRAMES = 10_000
MOST_GROWTH = 5 * 1920 * 1080 * 3


@df.pyflow
def look(frame: np.ndarray) -> int:
    return int(frame[-1, -1, 0])


@df.graph
def watch(*, clip: Path) -> df.Stream:
    return look(df.video.source(clip))


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def launch(clip: Path) -> float:
    """The graph's own launch string."""
    [line] = re.findall(r"filesrc name=source (.*) appsink", watch.bind(clip=clip).describe())
    return launch_seconds(["filesrc", f"location={clip}", *line.split(), "fakesink"]) / FRAMES


def decode(clip: Path) -> None:
    """With its start and its close."""
    assert len(watch.bind(clip=clip).run()) == FRAMES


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
        decode(clip)
        ours = timed(lambda: decode(clip), FRAMES)
        at_least("1080p H.264 into Python", "GStreamer, into fakesink", 0.9, lambda: launch(clip), ours)
        watch_memory(long_clip)
