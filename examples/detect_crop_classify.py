"""Finds the coins in a photograph, crops each, sizes the crops in batches, and puts them back with their frame.

python examples/detect_crop_classify.py

The photograph, of Greek coins from Pompeii in the Brooklyn Museum, comes with scikit-image and has no known copyright.
"""

from collections.abc import Iterator

import numpy as np

import dflowc as df

Box = tuple[slice, slice]
CROP = 64


@df.pyflow(outputs=1)
def detect(frame: np.ndarray) -> Iterator[Box]:
    from scipy import ndimage
    from skimage import feature

    outlines = ndimage.binary_closing(feature.canny(frame / 255, sigma=2), iterations=2)
    for box in ndimage.find_objects(ndimage.label(ndimage.binary_fill_holes(outlines))[0]):
        if min(frame[box].shape) > 25:
            yield box


@df.pyflow(replicas=2)
def crop(frame: np.ndarray, box: Box) -> np.ndarray:
    patch = frame[box][:CROP, :CROP]
    return np.pad(patch, [(0, CROP - size) for size in patch.shape])


@df.pyflow(batch=df.Batch(16, timeout=0.005))
def classify(crops: np.ndarray) -> np.ndarray:
    return np.where((crops > 0).mean(axis=(1, 2)) > 0.55, "large", "small")


@df.pyflow
def report(frame: np.ndarray, labels: list[str]) -> str:
    return f"{frame.shape[1]}x{frame.shape[0]}: {labels.count('large')} large and {labels.count('small')} small coins"


@df.graph
def count_coins(frame: df.Stream) -> df.Stream:
    boxes = detect(frame)
    crops = crop(frame, boxes)
    labels = classify(crops)
    return report(frame, df.gather(labels))


if __name__ == "__main__":
    from skimage import data

    coins = data.coins()
    with count_coins.start() as run:
        print(*run.map([coins, np.zeros_like(coins), coins[:160]]), sep="\n")
