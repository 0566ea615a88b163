"""A UDF's CMake project, and the tree that builds several of them together."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dflowc.compiler import ir
from dflowc.compiler.emit import sources
from dflowc.compiler.emit.files import Files as Files
from dflowc.compiler.emit.files import Folder, Symlink
from dflowc.compiler.emit.files import write_files as write_files
from dflowc.compiler.emit.kernel.source import kernel_source
from dflowc.compiler.emit.render import render
from dflowc.compiler.emit.wrapper import wrapper_source
from dflowc.compiler.errors import DflowError
from dflowc.compiler.origins import PACKAGE

INCLUDE_DIR = PACKAGE / "include"
CMAKE_LISTS = PurePosixPath("CMakeLists.txt")
_CMAKE_MODULES = ("dflow.cmake", "adopt.cmake", "flags.cmake")


@dataclass(frozen=True)
class Project:
    folder: str
    files: Files
    # The user's own files, by their place among `files`.
    originals: Mapping[PurePosixPath, Path] = field(default_factory=dict)


def library_path(build_dir: Path, folder: str) -> Path:
    return build_dir / folder / f"{folder}.so"


def is_prebuilt(udf: ir.Udf) -> bool:
    return isinstance(udf, ir.CppUdf) and source_kind(udf) == "library"


def source_kind(udf: ir.CppUdf) -> sources.SourceKind:
    try:
        return sources.kind_of(udf.source)
    except DflowError as error:
        detail = f"named at {udf.location}" if udf.location else ""
        raise DflowError(
            error.code, error.report["message"], node=udf.id, detail=detail, hint=error.report["hint"]
        ) from None


def project_of(udf: ir.Udf, folder: str) -> Project:
    main = PurePosixPath(f"{folder}.cpp")
    if isinstance(udf, ir.PythonUdf):
        return Project(
            folder, {main: wrapper_source(udf), CMAKE_LISTS: _cmake_lists(folder, ".", (), is_ours=True)}
        )
    if isinstance(udf, ir.BuiltinUdf):
        return Project(folder, {CMAKE_LISTS: render("builtin.cmake")})
    if isinstance(udf, ir.NativeUdf) and udf.kernels:
        return Project(folder, {main: kernel_source(udf), CMAKE_LISTS: render("kernel.cmake", folder=folder)})
    if isinstance(udf, ir.NativeUdf) or (kind := source_kind(udf)) == "library":
        return Project(folder, {CMAKE_LISTS: render("prebuilt.cmake", folder=folder)})
    return _of_cmake_project(udf, folder) if kind == "project" else _of_file(udf, folder)


def _of_cmake_project(udf: ir.CppUdf, folder: str) -> Project:
    copy = sources.of_project(udf.source)
    files = {"src" / place: content for place, content in copy.items()}
    files[CMAKE_LISTS] = render("external.cmake", folder=folder, name=udf.name, pkg_config=udf.pkg_config)
    regular = (place for place, content in copy.items() if not isinstance(content, Symlink | Folder))
    return Project(folder, files, {"src" / place: udf.source / place for place in regular})


def _of_file(udf: ir.CppUdf, folder: str) -> Project:
    found, files = sources.with_headers(udf.source)
    (place, source), *headers = found.items()
    main = PurePosixPath(f"{folder}.cpp")
    if place.parent.name:
        # Under a name of ours, since CMake loses track of the headers of a source with an odd path.
        included = PurePosixPath(f"{folder}_source.cpp")
        files[main] = render("include.cpp", source=included)
        main = place.parent / included
    originals = {main: source, **dict(headers)}
    files |= {each: sources.read(path) for each, path in originals.items()}
    files[CMAKE_LISTS] = _cmake_lists(
        folder, str(place.parent), udf.pkg_config, is_ours=not ir.is_users_cpp(udf)
    )
    return Project(folder, files, originals)


@functools.lru_cache(maxsize=1024)
def _cmake_lists(folder: str, source_folder: str, pkg_config: tuple[str, ...], *, is_ours: bool) -> bytes:
    return render(
        "udf.cmake", folder=folder, source_folder=source_folder, pkg_config=pkg_config, is_ours=is_ours
    )


def tree_of(name: str, projects: Iterable[Project]) -> Files:
    """The files of a CMake tree that builds these projects together, without the SDK."""
    files: Files = {}
    folders = []
    for project in projects:
        folders.append(project.folder)
        files.update({project.folder / place: content for place, content in project.files.items()})
    return {CMAKE_LISTS: render("bundle.cmake", name=name, folders=folders), **files}


@functools.cache
def sdk_headers() -> Mapping[PurePosixPath, Path]:
    return {
        "sdk/include" / PurePosixPath(path.relative_to(INCLUDE_DIR)): path
        for path in sorted(INCLUDE_DIR.rglob("*.h"))
    }


@functools.cache
def sdk() -> Files:
    headers = {place: path.read_bytes() for place, path in sdk_headers().items()}
    modules = {PurePosixPath("sdk", name): render(f"sdk/{name}") for name in _CMAKE_MODULES}
    return {**headers, **modules}
