"""Runs CMake and Ninja on a tree of projects."""

import contextlib
import functools
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dflowc.compiler.build import environment
from dflowc.compiler.build.inputs import Inputs, find_inputs
from dflowc.compiler.build.scratch import is_nearly_full, plain_path, scratch_folder
from dflowc.compiler.build.toolchain import Compiler, find_cmake, find_ninja
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.emit.files import Files, write_files
from dflowc.compiler.errors import DflowError

_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")
# In a program that ignores SIGCHLD every exit status reads as 0, so a failure is also known by these.
_FAILURE = re.compile(r"CMake Error|ninja: (build stopped|error|fatal)")


class BuildFailed(Exception):
    def __init__(self, root: Path, output: str, status: int, *, is_configuring: bool) -> None:
        # The folder that was built. It is gone, but the output still names files by it.
        self.root = root
        self.output = output
        # The exit status of CMake or Ninja: negative if a signal ended it.
        self.status = status
        self.is_configuring = is_configuring
        # Noted before the tree is removed. CMake does not say so when a write fails.
        self.is_disk_full = is_nearly_full(root)


@dataclass(frozen=True)
class Tree:
    """A temporary folder with the sources, and with what is built from them under build/."""

    root: Path
    environment: Mapping[str, str]
    ninja: Path
    started_ns: int

    def run(
        self,
        command: Sequence[str | Path],
        on_step: Callable[[int, int], None] = lambda done, total: None,
        *,
        is_configuring: bool = False,
    ) -> list[str]:
        """The lines that the command prints, but for Ninja's progress. Raises BuildFailed."""
        lines = []
        with self._start(command) as process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    if status := _STATUS.match(line):
                        on_step(int(status[1]), int(status[2]))
                    else:
                        lines.append(line)
            except BaseException:
                # Ninja ends its compilers on this signal, and would leave them running on a harder one.
                process.send_signal(signal.SIGINT)
                process.wait()
                raise
        is_status_lost = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        if process.returncode or (is_status_lost and any(map(_FAILURE.match, lines))):
            raise BuildFailed(self.root, "".join(lines), process.returncode, is_configuring=is_configuring)
        return [line.removesuffix("\n") for line in lines]

    def _start(self, command: Sequence[str | Path]) -> "subprocess.Popen[str]":
        # Ninja and the compiler wait for their own children, which they cannot if they inherit an ignored SIGCHLD.
        is_ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        try:
            return subprocess.Popen(
                command,
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self.environment,
                encoding="utf-8",
                errors="surrogateescape",
                umask=0o022,
                preexec_fn=functools.partial(signal.signal, signal.SIGCHLD, signal.SIG_DFL)
                if is_ignored
                else None,
            )
        except OSError as error:
            raise DflowError("build.toolchain", f"cannot run {command[0]}: {error.strerror}") from None

    def inputs_of(self, library: Path) -> Inputs:
        def tool(folder: Path, arguments: list[str]) -> list[str]:
            try:
                return self.run([self.ninja, "-C", folder, "-t", *arguments])
            except BuildFailed:
                # A nested build that is not CMake's may have no target "all".
                if (folder / "CMakeCache.txt").exists():
                    raise
                return []

        return find_inputs(self.root, library, self.environment, tool, self.started_ns)


@contextlib.contextmanager
def built(
    files: Files,
    compiler: Compiler,
    target: str = "all",
    on_step: Callable[[int, int], None] = lambda done, total: None,
    level: int | None = None,
    variant: Variant = Variant.RELEASE,
    settings: Mapping[str, str] | None = None,
    jobs: int = 1,
) -> Iterator[Tree]:
    """Builds the target, `jobs` steps at once, with `settings` beside the compiler's variables. Raises BuildFailed."""
    with scratch_folder() as root:
        write_files(root, files)
        (root / "tmp").mkdir()
        program, *arguments = compiler.command
        cmake, ninja, cxx = (plain_path(path, root) for path in (find_cmake(), find_ninja(), Path(program)))
        variables = environment.complete({**compiler.settings, **(settings or {})})
        variables["CXX"] = f'"{cxx}" {shlex.join(arguments)}' if arguments else str(cxx)
        variables["TMPDIR"] = str(root / "tmp")
        tree = Tree(root, variables, ninja, time.time_ns())

        options = [f"-DDFLOW_VARIANT={variant}", "-DDFLOW_LIST_INPUTS=ON", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        options += [f"-DDFLOW_JOBS={jobs}"]
        options += [f"-DDFLOW_LEVELS={level}"] if level else []
        options += ["-G", "Ninja", "--log-level=WARNING"]
        tree.run([cmake, "-S", root, "-B", root / "build", *options], is_configuring=True)
        tree.run([ninja, "-d", "keepdepfile", f"-j{jobs}", "-C", root / "build", target], on_step)
        yield tree
