"""From a detector's raw boxes to those in the picture. A box is `(left, top, right, bottom)` in pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc.compiler.errors import DflowError
from dflowc.vision._images import Array, fitted_size, require

HEADS = ("yolo", "ssd", "detr")


def decode_boxes(
    raw: Array,
    head: str,
    input_size: Any,
    image_size: Sequence[int] | None = None,
    *,
    letterboxed: bool = True,
    anchors: Array | None = None,
    variances: tuple[float, float] = (0.1, 0.2),
) -> Array:
    """Turns a detector's raw boxes into `(left, top, right, bottom)` in pixels.

    Args:
        raw: An array whose last axis is 4: a centre and a size, as `head` encodes them.
        head: "yolo" for pixels of the model's input, "detr" for fractions of it, or "ssd" for offsets to `anchors`.
        input_size: The `(height, width)` of the model's input, or one number for a square.
        image_size: The `(height, width)` of the original image, to map the boxes to it and clip them.
        letterboxed: Whether that image was letterboxed into the input, as opposed to stretched.
        anchors: For "ssd", a centre and a size for each box, as fractions of the input.
        variances: For "ssd", the factors of the offsets to the centres and to the sizes.
    """
    if head not in HEADS or (head == "ssd") != (anchors is not None):
        raise DflowError(
            "misconfig.option", 'decode_boxes: head is "yolo", "detr", or "ssd", which alone has anchors'
        )
    raw, anchors = _as_array(raw), None if anchors is None else _as_array(anchors)
    input_size = tuple(input_size[:2]) if isinstance(input_size, Sequence | np.ndarray) else (input_size,) * 2
    image_size = None if image_size is None else tuple(image_size[:2])
    if anchors is not None and anchors.ndim > 1 and raw.ndim > 1:
        require(anchors.shape[-2] == raw.shape[-2], "decode_boxes takes one anchor for each box")
    require(raw.ndim > 0 and raw.shape[-1] == 4, "decode_boxes takes an array whose last axis is 4")
    boxes = raw.astype(np.float32)
    centres, extents = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        priors = anchors.astype(np.float32)
        centres = priors[..., :2] + centres * variances[0] * priors[..., 2:]
        extents = priors[..., 2:] * np.exp(extents * variances[1])
    low, high = centres - extents / 2, centres + extents / 2
    sides = []
    for corner in (low, high):
        for at, axis in enumerate((1, 0)):
            side = corner[..., at] * (1 if head == "yolo" else input_size[axis])
            sides.append(
                side if image_size is None else _in_image(side, axis, input_size, image_size, letterboxed)
            )
    return np.stack(sides, axis=-1)


def _as_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else np.asarray(value)


def _in_image(side: Array, axis: int, frame: Sequence[Any], image: Sequence[Any], letterboxed: bool) -> Array:
    # A size that NumPy gave must not widen the boxes.
    frame, image = (
        [each.item() if isinstance(each, np.generic) else each for each in pair] for pair in (frame, image)
    )
    filled = (fitted_size(image, frame) if letterboxed else frame)[axis]
    mapped: Array = np.clip((side - (frame[axis] - filled) // 2) * (image[axis] / filled), 0, image[axis])
    return mapped


def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.45,
    *,
    classes: Array | None = None,
    max_count: int | None = None,
) -> Array:
    """Non-maximum suppression: the indices of the boxes to keep, best first.

    Args:
        boxes: An array of shape `n 4`, each row `(left, top, right, bottom)`.
        scores: One for each box; higher is better.
        iou_threshold: A box is dropped if its intersection over union with a better kept box is above this.
        classes: One for each box. If given, only boxes of one class suppress each other.
        max_count: The most boxes to keep.
    """
    boxes, scores = np.asarray(boxes, np.float64), np.asarray(scores, np.float64)
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    kinds = np.zeros(len(scores)) if classes is None else np.asarray(classes)
    require(
        scores.ndim == 1 and boxes.shape == (len(scores), 4), "nms takes boxes of shape n 4, and n scores"
    )
    require(kinds.shape == scores.shape, "nms takes one class for each box")
    areas = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)
    waiting = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    while len(waiting) and (max_count is None or len(kept) < max_count):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        corners = (
            np.maximum(boxes[best, :2], boxes[waiting, :2]),
            np.minimum(boxes[best, 2:], boxes[waiting, 2:]),
        )
        shared = (corners[1] - corners[0]).clip(0).prod(axis=1)
        overlaps = shared > iou_threshold * (areas[best] + areas[waiting] - shared)
        waiting = waiting[~(overlaps & (kinds[waiting] == kinds[best]))]
    return np.array(kept, np.int64)
