"""Runs other programs: scripts, the `dflowc` command and CMake."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cmake

from support.helpers import ROOT
from support.udfs import PATIENCE

CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
# Goes before a command that must obey the modes of files, since root may otherwise read anything.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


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


def succeed(*command, **kwargs):
    """Gives what the command printed."""
    result = execute(*command, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def output_of(script, **kwargs):
    return succeed(*script_command(script), **kwargs)


@contextlib.contextmanager
def started(command, **options):
    """A process with pipes for its output, which is killed at the end of the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def build_with_cmake(bundle, *settings, timeout=110):
    """As a user without dflowc would."""
    for command in (["-S", bundle, "-B", bundle / "build", *settings], ["--build", bundle / "build", "-j2"]):
        result = execute(CMAKE, *command, timeout=timeout)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stdout + result.stderr
