"""Finds the programs that a build runs, without running them."""

import functools
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from dflowc.compiler.build import environment
from dflowc.compiler.errors import DflowError

_COMPILERS = ("c++", "g++", "clang++")
# The compiler or CMake finds these on the PATH.
_HELPERS = ("as", "ld", "pkg-config")
_V3 = {"avx2", "fma", "bmi1", "bmi2"}
_LEVEL_FLAGS = {1: set(), 3: _V3, 4: {*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}}
_INSTALL_HINT = "install g++ or clang++ (Debian: apt install g++), or name a C++17 compiler in CXX"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    # The variables that it is run with; see environment.py.
    settings: dict[str, str]
    # Differs whenever the compiler or its settings do.
    identity: str


@functools.lru_cache(16)
def _find_helpers(search_path: str | None) -> list[str]:
    return [found for name in _HELPERS if (found := shutil.which(name, path=search_path))]


def _describe(command: tuple[str, ...]) -> Compiler:
    settings = environment.settings()
    # After a launcher such as ccache comes the real compiler.
    words = (*command, *settings.get("CC", "").split())
    programs = [found for word in words if (found := shutil.which(word))]
    programs += _find_helpers(os.environ.get("PATH"))
    if (real := Path(command[0]).resolve()).name == "ccache":
        # A link to ccache that is named like a compiler runs the next program of that name.
        named = (shutil.which(Path(command[0]).name, path=folder) for folder in os.get_exec_path())
        programs += filter(None, named)
    files = filter(os.path.isfile, map(Path, (*programs, settings.get("CMAKE_TOOLCHAIN_FILE", ""))))
    stamps = [((status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    return Compiler(command, settings, repr((command[1:], str(real), stamps, settings)))


def find_compiler() -> Compiler:
    chosen = os.environ.get("CXX", "").strip()
    try:
        # A path with a space in it is one word if it exists.
        candidates = [[chosen] if shutil.which(chosen) else shlex.split(chosen)] if chosen else []
    except ValueError as error:
        raise DflowError(
            "build.toolchain", f"CXX={chosen} cannot be read: {error}", hint=_INSTALL_HINT
        ) from None
    for name, *arguments in candidates or [[name] for name in _COMPILERS]:
        if path := shutil.which(name):
            return _describe((str(Path(path).absolute()), *arguments))
    problem = (
        f"CXX={chosen} is not a program" if chosen else f"none of {', '.join(_COMPILERS)} is on the PATH"
    )
    raise DflowError("build.toolchain", f"there is no C++ compiler: {problem}", hint=_INSTALL_HINT)


@functools.cache
def _best_level() -> int:
    with Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    return max(level for level, needed in _LEVEL_FLAGS.items() if needed <= flags)


def processor_level() -> int:
    """The level of instructions that a kernel's library would choose on this processor; see dflow/kernel/entry.h."""
    return min(_best_level(), {"baseline": 1, "x86-64-v3": 3}.get(os.environ.get("DFLOWC_CPU", ""), 4))


def find_cmake() -> Path:
    import cmake

    return Path(cmake.CMAKE_BIN_DIR, "cmake")


def find_ninja() -> Path:
    import ninja

    return Path(ninja.BIN_DIR, "ninja")


def find_patchelf() -> Path:
    from importlib import metadata

    # The package has no module, only the program.
    installed = (file for each in metadata.distributions(name="patchelf") for file in each.files or ())
    if program := next((file for file in installed if file.name == "patchelf"), None):
        return Path(program.locate()).resolve()
    raise DflowError("build.plugin_missing", "patchelf is not installed", hint="pip install patchelf")
