"""Image operations.

An image is `h w` or `h w channels`. A size is `(height, width)`, as in a shape, or one number for a square.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc.compiler.errors import DflowError

Array = np.ndarray[Any, Any]


def require(holds: Any, problem: str) -> None:
    """Raises unless `holds`. In a native function, a condition on a named size becomes a check in each call."""
    if hasattr(holds, "require_at_run_time"):
        holds.require_at_run_time(problem)
    elif not holds:
        raise DflowError("misconfig.type", problem, hint="see df.vision in docs/native.md")


def _height_and_width(image: Array, size: Any, method: str, function: str) -> tuple[Any, Any]:
    pair = tuple(size) if isinstance(size, tuple | list) or getattr(size, "ndim", 0) > 0 else (size, size)
    if method not in ("bilinear", "nearest"):
        raise DflowError("misconfig.option", f'{function}: method is "bilinear" or "nearest", not {method!r}')
    if len(pair) != 2 or any(isinstance(each, float | np.floating | str | None) for each in pair):
        raise DflowError("misconfig.option", f"{function}: size is an int or (height, width), not {size!r}")
    require(getattr(image, "ndim", 0) in (2, 3), f"{function} takes an array of shape h w, or h w channels")
    require(
        method == "nearest" or image.dtype.kind in "iuf",
        f'{function} takes {image.dtype} only with method="nearest"',
    )
    height, width = (each.item() if isinstance(each, np.integer) else each for each in pair)
    for extent in (*image.shape[:2], height, width):
        require(extent > 0, f"{function} needs a height and a width of at least 1")
    return height, width


def _neighbours(image: Array, axis: int, count: Any, dtype: Any) -> tuple[Array, Array]:
    """For each new pixel along the axis, the old one before its centre, and the weight of the one after."""
    extent = image.shape[axis]
    centres = np.clip((np.arange(count, like=image) + 0.5) * (extent / count) - 0.5, 0, extent - 1)
    before = centres.astype(np.int32)
    weights = (centres - before).astype(dtype)
    return before, np.expand_dims(weights, tuple(range(1, image.ndim - axis)))


def _resized(image: Array, height: Any, width: Any, method: str) -> Array:
    if method == "nearest":
        for axis, count in enumerate((height, width)):
            # As OpenCV rounds it, which differs from the exact ratio at a few sizes.
            places = np.arange(count, like=image) * (1 / (count / image.shape[axis]))
            image = np.take(image, places.astype(np.int32), axis, mode="clip")
        return image
    dtype = np.promote_types(image.dtype, np.float32)
    (top, down), (left, across) = _neighbours(image, 0, height, dtype), _neighbours(image, 1, width, dtype)

    def along_row(rows: Array) -> Array:
        lines = np.take(image, rows, 0, mode="clip")
        first, second = (
            np.take(lines, columns, 1, mode="clip").astype(dtype) for columns in (left, left + 1)
        )
        blend: Array = first + (second - first) * across
        return blend

    upper, lower = along_row(top), along_row(top + 1)
    result = upper + (lower - upper) * down
    resized: Array = (result if image.dtype.kind == "f" else np.rint(result)).astype(image.dtype)
    return resized


def resize(image: Array, size: int | tuple[int, int], method: str = "bilinear") -> Array:
    """The image at another size, in its own dtype.

    Args:
        image: An array of shape `h w` or `h w channels`.
        size: The new `(height, width)`, or one number for a square.
        method: "bilinear" or "nearest". Neither smooths the image first.
    """
    return _resized(image, *_height_and_width(image, size, method, "resize"), method)


def fitted_size(image: Sequence[Any], frame: Sequence[Any]) -> tuple[Any, ...]:
    """The part of the frame that a letterboxed image of this size fills."""
    scale = np.minimum(frame[0] / image[0], frame[1] / image[1])
    return tuple(
        np.clip(np.rint(n * scale).astype(np.int64), 1, most).item()
        for n, most in zip(image, frame, strict=True)
    )


def letterbox(image: Array, size: int | tuple[int, int], fill: Any = 114, method: str = "bilinear") -> Array:
    """The image, as large as fits without distortion, in the middle of a frame. An odd row or column of padding comes last.

    Args:
        image: An array of shape `h w` or `h w channels`.
        size: The frame's `(height, width)`, or one number for a square.
        fill: The padding: one value, or one for each channel.
        method: "bilinear" or "nearest", as for `resize`.
    """
    height, width = _height_and_width(image, size, method, "letterbox")
    rows, columns = fitted_size(image.shape[:2], (height, width))
    framed = _resized(image, rows, columns, method)
    for axis, spare in ((1, width - columns), (0, height - rows)):
        before, after = (
            np.full((*framed.shape[:axis], count, *framed.shape[axis + 1 :]), fill, image.dtype, like=image)
            for count in (spare // 2, spare - spare // 2)
        )
        framed = np.concatenate([before, framed, after], axis)
    return framed


def nv12_to_rgb(frame: Array) -> Array:
    """Converts an NV12 frame to `uint8[h w 3]` RGB, by BT.601 with limited range.

    `frame` is `uint8` of shape `(h * 3 / 2, w)`, with the luma above the interleaved chroma.
    """
    require(
        getattr(frame, "ndim", 0) == 2 and frame.dtype == np.uint8,
        "nv12_to_rgb takes uint8 of shape (h * 3 / 2, w)",
    )
    half_height, half_width = frame.shape[0] // 3, frame.shape[1] // 2
    require(frame.shape[0] == 3 * half_height, "an NV12 frame has h * 3 / 2 rows, for an even h")
    require(frame.shape[1] == 2 * half_width, "an NV12 frame has an even width")
    frame = frame[: 3 * half_height, : 2 * half_width]
    u, v = (
        frame[2 * half_height :, first::2].repeat(2, 0).repeat(2, 1).astype(np.int16) - 128
        for first in (0, 1)
    )
    # In 64ths and about the middle grey, so that all of it fits in 16 bits. 74.5 / 64 is 255 / 219.
    y = np.maximum(frame[: 2 * half_height], 16).astype(np.int16) - 16
    luma = y * 74 + (y >> 1) + (32 - 128 * 64)
    channels = (luma + 102 * v, luma - 25 * u - 52 * v, luma + 129 * u)
    return np.stack([(np.clip(each >> 6, -128, 127) + 128).astype(np.uint8) for each in channels], axis=-1)
