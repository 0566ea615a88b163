"""Reads an ONNX file's inputs, outputs and metadata, without starting ONNX Runtime."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from dflowc._base.extras import require_extra
from dflowc._models.onnx_graph import OnnxGraph, Shape, shape_of, subgraphs, tensor_type, without_optional
from dflowc._models.onnx_values import Input, Kind
from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError, os_errors
from dflowc.compiler.stamps import Stamps, stamps_of


@dataclass(frozen=True)
class OnnxFile:
    inputs: tuple[ir.Port, ...]
    outputs: tuple[ir.Port, ...]
    # The same inputs, as a session needs them.
    feeds: tuple[Input, ...]
    # Inputs that have an initializer. They count as weights, and so are not among `inputs`.
    initialized: frozenset[str]
    # The shapes that the exporter wrote for the outputs, which may be wrong.
    declared: Mapping[str, Shape | None]
    metadata: Mapping[str, str]
    graph: OnnxGraph
    # Why it cannot be run, if an input or output has a type that NumPy lacks.
    unsupported: str | None
    # The files of weights that lie beside the model.
    data_files: tuple[PurePosixPath, ...]
    # The stamps of the model's file and of `data_files`.
    stamps: Stamps

    def type_errors(self) -> list[DflowError]:
        """Reading does not raise these, since a bundle or an archive that holds such a model must still open."""
        hint = "export the model with dense inputs and outputs of NumPy's dtypes, such as float32; inside, it may use any"
        return [DflowError("misconfig.type", self.unsupported, hint=hint)] if self.unsupported else []


def read_onnx(path: Path) -> OnnxFile:
    onnx = require_extra("onnx", "onnx", "an ONNX model")
    from google.protobuf.message import DecodeError

    stamps = stamps_of([path])
    with os_errors(f"read the model {path}"):
        content = path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = None
    if model is None or not model.graph.output or not model.opset_import:
        is_pointer = content.startswith(b"version https://git-lfs")
        hint = (
            "it is a Git LFS pointer: run `git lfs pull`"
            if is_pointer
            else "export it, or download it, again"
        )
        raise DflowError("io.parse", f"{path} is not an ONNX model, or is cut short", hint=hint)
    return _describe(path, model, stamps)


def _describe(path: Path, model: Any, stamps: Stamps) -> OnnxFile:
    graph, taken = model.graph, set[str]()
    weights = {
        each.name for each in (*graph.initializer, *(each.values for each in graph.sparse_initializer))
    }
    given = [each for each in graph.input if each.name not in weights]
    initialized = frozenset(each.name for each in graph.input) & weights
    unsupported = next(
        (
            f"{each.name} of {path.name} is {what}, which ONNX Runtime cannot exchange as a NumPy array"
            for each in (*given, *graph.output)
            if (what := _unsupported_type(each.type))
        ),
        None,
    )
    data_files = tuple(sorted({_data_file(path, each) for each in _stored_apart(graph, *model.functions)}))
    inputs = tuple(_input_port(each, taken) for each in given)
    feeds = tuple(
        Input(port.name, _kind(each.type), (port.item or port).spec, port.optional)
        for each, port in zip(given, inputs, strict=True)
    )
    declared = {each.name: shape_of(each.type) for each in graph.output}
    operators = OnnxGraph(model, {each.name: shape_of(each.type) for each in given})
    inferred = operators.infer_shapes()
    outputs = tuple(
        _port(each, _confirmed(declared[each.name], inferred.get(each.name)), taken) for each in graph.output
    )
    metadata = {each.key: each.value for each in model.metadata_props}
    stamps += stamps_of(path.parent / each for each in data_files)
    return OnnxFile(
        inputs, outputs, feeds, initialized, declared, metadata, operators, unsupported, data_files, stamps
    )


def _dtype_name(tensor: Any) -> str:
    """NumPy's name for the type of a tensor's elements, or "string", or else ONNX's name in lower case."""
    import onnx

    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    name = names.get(tensor.elem_type, f"type {tensor.elem_type}")
    return {"float": "float32", "double": "float64"}.get(name, name)


