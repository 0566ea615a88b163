"""Turns the output of a failed build into an error that points at the user's own files."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from dflowc._errors import DflowError
from dflowc.compiler import ir
from dflowc.compiler.build.cmake import BuildFailed
from dflowc.compiler.build.toolchain import Compiler
from dflowc.compiler.build.variants import CODE_SUFFIXES
from dflowc.compiler.emit.project import INCLUDE_DIR, Project, source_kind

_MAX_LINES = 60
_BROKEN_COMPILER = re.compile(r"is not able to compile a simple|CMAKE_CXX_COMPILER|Could NOT find PkgConfig")
_MISSING_PACKAGE = re.compile(r"required packages? (was|were) not found")
_ERROR_LINE = re.compile(r"\berror\b|undefined reference|CMake Error")


def _readable(output: str, root: Path, jobs: Sequence[tuple[ir.Udf, Project]]) -> list[str]:
    # Ninja repeats each failed command, which is long and all ours.
    output = re.sub(r"^FAILED: .*\n.*\n|^ninja: .*\n|^-- .*\n", "", output, flags=re.MULTILINE)
    for _, project in jobs:
        for place, original in sorted(project.originals.items(), reverse=True):
            output = output.replace(str(root / project.folder / place), str(original))
    lines = output.replace(str(root / "sdk/include"), str(INCLUDE_DIR)).strip().splitlines()
    return (
        lines
        if len(lines) <= _MAX_LINES
        else [*lines[:_MAX_LINES], f"... and {len(lines) - _MAX_LINES} more lines"]
    )


def _with_null_bytes(project: Project) -> Path | None:
    """As in UTF-16, of which a compiler says only that each character is a stray one."""
    sources = (each for each in project.originals.items() if each[1].suffix.lower() in CODE_SUFFIXES)
    return next((path for place, path in sources if b"\0" in project.files[place]), None)


def explain(failure: BuildFailed, jobs: Sequence[tuple[ir.Udf, Project]], compiler: Compiler) -> DflowError:
    lines = _readable(failure.output, failure.root, jobs)
    detail = "\n".join(lines)
    blamed = re.search(r"(?:FAILED: (?:\[code=\d+\] )?|^  )(udf\d+)/", failure.output, re.MULTILINE)
    udf, project = next((job for job in jobs if blamed and job[1].folder == blamed[1]), (None, None))
    lacks_package = failure.is_configuring and _MISSING_PACKAGE.search(failure.output)
    if udf and ir.is_video(udf) and (lacks_package or "Could NOT find PkgConfig" in failure.output):
        message = f"{udf.id} needs GStreamer's development files, and pkg-config to find them"
        hint = "`dflowc doctor` says what is missing, and how to install it"
        return DflowError("build.plugin_missing", message, node=udf.id, detail=detail, hint=hint)
    if lacks_package:
        message = "pkg-config does not find a package that a C++ UDF names"
        hint = "install its development package, or add its folder to PKG_CONFIG_PATH"
        return DflowError(
            "build.plugin_missing", message, node=udf.id if udf else None, detail=detail, hint=hint
        )
    if udf is None or (failure.is_configuring and _BROKEN_COMPILER.search(failure.output)):
        return DflowError(
            "build.toolchain", f"CMake cannot build with {shlex.join(compiler.command)}", detail=detail
        )

    if project and (path := _with_null_bytes(project)):
        message = f"{udf.id} does not compile: {path} has null bytes, as UTF-16 does"
        return DflowError("build.compile", message, node=udf.id, hint="save it as UTF-8")
    if "undefined reference to `operator delete" in detail:
        message = f"{shlex.join(compiler.command)} does not link the C++ library"
        return DflowError(
            "build.toolchain", message, hint="set CXX to a C++ compiler, such as g++ and not gcc"
        )
    first = next((line.strip() for line in lines if _ERROR_LINE.search(line)), "see below")
    command = None
    if isinstance(udf, ir.CppUdf) and source_kind(udf) == "file" and not udf.pkg_config:
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,--no-undefined", "-o", "/dev/null"]
        command = shlex.join([*compiler.command, *flags, f"-I{INCLUDE_DIR}", str(udf.source)])
    return DflowError(
        "build.compile", f"{udf.id} does not compile: {first}", node=udf.id, detail=detail, command=command
    )
