"""Paths, checks, and ways to run other programs."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cmake
import numpy as np
import pytest

import dflowc as df
from support.udfs import PATIENCE

ROOT = Path(__file__).parents[2]
CPP = ROOT / "tests/support/cpp"
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")


@contextlib.contextmanager
def raises(code, *fragments):
    with pytest.raises(df.DflowError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for fragment in fragments:
        assert fragment in str(caught.value)


def address(array):
    return np.asarray(array).__array_interface__["data"][0]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def execute(*command, env=None, **kwargs):
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **{"timeout": PATIENCE, **kwargs},
    )


def script_command(text):
    prelude = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\nimport dflowc as df, numpy as np\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(text)]


def run_script(text, **kwargs):
    return execute(*script_command(text), **kwargs)


def dflowc(*arguments, **kwargs):
    return execute(sys.executable, "-m", "dflowc", *map(str, arguments), **kwargs)
