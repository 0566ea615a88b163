"""A model archive's contract.json: read strictly, and held against its model. See docs/models.md for the format."""

import difflib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflowc._models.onnx_file import OnnxFile
from dflowc.compiler import ir, specs
from dflowc.compiler.bundle.json_file import read_json
from dflowc.compiler.errors import DflowError

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_SIDE = 2**15

Contract = dict[str, Any]
# A test, and what passes it.
_Rule = tuple[Callable[[Any], bool], str]
_REQUIRED = object()


class Disagreement(Exception):
    """Its text completes "the contract ..."."""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _one_of(*values: str) -> _Rule:
    return (lambda value: value in values), " or ".join(map(json.dumps, values))


def _list_of(rule: _Rule, length: int | None = None) -> _Rule:
    test, what = rule
    return (
        lambda value: (
            type(value) is list and len(value) == (length or len(value) or 1) and all(map(test, value))
        ),
        f"a list of {length or 'one or more'} of {what}",
    )


_TEXT: _Rule = (lambda value: type(value) is str, "text")
_FLAG: _Rule = (lambda value: type(value) is bool, "true or false")
_NUMBER: _Rule = (_is_number, "a number")
_POSITIVE: _Rule = (lambda value: _is_number(value) and value > 1e-30, "a number above 0")
_FRACTION: _Rule = (lambda value: _is_number(value) and 0 <= value <= 1, "a number from 0 to 1")
_COUNT: _Rule = (lambda value: type(value) is int and 0 < value < 2**31, "a whole number above 0")
_LEVEL: _Rule = (lambda value: type(value) is int and 0 <= value <= 255, "a whole number from 0 to 255")
_OBJECT: _Rule = (lambda value: type(value) is dict, "an object")

_DETECTOR = {"score_threshold": (_FRACTION, 0.25), "max_detections": (_COUNT, 300)}
_SUPPRESSING = {**_DETECTOR, "iou_threshold": (_FRACTION, 0.45)}
_TWO_OUTPUTS = {"scores": (_TEXT, _REQUIRED), "boxes": (_TEXT, _REQUIRED)}
_ACTIVATIONS = _one_of("softmax", "sigmoid", "none")
_KINDS: dict[str, dict[str, tuple[_Rule, Any]]] = {
    "classification": {
        "scores": (_TEXT, None),
        "activation": (_ACTIVATIONS, _REQUIRED),
        "top_k": (_COUNT, 5),
    },
    "yolo": {
        **_SUPPRESSING,
        "scores": (_TEXT, None),
        "layout": (_one_of("features_first", "boxes_first"), _REQUIRED),
        "objectness": (_FLAG, False),
    },
    "ssd": {
        **_SUPPRESSING,
        **_TWO_OUTPUTS,
        "activation": (_ACTIVATIONS, _REQUIRED),
        "anchors": (_list_of(_list_of(_NUMBER, 4)), _REQUIRED),
        "variances": (_list_of(_POSITIVE, 2), [0.1, 0.2]),
    },
    "detr": {**_DETECTOR, **_TWO_OUTPUTS},
}


def _fields(given: Any, where: str, rules: dict[str, tuple[_Rule, Any]]) -> Contract:
    """With the defaults filled in. A key that is not known is refused, or a typo would pass as a default."""
    if type(given) is not dict:
        raise Disagreement(
            f"has {json.dumps(given):.60} for {where or 'its content'}, which must be an object"
        )
    prefix = f"{where}." if where else ""
    for key in sorted(given.keys() - rules.keys()):
        close = difflib.get_close_matches(key, rules, n=1) or list(rules)
        raise Disagreement(f"has the unknown key {prefix}{key}; it may have {', '.join(close)}")
    found = {}
    for key, ((test, what), default) in rules.items():
        value = given.get(key)
        if value is None and default is _REQUIRED:
            raise Disagreement(f"lacks {prefix}{key}, which is {what}")
        if value is not None and not test(value):
            raise Disagreement(f"has {json.dumps(value):.60} for {prefix}{key}, which must be {what}")
        found[key] = default if value is None else value
    return found


