"""The IR as the JSON of a bundle, and back. Decoding raises ValueError for what does not fit `schema.py`."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dflowc.compiler import ir, options, specs
from dflowc.compiler.bundle import schema
from dflowc.compiler.bundle.json_file import read_json
from dflowc.compiler.errors import DflowError, from_os_error

FORMAT_VERSION = 3
MAX_JSON_BYTES = 64 * 2**20

Json = dict[str, Any]
_T = TypeVar("_T")


def dump(content: msgspec.Struct) -> bytes:
    versioned = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(content)}
    text = json.dumps(versioned, indent=2, allow_nan=False)
    if len(text) >= MAX_JSON_BYTES:
        message = f"the bundle would have a JSON file of more than {MAX_JSON_BYTES >> 20} MiB"
        raise DflowError(
            "misconfig.option", message, hint="give large data to a C++ UDF as a file, not an attribute"
        )
    return f"{text}\n".encode()


def load(path: Path) -> Json:
    try:
        content = expect(read_json(path, MAX_JSON_BYTES), dict)
        version = expect(content.get("format_version"), int, "format_version")
    except OSError as error:
        raise from_os_error(error, f"read {path}") from None
    except ValueError as error:
        raise damaged(path, error) from None
    if version < 1:
        raise damaged(path, f"there is no format_version {version}")
    if version > FORMAT_VERSION:
        message = f"{path} has format_version {version}, and this dflowc reads up to {FORMAT_VERSION}"
        raise DflowError("misconfig.version", message)
    return content


def _without(content: Json, *keys: str) -> Json:
    return {key: value for key, value in content.items() if key not in keys}


def decode(content: Json, kind: type[_T]) -> _T:
    return msgspec.convert(_without(content, "format_version"), kind)


def content_digest(content: Json) -> str:
    """A digest of what a graph.json or config.json says, whatever its encoding, spacing and order of keys.

    The options of nodes are left out: nothing under build/ that Python loads depends on them.
    """
    fixed = _without(content, "format_version")
    if "graphs" in fixed:
        fixed["graphs"] = [
            {**graph, "nodes": [_without(node, *options.DEFAULTS) for node in graph["nodes"]]}
            for graph in fixed["graphs"]
        ]
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()


def damaged(path: Path, problem: object) -> DflowError:
    return DflowError("io.parse", f"{path} is damaged: {problem}", hint="build the bundle again")


def expect(value: Any, kind: type[_T], what: str = "") -> _T:
    if type(value) is not kind:
        raise ValueError(f"expected {what or kind.__name__}, found {value!r:.40}")
    return value


def _encode_port(port: ir.Port) -> schema.Port:
    spec = schema.Spec(specs.dtype_name(port.spec), specs.sizes(port.spec)) if port.spec else None
    item = _encode_port(port.item) if port.item else None
    return schema.Port(port.name, spec, port.optional, port.is_list, item)


def _decode_spec(stored: schema.Spec) -> specs.Spec:
    try:
        spec = specs.from_parts(stored.dtype, stored.shape)
    except DflowError as error:
        raise ValueError(error.report["message"]) from None
    if specs.sizes(spec) != stored.shape:
        raise ValueError(f"{stored.shape!r:.80} is not a shape")
    return spec


def _decode_port(port: schema.Port) -> ir.Port:
    spec = _decode_spec(port.spec) if port.spec else None
    item = _decode_port(port.item) if port.item else None
    return ir.Port(port.name, spec, port.optional, port.is_list, item)


def encode_udf(udf: ir.Udf) -> schema.Config:
    procs = tuple(
        schema.Proc(
            proc.name,
            tuple(map(_encode_port, proc.parameters)),
            tuple(map(_encode_port, proc.outputs)),
            proc.is_generator,
            proc.takes_queues,
            proc.is_low_level,
            proc.is_async,
        )
        for proc in udf.procs
    )
    fields: Json
    match udf:
        case ir.CppUdf():
            fields = {"kind": "cpp", "source": udf.source.name}
        case ir.BuiltinUdf():
            fields = {"kind": "builtin"}
        case ir.NativeUdf():
            fused = tuple(schema.Link(link.digest, link.feeds) for link in udf.fused)
            fields = {"kind": "native", "source": udf.source_name, "digest": udf.digest, "fused": fused}
        case ir.PythonUdf():
            fields = {
                "kind": "python_class" if udf.is_class else "python_function",
                "source": udf.source_name,
            }
    return schema.Config(name=udf.name, procs=procs, **fields)


def decode_udf(udf_id: str, config: schema.Config, library: Path) -> ir.Udf:
    procs = tuple(
        ir.Proc(
            proc.name,
            tuple(map(_decode_port, proc.parameters)),
            tuple(map(_decode_port, proc.outputs)),
            None,
            proc.generator,
            proc.queues,
            proc.low_level,
            proc.is_async,
        )
        for proc in config.procs
    )
    match config:
        case schema.Config(
            kind="builtin", name="gather" | "merge" | "select", source=None, digest=None, fused=()
        ):
            return ir.BuiltinUdf(udf_id, config.name, procs)
        case schema.Config(kind="cpp", source=str(), digest=None, fused=()):
            return ir.CppUdf(udf_id, config.name, procs, library)
        case schema.Config(kind="native", source=str(source), digest=str(digest)):
            fused = tuple(ir.Link(link.digest, link.feeds) for link in config.fused)
            return ir.NativeUdf(udf_id, config.name, procs, source, digest, fused)
        case schema.Config(
            kind="python_class" | "python_function", source=str(source), digest=None, fused=()
        ):
            return ir.PythonUdf(udf_id, config.name, config.kind == "python_class", procs, source)
    raise ValueError(f"its name, source, digest or fused is not that of a {config.kind} UDF")


def _encode_attribute(value: ir.AttributeValue) -> Any:
    match value:
        case ir.Dtype(name):
            return {"dtype": name}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case tuple():
            return [_encode_attribute(item) for item in value]
    return value


def _decode_attribute(value: Any) -> ir.AttributeValue:
    match value:
        case {"dtype": str(name)} if name in specs.DTYPES:
            return ir.Dtype(name)
        case {"float": str(text)}:
            return float(text)
        case list():
            return tuple(map(_decode_attribute, value))
        case bool() | float():
            return value
        case str():
            # This raises for text that C++ could not be given.
            value.encode(errors="surrogateescape")
            return value
        case int() if -(2**63) <= value < 2**63:
            return value
    raise ValueError(f"{value!r:.40} is not an attribute")


def _encode_node(node: ir.Node) -> Json:
    attributes = {name: _encode_attribute(value) for name, value in node.attributes}
    fields: Json = msgspec.to_builtins(schema.Node(node.name, node.udf, attributes, node.models))
    return fields | options.from_fields(node)


def _decode_node(content: Json) -> ir.Node:
    try:
        options.require_known(content, (*schema.Node.__struct_fields__, *options.DEFAULTS), "key")
        node = msgspec.convert(_without(content, *options.DEFAULTS), schema.Node)
        given = options.check(_without(content, "udf", "attributes", "models"), is_json=True)
        attributes = tuple(
            (name, _decode_attribute(node.attributes[name])) for name in sorted(node.attributes)
        )
    except ValueError as error:
        raise ValueError(f"in the node {content.get('name')!r:.80}, {error}") from None
    return ir.Node(node.name, node.udf, attributes, node.models, **options.to_fields(given))


def encode_graph(graph: ir.Graph) -> schema.Graph:
    calls = tuple(
        schema.Call(call.node, call.proc, tuple(schema.Argument(**vars(each)) for each in call.arguments))
        for call in graph.calls
    )
    nodes = tuple(map(_encode_node, graph.nodes))
    inputs = tuple(map(_encode_port, graph.inputs))
    return schema.Graph(
        graph.name, inputs, nodes, calls, graph.outputs, graph.returns, graph.output_keys, graph.order
    )


def decode_graph(graph: schema.Graph) -> ir.Graph:
    calls = msgspec.convert(graph.calls, tuple[ir.Call, ...], from_attributes=True)
    nodes = tuple(map(_decode_node, graph.nodes))
    inputs = tuple(map(_decode_port, graph.inputs))
    return ir.Graph(
        graph.name, inputs, nodes, calls, graph.outputs, graph.returns, graph.output_keys, order=graph.order
    )
