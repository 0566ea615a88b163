"""Finds the files that make up a user's C++ UDF."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal

from dflowc._errors import DflowError, from_os_error

SourceKind = Literal["file", "project", "library"]

FILE_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++")
MAX_PROJECT_FILES = 5000
MAX_PROJECT_BYTES = 256 * 2**20

_INCLUDE = re.compile(rb'^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n\0]+)[">]', re.MULTILINE)


def kind_of(source: Path) -> SourceKind:
    hint = "give a .cpp file, a folder with a CMakeLists.txt, or a built .so"
    try:
        source.stat()
    except OSError as error:
        raise from_os_error(error, f"read the C++ source {source}") from None
    if source.is_dir():
        if not (source / "CMakeLists.txt").is_file():
            raise DflowError("io.file_not_found", f"{source} has no CMakeLists.txt", hint=hint)
        return "project"
    if source.suffix.lower() in FILE_SUFFIXES:
        return "file"
    if ".so" in map(str.lower, source.suffixes):
        return "library"
    raise DflowError("misconfig.option", f"{source} is not a C++ source", hint=hint)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise from_os_error(error, f"read {path}") from None


def with_headers(source: Path) -> dict[PurePosixPath, Path]:
    """The source, first, and the headers that it includes from around it, by their place under a common folder."""
    found = [source]
    for path in found:
        for match in _INCLUDE.finditer(read(path)):
            name = os.fsdecode(match[1])
            nearby = (Path(os.path.normpath(folder / name)) for folder in (path.parent, source.parent))
            header = next(filter(Path.is_file, nearby), None)
            if header is not None and header not in found and not Path(name).is_absolute():
                found.append(header)
    root = os.path.commonpath([path.parent for path in found])
    return {PurePosixPath(path.relative_to(root)): path for path in found}


def _is_output(folder: Path) -> bool:
    is_bundle = (folder / "graph.json").exists() and (folder / "sdk").exists()
    return is_bundle or any((folder / mark).exists() for mark in ("CMakeCache.txt", "pyvenv.cfg"))


def of_project(project: Path) -> dict[PurePosixPath, Path]:
    """Every file of a CMake project, but for hidden ones and what builds have left in it."""
    found: dict[PurePosixPath, Path] = {}
    size = visited = 0
    for parent, folders, names in os.walk(project, followlinks=True):
        folders[:] = sorted(
            name
            for name in folders
            if not (name.startswith((".", "__pycache__")) or _is_output(Path(parent, name)))
        )
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file():
                found[PurePosixPath(path.relative_to(project))] = path
                size += path.stat().st_size
        visited += 1 + len(names)
        if visited > MAX_PROJECT_FILES or size > MAX_PROJECT_BYTES:
            raise DflowError(
                "misconfig.option",
                f"the project {project} is past {MAX_PROJECT_FILES} files or {MAX_PROJECT_BYTES >> 20} MiB",
                hint="move its data elsewhere, or build it yourself and give the .so",
            )
    return found
