"""Labels what RTSP cameras see, with a classifier that takes their frames in batches, and serves the pictures again.

python examples/models/watch_cameras.py build/models/resnet18.tar.gz [RTSP_URL ...]
ffplay -rtsp_transport tcp rtsp://127.0.0.1:8554/camera0

Without a URL, it plays two cameras itself. Ctrl-C ends it.
"""

import argparse
import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

import dflowc as df

FPS = 10


@df.pyflow
def draw(frame: np.ndarray, guesses: list[dict[str, Any]]) -> np.ndarray:
    picture = Image.fromarray(frame)
    pen = ImageDraw.Draw(picture, "RGBA")
    for row, guess in enumerate(guesses):
        top = 8 + 22 * row
        pen.rectangle((8, top, 228, top + 20), (0, 0, 0, 170))
        pen.rectangle((8, top, 8 + 220 * guess["score"], top + 20), (0, 150, 60, 220))
        pen.text((12, top + 1), f"{guess['score']:.0%} {guess['label'].split(',')[0]}", "white", font_size=15)
    return np.asarray(picture)


@df.pyflow
def only(frame: np.ndarray, camera: int) -> np.ndarray | df.Skip:
    return frame if df.context().stream_id == camera else df.SKIP


@df.graph
def watch(*, urls: list[str], model: df.Model, port: int) -> df.Stream:
    frame = df.merge(*(df.video.source(url, reconnect=True) for url in urls))
    guesses = model.graph(frame)
    drawn = draw(frame, guesses)
    for camera in range(len(urls)):
        df.video.rtsp_sink(only(drawn, camera), port, FPS, path=f"/camera{camera}")
    return guesses


@df.pyflow
def pan(photo: np.ndarray) -> Iterator[np.ndarray]:
    spare = photo.shape[1] - 400
    for left in itertools.cycle([*range(0, spare, 2), *range(spare, 0, -2)]):
        time.sleep(1 / FPS)
        yield photo[:300, left : left + 400]


@df.graph
def pretend_cameras(*, port: int) -> None:
    df.video.rtsp_sink(pan(data.chelsea()), port, FPS, path="/cat")
    df.video.rtsp_sink(pan(data.coffee()[20:, 70:520]), port, FPS, path="/cup")


def main(archive: Path, urls: list[str], port: int) -> None:
    with contextlib.ExitStack() as runs:
        if not urls:
            runs.enter_context(pretend_cameras.bind(port=port).start())
            urls = [f"rtsp://127.0.0.1:{port}/{name}" for name in ("cat", "cup")]
        model = df.Model(archive, batch=df.Batch(len(urls), timeout=1 / FPS))
        # A model that cannot keep up gets each camera's newest frame, in turn.
        run = watch.bind(urls=urls, model=model, port=port).start(overflow="latest", queue_depth=1)
        seen: dict[int, str] = {}
        for sample in runs.enter_context(run):
            if seen.get(sample.stream_id) != (label := sample.value[0]["label"]):
                seen[sample.stream_id] = label
                print(f"rtsp://127.0.0.1:{port}/camera{sample.stream_id} shows {label}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--port", type=int, default=8554)
    with contextlib.suppress(KeyboardInterrupt):
        main(**vars(parser.parse_args()))
