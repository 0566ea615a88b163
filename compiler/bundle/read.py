"""Reads a bundle, and checks that it is whole before any of its code runs."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dflowc._errors import DflowError, from_os_error
from dflowc.compiler import ir
from dflowc.compiler.build.cache import file_digest
from dflowc.compiler.build.elf import check_library
from dflowc.compiler.bundle import codec, layout
from dflowc.compiler.emit.project import library_path
from dflowc.compiler.emit.sources import read
from dflowc.compiler.wiring import resolve


@dataclass(frozen=True)
class Bundle:
    directory: Path
    module: ir.Module
    libraries: dict[str, Path]
    # None if it has no Python UDF.
    objects: bytes | None


@contextlib.contextmanager
def _decoding(path: Path) -> Iterator[codec.Json]:
    content = codec.load(path)
    try:
        yield content
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise codec.damaged(path, error) from None
    except DflowError as error:
        if error.code != "misconfig.option":
            raise
        raise codec.damaged(path, error.report["message"]) from None


def read_module(directory: Path) -> tuple[ir.Module, dict[str, Path]]:
    """The module, and where each of its libraries would be."""
    if not (directory / layout.GRAPH).exists():
        problem = f"has no {layout.GRAPH}" if directory.is_dir() else "is not a folder"
        hint = "give the folder that `dflowc build` or graph.save() wrote"
        raise DflowError("io.file_not_found", f"{directory} is not a bundle: it {problem}", hint=hint)
    udfs, libraries = [], {}
    with _decoding(directory / layout.GRAPH) as index:
        for entry in index["udfs"]:
            udf_id, folder = codec.expect(entry["id"], str), codec.folder_from_json(entry)
            libraries[udf_id] = library_path(directory / layout.BUILD, folder)
            with _decoding(directory / folder / layout.CONFIG) as config:
                udfs.append(codec.udf_from_json(udf_id, config, libraries[udf_id]))
            if isinstance(udfs[-1], ir.BuiltinUdf):
                del libraries[udf_id]
        graphs = tuple(map(codec.graph_from_json, index["graphs"]))
        module = ir.Module(codec.expect(index["name"], str), tuple(udfs), graphs, index["main"])
        if module.main not in (None, *(graph.name for graph in graphs)):
            raise ValueError(f"there is no graph {module.main!r}")
        for graph in graphs:
            resolve(module, graph)
            if {node.name for node in graph.nodes} != {call.node for call in graph.calls}:
                raise ValueError(f"a node of {graph.name} is never called")
    return module, libraries


def read_bundle(directory: Path) -> Bundle:
    directory = directory.absolute()
    module, libraries = read_module(directory)
    has_python = ir.needs_python(module)
    pickles = [directory / layout.OBJECTS] if has_python else []
    for path in (*pickles, *libraries.values()):
        if not path.exists():
            hint = "run `dflowc build` without --emit-only; git does not keep a bundle's build/ folder"
            raise DflowError("io.file_not_found", f"the bundle is not built: {path} is missing", hint=hint)

    # Libraries that were built again with plain CMake are not those of the manifest.
    is_rebuilt = (directory / layout.BUILD / "CMakeCache.txt").exists()
    if hashed := pickles if is_rebuilt else [*pickles, *libraries.values()]:
        _check_manifest(directory, hashed, has_python)
    for udf_id, library in libraries.items():
        check_library(library, udf_id)
    return Bundle(directory, module, libraries, read(pickles[0]) if pickles else None)


def _check_manifest(directory: Path, paths: list[Path], has_python: bool) -> None:
    with _decoding(directory / layout.MANIFEST) as manifest:
        if has_python and manifest["python"] != sys.implementation.cache_tag:
            raise DflowError(
                "misconfig.version",
                f"{directory} holds code pickled by {manifest['python']}, and this is {sys.implementation.cache_tag}",
                hint="load it with that Python, or build it again with this one",
            )
        attached = [directory / name for name in manifest["sha256"] if name.startswith(f"{layout.ATTACHED}/")]
        for path in (*paths, *attached):
            try:
                found = file_digest(path)
            except OSError as error:
                raise from_os_error(error, f"read {path}") from None
            if found != manifest["sha256"][str(path.relative_to(directory))]:
                raise codec.damaged(path, "it is not the file that was built")
