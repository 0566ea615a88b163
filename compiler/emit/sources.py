"""Finds the files that make up a user's C++ UDF."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal

from dflowc.compiler.emit.files import Executable, Files, Folder, Symlink
from dflowc.compiler.errors import DflowError, from_os_error, os_errors

SourceKind = Literal["file", "project", "library"]

FILE_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++")
CODE_SUFFIXES = (*FILE_SUFFIXES, ".c", ".h", ".hh", ".hpp", ".hxx", ".h++", ".inl", ".ipp", ".tpp")
MAX_PROJECT_FILES = 5000
MAX_PROJECT_BYTES = 256 * 2**20

# A macro may name the header, as in: #define CONFIG "config.h"
_INCLUDE = re.compile(
    rb'^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*(?:include[ \t]*["<]|define[ \t]+\w+[ \t]+"(?=[^"]+\.(?:h|hh|hpp|hxx|inc|inl)"))'
    rb'([^">\r\n\0]+)[">]',
    re.MULTILINE,
)
_HIDDEN_NAME = re.compile(rb'(?<![^\s"\'(/])\.[\w-][\w.-]*')
_NEVER_COPIED = (".git", ".hg", ".svn", "__pycache__")


def kind_of(source: Path) -> SourceKind:
    hint = "give a .cpp file, a folder with a CMakeLists.txt, or a built .so"
    with os_errors(f"read the C++ source {source}"):
        source.stat()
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
    with os_errors(f"read {path}"):
        return path.read_bytes()


def with_headers(source: Path) -> tuple[dict[PurePosixPath, Path], Files]:
    """The source, first, and the headers that it includes from around it, by their place under a common folder.

    Also the folders that an include passes through, as in "folder/../x.h". The copy has no links, so a header's place
    is its path with each ".." taken out, and its content is that of the file which the path really leads to.
    """
    found = {source: source}
    waiting, passed = [source], set()
    for path in waiting:
        for name in map(os.fsdecode, _INCLUDE.findall(read(path))):
            nearby = (folder / name for folder in (path.parent, source.parent))
            header = next(filter(os.path.isfile, nearby), None)
            if header is None or Path(name).is_absolute():
                continue
            passed |= {Path(os.path.normpath(each.parent)) for each in header.parents if each.name == ".."}
            place = Path(os.path.normpath(header))
            if place not in found:
                found[place] = place if place.is_file() and place.samefile(header) else header
                waiting.append(header)
            elif not found[place].samefile(header):
                message = f"{source} includes both {found[place]} and, through a link, {header}"
                hint = "in a copy without links they would be one file: include the second by its real path"
                raise DflowError("build.compile", message, hint=hint)
    root = os.path.commonpath([*passed, *(place.parent for place in found)])
    folders = sorted(passed - {parent for place in found for parent in place.parents})
    return (
        {PurePosixPath(place.relative_to(root)): path for place, path in found.items()},
        {PurePosixPath(folder.relative_to(root)): Folder() for folder in folders},
    )


def is_cmake_file(place: PurePosixPath) -> bool:
    return place.name == "CMakeLists.txt" or place.suffix == ".cmake"


def _is_output(folder: Path) -> bool:
    is_bundle = (folder / "graph.json").exists() and (folder / "sdk").exists()
    return is_bundle or any((folder / mark).exists() for mark in ("CMakeCache.txt", "pyvenv.cfg"))


class _ProjectCopy:
    def __init__(self, project: Path) -> None:
        self.project = project
        self.files: Files = {}
        self.hidden: list[Path] = []
        # The links that lead to another part of the project, each with the real path of that part.
        self.links: dict[Path, Path] = {}
        self._count = self._size = 0

    def place(self, path: Path) -> PurePosixPath:
        return PurePosixPath(path.relative_to(self.project))

    def add(self, path: Path, above: tuple[tuple[Path, Path], ...] = (), *, may_link: bool = True) -> None:
        """`above` has the real path and the given path of each folder that led here."""
        self._count += 1
        real = Path(os.path.realpath(path)) if not above or path.is_symlink() else above[-1][0] / path.name
        if cycle := next((given for each, given in above if each == real), None):
            self.link(path, cycle)
        elif may_link and path.is_symlink() and real.is_relative_to(self.project):
            self.links[path] = real
        elif path.is_dir():
            self._add_folder(path, (*above, (real, path)))
        elif path.is_file():
            status = path.stat()
            self._size += status.st_size
            self._check_limits()
            self.files[self.place(path)] = Executable(read(path)) if status.st_mode & 0o100 else read(path)
        self._check_limits()

    def link(self, path: Path, target: Path) -> None:
        self.files[self.place(path)] = Symlink(os.fsencode(os.path.relpath(target, path.parent)))

    def _add_folder(self, folder: Path, above: tuple[tuple[Path, Path], ...]) -> None:
        if folder != self.project and _is_output(folder):
            return
        if not (entries := sorted(folder.iterdir())):
            self.files[self.place(folder)] = Folder()
        for path in (each for each in entries if each.name not in _NEVER_COPIED):
            if path.name.startswith("."):
                self.hidden.append(path)
            else:
                self.add(path, above)

    def _check_limits(self) -> None:
        if self._count > MAX_PROJECT_FILES or self._size > MAX_PROJECT_BYTES:
            raise DflowError(
                "misconfig.option",
                f"the project {self.project} is past {MAX_PROJECT_FILES} files or {MAX_PROJECT_BYTES >> 20} MiB",
                hint="move its data elsewhere, or build it yourself and give the .so",
            )


def _hidden_names(files: Files) -> Iterator[str]:
    for place, content in files.items():
        if is_cmake_file(place):
            yield from map(os.fsdecode, _HIDDEN_NAME.findall(content))
        elif place.suffix.lower() in CODE_SUFFIXES:
            yield from map(os.fsdecode, _HIDDEN_NAME.findall(b" ".join(_INCLUDE.findall(content))))


def of_project(project: Path) -> Files:
    """A copy of a CMake project, without what builds have left in it.

    A hidden file is copied only if a CMake file or an include names it: the others are editors' files, or secrets that
    do not belong in a bundle. A link stays a link if the copy has its target, and is otherwise replaced by that target.
    """
    copy = _ProjectCopy(project.resolve())
    try:
        copy.add(copy.project)
        while True:
            named = set(_hidden_names(copy.files)) if copy.hidden else set()
            if wanted := [path for path in copy.hidden if path.name in named]:
                copy.hidden = [path for path in copy.hidden if path.name not in named]
                for path in wanted:
                    copy.add(path)
            elif copy.links:
                links, copy.links = copy.links, {}
                places = {each for place in copy.files for each in (place, *place.parents)}
                for path, real in links.items():
                    # A link to nothing may be to a file that the build makes.
                    if copy.place(real) in places or not os.path.lexists(real):
                        copy.link(path, real)
                    else:
                        copy.add(path, may_link=False)
            else:
                return copy.files
    except OSError as error:
        raise from_os_error(error, f"read {error.filename}") from None
