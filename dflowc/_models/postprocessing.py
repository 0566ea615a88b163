"""From a head's outputs for one image to labels and boxes."""

import functools
from typing import Any

import numpy as np

from dflowc import vision
from dflowc._models.contract import Contract, fits, head_shapes, shape_text
from dflowc._models.preprocessing import input_size
from dflowc.compiler.errors import DflowError

Found = list[dict[str, Any]]


def _activated(logits: np.ndarray, activation: str) -> np.ndarray:
    if activation == "softmax":
        shifted = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(shifted / shifted.sum(axis=-1, keepdims=True))
    return np.asarray(np.exp(-np.logaddexp(0, -logits))) if activation == "sigmoid" else logits


def _of_one_image(value: Any, name: str, wanted: tuple[int | None, ...], contract: Contract) -> np.ndarray:
    array = np.asarray(value)
    array = array[0] if array.shape[:1] == (1,) and array.ndim > len(wanted) else array
    if not fits(array.shape, wanted):
        message = f"{name} is {shape_text(array.shape)}, but {len(contract['labels'])} labels need {shape_text(wanted)}"
        raise DflowError("misconfig.type", message, hint="correct the contract, and pack the model again")
    levels = contract["postprocessing"]["quantization"].get(name)
    array = array.astype(np.float32, copy=False)
    return (array - levels["zero_point"]) * levels["scale"] if levels else array


def _entry(contract: Contract, index: Any, score: Any) -> dict[str, Any]:
    return {"label": contract["labels"][index], "index": int(index), "score": float(score)}


def interpret(contract: Contract, values: tuple[Any, ...]) -> Found:
    post, shapes = contract["postprocessing"], head_shapes(contract)
    scores, *boxes = (
        _of_one_image(value, post[key], wanted, contract)
        for value, (key, wanted) in zip(values, shapes.items(), strict=False)
    )
    match post["kind"]:
        case "classification":
            scores = _activated(scores, post["activation"])
            return [
                _entry(contract, at, scores[at]) for at in np.argsort(-scores, kind="stable")[: post["top_k"]]
            ]
        case "yolo":
            rows = scores.T if post["layout"] == "features_first" else scores
            boxes, scores = [rows[:, :4]], rows[:, 5:] * rows[:, 4:5] if post["objectness"] else rows[:, 4:]
        case "ssd":
            scores = _activated(scores, post["activation"])[:, 1:]
        case "detr":
            scores = _activated(scores, "softmax")[:, :-1]
    return _detections(contract, boxes[0], scores, values[len(shapes)])


def _detections(contract: Contract, raw: np.ndarray, class_scores: np.ndarray, size: Any) -> Found:
    post = contract["postprocessing"]
    [chosen] = np.nonzero(class_scores.max(axis=1) >= post["score_threshold"])
    classes = class_scores[chosen].argmax(axis=1)
    scores = class_scores[chosen, classes]
    priors: dict[str, Any] = {}
    if post["kind"] == "ssd":
        anchors = np.array([post["anchors"][at] for at in chosen], np.float32)
        priors = {"anchors": np.reshape(anchors, (-1, 4)), "variances": post["variances"]}
    is_letterboxed = contract["preprocessing"]["resize"] == "letterbox"
    image_size = (int(size[0]), int(size[1]))
    decode = functools.partial(vision.decode_boxes, raw[chosen], post["kind"], input_size(contract), **priors)
    boxes = decode(image_size=image_size, letterboxed=is_letterboxed)
    # Clipping changes overlaps, so those are taken before it. DETR gives each object once, and none is above 1.
    [seen] = np.nonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    overlap = post.get("iou_threshold", 2)
    kept = seen[
        vision.nms(
            decode()[seen], scores[seen], overlap, classes=classes[seen], max_count=post["max_detections"]
        )
    ]
    return [{**_entry(contract, classes[at], scores[at]), "box": boxes[at].tolist()} for at in kept]
