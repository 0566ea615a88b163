"""Reads a bundle, and checks that it is whole before any of its code runs."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dflowc.compiler import ir
from dflowc.compiler.build.cache import file_digest
from dflowc.compiler.build.elf import check_library
from dflowc.compiler.bundle import codec, layout, schema, verify
from dflowc.compiler.emit import standalone
from dflowc.compiler.emit.project import library_path
from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError, os_errors
from dflowc.compiler.stamps import Stamps, stamps_of

# Only dflow-exec needs these, so a bundle that Python loads may be without them.
_STANDALONE_FILES = (f"{layout.BUILD}/{standalone.PROGRAM}", f"{layout.BUILD}/{standalone.LIBRARY}")


@dataclass(frozen=True)
class Bundle:
    directory: Path
    module: ir.Module
    libraries: dict[str, Path]
    # The pickle of the Python UDFs, or None if it has none.
    objects: bytes | None
    # The digests of the files that a start reads: the libraries, and the files that `objects` refers to.
    digests: Mapping[Path, str]
    # The stamps of the same files. A file whose stamp is unchanged need not be hashed again.
    stamps: Stamps

    def require_unchanged(self) -> None:
        """Raises if the bundle was built again since it was read: the new libraries would not fit the old module."""
        now = stamps_of(self.digests)
        for (path, digest), stamp, old_stamp in zip(self.digests.items(), now, self.stamps, strict=True):
            if stamp != old_stamp and _digest(path) != digest:
                message = f"{path} has changed since its bundle was loaded"
                raise DflowError("io.parse", message, hint="call df.load again")


@dataclass(frozen=True)
class _Description:
    """What graph.json and the config.json files say."""

    module: ir.Module
    # By UDF id.
    folders: dict[str, str]
    # Each file's `codec.content_digest`, by its place in the bundle.
    digests: dict[str, str]


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise codec.damaged(path, error) from None


def _digest(path: Path) -> str:
    with os_errors(f"read {path}"):
        return file_digest(path)


def _read_description(directory: Path) -> _Description:
    if not (directory / layout.GRAPH).exists():
        problem = f"has no {layout.GRAPH}" if directory.is_dir() else "is not a folder"
        hint = "give the folder that `dflowc build` or graph.save() wrote"
        raise DflowError("io.file_not_found", f"{directory} is not a bundle: it {problem}", hint=hint)
    with _blaming(directory / layout.GRAPH):
        index = codec.decode(content := codec.load(directory / layout.GRAPH), schema.GraphFile)
        verify.require_unique((entry.id for entry in index.udfs), "UDF")
        verify.require_unique((entry.folder for entry in index.udfs), "folder")
        udfs, digests = [], {layout.GRAPH: codec.content_digest(content)}
        for entry in index.udfs:
            verify.require((directory / entry.folder).is_dir(), f"there is no folder {entry.folder}")
            place = f"{entry.folder}/{layout.CONFIG}"
            with _blaming(directory / place):
                config = codec.decode(content := codec.load(directory / place), schema.Config)
                library = library_path(directory / layout.BUILD, entry.folder)
                udfs.append(codec.decode_udf(entry.id, config, library))
                verify.verify_udf(udfs[-1])
                digests[place] = codec.content_digest(content)
        graphs = tuple(map(codec.decode_graph, index.graphs))
        module = ir.Module(index.name, tuple(udfs), graphs, index.main, index.called)
        verify.verify_module(module)
    return _Description(module, {entry.id: entry.folder for entry in index.udfs}, digests)


def read_module(directory: Path) -> ir.Module:
    """The IR of a bundle, which need not have been built."""
    return _read_description(directory).module


def _read_manifest(directory: Path, has_python: bool) -> schema.Manifest:
    with _blaming(directory / layout.MANIFEST):
        manifest = codec.decode(content := codec.load(directory / layout.MANIFEST), schema.Manifest)
        verify.require(manifest.built_from or content["format_version"] == 1, "it has no built_from")
    if has_python and manifest.python != sys.implementation.cache_tag:
        raise DflowError(
            "misconfig.version",
            f"{directory} holds code pickled by {manifest.python}, and this is {sys.implementation.cache_tag}",
            hint="load it with that Python, or build it again with this one",
        )
    return manifest


def _check_files(
    directory: Path, manifest: schema.Manifest, needed: list[Path], is_rebuilt: bool
) -> dict[Path, str]:
    """Compares files with the manifest, and gives their digests. `needed` are the pickle and the libraries."""
    listed = {directory / place: digest for place, digest in manifest.sha256.items()}
    for path in needed:
        if path not in listed:
            raise codec.damaged(
                directory / layout.MANIFEST, f"it does not list {path.relative_to(directory)}"
            )
    digests = {}
    for place, digest in manifest.sha256.items():
        path = directory / place
        is_compiled = place in _STANDALONE_FILES or place == str(
            library_path(Path(layout.BUILD), path.parent.name)
        )
        if (is_compiled and is_rebuilt) or (place in _STANDALONE_FILES and not path.exists()):
            continue
        if (is_compiled or place == layout.OBJECTS) and path not in needed and place not in _STANDALONE_FILES:
            raise codec.damaged(directory / layout.GRAPH, f"nothing in it uses {place}")
        if not path.is_file():
            raise codec.damaged(directory / layout.MANIFEST, f"it lists {place}, which is missing")
        if _digest(path) != digest:
            raise codec.damaged(path, "it is not the file that was built")
        if place not in (layout.OBJECTS, *_STANDALONE_FILES):
            digests[path] = digest
    return digests


def _check_description(directory: Path, description: _Description, built_from: dict[str, str] | None) -> None:
    """Checks that the libraries and the pickle were built from this description."""
    if built_from is not None:
        for place in {**description.digests, **built_from}:
            if description.digests.get(place) != built_from.get(place):
                raise codec.damaged(directory / place, f"it is not what {layout.MANIFEST} was built from")
        return
    # With no digests to compare, the generated sources are the record of what was compiled.
    for udf in description.module.udfs:
        folder = description.folders[udf.id]
        source = directory / folder / f"{folder}.cpp"
        if isinstance(udf, ir.PythonUdf | ir.NativeUdf) and source.exists():
            with _blaming(directory / folder / layout.CONFIG):
                verify.verify_source(udf, read(source).decode(errors="replace").replace("\r\n", "\n"))


def read_bundle(directory: Path) -> Bundle:
    directory = directory.absolute()
    description = _read_description(directory)
    module = description.module
    libraries = {
        udf.id: library_path(directory / layout.BUILD, description.folders[udf.id])
        for udf in module.udfs
        if not isinstance(udf, ir.BuiltinUdf)
    }
    has_python = ir.needs_python(module)
    needed = [*([directory / layout.OBJECTS] if has_python else []), *libraries.values()]
    for path in needed:
        if not path.exists():
            hint = "run `dflowc build` without --emit-only; git does not keep a bundle's build/ folder"
            raise DflowError("io.file_not_found", f"the bundle is not built: {path} is missing", hint=hint)

    # Libraries that were built again with plain CMake are not those of the manifest. If there is no pickle either,
    # the manifest may be missing, or left from older sources.
    is_rebuilt = (directory / layout.BUILD / "CMakeCache.txt").exists()
    manifest = _read_manifest(directory, has_python) if has_python or (needed and not is_rebuilt) else None
    digests = _check_files(directory, manifest, needed, is_rebuilt) if manifest else {}
    _check_description(directory, description, manifest.built_from if manifest else None)
    for udf_id, library in libraries.items():
        try:
            check_library(library, udf_id)
        except DflowError as error:
            if error.code != "build.load":
                raise
            raise codec.damaged(directory, error.report["message"]) from None
        digests[library] = digests.get(library) or _digest(library)
    objects = read(directory / layout.OBJECTS) if has_python else None
    return Bundle(directory, module, libraries, objects, digests, stamps_of(digests))
