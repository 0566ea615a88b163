"""Which files a bundle has, and what is in those that are the same on every machine."""

import itertools
from pathlib import PurePosixPath

from dflowc.compiler import ir
from dflowc.compiler.bundle import codec, schema
from dflowc.compiler.emit import standalone
from dflowc.compiler.emit.escape import slug
from dflowc.compiler.emit.project import Files, project_of, tree_of

GRAPH = "graph.json"
CONFIG = "config.json"
BUILD = "build"
SDK = "sdk"
MANIFEST = f"{BUILD}/manifest.json"
OBJECTS = f"{BUILD}/objects.pickle"
# The hyphen keeps it apart from the folders of UDFs, whose names have none.
ATTACHED = f"{BUILD}/model-files"

# Names that no UDF's folder may have: our own, and those that CMake puts beside the UDFs' folders under build/.
_RESERVED = (BUILD, SDK, "cmakefiles", "makefile", "all", "clean", "help", "edit_cache", "rebuild_cache")


def folders_of(module: ir.Module) -> dict[str, str]:
    """Each UDF's folder, by its id. The names differ by more than case, since a bundle may cross any file system."""
    taken = set(_RESERVED)
    folders = {}
    for udf in module.udfs:
        stem = slug(udf.id)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        folders[udf.id] = next(name for name in names if name.lower() not in taken)
        taken.add(folders[udf.id].lower())
    return folders


def description_files(module: ir.Module) -> Files:
    """graph.json, and each UDF's config.json."""
    folders = folders_of(module)
    entries = tuple(schema.UdfEntry(udf_id, folder) for udf_id, folder in folders.items())
    graphs = tuple(map(codec.encode_graph, module.graphs))
    index = schema.GraphFile(module.name, module.main, entries, graphs, module.called)
    return {
        **{PurePosixPath(folders[udf.id], CONFIG): codec.dump(codec.encode_udf(udf)) for udf in module.udfs},
        PurePosixPath(GRAPH): codec.dump(index),
    }


def source_files(module: ir.Module) -> Files:
    folders = folders_of(module)
    projects = [project_of(udf, folders[udf.id]) for udf in module.udfs]
    projects += [standalone.project(module, folders)] if standalone.is_standalone(module) else []
    return {
        **tree_of(module.name, projects),
        **description_files(module),
        PurePosixPath(".gitignore"): f"/{BUILD}/\n/{SDK}/\n".encode(),
    }
