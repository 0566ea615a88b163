"""Builds a program into a bundle."""

from pathlib import Path, PurePosixPath
from typing import Any

from dflowc._base.attachments import Attachment
from dflowc._binding.native import FOLDER
from dflowc._graph.program import Program
from dflowc._pickling import pickling
from dflowc._pickling.diagnosis import raise_unpicklable
from dflowc.compiler import ir
from dflowc.compiler.build.libraries import Progress, build_graphs
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.bundle import layout
from dflowc.compiler.bundle.write import PROGRAM, built_files, write_bundle
from dflowc.compiler.emit import standalone
from dflowc.compiler.emit.project import Files
from dflowc.compiler.emit.sources import read
from dflowc.compiler.stamps import require_unchanged


def _objects(program: Program) -> dict[str, Any]:
    """The program's Python objects. One pickle holds them all, so that what UDFs share stays shared."""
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


def _attached(places: dict[Attachment, PurePosixPath]) -> Files:
    for each in places:
        require_unchanged(each.stamps)
    return {
        place.parent / name: read(each.path.parent / name)
        for each, place in places.items()
        for name in (PurePosixPath(each.path.name), *each.companions)
    }


def _runtime_files(program: Program) -> Files:
    """The files that run the program: its pickled Python objects or, if it has none, dflow-exec and its graphs."""
    module = program.module
    if ir.needs_python(module):
        places: dict[Attachment, PurePosixPath] = {}

        def place(each: Attachment) -> PurePosixPath:
            return places.setdefault(each, PurePosixPath(layout.ATTACHED, str(len(places)), each.path.name))

        try:
            objects = pickling.for_bundle(_objects(program), place)
        except Exception as error:
            raise_unpicklable(program, error, None)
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
        others = _runtime_files(program)
        libraries = program.libraries(progress, is_portable=True, variant=variant)
        built = built_files(program.module, libraries, others)
    write_bundle(program.module, directory, built)
