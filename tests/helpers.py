import base64
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
import weakref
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


class Journal:
    """A list that a UDF can append to from any process."""

    def __init__(self):
        descriptor, self._path = tempfile.mkstemp(prefix="dflowc-test-")
        os.close(descriptor)
        weakref.finalize(self, os.unlink, self._path)

    def append(self, value):
        with Path(self._path).open("ab", buffering=0) as file:
            file.write(base64.b64encode(pickle.dumps(value)) + b"\n")

    def __iter__(self):
        return (
            pickle.loads(base64.b64decode(line)) for line in Path(self._path).read_bytes().split(b"\n")[:-1]
        )

    def __bool__(self):
        return Path(self._path).stat().st_size > 0

    def __eq__(self, other):
        return list(self) == list(other)

    def __repr__(self):
        return repr(list(self))


def catch_up():
    """The gate's file is quicker than Ray. This waits for what the driver and its actors have sent each other."""
    from dflowc._remote.pool import _open_fleets

    for fleet in list(_open_fleets):
        for actor in (each for each in fleet._executors if each.host and not each.join(0)):
            actor.locate("")


class Gate:
    """A function that holds its caller, in any process, until it is opened."""

    __name__ = "gate"

    def __init__(self):
        self.seen = Journal()
        self._opened = Journal()

    def __call__(self, x):
        self.seen.append(x)
        eventually(lambda: self._opened)
        return x

    def await_entry(self):
        eventually(lambda: self.seen)
        catch_up()

    def open(self):
        catch_up()
        self._opened.append(True)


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
