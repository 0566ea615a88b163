"""The function that a contract's preprocessing stands for. It is plain NumPy, written to be compiled."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from dflowc import vision
from dflowc._models.contract import Contract
from dflowc.compiler.specs import Spec

Image = Annotated[np.ndarray, Spec(np.uint8, "h w 3")]


def input_size(contract: Contract) -> tuple[int, int]:
    [port] = contract["inputs"]
    sizes = dict(zip(port["layout"], port["shape"], strict=True))
    return sizes["H"], sizes["W"]


def _cropped(image: np.ndarray, size: tuple[int, int], steps: Contract) -> np.ndarray:
    """The middle of the image, once it is just large enough for that to be `crop_fraction` of a side."""
    scale = (
        np.maximum(*(side / extent for side, extent in zip(size, image.shape, strict=False)))
        / steps["crop_fraction"]
    )
    rows, columns = (
        np.maximum(np.rint(extent * scale).astype(np.int64), side).item()
        for side, extent in zip(size, image.shape, strict=False)
    )
    image = vision.resize(image, (rows, columns), steps["method"])
    for axis, (side, extent) in enumerate(zip(size, (rows, columns), strict=True)):
        image = np.take(image, np.arange(side, like=image) + (extent - side) // 2, axis, mode="clip")
    return image


def _tensor(image: np.ndarray, contract: Contract) -> np.ndarray:
    steps, [port], size = contract["preprocessing"], contract["inputs"], input_size(contract)
    if steps["resize"] == "center_crop":
        x = _cropped(image, size, steps)
    elif steps["resize"] == "letterbox":
        x = vision.letterbox(image, size, steps["fill"], steps["method"])
    else:
        x = vision.resize(image, size, steps["method"])
    x = x[..., ::-1] if steps["color"] == "BGR" else x
    if port["dtype"] != "uint8" or port["quantization"]:
        x = (x.astype(np.float32) / steps["divisor"] - np.float32(steps["mean"])) / np.float32(steps["std"])
    if levels := port["quantization"]:
        span = np.iinfo(port["dtype"])
        x = np.clip(np.rint(x / levels["scale"]) + levels["zero_point"], span.min, span.max)
    return (x.transpose(2, 0, 1) if port["layout"] == "NCHW" else x).astype(port["dtype"])


def function_for(contract: Contract, *, is_batched: bool, gives_size: bool) -> Callable[..., Any]:
    """Where the runtime stacks a batch, it adds the first axis."""

    def preprocess(image: Image) -> Any:
        tensor = _tensor(image, contract)
        tensor = tensor if is_batched else tensor[None]
        return (tensor, np.asarray(image.shape[:2], np.int64, like=image)) if gives_size else tensor

    return preprocess
