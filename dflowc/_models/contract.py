"""A model archive's contract.json: its schema, and the check that it fits its model. docs/models.md has the format."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from dflowc._models.onnx_file import OnnxFile
from dflowc.compiler import specs
from dflowc.compiler.bundle.json_file import read_json
from dflowc.compiler.errors import DflowError
from dflowc.compiler.options import is_name

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_SIDE = 2**15

# A checked contract, or a part of one: plain JSON values, with the defaults filled in.
Contract = dict[str, Any]

# Each description completes "which must be ..." in a message.
_Text = Annotated[str, Meta(description="text")]
_Object = Annotated[dict[str, Any], Meta(description="an object")]
_Number = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Positive = Annotated[float, Meta(gt=1e-30, le=1e30, description="a number above 0")]
_Fraction = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
_Count = Annotated[int, Meta(gt=0, lt=2**31, description="a whole number above 0")]
_Activation = Literal["softmax", "sigmoid", "none"]


class _Quantization(Struct):
    scale: _Positive
    zero_point: Annotated[int, Meta(gt=-(2**31), lt=2**31, description="a whole number")] = 0


class _Input(Struct):
    name: _Text
    dtype: Literal[specs.DTYPES]  # type: ignore[valid-type]
    shape: Annotated[list[_Count | None], Meta(description="a list of sizes, with null for any")]
    layout: Literal["NCHW", "NHWC"] | None = None
    quantization: _Object | None = None


class _Preprocessing(Struct, kw_only=True):
    color: Literal["RGB", "BGR"] = "RGB"
    resize: Literal["stretch", "letterbox", "center_crop"]
    method: Literal["bilinear", "nearest"] = "bilinear"
    fill: Annotated[int, Meta(ge=0, le=255, description="a whole number from 0 to 255")] = 114
    crop_fraction: Annotated[float, Meta(ge=0.1, le=1, description="a number from 0.1 to 1")] = 1
    divisor: _Positive = 1
    mean: Annotated[tuple[_Number, _Number, _Number], Meta(description="a list of 3 numbers")] = (0, 0, 0)
    std: Annotated[tuple[_Positive, _Positive, _Positive], Meta(description="3 numbers above 0")] = (1, 1, 1)


class _Head(Struct):
    """What every kind of postprocessing has."""

    kind: Literal["classification", "yolo", "ssd", "detr"]
    quantization: _Object = field(default_factory=dict)


class _Classification(_Head, kw_only=True):
    scores: _Text | None = None
    activation: _Activation
    top_k: _Count = 5


class _Detector(_Head):
    score_threshold: _Fraction = 0.25
    max_detections: _Count = 300


class _Yolo(_Detector, kw_only=True):
    iou_threshold: _Fraction = 0.45
    scores: _Text | None = None
    layout: Literal["features_first", "boxes_first"]
    objectness: Annotated[bool, Meta(description="true or false")] = False


class _Detr(_Detector, kw_only=True):
    scores: _Text
    boxes: _Text


class _Ssd(_Detr, kw_only=True):
    iou_threshold: _Fraction = 0.45
    activation: _Activation
    anchors: Annotated[
        list[tuple[_Number, _Number, _Number, _Number]],
        Meta(min_length=1, description="a list of one or more lists of 4 numbers"),
    ]
    variances: Annotated[tuple[_Positive, _Positive], Meta(description="2 numbers above 0")] = (0.1, 0.2)


_HEADS: dict[str, type[_Head]] = {
    "classification": _Classification,
    "yolo": _Yolo,
    "ssd": _Ssd,
    "detr": _Detr,
}


class _File(Struct, kw_only=True):
    format_version: _Count
    name: Annotated[str, Meta(description="one line of text")] = "model"
    inputs: Annotated[list[_Object], Meta(min_length=1, description="a list of one or more objects")]
    preprocessing: _Object | None = None
    postprocessing: _Object | None = None
    labels: Annotated[list[str], Meta(min_length=1, description="a list of one or more strings")] | None = (
        None
    )


class Disagreement(Exception):
    """A fault in a contract. Its text completes "the contract ..."."""


def _wanted(kind: Any) -> str:
    """What a field of this type must be, in words."""
    first, *rest = parts = get_args(kind)
    if get_origin(kind) is Literal:
        return " or ".join(map(json.dumps, parts))
    return str(rest[-1].description) if get_origin(kind) is Annotated else _wanted(first)


def _fields(given: Any, where: str, schema: type[Struct]) -> Contract:
    """Checks the object at `where`, and fills in the defaults of keys that are absent or null.

    It goes field by field, since msgspec's own messages show neither the wrong value nor the choices.
    """
    if type(given) is not dict:
        raise Disagreement(
            f"has {json.dumps(given):.60} for {where or 'its content'}, which must be an object"
        )
    prefix, keys = f"{where}." if where else "", schema.__struct_fields__
    for key in sorted(given.keys() - set(keys)):
        close = difflib.get_close_matches(key, keys, n=1) or keys
        raise Disagreement(f"has the unknown key {prefix}{key}; it may have {', '.join(close)}")
    present = {key: value for key, value in given.items() if value is not None}
    for each in msgspec.structs.fields(schema):
        place, wanted = prefix + each.name, _wanted(each.type)
        if each.name in present:
            try:
                msgspec.convert(value := present[each.name], each.type)
            except ValueError:
                raise Disagreement(
                    f"has {json.dumps(value):.60} for {place}, which must be {wanted}"
                ) from None
        elif each.required:
            raise Disagreement(f"lacks {place}, which is {wanted}")
    filled = msgspec.structs.asdict(schema(**present))
    return {key: list(value) if type(value) is tuple else value for key, value in filled.items()}


def _quantization(given: Any, where: str) -> Contract | None:
    return given and _fields(given, where, _Quantization)


def _input(given: Any, where: str) -> Contract:
    found = _fields(given, where, _Input)
    return {**found, "quantization": _quantization(found["quantization"], f"{where}.quantization")}


def _preprocessing(given: Any, inputs: list[Contract]) -> Contract:
    found, port = _fields(given, "preprocessing", _Preprocessing), inputs[0]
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
    kind = _fields({"kind": given.get("kind")}, "postprocessing", _Head)["kind"]
    found = _fields(given, "postprocessing", _HEADS[kind])
    if contract["labels"] is None:
        raise Disagreement("has postprocessing, but no labels")
    resize = (contract["preprocessing"] or {}).get("resize")
    if kind != "classification" and resize not in ("stretch", "letterbox"):
        raise Disagreement('has a detector, which needs preprocessing with "stretch" or "letterbox"')
    pairs = found["quantization"].items()
    return {
        **found,
        "quantization": {name: _quantization(each, f"quantization of {name}") for name, each in pairs},
    }


def read(path: Path) -> Any:
    """The JSON value in the file. Raises Disagreement or OSError."""
    try:
        return read_json(path, MAX_BYTES)
    except ValueError as error:
        raise Disagreement(f"cannot be read as JSON: {error}") from None


def parse(given: Any) -> Contract:
    version = given.get("format_version") if type(given) is dict else None
    if type(version) is int and version > FORMAT_VERSION:
        message = f"the contract has format_version {version}, and this dflowc reads up to {FORMAT_VERSION}"
        raise DflowError("misconfig.version", message)
    contract = _fields(given, "", _File)
    if not is_name(name := contract["name"]):
        raise Disagreement(f"has {json.dumps(name):.60} for name, which must be one line of text")
    contract["inputs"] = [_input(each, f"inputs[{at}]") for at, each in enumerate(contract["inputs"])]
    if contract["preprocessing"] is not None:
        contract["preprocessing"] = _preprocessing(contract["preprocessing"], contract["inputs"])
    elif any(each["quantization"] for each in contract["inputs"]):
        raise Disagreement("quantizes an input, which needs preprocessing")
    if contract["postprocessing"] is not None:
        contract["postprocessing"] = _postprocessing(contract["postprocessing"], contract)
    return contract


def head_shapes(contract: Contract) -> dict[str, tuple[int | None, ...]]:
    """The shape for one image of each output of the head, by its key in the contract. None is any size."""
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
    """Checks that the contract fits the model, and returns it with the names of its head's outputs filled in."""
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
