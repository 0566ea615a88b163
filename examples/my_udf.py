"""A first pipeline: a function that is compiled, a class with state, and specs that are checked before anything runs.

python examples/my_udf.py
"""

from typing import Annotated

import numpy as np

import dflowc as df

Image = Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]
Planes = Annotated[np.ndarray, df.Spec(np.float32, "3 h w")]


@df.pyflow(native=True)
def to_planes(image: Image) -> Planes:
    return (image.astype(np.float32) / 255).transpose(2, 0, 1)


@df.pyflow
class Brightest:
    def __init__(self, floor: float) -> None:
        self.best = floor

    def __call__(self, planes: Planes) -> float:
        self.best = max(self.best, float(planes.mean()))
        return self.best


@df.graph
def pipeline(image: df.Stream, *, floor: float = 0.0) -> df.Stream:
    return Brightest(floor)(to_planes(image))


if __name__ == "__main__":
    with pipeline.start() as run:
        frames = [np.full((480, 640, 3), level, np.uint8) for level in (51, 204, 102)]
        print([round(best, 2) for best in run.map(frames)])
