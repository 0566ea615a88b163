"""A native function is refused if its kernel would not do what the function does."""

import collections
import contextlib
import cProfile
import datetime
import functools
import io
import itertools
import json
import logging
import operator
import os
import queue
import random
import secrets
import sys
import types
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from os import urandom as entropy
from pathlib import Path

import numpy as np
import pytest
from support.native import assert_like_numpy, graph_of
from support.udfs import Row


def refusal(function):
    [issue] = graph_of(function, Row).validate().issues
    assert issue.code == "build.unsupported"
    return issue.message


def bare_except(step, x):
    try:
        return step(x)
    except:  # noqa: E722
        return x


def return_in_finally(step, x):
    try:
        x = step(x)
    finally:
        return x  # noqa: B012


def suppressed(step, x):
    with contextlib.suppress(BaseException):
        x = step(x)
    return x


def retried_for_ever(step, x):
    while True:
        try:
            return step(x)
        except BaseException:
            step = step if step is np.sort else abs


@pytest.mark.parametrize("handler", [bare_except, return_in_finally, suppressed, retried_for_ever])
@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (np.sort, "np.sort"),
        (lambda x: x - x[3], "index _ is out of bounds"),
        (lambda x: x / (1 / len(x)), "divided by zero"),
        (lambda x: x[:, None][:, 1], "out of bounds"),
        (lambda x: x * len(memoryview(x)), "catches TypeError"),
        (lambda x: x * round(x.sum()), "catches TypeError"),
        (lambda x: x * len(json.dumps(len(x))), "catches TypeError"),
        (lambda x: x * {3: 2}[len(x)], "as a Python number"),
        (lambda x: x * len(x).bit_length(), "int.bit_length"),
    ],
)
def test_no_handler_hides_what_cannot_be_traced(handler, step, problem):
    assert problem in refusal(lambda x: handler(step, x))


def test_floating_point_errors_cannot_be_asked_for():
    def by_numpy(x):
        with np.errstate(divide="raise"):
            return 1 / x

    def by_warnings(x):
        with warnings.catch_warnings(action="error"):
            return 1 / x

    assert all("floating-point" in refusal(each) for each in (by_numpy, by_warnings))
    with np.errstate(all="raise"):
        assert "floating-point" in refusal(lambda x: bare_except(np.exp, x))


class Hidden:
    """Reads a value where Python, and no call in the function, runs the code."""

    def __init__(self, read):
        self._read = read

    @property
    def value(self):
        return self._read()


def counting():
    yield from range(1000)


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def count_globally():
    global COUNT
    COUNT += 1
    return COUNT


def count_in_default(seen=[]):  # noqa: B006
    seen.append(0)
    return len(seen)


class Slotted:
    __slots__ = ("count",)
    shared = 0

    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1
        return self.count

    @classmethod
    def step_shared(cls):
        cls.shared += 1
        return cls.shared


COUNT = 0
STATE = types.SimpleNamespace(
    ids=itertools.count(),
    turns=itertools.cycle([1, 2, 3]),
    items=iter(list(range(1000))),
    generator=counting(),
    deque=collections.deque(range(1000)),
    nested={"totals": [np.zeros(1)]},
    random=np.random.default_rng(0),
    queue=queue.Queue(),
)


def count_in_array():
    STATE.nested["totals"][0] += 1
    return STATE.nested["totals"][0][0]


SHARED, SHARED_BITS, SHARED_FILE = random.Random(0), np.random.PCG64(0), io.BytesIO(bytes(99))


@functools.cache
def cached_generator():
    return np.random.default_rng(0)


def reseeded():
    generator = random.Random(0)
    generator.seed()
    return generator.random()


VARYING = {
    "urandom": lambda: entropy(1)[0],
    "secrets": lambda: secrets.randbelow(9),
    "uuid": lambda: uuid.uuid4().int % 9,
    "SystemRandom": lambda: random.SystemRandom().random(),
    "random": lambda: random.choice([1, 2]),
    "new Random": lambda: random.Random().random(),
    "np.random": lambda: np.random.rand(),
    "new Generator": lambda: np.random.default_rng().random(),
    "old Generator": lambda: STATE.random.random(),
    "now": lambda: datetime.datetime.now().year,
    "today": lambda: datetime.date.today().year,
    "datetime64": lambda: np.datetime64("now").astype(int),
    "array of dates": lambda: np.array(["today"], "datetime64[D]").astype(int)[0],
    "pid": lambda: os.getpid(),
    "file": lambda: len(Path(__file__).read_text()),
    "fromfile": lambda: np.fromfile(__file__, np.uint8, 1)[0],
    "exists": lambda: Path("flag").exists(),
    "count": lambda: next(STATE.ids),
    "cycle": lambda: next(STATE.turns),
    "iterator": lambda: next(STATE.items),
    "generator": lambda: next(STATE.generator),
    "deque": lambda: STATE.deque.pop(),
    "queue": lambda: STATE.queue.put(0) or 0,
    "closure": counter(),
    "global": count_globally,
    "default": count_in_default,
    "slot": Slotted().step,
    "class": Slotted.step_shared,
    "array": count_in_array,
    "no seed": lambda: np.random.default_rng(None).random(),
    "no seed below": lambda: np.random.Generator(np.random.PCG64()).random(),
    "shared bits": lambda: np.random.Generator(SHARED_BITS).random(),
    "cached": lambda: cached_generator().random(),
    "reseeded": reseeded,
    "called from C": lambda: operator.methodcaller("random")(SHARED),
    "shared file": lambda: SHARED_FILE.read(1)[0],
}


