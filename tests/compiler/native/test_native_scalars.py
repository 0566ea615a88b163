"""Scalars, sizes and lists in a native function follow their own rules, which are not those of arrays."""

import collections.abc
import copy
import enum
import sys

import numpy as np
import pytest
from support.helpers import raises
from support.native import assert_like_numpy, graph_of, spec

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# NumPy 2.0 raises for a bound that the dtype cannot hold.
CLIPS_BOUNDS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class Level(enum.IntEnum):
    HIGH = 3


def test_a_half_power_is_a_root_only_where_numpy_makes_it_one():
    def powers(x):
        half, in_place = x.astype(np.float16), x.astype(np.float16)
        in_place **= 0.5
        of_scalars = x[0] ** 0.5, x[0, ...] ** 0.5, np.power(x[0], 0.5), half[0] ** 0.5, x[0] ** x[-1]
        return (
            *of_scalars,
            x**0.5,
            half**0.5,
            np.power(half, 0.5),
            np.float_power(x, 0.5),
            in_place,
            x ** x[-1],
        )

    calls = [[np.float32([first, 4, 0.5])] for first in (-np.inf, -0.0, np.inf, -1, 9)]
    assert_like_numpy(powers, [spec("float32", "n")], *calls)


def test_lists_and_python_numbers_are_promoted_as_numpy_does():
    def build(x):
        small, n = x.astype(np.uint8), len(x)
        lists = (
            np.array([x[0], 1], np.uint64),
            np.uint64([[x[0], n], [2**63 + 1, 0.5]]),
            np.array([small[0], np.int8(1), np.float16(1)]),
            np.concatenate([small, 1], axis=None),
            np.pad(x, 1, constant_values=(2**53 + 1, 0.5)),
        )
        sizes = (
            small * (n + Level.HIGH),
            small * divmod(50, n)[0],
            np.clip(small, -n, n * 100) if CLIPS_BOUNDS else small,
            np.array(max(n > 3, False)),
            np.arange(2049, 2049 + n, dtype=np.float16),
            np.arange(np.uint64(n)),
        )
        return *lists, *sizes, np.round(x / 7e29, 30), x[:: sys.maxsize], copy.deepcopy([x, n])[0]

    assert_like_numpy(build, [spec("uint64", "n")], [np.uint64([2**53 + 1, 2**64 - 1, 200, 7])])


def test_a_symbol_has_the_type_and_attributes_of_its_value():
    kinds = int, float, np.generic, collections.abc.Iterable, collections.abc.Hashable
    names = "__len__", "__array__", "shape", "value", "tensor", "cumsum"

    def inspect(x):
        values = x, x[0], x[0, ...], len(x), len(x) / 2
        return (
            np.array([[isinstance(each, kind) for kind in kinds] for each in values]),
            np.array([[hasattr(each, name) for name in names] for each in values]),
            np.array([*map(np.iterable, values), *(kind is np.ndarray for kind in map(type, values))]),
            x * getattr(x, "kind", 2) * getattr(len(x), "value", 3),
        )

    assert_like_numpy(inspect, [spec("float32", "n")], [np.float32([1, 2])])


def test_what_python_would_not_wrap_around_fails_its_transaction():
    def convert(x):
        n = len(x)
        return np.array([x[0], n**20 % 7, (1 << 7 * n) % 7, (6 - n) ** 0.5], np.int8)

    with graph_of(convert, spec("float32", "n")).start() as run:
        assert run(np.float32([-128.5, 0])).tolist() == convert(np.float32([-128.5, 0])).tolist()
        for x, problem in (
            ([128], "for int8"),
            ([np.nan], "for int8"),
            ([0] * 7, "finite"),
            ([0] * 9, "64 bits"),
        ):
            with raises("runtime.udf_failed", problem):
                run(np.float32(x))
