"""Runs CMake and Ninja on a tree of projects."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from dflowc._errors import DflowError, from_os_error
from dflowc.compiler.build.toolchain import Compiler, find_cmake, find_ninja
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.emit.project import Files, write_files

_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")


class BuildFailed(Exception):
    def __init__(self, root: Path, output: str, *, is_configuring: bool) -> None:
        # Where the tree was, and so how the output names its files.
        self.root = root
        self.output = output
        self.is_configuring = is_configuring


def _run(command: list[str | Path], on_line: Callable[[str], None], compiler: Compiler | None = None) -> int:
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t] ", "CLICOLOR_FORCE": "0"}
    if compiler is not None:
        program, *arguments = compiler.command
        environment["CXX"] = " ".join([f'"{program}"', *arguments]) if arguments else program
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except OSError as error:
        raise DflowError("build.toolchain", f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                on_line(line)
        except BaseException:
            # Ninja ends its compilers on this signal, and would leave them running on a harder one.
            process.send_signal(signal.SIGINT)
            process.wait()
            raise
    return process.returncode


@contextlib.contextmanager
def built(
    files: Files,
    compiler: Compiler,
    target: str = "all",
    on_step: Callable[[int, int], None] = lambda done, total: None,
    level: int | None = None,
    variant: Variant = Variant.RELEASE,
) -> Iterator[Path]:
    """A temporary folder with the tree, and with what was built from it under build/. Raises BuildFailed."""
    definitions = [f"-DDFLOW_VARIANT={variant}", f"-DCMAKE_MAKE_PROGRAM={find_ninja()}"]
    definitions += [f"-DDFLOW_LEVELS={level}", "--no-warn-unused-cli"] if level else []
    try:
        with tempfile.TemporaryDirectory(prefix="dflowc-") as scratch:
            root = Path(scratch).resolve()
            write_files(root, files)
            _configure(root, definitions, compiler)
            _make(root, target, on_step, compiler)
            yield root
    except OSError as error:
        raise from_os_error(error, f"build in {tempfile.gettempdir()}") from None


def _configure(root: Path, definitions: list[str], compiler: Compiler) -> None:
    lines: list[str] = []
    command: list[str | Path] = [find_cmake(), "-S", root, "-B", root / "build", "-G", "Ninja"]
    if _run([*command, *definitions, "--log-level=WARNING"], lines.append, compiler):
        raise BuildFailed(root, "".join(lines), is_configuring=True)


def _make(root: Path, target: str, on_step: Callable[[int, int], None], compiler: Compiler) -> None:
    lines: list[str] = []

    def on_line(line: str) -> None:
        if status := _STATUS.match(line):
            on_step(int(status[1]), int(status[2]))
        else:
            lines.append(line)

    if _run([find_ninja(), "-C", root / "build", target], on_line, compiler):
        raise BuildFailed(root, "".join(lines), is_configuring=False)


def included_files(build_dir: Path) -> dict[str, set[Path]]:
    """What each object file was compiled from, by its path under `build_dir`. Nested builds are included."""
    found: dict[str, set[Path]] = {}
    for ninja_file in build_dir.rglob("build.ninja"):
        folder = ninja_file.parent
        lines: list[str] = []
        _run([find_ninja(), "-C", folder, "-t", "deps"], lines.append)
        current: set[Path] = set()
        for line in lines:
            if line.startswith("    "):
                current.add(Path(os.path.normpath(folder / line[4:].rstrip("\n"))))
            elif ": #deps" in line:
                current = found.setdefault(
                    str((folder / line.split(": #deps")[0]).relative_to(build_dir)), set()
                )
    return found