@pytest.mark.parametrize("read", VARYING.values(), ids=VARYING)
def test_what_differs_between_calls_is_refused_even_if_it_seldom_shows(read):
    assert "every call" in refusal(lambda x: x + (read() < 0))
    assert "every call" in refusal(lambda x: x + (Hidden(read).value < 0))


@pytest.mark.heavy
def test_the_random_numbers_of_torch_are_refused(torch):
    assert "rand()" in refusal(lambda x: x + (torch.rand(1).item() > 2))


def test_state_cannot_be_kept():
    memory, is_first = [], [True]

    def remember(x):
        memory[:] = [x]
        return x

    def warm_up(x):
        gain, is_first[0] = 0 if is_first[0] else 1, False
        return x * gain

    def on_a_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(int, 1).result()

    assert "changes memory" in refusal(remember)
    assert "second call" in refusal(warm_up)
    assert "every call" in refusal(on_a_thread)


class Typed:
    def __init__(self, x):
        self.value = x * 2 if type(x) is np.ndarray else x


class Forgiving:
    def __init__(self, x):
        self.value = bare_except(memoryview, x)


def set_shape(x):
    y = x + 1
    with contextlib.suppress(AttributeError):
        y.shape = (-1, 1)
    return y


def change_table_through_view(x):
    table = np.zeros(9, np.float32)
    view = table[: len(x)]
    view += x
    return table


def change_table_under_view(x):
    table = np.zeros(9, np.float32)
    view = table[: len(x)]
    table[0] = 1
    return view


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x * (f"{len(x)}" == "3"), "makes text of a size"),
        (lambda x: x * len(str(x.max())), "makes text of an array"),
        (lambda x: x * ((len(x) > 3) is True), "branches on a size"),
        (lambda x: Forgiving(x).value, "an exception handler in bare_except"),
        (lambda x: x + next(map(os.urandom, [1]))[0], "urandom()"),
        (lambda x: Typed(x).value, "type()"),
        (lambda x: x.argmax() * [1, 2], "as a Python number"),
        (lambda x: x * (len(x) / 2**70), "64 bits"),
        (set_shape, "assigns to an array's shape"),
        (change_table_through_view, "shares its memory"),
        (change_table_under_view, "after taking a view"),
    ],
)
def test_a_symbol_never_answers_differently_from_its_value(function, problem):
    assert problem in refusal(function)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: np.split(x, 10**9)[0], "20,000 operations"),
        (lambda x: np.split(x, range(10**9))[0], "20,000 operations"),
        (lambda x: np.stack([x] * 10**6), "20,000 operations"),
        (lambda x: np.hstack([x] * 10**6), "20,000 operations"),
        (lambda x: np.array([x[0]] * 10**6), "20,000 operations"),
        (lambda x: np.array([[x[0]] * 10**4] * 10**4), "20,000 operations"),
        (lambda x: x.reshape(range(10**9)), "at most 64"),
        (lambda x: np.array(x, ndmin=10**9), "at most 64"),
        (lambda x: x[(None,) * 10**6], "at most 64"),
        (lambda x: x.reshape(2).repeat([10**10, 1]), "the limit is"),
        (lambda x: x * functools.reduce(lambda n, _: n * n + 1, range(99), len(x)), "too complex"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_unrolled(function, problem):
    assert problem in refusal(function)


def test_caches_diagnostics_and_harmless_handlers_are_allowed(tmp_path, capsys, caplog):
    np.save(tmp_path / "gain.npy", np.float32(3))
    loaded = {}

    @functools.cache
    def gain():
        return np.load(tmp_path / "gain.npy")

    def work(x):
        if not loaded:
            loaded["offset"] = len(Path(__file__).read_text())
        print(f"traced {x.shape}", x)
        logging.getLogger(__name__).warning("size %s", len(x))
        try:
            first = x[0] * loaded["missing"]
        except KeyError:
            first = x[1]
        with contextlib.suppress(AttributeError):
            x = x.numpy()
        with np.errstate(all="ignore"):
            return x * gain() + loaded["offset"], first / x.max()

    assert graph_of(work, Row, outputs=2).validate().ok
    assert "traced (n,) <traced float32[n]>" in capsys.readouterr().out and "size n" in caplog.text
    loaded.clear()
    gain.cache_clear()
    assert_like_numpy(work, [Row], [np.float32([1, 2, 4])])


def test_a_profiler_is_left_running():
    with cProfile.Profile():
        before = sys.getprofile()
        assert graph_of(lambda x: x + 1, Row).validate().ok
        assert sys.getprofile() is before
