"""AddressSanitizer ends a process that did not load its runtime first, so a library that needs it is refused before that.

runtime_c/exec/library.c does the same for dflow-exec.
"""

import ctypes
import os
import shlex
import sys
from pathlib import Path

from dflowc.compiler.build.elf import needed_libraries
from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError

# In an error's report: the variables with which the same command would work.
ENVIRONMENT = "sanitizer_environment"


def _prepended(variable: str, *values: str) -> str:
    return ":".join(filter(None, [*values, os.environ.get(variable)]))


def require_runtime(library: Path, udf: str) -> None:
    # Parsing the library would slow every start, and few mention the name at all.
    if b"libasan.so" not in read(library):
        return
    runtime = next((name for name in needed_libraries(library) if name.startswith("libasan.so")), None)
    if runtime is None or hasattr(ctypes.CDLL(None), "__asan_init"):
        return
    # As the process was started: a later change to os.environ preloads nothing.
    started_with = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    if any(each.startswith("LD_PRELOAD=") and runtime in each for each in started_with):
        message = f"{library} needs {runtime}, which is not installed"
        raise DflowError("build.plugin_missing", message, node=udf)
    variables = {
        # The runtime looks for the C++ library once, as it starts, and without it dies at the first throw.
        "LD_PRELOAD": _prepended("LD_PRELOAD", runtime, "libstdc++.so.6"),
        # Python frees little at exit.
        "ASAN_OPTIONS": _prepended("ASAN_OPTIONS", "detect_leaks=0"),
    }
    settings = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    command = " ".join([*settings, shlex.join([sys.executable, *sys.orig_argv[1:]])])
    raise DflowError(
        "build.load",
        f"{udf} is built with AddressSanitizer, whose runtime must be loaded before Python",
        node=udf,
        hint=f"use `dflowc run`, or start Python as: {command}",
        facts={ENVIRONMENT: variables},
    )
