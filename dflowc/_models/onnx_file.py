"""What an ONNX file says of itself, read without its weights being put to use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from dflowc import _spec
from dflowc._errors import DflowError, from_os_error
from dflowc._extras import require_extra
from dflowc._stamps import Stamps, stamps_of
from dflowc.compiler import ir


@dataclass(frozen=True)
class OnnxFile:
    inputs: tuple[ir.Port, ...]
    outputs: tuple[ir.Port, ...]
    # Of weights that lie beside it.
    data_files: tuple[PurePosixPath, ...]
    # Of it, and of those.
    stamps: Stamps


def read_onnx(path: Path) -> OnnxFile:
    onnx = require_extra("onnx", "onnx", "an ONNX model")
    from google.protobuf.message import DecodeError

    stamps = stamps_of([path])
    try:
        content = path.read_bytes()
        model = onnx.load_model_from_string(content)
    except OSError as error:
        raise from_os_error(error, f"read the model {path}") from None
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
    graph, taken = model.graph, set[str]()
    weights = {each.name for each in graph.initializer}
    inputs = tuple(_port(onnx, each, taken) for each in graph.input if each.name not in weights)
    outputs = tuple(_port(onnx, each, taken) for each in graph.output)
    data_files = tuple(sorted({_data_file(path, each) for each in _stored_apart(graph)}))
    return OnnxFile(
        inputs, outputs, data_files, stamps + stamps_of(path.parent / each for each in data_files)
    )


def _port(onnx: Any, value: Any, taken: set[str]) -> ir.Port:
    """Each open size gets a name of its own: exporters use one name for sizes that differ, and nothing checks them."""
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type") or not tensor.elem_type:
        return ir.Port(value.name)
    sizes: list[int | str] = []
    for dim in tensor.shape.dim:
        name = stem = re.sub(r"^(?=\d)|\W+", "_", dim.dim_param, flags=re.ASCII) or "n"
        while name in taken:
            name = f"{stem}_{len(taken)}" if name == stem else f"{name}_"
        sizes.append(dim.dim_value if dim.dim_value > 0 else name)
        taken |= set() if dim.dim_value > 0 else {name}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return ir.Port(value.name, _spec.from_parts(dtype if dtype in ir.DTYPES else None, shape))


def _stored_apart(graph: Any) -> Iterator[Any]:
    attributes = [each for node in graph.node for each in node.attribute]
    tensors = [*graph.initializer, *(tensor for each in attributes for tensor in (each.t, *each.tensors))]
    yield from (each for each in tensors if each.data_location == each.EXTERNAL)
    for each in attributes:
        for inner in (*each.graphs, *([each.g] if each.HasField("g") else [])):
            yield from _stored_apart(inner)


def _data_file(model: Path, tensor: Any) -> PurePosixPath:
    entries = {each.key: each.value for each in tensor.external_data}
    place = PurePosixPath(entries.get("location", ""))
    if place.is_absolute() or ".." in place.parts or not place.parts:
        raise DflowError("io.parse", f"{model} keeps weights outside its folder, in {str(place)!r}")
    try:
        size = (model.parent / place).stat().st_size
    except OSError as error:
        raise from_os_error(
            error, f"read {model.parent / place}, which holds the weights of {model.name}"
        ) from None
    if size < sum(
        int(text) for key, text in entries.items() if key in ("offset", "length") and text.isdecimal()
    ):
        raise DflowError(
            "io.parse", f"{model.parent / place}, which holds the weights of {model.name}, is cut short"
        )
    return place