def _quantization(given: Any, where: str) -> Contract | None:
    zero_point: _Rule = (lambda value: type(value) is int and abs(value) < 2**31, "a whole number")
    return given and _fields(given, where, {"scale": (_POSITIVE, _REQUIRED), "zero_point": (zero_point, 0)})


def _input(given: Any, where: str) -> Contract:
    size: _Rule = (lambda value: value is None or _COUNT[0](value), "sizes or nulls")
    shape: _Rule = (
        lambda value: value == [] or _list_of(size)[0](value),
        "a list of sizes, with null for any",
    )
    rules = {
        "name": (_TEXT, _REQUIRED),
        "dtype": (_one_of(*ir.DTYPES), _REQUIRED),
        "shape": (shape, _REQUIRED),
        "layout": (_one_of("NCHW", "NHWC"), None),
        "quantization": (_OBJECT, None),
    }
    found = _fields(given, where, rules)
    return {**found, "quantization": _quantization(found["quantization"], f"{where}.quantization")}


def _preprocessing(given: Any, inputs: list[Contract]) -> Contract:
    crop: _Rule = (lambda value: _is_number(value) and 0.1 <= value <= 1, "a number from 0.1 to 1")
    rules = {
        "color": (_one_of("RGB", "BGR"), "RGB"),
        "resize": (_one_of("stretch", "letterbox", "center_crop"), _REQUIRED),
        "method": (_one_of("bilinear", "nearest"), "bilinear"),
        "fill": (_LEVEL, 114),
        "crop_fraction": (crop, 1),
        "divisor": (_POSITIVE, 1),
        "mean": (_list_of(_NUMBER, 3), [0, 0, 0]),
        "std": (_list_of(_POSITIVE, 3), [1, 1, 1]),
    }
    found, port = _fields(given, "preprocessing", rules), inputs[0]
    sizes = dict(zip(port["layout"] or "", port["shape"], strict=False))
    is_image = (
        len(inputs) == 1 and len(port["shape"]) == 4 and sizes.get("C") == 3 and sizes.get("N") in (1, None)
    )
    if not is_image or not all(0 < (sizes[side] or 0) <= MAX_SIDE for side in "HW"):
        raise Disagreement(
            f"has preprocessing, which needs one input with a layout, 3 channels, a batch of 1 or null, "
            f"and a height and width of up to {MAX_SIDE:,}"
        )
    is_raw = (found["divisor"], found["mean"], found["std"]) == (1, [0, 0, 0], [1, 1, 1])
    is_float = port["dtype"].startswith("float")
    if is_float == bool(port["quantization"]) and not (port["dtype"] == "uint8" and is_raw):
        raise Disagreement(f"must {'not ' * is_float}have a quantization for an input of {port['dtype']}")
    if port["quantization"] and port["dtype"] not in ("int8", "uint8", "int16", "uint16"):
        raise Disagreement(f"quantizes to {port['dtype']}, which is not an integer of 8 or 16 bits")
    return found


def _postprocessing(given: Contract, contract: Contract) -> Contract:
    kind = _fields({"kind": given.get("kind")}, "postprocessing", {"kind": (_one_of(*_KINDS), _REQUIRED)})[
        "kind"
    ]
    found = _fields(
        given, "postprocessing", {"kind": (_TEXT, None), "quantization": (_OBJECT, {}), **_KINDS[kind]}
    )
    if contract["labels"] is None:
        raise Disagreement("has postprocessing, but no labels")
    if kind != "classification" and (contract["preprocessing"] or {}).get("resize") not in (
        "stretch",
        "letterbox",
    ):
        raise Disagreement('has a detector, which needs preprocessing with "stretch" or "letterbox"')
    pairs = found["quantization"].items()
    return {
        **found,
        "quantization": {name: _quantization(each, f"quantization of {name}") for name, each in pairs},
    }


def read(path: Path) -> Any:
    """Raises OSError too."""
    try:
        return read_json(path, MAX_BYTES)
    except ValueError as error:
        raise Disagreement(f"cannot be read as JSON: {error}") from None


