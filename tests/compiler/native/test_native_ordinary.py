"""Ordinary Python in a native function is not mistaken for an effect."""

import csv
import dataclasses
import functools
import io
import random

import numpy as np
from support.native import assert_like_numpy, graph_of
from support.udfs import Row


@dataclasses.dataclass
class Checked:
    value: np.ndarray

    def __post_init__(self):
        if not isinstance(self.value, np.ndarray):
            raise TypeError(f"got {type(self.value)}")

    def __add__(self, other):
        return type(self)(self.value + self.value.dtype.type(other))


class Normalizer:
    def __call__(self, x):
        self.mean, self.gain = [1, 2], np.float32([3, 4])
        return (x - self.mean[1]) * self.gain[0]


@np.errstate(all="ignore")
def quiet_mean(x):
    return x.sum() / len(x)


def test_constants_and_helper_classes_compile():
    normalize = Normalizer()

    def work(x):
        @functools.total_ordering
        @dataclasses.dataclass(slots=True)
        class Settings:
            gain: float = 3.0

            def __lt__(self, other):
                return self.gain < other.gain

        return (
            x * Settings().gain * len(repr(Checked(np.ones(1)))),
            x * np.random.default_rng(0).normal(size=3).astype(np.float32),
            x * np.random.Generator(np.random.PCG64(seed=[1, 2])).random(),
            x * np.random.RandomState(0).rand() * random.Random(0).gauss(0, 1),
            x * np.loadtxt(io.StringIO("1 2 3")) * float(next(csv.reader(["4,5"]))[1]),
            (Checked(x) + 1).value,
            normalize(x),
            quiet_mean(x),
        )

    assert_like_numpy(work, [Row], [np.float32([1, 2, 4])])


def test_a_conversion_that_may_not_copy_fails_as_in_numpy():
    [issue] = graph_of(lambda x: np.asarray(x, np.int32, copy=False), Row).validate().issues
    assert "avoid copy" in issue.message
    assert graph_of(lambda x: np.asarray(x, np.float32, copy=False), Row).validate().ok
