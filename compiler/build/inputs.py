"""Finds what a finished build read from outside its own folder, so that the cache can tell when its library is stale."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from dflowc.compiler.build.environment import HEADER_PATHS, PACKAGE_PATHS

# Runs a tool of Ninja's in a build folder, and gives the lines that it prints.
NinjaTool = Callable[[Path, list[str]], list[str]]

# sdk/dflow.cmake has the linker list its inputs in this file, beside the library.
_LINK_DEPFILE = "link-inputs.txt"
_Name = TypeVar("_Name", str, Path)
_SYSTEM_HEADERS = ("/usr/local/include", "/usr/include")
_SYSTEM_LIBRARIES = ("/usr/local/lib",)
_DEPFILE_WORD = re.compile(r"(?:\\[ #]|\S)+")
# Backslashes are doubled only where they come before a space.
_DEPFILE_ESCAPE = re.compile(r"(\\*)\1\\( )|\\([#:])|\$(\$)")
_THIN_ARCHIVE = b"!<thin>\n"


@dataclass(frozen=True)
class Inputs:
    files: frozenset[Path] = frozenset()
    # For each folder on a search path, the names that would be found in place of one of `files` if they appeared there.
    absent: Mapping[str, list[str]] = field(default_factory=dict)
    # When the build began, by time.time_ns().
    since_ns: int = 0


def present(folder: str, names: Iterable[str]) -> set[str]:
    """Those of the names that the folder has."""
    try:
        return set(names).intersection(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return set()


def _unescaped(word: str) -> str:
    return _DEPFILE_ESCAPE.sub(r"\1\2\3\4", word)


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def linked_files(library: Path) -> list[Path]:
    """What the linker read. GNU ld writes each path as it is, and other linkers escape it for Make."""
    depfile = library.with_name(_LINK_DEPFILE)
    if not depfile.exists():
        # Our own C++, such as a video node, links only the system's libraries.
        return []
    targets = [line[:-1] for line in _text(depfile).split("\n") if line.endswith(":")]
    # The linker ran in the innermost build folder.
    start = next(library.parent.glob("*-prefix/src/*-build"), library.parent.parent)
    paths = (start / spelling for name in targets for spelling in (name, _unescaped(name)))
    # Link-time optimisation adds temporary files, which are gone.
    return list(dict.fromkeys(path for path in paths if path.is_file()))


def _thin_members(path: Path) -> list[Path]:
    """A thin archive holds only the paths of its object files, and GNU ld does not list those."""
    with path.open("rb") as file:
        index = file.read() if file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE else b""
    members = (path.parent / os.fsdecode(name) for name in re.findall(rb"([^\n\0]+)/(?=\n)", index))
    return list(filter(os.path.isfile, members))


def _compiled_files(build_dir: Path, objects_dir: Path) -> Iterator[Path]:
    """From the compiler's own depfiles: Ninja's log shortens "link/../x.h" to "x.h", which is another file."""
    for depfile in objects_dir.glob("**/CMakeFiles/*.dir/**/*.o.d"):
        rule = _text(depfile).replace("\\\n", " ").partition(": ")[2]
        yield from (build_dir / _unescaped(word) for word in _DEPFILE_WORD.findall(rule))


def _project_files(build_dir: Path, ninja: NinjaTool) -> Iterator[Path]:
    """What a user's project read: also CMake's files, the inputs of its own commands, and those of its nested builds."""
    yield from _compiled_files(build_dir, build_dir)
    listed = ninja(build_dir, ["inputs", "all"])
    # Some versions of Ninja quote these for the shell.
    names = [shlex.split(line)[0] if line.startswith("'") else line for line in listed]
    names += [line[6:] for line in ninja(build_dir, ["query", "build.ninja"]) if line.startswith("    | ")]
    names += [line[4:] for line in ninja(build_dir, ["deps"]) if line.startswith("    ")]
    yield from (path for name in names if (path := build_dir / name).is_file())


def _flag_values(commands: Iterable[str], flags: str) -> Iterator[str]:
    for command in commands:
        try:
            words = "\0".join(["", *shlex.split(command)])
        except ValueError:
            continue
        yield from re.findall(rf"\0(?:{flags})\0?(/[^\0]*)", words)


def _shadows(files: Iterable[Path], folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each folder and name at which a new file could be found before one of these, on this search path."""
    prefixes = {f"{Path(folder)}/" for folder in folders}
    texts = list(map(str, files))
    names = {text.removeprefix(prefix) for prefix in prefixes for text in texts if text.startswith(prefix)}
    for prefix in prefixes:
        subfolders: dict[str, bool] = {}
        for name in names:
            folder, parts = prefix, name.split("/")
            while len(parts) > 1:
                if (below := f"{folder}{parts[0]}/") not in subfolders:
                    subfolders[below] = Path(below).is_dir()
                if not subfolders[below]:
                    break
                folder, parts = below, parts[1:]
            yield folder, parts[0]


def find_inputs(
    root: Path, library: Path, settings: Mapping[str, str], ninja: NinjaTool, since_ns: int
) -> Inputs:
    """The outside files that one library was built from, under `root` and with the variables `settings`."""

    def folders(*variables: str) -> list[str]:
        return [folder for name in variables for folder in settings.get(name, "").split(":") if folder]

    def outside(paths: Iterable[_Name]) -> set[_Name]:
        return {path for path in paths if not os.path.normpath(path).startswith(f"{root}/")}

    nested = [path.parent for path in library.parent.rglob("build.ninja")]
    if nested:
        read = outside(path for build_dir in nested for path in _project_files(build_dir, ninja))
    else:
        read = outside(_compiled_files(root / "build", library.parent))
    linked = outside(linked_files(library))
    # sdk/dflow.cmake lists the .pc file of each package that is named. Those that it requires are found by folder.
    packages = {
        Path(line) for path in library.parent.rglob("packages.txt") for line in _text(path).splitlines()
    }
    if packages or any("PKG_CONFIG_EXECUTABLE" in _text(each / "CMakeCache.txt") for each in nested):
        packages |= {path for folder in folders(*PACKAGE_PATHS) for path in Path(folder).glob("*.pc")}
    packages = set(filter(Path.is_file, packages))

    databases = (each / "compile_commands.json" for each in nested or [root / "build"])
    commands = {each["command"] for path in databases if path.is_file() for each in json.loads(_text(path))}
    header_folders = outside(_flag_values(commands, "-I|-isystem|-iquote|-idirafter"))
    library_folders = {*_flag_values([settings.get("LDFLAGS", "")], "-L"), *folders("LIBRARY_PATH")}
    shadows = [
        *_shadows(read, [*header_folders, *folders(*HEADER_PATHS), *_SYSTEM_HEADERS]),
        *((folder, path.name) for folder in folders(*PACKAGE_PATHS) for path in packages),
        *(
            (folder, f"{path.stem}{suffix}")
            for folder in (*library_folders, *_SYSTEM_LIBRARIES)
            for path in linked
            for suffix in (".a", ".so")
        ),
    ]
    names: dict[str, set[str]] = {}
    for folder, name in shadows:
        names.setdefault(folder, set()).add(name)
    absent = {
        folder: sorted(left)
        for folder, each in names.items()
        if (left := each - present(folder, each) - {".."})
    }
    members = {member for path in linked for member in _thin_members(path)}
    return Inputs(frozenset(read | linked | members | packages), absent, since_ns)
