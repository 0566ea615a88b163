"""Native functions give NumPy's bits at the edges of each dtype, and at every level of the processor."""

import itertools
import os

import numpy as np
import pytest
from support.native import assert_identical, assert_like_numpy, graph_of, numbers, spec

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    if np.dtype(dtype).kind == "f":
        span = np.finfo(dtype)
        positive = [0, span.smallest_subnormal, span.tiny, 0.1, 0.5, 1, 1.5, 2.5, 7, span.max, np.inf]
        return np.array([np.nan, *positive, *(-np.float64(each) for each in positive)], dtype)
    span = np.iinfo(dtype)
    values = [
        span.min,
        span.min + 1,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        7,
        span.bits - 1,
        span.bits,
        span.max - 1,
        span.max,
    ]
    return np.array([each for each in values if each >= span.min], dtype)


def all_pairs(first, second):
    return tuple(each.ravel() for each in np.meshgrid(edges(first), edges(second)))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers_wrap_and_divide_by_zero(dtype):
    def arithmetic(x, y):
        wrapping = (x + y, x - y, x * y, -x, abs(x), ~x, x**5, x ** (y & 7), np.sign(x))
        return (*wrapping, x // y, x % y, np.fmod(x, y), x / y, x << y, x >> y, x // 7, x % 7)

    assert_like_numpy(arithmetic, [spec(dtype, "n")] * 2, all_pairs(dtype, dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_at_their_edges(dtype):
    def arithmetic(x, y):
        rounded = (
            np.rint(x),
            np.floor(x),
            np.ceil(x),
            np.trunc(x),
            np.round(x, 1),
            np.sign(x),
            np.nan_to_num(x),
        )
        return (
            x * y + x,
            x / y,
            x // y,
            x % y,
            np.sqrt(x),
            x**2,
            x**-1,
            np.deg2rad(x),
            x.astype(bool),
            *rounded,
        )

    assert_like_numpy(arithmetic, [spec(dtype, "n")] * 2, all_pairs(dtype, dtype))


def test_integers_are_compared_by_value():
    def compare(x, y):
        return (
            x < y,
            y <= x,
            x == y,
            y > -1,
            x < 2**63,
            x.astype(np.uint8) == 256,
            len(x) > y.astype(np.uint8),
        )

    assert_like_numpy(compare, [spec("int64", "n"), spec("uint64", "n")], all_pairs("int64", "uint64"))


def test_every_float16_converts_and_every_tie_rounds_to_even():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, [65520, -65520, 1e300, 1e-300, np.nan])
    near = np.concatenate([ties * (1 + step) for step in (0, 2**-23, -(2**-23), 2**-40, -(2**-40))])

    def convert(x, y):
        return x.astype(np.float32), y.astype(np.float16), y.astype(np.float32).astype(np.float16)

    assert_like_numpy(convert, [spec("float16", "m"), spec("float64", "n")], (halves, near))


def test_floats_that_no_integer_holds_give_a_fixed_value():
    def convert(x):
        return (
            x.astype(np.uint8),
            x.astype(np.int32),
            x.astype(np.int64),
            x.astype(np.float64).astype(np.int32),
        )

    found = graph_of(convert, spec("float32", "n"), outputs=4).run(
        np.float32([np.nan, np.inf, -1e30, -1.9, 300.5])
    )
    narrow = [-(2**31)] * 3 + [-1, 300]
    assert [each.tolist() for each in found] == [
        [0, 0, 0, 255, 44],
        narrow,
        [-(2**63)] * 3 + [-1, 300],
        narrow,
    ]


def test_any_byte_but_zero_is_true():
    def logic(x):
        return x.astype(np.int32), ~x, x == True, np.where(x, 1, 2), x.any(), x.sum()  # noqa: E712

    odd = np.uint8([0, 1, 2, 255] * 20)
    assert_identical(graph_of(logic, spec(bool, "n"), outputs=6).run(odd.view(bool)), logic(odd != 0))


def test_a_comparison_can_index_a_table():
    table = np.arange(600).reshape(200, 3) % 7 > 0

    def look_up(x):
        return table[x.astype(np.int8)].astype(np.int64), table[(x > 0) * 3]

    assert_like_numpy(look_up, [spec(bool, "n")], [numbers(bool, 500)])


def test_divisions_of_few_values_are_exact():
    def scale(x, y):
        narrow, wide = x.astype(np.float32), y.astype(np.float32)
        divisors = (255, 127.5, 3, 1e-38, 3e38, -7, 0, np.inf)
        return (*((narrow - 128) / each for each in divisors), wide / 32767, (wide * 0.1 - 3) / 0.7)

    every = np.arange(256, dtype=np.uint8), np.arange(-(2**15), 2**15, dtype=np.int16)
    assert_like_numpy(scale, [spec("uint8", "m"), spec("int16", "n")], every)


def test_extremes_find_the_first_and_any_nan():
    def extremes(x):
        found = [function(x, axis) for function in (np.argmax, np.argmin) for axis in (None, 0, 1)]
        return (*found, x.max(0), x.min(1), x.max(), x[:, :1].repeat(5, 1).argmax(1))

    calls = []
    for shape in ((1, 1), (3, 21), (300, 130), (2, 5000)):
        x = np.round(numbers("float32", *shape)) + np.float32(0.5)
        with_nans = np.where(numbers("uint8", *shape) < 2, np.float32(np.nan), x)
        calls += [[x], [with_nans], [np.full_like(x, -np.inf)]]
    assert_like_numpy(extremes, [spec("float32", "m n")], *calls)


def test_sums_of_integers_are_exact_and_nothing_has_a_total():
    def totals(x):
        return x.sum(), x.sum(0), x.sum(1), x.prod(1), x.mean(0), x.all(0), x.any(1), np.count_nonzero(x, 1)

    calls = [[np.full(shape, 65535, np.uint16)] for shape in ((70_000, 2), (2, 70_000), (0, 3), (3, 0))]
    assert_like_numpy(totals, [spec("uint16", "m n")], *calls)


def test_sums_of_floats_stay_accurate_however_long():
    x = np.full(20_000_000, 0.1, np.float32)
    np.testing.assert_allclose(graph_of(lambda x: x.sum(), spec("float32", "n")).run(x), 2e6, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_maths_library_is_within_its_tolerance_at_any_place(dtype):
    circular = [f"{arc}{name}{h}" for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")]
    unary = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", *circular]
    functions = [getattr(np, name) for name in unary]

    def library(x):
        return (*(each(x) for each in functions), np.arctan2(x, 2), np.hypot(x, 2), x**1.3, np.exp(x[1]))

    x = np.concatenate([edges(dtype), numbers(dtype, 2000)])
    with graph_of(library, spec(dtype, "n"), outputs=len(functions) + 4).start() as run:
        found = run(x)
        for each, wanted in zip(found, library(x), strict=True):
            np.testing.assert_allclose(each, wanted, 8 * np.finfo(dtype).eps, np.finfo(dtype).tiny)
        assert_identical(tuple(each[::-1] for each in run(x[::-1])[:-1]), found[:-1])


def test_named_sizes_broadcast_when_they_turn_out_to_be_one():
    def add(x, y):
        return x + y, x - y[::-1], (x + y + x).sum(0)

    shapes = [((4, 5), (4, 5)), ((1, 5), (4, 1)), ((4, 1), (1, 1)), ((0, 1), (1, 3))]
    calls = [[numbers("int32", *shape) for shape in pair] for pair in shapes]
    assert_like_numpy(add, [spec("int32", "a b"), spec("int32", "c d")], *calls)


def test_every_small_slice():
    ends = (None, 0, 2, -1, -3)

    def slices(x):
        return tuple(
            np.concatenate([x[a:b:step] for a, b in itertools.product(ends, ends)]) for step in (1, 2, -1, -3)
        )

    assert_like_numpy(slices, [spec("int8", "n")], *([np.arange(n, dtype=np.int8)] for n in range(7)))


def test_the_rest_of_the_subset():
    def rearrange(x):
        a, b = np.split(x, 2, axis=2)
        ys, xs = np.meshgrid(np.arange(x.shape[0]), np.arange(x.shape[1]), indexing="ij")
        joined = (
            np.hstack([a, b]),
            np.vstack([a, b]),
            np.dstack([ys, xs]),
            np.column_stack([x[0, 0], x[0, 1]]),
        )
        moved = (np.moveaxis(x, 0, -1), x.swapaxes(0, 1), x.mT, np.fliplr(x), x.T.flatten(), np.ones_like(a))
        best = np.take_along_axis(x, x.argmax(2, keepdims=True), 2)
        pooled = x.reshape(len(x) // 2, 2, -1, 4).max(axis=1)
        return (*joined, *moved, best, pooled, np.array([x.min(), 3]), *divmod(x, 5), np.maximum.reduce(x))

    assert_like_numpy(rearrange, [spec("int16", "h w 4")], [numbers("int16", 6, 35, 4)])


def test_a_long_chain_compiles():
    def chain(x):
        for step in range(400):
            x = (x * 3 + step)[::-1]
        return x, x + 1

    assert_like_numpy(chain, [spec("int32", "n")], [numbers("int32", 50)])


def test_a_stencil_of_stencils_does_not_grow_without_bound():
    def smooth(x):
        for _ in range(12):
            x = np.pad(x, 1)
            x = (x[:-2] + 2 * x[1:-1] + x[2:]) >> 2
        return x, -x

    assert_like_numpy(smooth, [spec("int32", "n")], [numbers("int32", 200)], [numbers("int32", 0)])


@pytest.mark.parametrize("level", ["baseline", "x86-64-v3", "x86-64-v4"])
def test_large_arrays_are_the_same_at_every_level_and_however_split(level, monkeypatch):
    def prepare(image):
        planes = ((image.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)
        return (
            np.ascontiguousarray(planes),
            planes.astype(np.float16),
            image[..., 0].T.argmax(0),
            image.repeat(2, 1) >> 1,
        )

    monkeypatch.setenv("DFLOWC_CPU", level)
    image = numbers("uint8", 701, 1003, 3)
    with graph_of(prepare, spec("uint8", "h w 3"), outputs=4).start() as run:
        assert_identical(found := run(image), prepare(image))
        while len(os.sched_getaffinity(0)) > 1 and run.stats()["debug"]["helped_pieces"] == 0:
            assert_identical(run(image), found)
