"""Finds heads that have the shape that a contract asks for, but another meaning."""

import ast
import re
from typing import Any

from dflowc._models.onnx_file import OnnxFile
from dflowc._models.onnx_graph import INDICES


def misreading(post: dict[str, Any], label_count: int, model: OnnxFile) -> str | None:
    """How the postprocessing `post` would misread the model, if it would. The text completes "the contract ..."."""
    scores = post["scores"]
    origins = model.graph.origins(scores)
    if scores == post.get("boxes"):
        return f"names {scores} for both the scores and the boxes"
    if post["kind"] == "yolo":
        return _yolo_misreading(post, label_count, model, has_indices=not INDICES.isdisjoint(origins))
    activation = post.get("activation", "softmax")
    if activation != "none" and origins in ({("Softmax", 0)}, {("Sigmoid", 0)}):
        [(operator, _)] = origins
        remedy = 'write "activation": "none"' if "activation" in post else "a detr head gives logits"
        return f"applies {activation} to {scores}, which has been through {operator} already; {remedy}"
    return None


def _literal(model: OnnxFile, key: str) -> Any:
    """An entry of the metadata that Ultralytics writes, each as the repr of a Python value."""
    try:
        return ast.literal_eval(model.metadata.get(key, "None"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _yolo_misreading(
    post: dict[str, Any], label_count: int, model: OnnxFile, *, has_indices: bool
) -> str | None:
    reads = "has a yolo head, which is a centre and a size in pixels and a score for each class"
    arguments, names = _literal(model, "args"), _literal(model, "names")
    says_end_to_end = model.metadata.get("end2end", "").lower() in ("true", "1") or (
        isinstance(arguments, dict) and arguments.get("nms") is True
    )
    if has_indices or (says_end_to_end and post["layout"] == "boxes_first"):
        return (
            f"{reads}, but {post['scores']} is end-to-end: corners, a score and a class; "
            "export the model without NMS and with end2end=False"
        )
    if (task := model.metadata.get("task")) in ("pose", "segment", "obb", "classify"):
        return f"{reads}, but the model's task is {task}"
    if re.search(
        r"\brt-?detr", f"{model.metadata.get('head')} {model.metadata.get('description')}", re.IGNORECASE
    ):
        return f"{reads}, but the model is an RT-DETR, whose boxes are fractions of the image"
    if isinstance(names, dict | list) and len(names) != label_count:
        return f"has {label_count} labels, but the model's metadata names {len(names)} classes"
    return None