def _unsupported_type(value_type: Any) -> str | None:
    """ONNX Runtime loads a model with such a port, and then fails each call or gives the raw bits."""
    match field := value_type.WhichOneof("value"):
        case None:
            return None
        case "sequence_type" | "optional_type":
            return _unsupported_type(getattr(value_type, field).elem_type)
        case "map_type":
            return _unsupported_type(value_type.map_type.value_type)
        case "tensor_type":
            dtype = _dtype_name(value_type.tensor_type)
            return None if dtype in (*specs.DTYPES, "string", "undefined") else dtype
    return str(field).removesuffix("_type").replace("_", " ")


def _kind(value_type: Any) -> Kind:
    value_type = without_optional(value_type)
    is_sequence = value_type.HasField("sequence_type")
    item = value_type.sequence_type.elem_type if is_sequence else value_type
    if not item.HasField("tensor_type"):
        return "other"
    if _dtype_name(item.tensor_type) == "string":
        return "string_sequence" if is_sequence else "strings"
    return "sequence" if is_sequence else "tensor"


def _confirmed(declared: Shape | None, inferred: Shape | None) -> Shape | None:
    """As much of an output's declared shape as shape inference confirms."""
    if declared is None or inferred is None or len(declared) != len(inferred):
        return None
    return tuple(
        size if isinstance(size, str) or size == found else ""
        for size, found in zip(declared, inferred, strict=True)
    )


def _input_port(value: Any, taken: set[str]) -> ir.Port:
    is_optional = value.type.HasField("optional_type")
    match _kind(value.type):
        case "strings":
            # The runtime cannot stack Python's strings, so a batch of them comes as a list.
            return ir.Port(value.name, optional=is_optional, is_list=True)
        case "sequence":
            # ONNX Runtime does not hold a sequence's items to their declared shape.
            dtype = _dtype_name(without_optional(value.type).sequence_type.elem_type.tensor_type)
            item = ir.Port(spec=specs.from_parts(dtype, None)) if dtype in specs.DTYPES else None
            return ir.Port(value.name, optional=is_optional, is_list=True, item=item)
    return _port(value, shape_of(value.type), taken)


def _port(value: Any, shape: Shape | None, taken: set[str]) -> ir.Port:
    """Each open size gets a name of its own: exporters use one name for sizes that differ, and nothing checks them."""
    tensor, is_optional = tensor_type(value.type), value.type.HasField("optional_type")
    if not tensor.elem_type:
        return ir.Port(value.name, optional=is_optional)
    sizes: list[int | str] = []
    for size in shape or ():
        if isinstance(size, int):
            sizes.append(size)
            continue
        name = stem = re.sub(r"^(?=\d)|\W+", "_", size, flags=re.ASCII) or "n"
        while name in taken:
            name = f"{stem}_{len(taken)}" if name == stem else f"{name}_"
        sizes.append(name)
        taken.add(name)
    dtype = _dtype_name(tensor)
    spec = specs.from_parts(dtype if dtype in specs.DTYPES else None, None if shape is None else tuple(sizes))
    return ir.Port(value.name, spec, is_optional)


def _stored_apart(graph: Any, *functions: Any) -> Iterator[Any]:
    nodes = [node for each in (graph, *functions) for node in each.node]
    attributes = [each for node in nodes for each in node.attribute]
    tensors = [
        *graph.initializer,
        *(tensor for each in graph.sparse_initializer for tensor in (each.values, each.indices)),
        *(tensor for each in attributes for tensor in (each.t, *each.tensors)),
    ]
    yield from (each for each in tensors if each.data_location == each.EXTERNAL)
    for node in nodes:
        for inner in subgraphs(node):
            yield from _stored_apart(inner)


def _data_file(model: Path, tensor: Any) -> PurePosixPath:
    entries = {each.key: each.value for each in tensor.external_data}
    place = PurePosixPath(entries.get("location", ""))
    if place.is_absolute() or ".." in place.parts or not place.parts:
        raise DflowError("io.parse", f"{model} keeps weights outside its folder, in {str(place)!r}")
    what = f"{model.parent / place}, which holds the weights of {model.name}"
    with os_errors(f"read {what}"):
        size = (model.parent / place).stat().st_size
    extent = (entries.get(key, "") for key in ("offset", "length"))
    if size < sum(int(text) for text in extent if text.isdecimal()):
        raise DflowError("io.parse", f"{what}, is cut short")
    return place
