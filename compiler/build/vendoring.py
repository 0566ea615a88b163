"""Keeps the shared libraries that a UDF's project brings with it beside the UDF's library, as its companions.

The project is built as a copy that is then deleted, and a bundle may be moved, so the library finds them relative to
itself. Each is renamed after its content, as auditwheel does for wheels: the dynamic loader loads one library of a name
for the whole process, so an edited one, or another project's, would otherwise get the code that was loaded first.
"""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dflowc.compiler.build.elf import needed_libraries
from dflowc.compiler.build.toolchain import find_patchelf
from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError

FOLDER = "dflow-libs"
_SHARED_NAME = re.compile(r"\.so(\.|$)")
# A process can hold only one copy of these, so a UDF uses the system's.
_RUNTIME = re.compile(r"(ld-linux[\w-]*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?|python[\d.]+))\.so")
_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")


def companions(library: Path) -> dict[PurePosixPath, Path]:
    """The files that must stay beside a library, by their place relative to its folder. Most libraries have none."""
    folder = library.with_name(FOLDER)
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {PurePosixPath(FOLDER, path.name): path for path in paths if path.is_file()}


def is_shared_library(path: Path) -> bool:
    """A linker script may be named like one."""
    if not _SHARED_NAME.search(path.name):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _patchelf(library: Path, *arguments: str) -> str:
    done = subprocess.run([find_patchelf(), *arguments, library], capture_output=True, env={}, check=False)
    # The status alone will not do: it is always 0 in a program that ignores SIGCHLD.
    if done.returncode or done.stderr.startswith(b"patchelf: "):
        message = f"patchelf cannot edit {library.name}"
        raise DflowError("build.toolchain", message, detail=done.stderr.decode(errors="replace"))
    return os.fsdecode(done.stdout).rstrip("\n")


def _run_path(library: Path) -> list[str]:
    return list(filter(None, _patchelf(library, "--print-rpath").split(":")))


def _is_under(path: Path, homes: Sequence[Path]) -> bool:
    return any(map(path.resolve().is_relative_to, homes))


def _find_needs(library: Path, linked: Sequence[Path], homes: Sequence[Path]) -> dict[Path, dict[str, Path]]:
    """For the library and each vendored one that it needs in turn: the vendored files, by the name it asks for."""

    def is_vendored(path: Path) -> bool:
        if _RUNTIME.match(path.name):
            return False
        return path.is_file() and _is_under(path, homes) and is_shared_library(path)

    # A library that has no soname is asked for by the name or the path that the linker was given.
    by_name = {
        name: path
        for path in filter(is_vendored, linked)
        for name in (path.name, _patchelf(path, "--print-soname"))
    }
    needs: dict[Path, dict[str, Path]] = {}
    waiting = [library]
    while waiting:
        if (current := waiting.pop()) not in needs:
            origin = str(current.parent)
            folders = [origin, *(origin.join(_ORIGIN.split(each)) for each in _run_path(current))]
            needs[current] = {}
            for name in needed_libraries(current):
                nearby = filter(is_vendored, (Path(folder, name) for folder in folders))
                if found := by_name.get(Path(name).name) or next(nearby, None):
                    needs[current][name] = found.resolve()
            waiting += needs[current].values()
    return needs


def vendor(library: Path, linked: Sequence[Path], homes: Sequence[Path]) -> None:
    """Makes companions of the shared libraries under `homes` that the library needs. `linked` is what the linker read."""
    if any(map(_SHARED_NAME.search, (path.name for path in linked if _is_under(path, homes)))):
        _gather(library, library, _find_needs(library, linked, homes), homes)


def has_neighbours(library: Path) -> bool:
    """Whether a library that the user built may look for others relative to itself, so that it cannot be copied alone."""
    return not companions(library) and _ORIGIN.search(read(library).decode("latin-1")) is not None


def copy_with_neighbours(library: Path, target: Path) -> None:
    """Those that it finds through $ORIGIN become companions of the copy."""
    relative = filter(_ORIGIN.search, _run_path(library))
    homes = [Path(str(library.parent).join(_ORIGIN.split(each))).resolve() for each in relative]
    shutil.copyfile(library, target)
    if len(needs := _find_needs(library, [], homes)) > 1:
        _gather(library, target, needs, homes)


def _gather(library: Path, edited: Path, needs: dict[Path, dict[str, Path]], homes: Sequence[Path]) -> None:
    """Puts renamed copies of what the library needs beside `edited`, which is the library or a copy, and has it use them."""
    vendored = [path for path in needs if path != library]
    # One hash of them all, since a library's behaviour depends on those that it needs.
    whole = hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in vendored))
    names = {path: f"{whole.hexdigest()[:16]}-{index}-{path.name}" for index, path in enumerate(vendored)}
    folder = edited.with_name(FOLDER)
    for path, wanted in needs.items():
        target = folder / names[path] if path in names else edited
        elsewhere = [each for each in _run_path(path) if each.startswith("/")]
        kept = [each for each in elsewhere if not _is_under(Path(each), homes)]
        if path in names:
            folder.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
            _patchelf(target, "--set-soname", names[path])
        for name, found in wanted.items():
            _patchelf(target, "--replace-needed", name, names[found])
        _patchelf(
            target, "--set-rpath", ":".join(["$ORIGIN" if path in names else f"$ORIGIN/{FOLDER}", *kept])
        )
