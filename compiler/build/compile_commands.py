"""Tells clangd how the user's own C++ files are compiled. What we build, and what a bundle holds, are copies of them."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dflowc.compiler import ir
from dflowc.compiler.build import cmake, environment
from dflowc.compiler.build.cache import write_whole
from dflowc.compiler.build.toolchain import Compiler, find_compiler
from dflowc.compiler.emit import project as projects
from dflowc.compiler.errors import DflowError, os_errors

# clangd looks for this in each folder above a file.
DATABASE = Path("build", "compile_commands.json")
# Our builds give these to GCC, and clangd does not know them.
_GCC_FLAGS = ("-fno-canonical-system-headers", "-fno-gnu-unique")

_Entry = dict[str, Any]


def _entry(file: Path, arguments: list[str]) -> _Entry:
    return {"directory": str(file.parent), "file": str(file), "arguments": arguments}


def _package_flags(udf: ir.CppUdf) -> list[str]:
    if not udf.pkg_config:
        return []
    try:
        found = subprocess.run(["pkg-config", "--cflags", *udf.pkg_config], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        message = f"pkg-config gives no flags for {', '.join(udf.pkg_config)}: {error}"
        raise DflowError("build.plugin_missing", message, node=udf.id) from None
    return shlex.split(os.fsdecode(found.stdout))


def _of_file(udf: ir.CppUdf, compiler: Compiler) -> list[_Entry]:
    """The command for a single source file. It runs no CMake, so that a fully cached build starts no process."""
    flags = ["-std=gnu++17", "-fPIC", "-pthread", "-Wall", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    includes = [f"-I{projects.INCLUDE_DIR}", f"-I{udf.source.parent}", *_package_flags(udf)]
    return [_entry(udf.source, [*compiler.command, *flags, *includes, "-c", str(udf.source)])]


def _of_project(udf: ir.CppUdf, compiler: Compiler) -> list[_Entry]:
    """Only CMake knows a project's flags, so a copy is configured as it is for a build."""
    project = projects.project_of(udf, "udf")
    files = {**projects.sdk(), **projects.tree_of("udfs", [project])}
    settings = environment.project_settings(project.files)
    try:
        with cmake.built(files, compiler, "udf_udf-configure", settings=settings) as tree:
            root = tree.root
            exported = [each for path in (root / "build/udf").rglob(DATABASE.name) for _, each in _read(path)]
    except cmake.BuildFailed as failure:
        message = f"CMake cannot configure {udf.source}"
        raise DflowError("build.compile", message, node=udf.id, detail=failure.output) from None

    def original(text: str) -> str:
        text = text.replace(str(root / "udf/src"), str(udf.source))
        return text.replace(str(root / "sdk/include"), str(projects.INCLUDE_DIR))

    entries = []
    for each in exported:
        words = (word for word in shlex.split(each["command"]) if word not in _GCC_FLAGS)
        arguments = list(map(original, words))
        # Its object file would go in the folder that is gone.
        del arguments[arguments.index("-o") : arguments.index("-o") + 2]
        entries.append(_entry(Path(original(each["file"])), arguments))
    return [each for each in entries if Path(each["file"]).is_relative_to(udf.source)]


def _read(database: Path) -> list[tuple[Path, _Entry]]:
    try:
        return [(Path(each["directory"], each["file"]), each) for each in json.loads(database.read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, LookupError):
        raise DflowError("io.parse", f"{database} is no compilation database", hint="remove it") from None


def write_compile_commands(udfs: Iterable[ir.Udf], folder: Path) -> None:
    """Writes clangd's database for the C++ sources under the folder. Entries for other files are kept."""
    folder = folder.resolve()
    own = {udf.source: udf for udf in udfs if ir.is_users_cpp(udf) and udf.source.is_relative_to(folder)}
    makers = {"file": _of_file, "project": _of_project}
    database = folder / DATABASE
    with os_errors(f"write {database}"):
        entries = [
            entry
            for udf in own.values()
            if not projects.is_prebuilt(udf)
            for entry in makers[projects.source_kind(udf)](udf, find_compiler())
        ]
        if not entries:
            return
        files = {Path(each["file"]) for each in entries}
        entries += [each for file, each in _read(database) if file not in files]
        text = json.dumps(sorted(entries, key=lambda each: each["file"]), indent=2)
        write_whole(database, f"{text}\n".encode())