def parse(given: Any) -> Contract:
    version = given.get("format_version") if type(given) is dict else None
    if type(version) is int and version > FORMAT_VERSION:
        message = f"the contract has format_version {version}, and this dflowc reads up to {FORMAT_VERSION}"
        raise DflowError("misconfig.version", message)
    name: _Rule = (
        lambda value: type(value) is str and value.isprintable() and bool(value.strip()),
        "one line of text",
    )
    rules = {
        "format_version": (_COUNT, _REQUIRED),
        "name": (name, "model"),
        "inputs": (_list_of(_OBJECT), _REQUIRED),
        "preprocessing": (_OBJECT, None),
        "postprocessing": (_OBJECT, None),
        "labels": (_list_of(_TEXT), None),
    }
    contract = _fields(given, "", rules)
    contract["inputs"] = [_input(each, f"inputs[{at}]") for at, each in enumerate(contract["inputs"])]
    if contract["preprocessing"] is not None:
        contract["preprocessing"] = _preprocessing(contract["preprocessing"], contract["inputs"])
    elif any(each["quantization"] for each in contract["inputs"]):
        raise Disagreement("quantizes an input, which needs preprocessing")
    if contract["postprocessing"] is not None:
        contract["postprocessing"] = _postprocessing(contract["postprocessing"], contract)
    return contract


def head_shapes(contract: Contract) -> dict[str, tuple[int | None, ...]]:
    """By the key that names the output: its shape for one image. None is any size."""
    post, classes = contract["postprocessing"], len(contract["labels"])
    match post["kind"]:
        case "classification":
            return {"scores": (classes,)}
        case "yolo":
            features = 4 + post["objectness"] + classes
            return {"scores": (features, None) if post["layout"] == "features_first" else (None, features)}
    # With one more class, for no object.
    count = len(post["anchors"]) if post["kind"] == "ssd" else None
    return {"scores": (count, classes + 1), "boxes": (count, 4)}


def fits(sizes: tuple[Any, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(sizes) == len(wanted) and all(
        not isinstance(size, int) or each in (None, size) for size, each in zip(sizes, wanted, strict=True)
    )


def shape_text(sizes: Any) -> str:
    return f"[{' '.join('any' if each is None else str(each) for each in sizes)}]"


def hold_against(contract: Contract, model: OnnxFile) -> Contract:
    """The same, with each output of its head named."""
    ports = {port.name: port for port in model.inputs}
    if [each["name"] for each in contract["inputs"]] != list(ports):
        raise Disagreement(f"must list the model's inputs in their order: {', '.join(ports)}")
    for each in contract["inputs"]:
        spec = ports[each["name"]].spec
        sizes = specs.sizes(spec) if spec else None
        is_open = sizes is not None and any(
            isinstance(a, int) and b is None for a, b in zip(sizes, each["shape"], strict=False)
        )
        if (
            not spec
            or specs.dtype_name(spec) != each["dtype"]
            or is_open
            or not (sizes is None or fits(sizes, each["shape"]))
        ):
            raise Disagreement(
                f"says that {each['name']} is {each['dtype']}{shape_text(each['shape'])}, but the model takes {spec}"
            )
    if (post := contract["postprocessing"]) is None:
        return contract
    outputs = {port.name: port.spec for port in model.outputs}
    names = {
        key: post[key] or (next(iter(outputs)) if len(outputs) == 1 else "") for key in head_shapes(contract)
    }
    for name in (*names.values(), *post["quantization"]):
        if name not in outputs:
            raise Disagreement(f"must name outputs of the model for its head, which are {', '.join(outputs)}")
    for key, wanted in head_shapes(contract).items():
        spec, sizes = outputs[names[key]], model.declared[names[key]]
        if sizes is not None and not fits(sizes, (1, *wanted)):
            labels = f"{len(contract['labels'])} labels and a {post['kind']} head"
            raise Disagreement(
                f"has {labels}, so {names[key]} must be {shape_text((1, *wanted))}, but it is "
                f"{shape_text(size or None for size in sizes)}"
            )
        is_float = bool(spec) and str(spec).startswith("float")
        if is_float == bool(post["quantization"].get(names[key])):
            raise Disagreement(
                f"must {'not ' * is_float}have a quantization for the output {names[key]}, which is {spec}"
            )
    return {**contract, "postprocessing": {**post, **names}}
