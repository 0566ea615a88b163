"""Finds the programs that a build runs, without running them."""

import functools
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from dflowc._errors import DflowError

_COMPILERS = ("c++", "g++", "clang++")
# What else changes the library that comes out.
_VARIABLES = (
    *("CXXFLAGS", "LDFLAGS", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CMAKE_TOOLCHAIN_FILE"),
)
_V3 = {"avx2", "fma", "bmi1", "bmi2"}
_LEVEL_FLAGS = {1: set(), 3: _V3, 4: {*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}}
_INSTALL_HINT = "install g++ or clang++ (Debian: apt install g++), or name a C++17 compiler in CXX"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    # Differs whenever the compiler or its settings do.
    identity: str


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
            # After a launcher such as ccache comes the real compiler.
            programs = [Path(found).resolve() for word in (path, *arguments) if (found := shutil.which(word))]
            stamps = [
                (str(program), program.stat().st_size, program.stat().st_mtime_ns) for program in programs
            ]
            settings = [os.environ.get(variable) for variable in _VARIABLES]
            return Compiler((str(Path(path).absolute()), *arguments), repr((stamps, arguments, settings)))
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
    """The one that a kernel's library would choose here; see dflow/kernel/entry.h."""
    return min(_best_level(), {"baseline": 1, "x86-64-v3": 3}.get(os.environ.get("DFLOWC_CPU", ""), 4))


def find_cmake() -> Path:
    import cmake

    return Path(cmake.CMAKE_BIN_DIR, "cmake")


def find_ninja() -> Path:
    import ninja

    return Path(ninja.BIN_DIR, "ninja")
