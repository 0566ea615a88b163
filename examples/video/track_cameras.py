"""Three cameras feed one graph. Each has a tracker of its own, and gets a video with the trail of what moved in it.

Usage: python track_cameras.py FOLDER
"""

import argparse
import collections
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import dflowc as df

CAMERAS = 3
FRAMES = 50
HEIGHT, WIDTH = 120, 160
TRAIL_LENGTH = 30
RED = (255, 0, 0)


def position(index: int, number: int) -> tuple[int, int]:
    """The row and column of the ball in one frame of one camera."""
    column = 30 + 2 * number
    return 30 * (index + 1), WIDTH - column if index % 2 else column


@df.pyflow
def camera(index: int) -> Iterator[np.ndarray]:
    """Stands in for `df.video.source("rtsp://...")`: a white ball rolls through the picture."""
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    for number in range(FRAMES):
        row, column = position(index, number)
        frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        frame[(rows - row) ** 2 + (columns - column) ** 2 <= 6**2] = 255
        yield frame


@df.pyflow(replicas=2)
def detect(frame: np.ndarray) -> list[int] | df.Skip:
    """The middle of whatever is bright. It keeps no state, so all cameras share it."""
    bright = np.argwhere(frame.min(axis=2) > 200)
    return [round(each) for each in bright.mean(axis=0)] if len(bright) else df.SKIP


@df.pyflow(per="stream", idle=30)
class Tracker:
    """Written for one camera. The runtime makes one for each stream_id."""

    def __init__(self) -> None:
        self.trail: collections.deque[list[int]] = collections.deque(maxlen=TRAIL_LENGTH)
        self.sightings = 0

    def __call__(self, frame: np.ndarray, found: list[int] | None) -> np.ndarray:
        drawn = frame.copy()
        for row, column in self.trail:
            drawn[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3] = RED
        if found is not None:
            self.trail.append(found)
            self.sightings += 1
        return drawn

    def close(self) -> None:
        print(f"camera {df.context().stream_id}: {self.sightings} sightings")


@df.graph(order="stream")
def track_cameras(*, folder: Path) -> None:
    # A source's stream_id is its index in the graph.
    frames = df.merge(*map(camera, range(CAMERAS)))
    drawn = Tracker()(frames, detect(frames))
    for index in range(CAMERAS):
        df.video.file_sink(df.select(drawn, index), folder / f"camera-{index}.mp4", fps=25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="the folder to write to")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with track_cameras.bind(folder=folder).start() as run:
        run.wait()


if __name__ == "__main__":
    main()
