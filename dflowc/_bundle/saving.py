"""Builds a program into a bundle."""

from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from dflowc._base.attachments import Attachment
from dflowc._binding.native import FOLDER
from dflowc._graph.program import Program
from dflowc._pickling import pickling
from dflowc._udf.annotations import innermost
from dflowc.compiler import ir
from dflowc.compiler.build.libraries import Progress, build_graphs
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.bundle import layout
from dflowc.compiler.bundle.write import PROGRAM, built_files, write_bundle
from dflowc.compiler.emit import standalone
from dflowc.compiler.emit.project import Files
from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError, summarize
from dflowc.compiler.stamps import require_unchanged


def _objects(program: Program) -> dict[str, Any]:
    """One pickle holds them all, so that what UDFs share stays shared."""
    return {
        "udfs": {udf_id: code.public for udf_id, code in program.codes.items() if code.public is not None},
        "graphs": {
            each.name: {
                "constructors": {
                    name: (node.args, node.kwargs) for name, node in each.recorder.nodes.items()
                },
                "models": {name: node.options.get("models") for name, node in each.recorder.nodes.items()},
                "constants": [call.constants for call in each.recorder.calls],
            }
            for each in program.recordings
        },
    }


def _references(target: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables of a function, or of a class's methods."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        plain = innermost(function) if callable(function) else None
        if (code := getattr(plain, "__code__", None)) is not None:
            cells = zip(code.co_freevars, getattr(plain, "__closure__", None) or (), strict=False)
            yield from ((name, cell.cell_contents) for name, cell in cells if name != "__class__")
            names = getattr(plain, "__globals__", {})
            yield from ((name, names[name]) for name in code.co_names if name in names)


def _suspects(
    program: Program, nodes: Collection[str] | None
) -> Iterator[tuple[str, str, ir.Location | None, Any]]:
    """Each part that could be at fault, the smallest first: node, description, place and value."""
    used = {
        node.udf for graph in program.module.graphs for node in graph.nodes if nodes and node.name in nodes
    }
    for udf in program.module.udfs:
        if (code := program.codes[udf.id]).target is not None and (nodes is None or udf.id in used):
            for name, value in _references(code.target):
                if value is not code.public:
                    yield udf.id, f"{name}, which {udf.id} uses,", udf.location, value
            yield udf.id, udf.id, udf.location, code.public
    for recording in program.recordings:
        for node in recording.recorder.nodes.values():
            if nodes is not None and node.name not in nodes:
                continue
            yield (
                node.name,
                f"an argument of the constructor of {node.name}",
                node.location,
                (node.args, node.kwargs),
            )
        for call in recording.recorder.calls:
            if nodes is None or call.node.name in nodes:
                yield (
                    call.node.name,
                    f"a constant given to {call.node.name}",
                    call.call.location,
                    call.constants,
                )


def blame(program: Program, whole: Exception, nodes: Collection[str] | None) -> NoReturn:
    """Names the smallest part of these nodes, or of any, that cannot be pickled."""
    for node, what, location, part in _suspects(program, nodes):
        try:
            pickling.for_executor(part)
        except Exception as error:
            message = f"{what} cannot be pickled, at {location}: {summarize(error)}"
            hint = "make it in a class's constructor, or as a global of a module that your script imports"
            raise DflowError("build.pickle", message, node=node, hint=hint) from error
    raise DflowError("build.pickle", f"the UDFs cannot be pickled: {summarize(whole)}") from whole


def _attached(places: dict[Attachment, PurePosixPath]) -> Files:
    for each in places:
        require_unchanged(each.stamps)
    return {
        place.parent / name: read(each.path.parent / name)
        for each, place in places.items()
        for name in (PurePosixPath(each.path.name), *each.companions)
    }


def _what_runs_it(program: Program) -> Files:
    """The pickled Python objects; or, where there are none, dflow-exec and its graphs."""
    module = program.module
    if ir.needs_python(module):
        places: dict[Attachment, PurePosixPath] = {}

        def place(each: Attachment) -> PurePosixPath:
            return places.setdefault(each, PurePosixPath(layout.ATTACHED, str(len(places)), each.path.name))

        try:
            objects = pickling.for_bundle(_objects(program), place)
        except Exception as error:
            blame(program, error, None)
        return {PurePosixPath(layout.OBJECTS): objects, **_attached(places)}
    if not standalone.is_standalone(module):
        return {}
    graphs = build_graphs(standalone.project(module, layout.folders_of(module)))
    return {layout.BUILD / standalone.LIBRARY: read(graphs), PROGRAM: read(FOLDER / standalone.PROGRAM)}


def save(
    program: Program,
    directory: Path,
    progress: Progress,
    *,
    emit_only: bool = False,
    variant: Variant = Variant.RELEASE,
) -> None:
    program.require_valid()
    built = {}
    if not emit_only:
        others = _what_runs_it(program)
        libraries = program.libraries(progress, is_portable=True, variant=variant)
        built = built_files(program.module, libraries, others)
    write_bundle(program.module, directory, built)
