"""`dflowc doctor`."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dflowc._api.graphs import graph
from dflowc._udf.cpp import cpp_udf, get_include
from dflowc._udf.python import pyflow
from dflowc.compiler import graphviz
from dflowc.compiler.build import cache, toolchain
from dflowc.compiler.build.scratch import is_noexec, scratch_folder
from dflowc.compiler.emit.render import render
from dflowc.compiler.errors import DflowError, os_errors
from dflowc.video._requirements import find_missing


def _version(command: Sequence[str | Path]) -> str:
    shown = shlex.join(map(str, command))
    try:
        output = subprocess.run([*command, "--version"], capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise DflowError(
            "build.toolchain", f"{shown} does not run: {error}", hint="install it again"
        ) from None
    return f"{shown}: {output.decode(errors='replace').partition(chr(10))[0]}"


def _cache() -> str:
    folder = cache.cache_dir()
    with os_errors(f"write to {folder} (set DFLOWC_CACHE_DIR)"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    if is_noexec(folder):
        hint = "set DFLOWC_CACHE_DIR to a folder on another file system"
        raise DflowError(
            "io.permission_denied", f"{folder} is mounted noexec, so no library loads from it", hint=hint
        )
    return str(folder)


def _trial() -> str:
    # With a cache of its own, so that it proves the compiler and not an earlier build.
    with scratch_folder() as scratch:
        os.environ["DFLOWC_CACHE_DIR"] = str(scratch)
        source = Path(scratch, "relay.cpp")
        source.write_bytes(render("relay.cpp"))
        relay, negate = cpp_udf(source, "Relay"), pyflow(np.negative)
        result = graph(lambda x: relay()(negate(x))).run(np.arange(3))
    if result.tolist() != [0, -1, -2]:
        raise DflowError(
            "build.toolchain", f"a trial graph gave {result}", hint="try another compiler in CXX"
        )
    return "a Python and a C++ UDF build and run"


def examine() -> bool:
    checks: dict[str, Callable[[], str]] = {
        "python": lambda: f"{platform.python_version()}, NumPy {np.__version__}, {platform.machine()}",
        "compiler": lambda: _version(toolchain.find_compiler().command),
        "cmake": lambda: _version([toolchain.find_cmake()]),
        "ninja": lambda: _version([toolchain.find_ninja()]),
        "headers": get_include,
        "cache": _cache,
        "trial": _trial,
    }
    is_healthy = True
    for name, check in checks.items():
        if name == "trial" and not is_healthy:
            break
        try:
            print(f"ok      {name:9}{check()}")
        except DflowError as error:
            is_healthy = False
            print(f"FAILED  {name:9}{error}")
    if dot := shutil.which("dot"):
        print(f"ok      {'graphviz':9}{dot} (optional, for pictures)")
    else:
        print(f"absent  {'graphviz':9}optional: for pictures, {graphviz.INSTALL_HINT}")
    if missing := find_missing():
        print(f"absent  {'video':9}optional: df.video lacks")
        for package, parts in missing.items():
            print(f"{'':17}{', '.join(parts)}: apt install {package}")
    else:
        print(f"ok      {'video':9}FFmpeg and GStreamer have all that df.video uses (optional)")
    return is_healthy
