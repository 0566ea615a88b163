"""The graphs of a module that needs no Python, as C for dflow-exec."""

import functools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from dflowc.compiler import ir
from dflowc.compiler.c_data import Struct, array_or_null, graph_desc
from dflowc.compiler.descriptors import lower_graph
from dflowc.compiler.emit.escape import slug
from dflowc.compiler.emit.project import CMAKE_LISTS, Files, Project, library_path
from dflowc.compiler.emit.render import render
from dflowc.compiler.origins import PACKAGE

# The hyphen keeps it apart from the folders of UDFs, whose names have none.
FOLDER = "dflow-graphs"
LIBRARY = PurePosixPath(FOLDER, "graphs.so")
PROGRAM = "dflow-exec"
_QUEUE_DEPTH = 16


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


def _graph(module: ir.Module, graph: ir.Graph, folders: Mapping[str, str]) -> Struct:
    """A dfex_graph."""
    nodes, calls = lower_graph(module, graph, has_executors=False)
    built = {udf.id for udf in module.udfs if not isinstance(udf, ir.BuiltinUdf)}
    for fields, node in zip(nodes, graph.nodes, strict=True):
        fields["library"] = str(library_path(Path("build"), folders[node.udf])) if node.udf in built else None
    return {
        "name": graph.name,
        "desc": graph_desc(len(graph.inputs), nodes, calls, graph.outputs, _QUEUE_DEPTH, graph.order),
        "infixes": array_or_null("char* const", output_infixes(graph)),
        "wants_processes": any(node.placement != "thread" for node in graph.nodes),
    }


def project(module: ir.Module, folders: Mapping[str, str]) -> Project:
    graphs = [_graph(module, graph, folders) for graph in module.graphs]
    source = render("graphs.c", name=module.name, main=module.main, graphs=graphs)
    return Project(FOLDER, {PurePosixPath("graphs.c"): source, CMAKE_LISTS: render("graphs.cmake")})


@functools.cache
def runtime_sources() -> Files:
    """The runtime's sources, which a bundle carries so that plain CMake can build dflow-exec for another machine."""
    return {
        PurePosixPath("sdk/runtime", name, path.relative_to(root)): path.read_bytes()
        for name, root in (("src", PACKAGE / "runtime_src"), ("exec", PACKAGE / "runtime_exec"))
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }
