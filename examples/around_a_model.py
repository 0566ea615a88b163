"""What commonly comes before and after a model, as native functions. Their C++ is in generated/around_a_model.

dflowc show examples/around_a_model.py --format ir
"""

from typing import Annotated

import numpy as np

import dflowc as df

Boxes = Annotated[np.ndarray, df.Spec(np.float32, "n 4")]

SCALE, ZERO_POINT = 0.0173, 3


@df.pyflow(native=True)
def to_rgb(frame: Annotated[np.ndarray, df.Spec(np.uint8, "rows w")]) -> np.ndarray:
    return df.vision.nv12_to_rgb(frame)


@df.pyflow(native=True)
def quantize(x: Annotated[np.ndarray, df.Spec(np.float32, "n c h w")]) -> np.ndarray:
    return (np.rint(x / SCALE) + ZERO_POINT).clip(-128, 127).astype(np.int8)


@df.pyflow(native=True)
def softmax(logits: Annotated[np.ndarray, df.Spec(np.float32, "n k")]) -> np.ndarray:
    shifted = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


@df.pyflow(native=True)
def segment(logits: Annotated[np.ndarray, df.Spec(np.float32, "classes h w")]) -> np.ndarray:
    return logits.argmax(axis=0).astype(np.uint8)


@df.pyflow(native=True)
def decode(deltas: Boxes, anchors: Boxes) -> Boxes:
    """From offsets to anchors, which are centres and sizes, to corners."""
    centres = anchors[:, :2] + deltas[:, :2] * 0.1 * anchors[:, 2:]
    halves = anchors[:, 2:] * np.exp(deltas[:, 2:] * 0.2) / 2
    return np.concatenate([centres - halves, centres + halves], axis=1).clip(0, 1)
