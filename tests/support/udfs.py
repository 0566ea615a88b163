"""UDFs for test graphs, and ways to watch and hold them.

Executors import this module, so it does not import pytest, which would slow their start.
"""

import asyncio
import base64
import os
import pickle
import tempfile
import time
import weakref
from pathlib import Path
from typing import Annotated

import numpy as np

import dflowc as df

# The timeout, in seconds, of a wait that must succeed.
PATIENCE = 60
PROCESS = {"placement": "process"}
# A batch's timeout, so long that a test which waited for it would time out.
NEVER = 1000.0
Row = Annotated[np.ndarray, df.Spec(np.float32, "n")]


@df.pyflow
def relay(x):
    return x


@df.pyflow
def apply(x, function):
    """Runs any function through one cached wrapper, so that a test compiles nothing."""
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
    """Waits until the driver and its Ray actors have each other's messages, which a Gate's file would overtake."""
    from dflowc._remote.pool import _open_pools

    for pool in list(_open_pools):
        for actor in (each for each in pool._executors if each.host and not each.join(0)):
            actor.locate("")


class Gate:
    """A function that holds its caller, in any process, until it is opened. Given values, it holds only those."""

    __name__ = "gate"

    def __init__(self, *held):
        self._held = held
        self.seen = Journal()
        self._opened = Journal()

    def __call__(self, x):
        if not self._held or x in self._held:
            self.seen.append(x)
            eventually(lambda: self._opened)
        return x

    async def wait(self, x):
        """The same for async code. Only the calling task is held."""
        if not self._held or x in self._held:
            self.seen.append(x)
            while not self._opened:
                await asyncio.sleep(0.001)
        return x

    def await_entry(self, count=1):
        eventually(lambda: len(list(self.seen)) >= count)
        catch_up()

    def open(self):
        catch_up()
        self._opened.append(True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def results(futures):
    """Each future's result, or its error's code."""
    return [each.exception().code if each.exception(PATIENCE) else each.result() for each in futures]


@df.pyflow
def maybe(x, y: int | None):
    return x, y


def evens(x):
    return df.SKIP if x % 2 else x


@df.pyflow
def then(value, _after, function):
    """As `apply`, but only once the node that gives `_after` has run."""
    return function(value)


def one_node(udf, **options):
    """A graph of one function, or of one class that takes no arguments. Pass a UDF, or plain code and its options."""
    node = df.pyflow(udf, name="node", **options) if options else udf
    return df.graph(lambda x: node()(x) if isinstance(udf, type) else node(x))


@df.pyflow
def echo(queue: df.Queue):
    yield from queue


def taking(annotation):
    """A UDF whose one parameter has this annotation, which may name `Row` as a string."""

    def take(x):
        return "taken"

    take.__annotations__["x"] = annotation
    return df.pyflow(take)


@df.pyflow
def zipped(left: df.Queue, right: df.Queue):
    yield from zip(left, right, strict=False)
