"""The IR as the JSON of a bundle, and back. See docs/bundle.md for the format."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from dflowc import _spec
from dflowc._errors import DflowError, from_os_error
from dflowc._values import Align, Batch
from dflowc.compiler import ir
from dflowc.compiler.bundle.json_file import read_json

FORMAT_VERSION = 1
MAX_JSON_BYTES = 64 * 2**20

Json = dict[str, Any]
_T = TypeVar("_T")


def dump(content: Json) -> bytes:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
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
    if not 1 <= version <= FORMAT_VERSION:
        message = f"{path} has format_version {version}, and this dflowc reads up to {FORMAT_VERSION}"
        raise DflowError("misconfig.version", message)
    return content


def damaged(path: Path, problem: object) -> DflowError:
    if isinstance(problem, KeyError):
        problem = f"{problem} is missing"
    return DflowError("io.parse", f"{path} is damaged: {problem}", hint="build the bundle again")


def expect(value: Any, kind: type[_T], what: str = "") -> _T:
    if type(value) is not kind:
        raise ValueError(f"expected {what or kind.__name__}, found {value!r:.40}")
    return value


def _optional(value: Any, kind: type[_T]) -> _T | None:
    return None if value is None else expect(value, kind)


def _flag(content: Json, name: str) -> bool:
    return expect(content.get(name, False), bool)


def _without_defaults(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value is not False}


def folder_from_json(entry: Json) -> str:
    folder = expect(entry["folder"], str)
    if not re.fullmatch(r"\w+", folder, re.ASCII):
        raise ValueError(f"{folder!r} is not the name of a folder")
    return folder


def _port_to_json(port: ir.Port) -> Json:
    spec = port.spec and {"dtype": _spec.dtype_name(port.spec), "shape": _spec.sizes(port.spec)}
    return _without_defaults(name=port.name or None, spec=spec, optional=port.optional, list=port.is_list)


def _port_from_json(port: Json) -> ir.Port:
    spec = port.get("spec")
    if spec is not None:
        shape = _optional(spec["shape"], list)
        spec = _spec.from_parts(_optional(spec["dtype"], str), None if shape is None else tuple(shape))
    return ir.Port(expect(port.get("name", ""), str), spec, _flag(port, "optional"), _flag(port, "list"))


def udf_to_json(udf: ir.Udf) -> Json:
    procs = [
        {
            "name": proc.name,
            "parameters": [_port_to_json(port) for port in proc.parameters],
            "outputs": [_port_to_json(port) for port in proc.outputs],
            **_without_defaults(
                generator=proc.is_generator, queues=proc.takes_queues, low_level=proc.is_low_level
            ),
        }
        for proc in udf.procs
    ]
    if isinstance(udf, ir.CppUdf):
        return {"name": udf.name, "kind": "cpp", "source": udf.source.name, "procs": procs}
    if isinstance(udf, ir.BuiltinUdf):
        return {"name": udf.name, "kind": "builtin", "procs": procs}
    if isinstance(udf, ir.NativeUdf):
        fused = [dataclasses.asdict(link) for link in udf.fused]
        native = _without_defaults(source=udf.source_name, digest=udf.digest, fused=fused or None)
        return {"name": udf.name, "kind": "native", **native, "procs": procs}
    kind = "python_class" if udf.is_class else "python_function"
    return {"name": udf.name, "kind": kind, "source": udf.source_name, "procs": procs}


def udf_from_json(udf_id: str, config: Json, library: Path) -> ir.Udf:
    name = expect(config["name"], str)
    procs = tuple(
        ir.Proc(
            expect(proc["name"], str),
            tuple(map(_port_from_json, proc["parameters"])),
            tuple(map(_port_from_json, proc["outputs"])),
            None,
            *(_flag(proc, name) for name in ("generator", "queues", "low_level")),
        )
        for proc in config["procs"]
    )
    if config["kind"] == "cpp":
        return ir.CppUdf(udf_id, name, procs, library)
    if config["kind"] == "builtin" and name in ("gather", "merge"):
        return ir.BuiltinUdf(udf_id, name, procs)
    if config["kind"] == "native":
        [_] = procs
        fused = tuple(
            ir.Link(expect(link["digest"], str), tuple(expect(feed, int) for feed in link["feeds"]))
            for link in expect(config.get("fused", []), list)
        )
        return ir.NativeUdf(
            udf_id, name, procs, expect(config["source"], str), expect(config["digest"], str), fused
        )
    is_class = {"python_class": True, "python_function": False}[config["kind"]]
    return ir.PythonUdf(udf_id, name, is_class, procs, expect(config["source"], str))


def _attribute_to_json(value: ir.AttributeValue) -> Any:
    match value:
        case ir.Dtype(name):
            return {"dtype": name}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case tuple():
            return [_attribute_to_json(item) for item in value]
    return value


def _attribute_from_json(value: Any) -> ir.AttributeValue:
    match value:
        case {"dtype": str(name)} if name in ir.DTYPES:
            return ir.Dtype(name)
        case {"float": str(text)}:
            return float(text)
        case list():
            return tuple(map(_attribute_from_json, value))
        case bool() | float() | str():
            return value
        case int() if -(2**63) <= value < 2**63:
            return value
    raise ValueError(f"{value!r:.40} is not an attribute")


def _node_to_json(node: ir.Node) -> Json:
    attributes = {name: _attribute_to_json(value) for name, value in node.attributes}
    return _without_defaults(
        name=node.name,
        udf=node.udf,
        attributes=attributes or None,
        queue_depth=node.queue_depth,
        catch_exceptions=node.catch_exceptions,
        replicas=node.replicas if node.replicas > 1 else None,
        batch=node.batch and {k: v for k, v in dataclasses.asdict(node.batch).items() if v is not None},
        align=node.align and dataclasses.asdict(node.align),
        balance=node.balance,
        placement=node.placement if node.placement != "thread" else None,
        group=node.group,
        restarts=node.restarts or None,
        env=dict(node.env) or None,
        device=node.device,
        models=node.models or None,
        resources=dict(node.resources) or None,
    )


def _node_from_json(node: Json) -> ir.Node:
    attributes: Mapping[str, Any] = node.get("attributes", {})
    return ir.Node(
        expect(node["name"], str),
        expect(node["udf"], str),
        tuple((name, _attribute_from_json(value)) for name, value in attributes.items()),
        _optional(node.get("queue_depth"), int),
        _flag(node, "catch_exceptions"),
        expect(node.get("replicas", 1), int),
        Batch(**node["batch"]) if "batch" in node else None,
        Align(**node["align"]) if "align" in node else None,
        _optional(node.get("balance"), str),
        expect(node.get("placement", "thread"), str),
        _optional(node.get("group"), str),
        expect(node.get("restarts", 0), int),
        tuple((name, expect(text, str)) for name, text in expect(node.get("env", {}), dict).items()),
        _optional(node.get("device"), str),
        tuple(expect(name, str) for name in expect(node.get("models", []), list)),
        tuple(
            (name, expect(amount, float)) for name, amount in expect(node.get("resources", {}), dict).items()
        ),
    )


def _call_to_json(call: ir.Call) -> Json:
    arguments = [
        _without_defaults(stream=each.stream, parameter=each.parameter, keyword=each.keyword)
        for each in call.arguments
    ]
    return {"node": call.node, "proc": call.proc, "arguments": arguments}


def _call_from_json(call: Json) -> ir.Call:
    arguments = tuple(
        ir.Argument(
            _optional(each.get("stream"), int),
            expect(each["parameter"], int),
            _optional(each.get("keyword"), str),
        )
        for each in call["arguments"]
    )
    return ir.Call(expect(call["node"], str), expect(call["proc"], str), arguments)


def graph_to_json(graph: ir.Graph) -> Json:
    return _without_defaults(
        name=graph.name,
        inputs=[_port_to_json(port) for port in graph.inputs],
        nodes=[_node_to_json(node) for node in graph.nodes],
        calls=[_call_to_json(call) for call in graph.calls],
        outputs=graph.outputs,
        returns=graph.returns,
        output_keys=graph.output_keys or None,
    )


def graph_from_json(graph: Json) -> ir.Graph:
    outputs = tuple(expect(stream, int) for stream in graph["outputs"])
    keys = tuple(expect(key, str) for key in graph.get("output_keys", ()))
    counts = {"nothing": 0, "stream": 1, "tuple": len(outputs), "dict": len(keys)}
    if counts[graph["returns"]] != len(outputs):
        raise ValueError(f"{len(outputs)} outputs cannot be returned as {graph['returns']}")
    return ir.Graph(
        expect(graph["name"], str),
        tuple(map(_port_from_json, graph["inputs"])),
        tuple(map(_node_from_json, graph["nodes"])),
        tuple(map(_call_from_json, graph["calls"])),
        outputs,
        graph["returns"],
        keys,
    )
