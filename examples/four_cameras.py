"""Four cameras feed one graph. One stalls, and under order="stream" the other three keep their frame rate.

python examples/four_cameras.py
"""

import collections
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

import dflowc as df

CAMERAS = 4
FRAME_RATE = 30
FRAMES = 60
# This camera's analysis blocks on one frame, and later the camera itself goes silent.
FAULTY_CAMERA = 2
BLOCKING_FRAME = 5
SILENT_FRAME = 40


def stall_for_a_second() -> None:
    time.sleep(1)


@df.pyflow
def camera(index: int, stall: Callable[[], None]) -> Iterator[np.ndarray]:
    """Stands in for a device. Each frame is filled with its own number."""
    for number in range(FRAMES):
        if (index, number) == (FAULTY_CAMERA, SILENT_FRAME):
            stall()
        time.sleep(1 / FRAME_RATE)
        yield np.full((120, 160), number, np.uint8)


# With a replica for each camera, a camera whose calls block cannot occupy those of the others.
@df.pyflow(replicas=CAMERAS, balance="stream")
def analyse(frame: np.ndarray, stall: Callable[[], None]) -> int:
    brightness = int(frame.mean())
    if (df.context().stream_id, brightness) == (FAULTY_CAMERA, BLOCKING_FRAME):
        stall()
    return brightness


@df.graph(order="stream")
def watch(*, stall: Callable[[], None] = stall_for_a_second) -> df.Stream:
    # A source's stream_id is its index in the graph.
    return analyse(df.merge(*(camera(index, stall) for index in range(CAMERAS))), stall)


def report(run: df.Run) -> None:
    arrivals = collections.defaultdict(list)
    for sample in run:
        arrivals[sample.stream_id].append(time.monotonic())
    for index, times in sorted(arrivals.items()):
        rate = (len(times) - 1) / (times[-1] - times[0])
        pause = max(after - before for before, after in itertools.pairwise(times))
        print(f"  camera {index}: {len(times)} frames, {rate:.0f} a second, longest pause {pause:.2f} s")


if __name__ == "__main__":
    for order in ("run", "stream"):
        print(f'order="{order}"')
        with watch.start(order=order) as run:
            report(run)
