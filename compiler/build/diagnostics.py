"""Turns the output of a failed build into an error that points at the user's own files."""

import re
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

from dflowc.compiler import ir
from dflowc.compiler.build.cmake import BuildFailed
from dflowc.compiler.build.scratch import is_noexec, is_plain
from dflowc.compiler.build.toolchain import Compiler
from dflowc.compiler.emit.project import INCLUDE_DIR, Project, source_kind
from dflowc.compiler.emit.sources import CODE_SUFFIXES
from dflowc.compiler.errors import DflowError

_MAX_LINES = 60
_FLAGS = ("CXXFLAGS", "LDFLAGS", "CMAKE_TOOLCHAIN_FILE")
_BROKEN_COMPILER = re.compile(r"is not able to compile a simple|CMAKE_CXX_COMPILER|Could NOT find PkgConfig")
_MISSING_PACKAGE = re.compile(r"required packages? (was|were) not found")
_ERROR_LINE = re.compile(r"\berror\b|undefined reference|CMake Error")
# Faults of the machine, in the words of GCC, Clang, the linker and Ninja.
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|File size limit exceeded")
_NO_MEMORY = re.compile(
    r"virtual memory exhausted|: out of memory|Cannot allocate memory|LLVM ERROR: out of mem"
)
_KILLED = re.compile(
    r"(Killed|Terminated|CPU time limit exceeded) signal terminated program|unable to execute command: Killed"
    r"|terminated with signal (9|15)\b|^\s*(Killed|Terminated)$|\[code=(137|143)\]|interrupted by user",
    re.MULTILINE,
)
_CRASHED = re.compile(
    r"internal compiler error|PLEASE submit a bug report|terminated with signal|\[code=13[2-9]\]"
)
_OLD_LINKER = re.compile(r"(unrecognized option|unknown argument):? '?--dependency-file")
_EXCERPT = re.compile(r"^ *\d+ \| .*$", re.MULTILINE)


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
    """Finds a source with NUL bytes, as UTF-16 has. A compiler says of it only that each character is a stray one."""
    sources = (each for each in project.originals.items() if each[1].suffix.lower() in CODE_SUFFIXES)
    return next((path for place, path in sources if b"\0" in project.files[place]), None)


def _machine_fault(failure: BuildFailed, detail: str) -> DflowError | None:
    """The cause, if it lies neither in the code nor in the choice of compiler."""
    output, folder = _EXCERPT.sub("", failure.output), failure.root.parent
    elsewhere = "set TMPDIR to another folder"
    if (full := _DISK_FULL.search(output)) or failure.is_disk_full:
        message = f"cannot build in {folder}: {full[0] if full else 'No space left on device'}"
        return DflowError("resource.memory", message, detail=detail, hint=f"free some space, or {elsewhere}")
    if _NO_MEMORY.search(output):
        hint = "allow the build more memory, or build a bundle on a larger machine"
        return DflowError("resource.memory", "the compiler ran out of memory", detail=detail, hint=hint)
    if failure.status < 0 or _KILLED.search(output):
        message = "the compiler was killed"
        if failure.status < 0:
            message = f"{'CMake' if failure.is_configuring else 'Ninja'} was killed: {signal.strsignal(-failure.status)}"
        hint = "if nobody killed it, the system ran out of memory"
        return DflowError("build.toolchain", message, detail=detail, hint=hint)
    if _CRASHED.search(output):
        return DflowError(
            "build.toolchain", "the compiler crashed", detail=detail, hint="try another compiler in CXX"
        )
    if _OLD_LINKER.search(output):
        message, hint = "the linker has no --dependency-file", "install binutils 2.35 or later"
        return DflowError("build.toolchain", message, detail=detail, hint=hint)
    if "Permission denied" in output and is_noexec(folder):
        message = f"the build cannot run its own programs: {folder} is mounted noexec"
        return DflowError("io.permission_denied", message, detail=detail, hint=elsewhere)
    if failure.is_configuring and not is_plain(folder):
        message = f"CMake fails in {folder}, whose name has characters that it may not take"
        return DflowError("build.toolchain", message, detail=detail, hint=elsewhere)
    return None


def explain_graphs(failure: BuildFailed) -> DflowError:
    message, hint = "the graph for dflow-exec cannot be built", "it needs a C compiler, which CC picks"
    fault = _machine_fault(failure, failure.output)
    return fault or DflowError("build.toolchain", message, detail=failure.output, hint=hint)


def explain(failure: BuildFailed, jobs: Sequence[tuple[ir.Udf, Project]], compiler: Compiler) -> DflowError:
    lines = _readable(failure.output, failure.root, jobs)
    detail = "\n".join(lines)
    if fault := _machine_fault(failure, detail):
        return fault
    blamed = re.search(r"(?:FAILED: (?:\[code=\d+\] )?|^  )(udf\d+)/", failure.output, re.MULTILINE)
    udf, project = next((job for job in jobs if blamed and job[1].folder == blamed[1]), (None, None))
    lacks_package = failure.is_configuring and _MISSING_PACKAGE.search(failure.output)
    if udf and ir.is_video(udf) and (lacks_package or "Could NOT find PkgConfig" in failure.output):
        message = f"{udf.id} needs {ir.video_library(udf)}'s development files, and pkg-config to find them"
        hint = "`dflowc doctor` says what is missing, and how to install it"
        return DflowError("build.plugin_missing", message, node=udf.id, detail=detail, hint=hint)
    if lacks_package:
        message = "pkg-config does not find a package that a C++ UDF names"
        hint = "install its development package, or add its folder to PKG_CONFIG_PATH"
        return DflowError(
            "build.plugin_missing", message, node=udf.id if udf else None, detail=detail, hint=hint
        )
    if udf is None or (failure.is_configuring and _BROKEN_COMPILER.search(failure.output)):
        given = (
            f"{name}={shlex.quote(value)}" for name, value in compiler.settings.items() if name in _FLAGS
        )
        message = f"CMake cannot build with {' and '.join([shlex.join(compiler.command), *given])}"
        return DflowError("build.toolchain", message, detail=detail)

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
