import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import cmake
import numpy as np
import pytest

import dflowc as df

ROOT = Path(__file__).parent.parent
CPP = ROOT / "tests" / "cpp"
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
# For a wait that must succeed.
PATIENCE = 60


@df.pyflow
def relay(x):
    return x


@df.pyflow
def apply(x, function):
    """Runs any function through one wrapper, so that a test compiles nothing."""
    return function(x)


def through(*functions, **options):
    """A chain of nodes that call these functions. Each is named after its function."""

    @df.graph
    def chain(x):
        for function in functions:
            x = apply.options(name=function.__name__.strip("<>"), **options)(x, function)
        return x

    return chain


def same(x):
    return x


def fail_on_bad(x):
    if x == "bad":
        raise ValueError("a bad item")
    return x


class Gate:
    """A function that holds its caller until it is opened."""

    __name__ = "gate"

    def __init__(self):
        self.entered = threading.Event()
        self.opened = threading.Event()
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        return x

    def await_entry(self):
        assert self.entered.wait(PATIENCE)

    def open(self):
        self.opened.set()


@contextlib.contextmanager
def raises(code, *fragments):
    with pytest.raises(df.DflowError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for fragment in fragments:
        assert fragment in str(caught.value)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def address(array):
    return np.asarray(array).__array_interface__["data"][0]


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


@df.pyflow
def pair(x, y):
    return x, y


@df.pyflow
def count_up(n):
    yield from (type(n)(number) for number in range(n))


@df.pyflow
def emit(iterable):
    yield from iterable


def values(run):
    return [sample.value for sample in run]
