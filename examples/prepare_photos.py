"""Prepares photographs for a detector with two native functions, which fuse, and times that against NumPy.

python examples/prepare_photos.py
"""

import functools
import timeit
from collections.abc import Callable
from typing import Annotated

import numpy as np

import dflowc as df

Image = Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]
Planes = Annotated[np.ndarray, df.Spec(np.float32, "3 h w")]

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


@df.pyflow(native=True)
def fit(image: Image, side: int) -> np.ndarray:
    return df.vision.letterbox(image, side)


@df.pyflow(native=True)
def normalize(image: Image) -> Planes:
    return ((image.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


@df.graph
def prepare(image: df.Stream, *, side: int = 640) -> df.Stream:
    return normalize(fit(image, side))


def in_numpy(photo: np.ndarray) -> np.ndarray:
    """Outside a graph, they are the ordinary functions."""
    return np.ascontiguousarray(normalize(fit(photo, 640)))


def milliseconds(function: Callable[[np.ndarray], object], photo: np.ndarray) -> float:
    return 1000 * min(timeit.repeat(functools.partial(function, photo), number=1, repeat=10))


def main() -> None:
    import skimage.data

    with prepare.start() as run:
        for name in ("astronaut", "coffee", "chelsea", "rocket", "hubble_deep_field"):
            photo = getattr(skimage.data, name)()
            verdict = "the same bits" if run(photo).tobytes() == in_numpy(photo).tobytes() else "DIFFERENT"
            theirs, ours = milliseconds(in_numpy, photo), milliseconds(run, photo)
            print(
                f"{name:18} NumPy {theirs:5.1f} ms, native {ours:4.2f} ms: {theirs / ours:3.0f}x as fast, {verdict}"
            )


if __name__ == "__main__":
    main()
