"""The examples' native functions, and the same for each peer, as its users would write them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numba
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from around_a_model import SCALE, ZERO_POINT, decode, quantize, segment, softmax, to_rgb
from prepare_photos import MEAN, STD, Image, fit, normalize

Array = np.ndarray
SIDE = 640


def letterbox(image: Image) -> Array:
    return normalize(fit(image, SIDE))


def xla_quantize(x: Any) -> Any:
    return (jnp.rint(x / SCALE) + ZERO_POINT).clip(-128, 127).astype(np.int8)


def xla_decode(deltas: Any, anchors: Any) -> Any:
    centres = anchors[:, :2] + deltas[:, :2] * 0.1 * anchors[:, 2:]
    halves = anchors[:, 2:] * jnp.exp(deltas[:, 2:] * 0.2) / 2
    return jnp.concatenate([centres - halves, centres + halves], axis=1).clip(0, 1)


def _fit(image: Any) -> tuple[int, int, int, int]:
    scale = min(SIDE / image.shape[0], SIDE / image.shape[1])
    rows, columns = round(image.shape[0] * scale), round(image.shape[1] * scale)
    return rows, columns, (SIDE - rows) // 2, (SIDE - columns) // 2


def xla_letterbox(image: Any) -> Any:
    """By lookups, which is many times faster here than jax.image.resize."""
    rows, columns, top, left = _fit(image)
    taps = []
    for count, extent in ((rows, image.shape[0]), (columns, image.shape[1])):
        centres = np.clip((np.arange(count) + 0.5) * extent / count - 0.5, 0, extent - 1)
        before = centres.astype(np.int32)
        taps.append((before, np.minimum(before + 1, extent - 1), (centres - before).astype(np.float32)))
    (y0, y1, down), (x0, x1, across) = taps
    upper, lower = (
        image[y][:, x0] * (1 - across[:, None]) + image[y][:, x1] * across[:, None] for y in (y0, y1)
    )
    resized = jnp.rint(upper + (lower - upper) * down[:, None, None]).astype(np.uint8)
    widths = ((top, SIDE - rows - top), (left, SIDE - columns - left), (0, 0))
    return normalize(jnp.pad(resized, widths, constant_values=114))


def xla_nv12(frame: Any) -> Any:
    height = frame.shape[0] * 2 // 3
    u, v = (frame[height:, first::2].repeat(2, 0).repeat(2, 1).astype(np.int16) - 128 for first in (0, 1))
    y = jnp.maximum(frame[:height], 16).astype(np.int16) - 16
    luma = y * 74 + (y >> 1) + (32 - 128 * 64)
    channels = (luma + 102 * v, luma - 25 * u - 52 * v, luma + 129 * u)
    return jnp.stack([(jnp.clip(each >> 6, -128, 127) + 128).astype(np.uint8) for each in channels], axis=-1)


def opencv_normalize(image: Array) -> Array:
    planes = np.empty((3, *image.shape[:2]), np.float32)
    for plane, channel, mean, std in zip(planes, cv2.split(image), MEAN.tolist(), STD.tolist(), strict=True):
        cv2.addWeighted(channel, 1 / 255 / std, channel, 0, -mean / std, plane, cv2.CV_32F)
    return planes


def opencv_letterbox(image: Array) -> Array:
    rows, columns, top, left = _fit(image)
    widths = (top, SIDE - rows - top, left, SIDE - columns - left)
    resized = cv2.resize(image, (columns, rows))
    return opencv_normalize(cv2.copyMakeBorder(resized, *widths, cv2.BORDER_CONSTANT, value=(114,) * 3))


jit = numba.njit(error_model="numpy")


@jit
def numba_normalize(image: Array) -> Array:
    planes = np.empty((3, image.shape[0], image.shape[1]), np.float32)
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            for c in range(3):
                planes[c, y, x] = (np.float32(image[y, x, c]) / np.float32(255) - MEAN[c]) / STD[c]
    return planes


@jit
def numba_letterbox(image: Array) -> Array:
    height, width = image.shape[:2]
    scale = min(SIDE / height, SIDE / width)
    rows, columns = round(height * scale), round(width * scale)
    framed = np.full((SIDE, SIDE, 3), 114, np.uint8)
    inside = framed[(SIDE - rows) // 2 :, (SIDE - columns) // 2 :]
    xs = np.clip((np.arange(columns) + 0.5) * width / columns - 0.5, 0, width - 1)
    for row in range(rows):
        y = min(max((row + 0.5) * height / rows - 0.5, 0), height - 1)
        above, below, down = image[int(y)], image[min(int(y) + 1, height - 1)], np.float32(y - int(y))
        for column in range(columns):
            x0 = int(xs[column])
            x1, across = min(x0 + 1, width - 1), np.float32(xs[column] - x0)
            for c in range(3):
                upper = above[x0, c] + (np.float32(above[x1, c]) - above[x0, c]) * across
                lower = below[x0, c] + (np.float32(below[x1, c]) - below[x0, c]) * across
                inside[row, column, c] = np.rint(upper + (lower - upper) * down)
    return numba_normalize(framed)


@jit
def numba_nv12(frame: Array) -> Array:
    height, width = frame.shape[0] * 2 // 3, frame.shape[1]
    rgb = np.empty((height, width, 3), np.uint8)
    for row in range(height):
        chroma = frame[height + row // 2]
        for x in range(width):
            y = max(np.int32(frame[row, x]), 16) - 16
            luma, u, v = y * 74 + (y >> 1) + 32, np.int32(chroma[x & ~1]) - 128, np.int32(chroma[x | 1]) - 128
            rgb[row, x, 0] = min(max((luma + 102 * v) >> 6, 0), 255)
            rgb[row, x, 1] = min(max((luma - 25 * u - 52 * v) >> 6, 0), 255)
            rgb[row, x, 2] = min(max((luma + 129 * u) >> 6, 0), 255)
    return rgb


@jit
def numba_quantize(x: Array) -> Array:
    flat, levels = x.ravel(), np.empty(x.size, np.int8)
    for at in range(x.size):
        level = np.rint(flat[at] / np.float32(SCALE)) + np.float32(ZERO_POINT)
        levels[at] = min(max(level, np.float32(-128)), np.float32(127))
    return levels.reshape(x.shape)


@jit
def numba_softmax(logits: Array) -> Array:
    result = np.empty_like(logits)
    for row in range(len(logits)):
        shifted = np.exp(logits[row] - logits[row].max())
        result[row] = shifted / shifted.sum()
    return result


@jit
def numba_segment(logits: Array) -> Array:
    labels = np.zeros(logits.shape[1:], np.uint8)
    for y in range(logits.shape[1]):
        best = logits[0, y].copy()
        for c in range(1, logits.shape[0]):
            for x in range(logits.shape[2]):
                labels[y, x] = c if logits[c, y, x] > best[x] else labels[y, x]
                best[x] = max(best[x], logits[c, y, x])
    return labels


@jit
def numba_decode(deltas: Array, anchors: Array) -> Array:
    boxes = np.empty_like(deltas)
    for at in range(len(deltas)):
        for side in range(2):
            centre = anchors[at, side] + deltas[at, side] * np.float32(0.1) * anchors[at, side + 2]
            half = anchors[at, side + 2] * np.exp(deltas[at, side + 2] * np.float32(0.2)) / np.float32(2)
            boxes[at, side], boxes[at, side + 2] = (
                min(max(centre - half, 0), 1),
                min(max(centre + half, 0), 1),
            )
    return boxes


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Array]
    inputs: tuple[Array, ...]
    xla: Callable[..., Any]
    numba: Callable[..., Array]
    opencv: Callable[..., Array] | None = None
    # How far a peer's result may be from NumPy's.
    tolerance: float = 1e-5


def cases() -> list[Case]:
    random = np.random.default_rng(0)

    def pixels(*shape: int) -> tuple[Array]:
        return (random.integers(0, 256, shape, np.uint8),)

    def floats(*shape: int) -> tuple[Array]:
        return (random.standard_normal(shape, np.float32),)

    def opencv_nv12(frame: Array) -> Array:
        return cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)

    boxes = (*floats(76_725, 4), random.random((76_725, 4), np.float32))
    return [
        Case(
            "normalise 640x640", normalize, pixels(640, 640, 3), normalize, numba_normalize, opencv_normalize
        ),
        Case(
            "letterbox 1080p",
            letterbox,
            pixels(1080, 1920, 3),
            xla_letterbox,
            numba_letterbox,
            opencv_letterbox,
            0.02,
        ),
        Case("NV12 1080p", to_rgb, pixels(1620, 1920), xla_nv12, numba_nv12, opencv_nv12, 1),
        Case(
            "int8 1x3x640x640",
            quantize,
            floats(1, 3, 640, 640),
            xla_quantize,
            numba_quantize,
            None,
            1,
        ),
        Case("softmax 256x1000", softmax, floats(256, 1000), jax.nn.softmax, numba_softmax),
        Case("argmax 21x512x512", segment, floats(21, 512, 512), segment, numba_segment),
        Case("boxes 76725x4", decode, boxes, xla_decode, numba_decode),
    ]
