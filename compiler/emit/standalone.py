"""The graphs of a module that needs no Python, as C for dflow-exec."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dflowc.compiler import ir
from dflowc.compiler.emit.escape import cpp_string, slug
from dflowc.compiler.emit.project import CMAKE_LISTS, Files, Project, library_path
from dflowc.compiler.emit.render import PACKAGE, render
from dflowc.compiler.passes.find_retries import find_retries
from dflowc.compiler.passes.fuse_kernels import fusion_roles
from dflowc.compiler.wiring import resolve

# No UDF's folder has a hyphen.
FOLDER = "dflow-graphs"
LIBRARY = PurePosixPath(FOLDER, "graphs.so")
PROGRAM = "dflow-exec"
_QUEUE_DEPTH = 16


@dataclass(frozen=True)
class _Attribute:
    kind: str
    fields: str = ""
    items: tuple["_Attribute", ...] = ()


@dataclass(frozen=True)
class _Node:
    name: str
    library: str | None
    factory: str
    attributes: list[tuple[str, _Attribute]]
    options: list[tuple[str, object]]


@dataclass(frozen=True)
class _Call:
    node: int
    proc: str
    streams: list[int]
    output_count: int
    queue_depth: int
    kind: str
    fusion: str | None


@dataclass(frozen=True)
class _Graph:
    name: str
    input_count: int
    nodes: list[_Node]
    calls: list[_Call]
    outputs: tuple[int, ...]
    infixes: list[str]
    wants_processes: bool


def is_standalone(module: ir.Module) -> bool:
    return bool(module.graphs) and not ir.needs_python(module)


def output_infixes(graph: ir.Graph) -> list[str]:
    """For each output, what follows the number in the name of a result's file."""
    if graph.returns == "stream":
        return [""]
    names = [slug(key) for key in graph.output_keys]
    if graph.returns != "dict" or len({name.lower() for name in names}) < len(names):
        names = [str(index) for index in range(len(graph.outputs))]
    return [f".{name}" for name in names]


def _attribute(value: ir.AttributeValue) -> _Attribute:
    match value:
        case bool():
            return _Attribute("BOOL", f".integer = {int(value)}")
        case int():
            return _Attribute("INT", f".integer = {'INT64_MIN' if value == -(2**63) else value}")
        case float():
            text = repr(value) if math.isfinite(value) else repr(value).upper().replace("INF", "INFINITY")
            return _Attribute("FLOAT", f".real = {text}")
        case str():
            size = len(value.encode(errors="surrogateescape"))
            return _Attribute("STRING", f".text = {cpp_string(value)}, .size = {size}")
        case ir.Dtype(name):
            return _Attribute("DTYPE", f".integer = DFLOW_{name.upper()}")
    return _Attribute("LIST", items=tuple(map(_attribute, value)))


def _node(node: ir.Node, udf: ir.Udf, folder: str, is_retried: bool) -> _Node:
    options: dict[str, object] = {"replicas": node.replicas}
    if node.catch_exceptions:
        options["catches_exceptions"] = "true"
    if node.balance:
        options["balance"] = f"DFRT_BALANCE_{node.balance.upper()}"
    if batch := node.batch:
        options.update(
            batch_size=batch.max_size, batch_timeout=float(batch.timeout), retries_batch=int(is_retried)
        )
    if align := node.align:
        timeout = -1 if align.timeout is None else float(align.timeout)
        options.update(align_max_cache=align.max_cache, align_timeout=timeout, align_drops=int(align.drop))
    library = None if isinstance(udf, ir.BuiltinUdf) else str(library_path(Path("build"), folder))
    attributes = [(name, _attribute(value)) for name, value in node.attributes]
    return _Node(node.name, library, udf.name, attributes, list(options.items()))


def _graph(module: ir.Module, graph: ir.Graph, folders: Mapping[str, str]) -> _Graph:
    udfs = {udf.id: udf for udf in module.udfs}
    indices = {node.name: index for index, node in enumerate(graph.nodes)}
    wiring = resolve(module, graph)
    fusion = fusion_roles(wiring, graph.outputs)
    retried = find_retries(wiring)
    calls = [
        _Call(
            indices[step.node.name],
            step.proc.name,
            step.streams,
            len(step.outputs),
            step.node.queue_depth or _QUEUE_DEPTH,
            step.kind,
            fusion.get(step.node.name),
        )
        for step in wiring.steps
    ]
    return _Graph(
        graph.name,
        len(graph.inputs),
        [_node(node, udfs[node.udf], folders[node.udf], node.name in retried) for node in graph.nodes],
        calls,
        graph.outputs,
        output_infixes(graph),
        any(node.placement != "thread" for node in graph.nodes),
    )


def project(module: ir.Module, folders: Mapping[str, str]) -> Project:
    graphs = [_graph(module, graph, folders) for graph in module.graphs]
    source = render("graphs.c", name=module.name, main=module.main, graphs=graphs, queue_depth=_QUEUE_DEPTH)
    return Project(FOLDER, {PurePosixPath("graphs.c"): source, CMAKE_LISTS: render("graphs.cmake")})


@functools.cache
def runtime_sources() -> Files:
    """So that plain CMake can build dflow-exec for another machine."""
    return {
        PurePosixPath("sdk/runtime", name, path.relative_to(root)): path.read_bytes()
        for name, root in (("src", PACKAGE / "runtime_src"), ("exec", PACKAGE / "runtime_exec"))
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }
