"""What a native function may be written with, and what it is told otherwise."""

import dataclasses
import functools
import math
import time
import types

import numpy as np
import pytest
from support.helpers import raises
from support.native import assert_identical, assert_like_numpy, graph_of, numbers, spec
from support.udfs import Row

import dflowc as df

Grid = spec("float32", "h w")
PALETTE = numbers("uint8", 21, 3)
SETTINGS = types.SimpleNamespace(palette=PALETTE, random=np.random.default_rng(0))


def coloured(labels, palette=PALETTE):
    return palette[labels]


@df.pyflow
def doubled(x):
    return np.zeros(len(x), x.dtype) + x * 2


def test_helpers_closures_tables_and_loops():
    offsets, helper = [np.arange(3, dtype=np.uint8)] * 2, functools.partial(coloured, palette=PALETTE[::-1])

    def paint(labels):
        image = coloured(labels)
        for offset in offsets:
            image = image + offset
        local = np.array([5, 6, 7])
        return image, helper(labels), doubled(labels), local[labels % 3], SETTINGS.palette[labels]

    assert_like_numpy(paint, [spec("int32", "n")], [numbers("int32", 40) % 42 - 21])


def test_every_form_of_call_is_traced():
    def build(x):
        shape, options = [(len(x), 2)], {"dtype": np.int8}
        return (
            np.zeros(*shape),
            np.ones(*shape, **options),
            np.zeros(shape=len(x)),
            np.ones(len(x), **options),
            x.reshape(*x.shape, 1),
            np.stack(tuple(np.arange(len(x)) * step for step in (1, 2))),
        )

    assert_like_numpy(build, [Row], [numbers("float32", 5)])


def test_sizes_are_python_numbers():
    def measure(x):
        h, w = x.shape
        scale = min(10 / h, 10 / w)
        assert isinstance(x, np.ndarray) and isinstance(h, int) and x.dtype == np.float32 and x.ndim == 2
        corner = x[: int(h * scale), : max(1, round(w / 3))]
        return (
            corner,
            x / h,
            np.float32(scale),
            np.array([h, w]),
            np.uint8(x > 0),
            np.zeros((w, 2), int) + h % 4,
        )

    assert_like_numpy(measure, [Grid], [numbers("float32", 20, 30)], [numbers("float32", 3, 1)])


class Transform:
    def __call__(self, x):
        return x / 2 if isinstance(x, np.ndarray) else x


@dataclasses.dataclass(frozen=True)
class Numbered(Transform):
    unhashable: list

    def __call__(self, x):
        import numpy

        return super().__call__(numpy.asarray(x)) + numpy.arange(stop=len(x))


@functools.cache
def squares():
    return np.arange(256) ** 2


def test_the_function_sees_its_own_values_and_real_types():
    state, gain = {"table": PALETTE}, None

    def load():
        nonlocal gain
        gain, state["scale"] = 2, 5

    def choose(x, how, dtype, table=PALETTE):
        match x:
            case np.ndarray() if (
                how is np.max and dtype is np.float32 and table is PALETTE and type(x) is np.ndarray
            ):
                return how(x) if np.isscalar(x.max()) and np.isscalar(len(x)) else x
        return x

    def prepare(x):
        load()
        with np.errstate(all="ignore"):
            tables = squares()[x], np.r_[0:256].take(x), state["table"][x % 21], PALETTE[: len(x) // 9]
        sizes = (
            x.reshape(np.prod(x.shape), 1) / math.sqrt(len(x)),
            np.pad(x, {0: (1, 2)}),
            np.array(x, ndmin=3),
        )
        joined = np.maximum.reduce([x, x[::-1]]), x.reshape(-1, 4).repeat([1, 2, 0, 1], 1), np.copy(x.sum())
        return (
            x * gain * state["scale"],
            choose(x, np.max, np.float32),
            Numbered([])(x),
            *tables,
            *sizes,
            *joined,
        )

    x = numbers("uint8", 40)
    found = graph_of(prepare, spec("uint8", "n"), outputs=13).run(x)
    assert_identical(found, prepare(x))


def test_augmented_assignment_keeps_the_dtype():
    def normalize(image):
        x = same = image.astype(np.float32).T
        x /= 255
        x -= np.float64([0.1])
        total = x.max()
        total += 1
        return np.ascontiguousarray(same), total

    assert_like_numpy(normalize, [spec("uint8", "h w")], [numbers("uint8", 4, 5)])


@pytest.mark.any_placement
def test_constants_keywords_and_several_streams():
    @df.pyflow(native=True)
    def blend(*layers: Row, weights, bias: Row) -> tuple[Row, np.ndarray]:
        mixed = sum(layer * weight for layer, weight in zip(layers, weights, strict=True)) + bias
        return mixed, mixed.argmax()

    @df.graph
    def twice(a, b):
        first, _ = blend(a, b, weights=(0.25, 2), bias=a)
        return blend(first, weights=[3], bias=b)

    a, b = numbers("float32", 9), numbers("float32", 9)[::-1]
    assert_identical(twice.run(a, b), blend(blend(a, b, weights=(0.25, 2), bias=a)[0], weights=[3], bias=b))


@pytest.mark.any_placement
def test_batches_and_replicas():
    graph = graph_of(
        lambda x: x - x.max(axis=1, keepdims=True), spec("float32", "b 4"), batch=df.Batch(8), replicas=2
    )
    rows = numbers("float32", 100, 4)
    with graph.start() as run:
        assert_identical(np.stack(list(run.map(rows))), rows - rows.max(axis=1, keepdims=True))


def test_it_is_not_run_for_each_message_and_an_edit_is_compiled(capsys):
    for factor in (2, 3):
        with graph_of(lambda x, factor=factor: print(factor) or x * factor, Row).start() as run:
            assert [run(np.float32([1]))[0] for _ in range(2)] == [factor] * 2
    assert capsys.readouterr().out.split() == ["2", "3"]


def test_any_name_is_safe():
    def register(größe, int, out0=None):
        return größe[np.int8([1])] + int  # "*/ \ ??/

    graph = graph_of(register, spec("float32", "begin"), spec("float32", "ß"), name='a "b" */')
    assert graph.run(np.float32([1, 2]), np.float32([5])).tolist() == [7]
    with raises("runtime.udf_failed", '# "*/ \\ ??/'):
        graph.run(np.float32([1]), np.float32([5]))


def test_a_fused_elementwise_kernel_needs_only_its_output():
    def long(x):
        return (
            (np.sqrt(np.abs(np.exp(x / 9) + 1) + x * x) * np.where(x > 0, x, 0.5)).T[::-1].astype(np.float64)
        )

    x = numbers("float32", 1024, 1024)
    with graph_of(long, Grid).start(memory_limit=x.nbytes * 13 // 4) as run:
        np.testing.assert_allclose(run(x), long(x), 1e-4)


def assign(x):
    y = x.copy()
    y[0] = 1
    return y


def change_input(x):
    x += 1
    return x


def change_view(x):
    y = x + 1
    row = y[0]
    row *= 2
    return y


def accumulate(x):
    total = np.zeros(1)
    total += x[0, :1]
    return total


def swallow(x):
    try:
        return np.sort(x)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "line", "problem", "way_out"),
    [
        (lambda x: x if x.sum() > 0 else -x, 0, "branches on an array", "np.where"),
        (lambda x: x if len(x) > 3 else -x, 0, "branches on a size", "np.where"),
        (lambda x: x[x > 0], 0, "indexes with a mask", "np.where(mask"),
        (lambda x: np.where(x), 0, "np.nonzero", "np.where(mask"),
        (lambda x: np.fft.rfft(x), 0, "np.fft.rfft", "Python UDF"),
        (lambda x: x.cumsum(), 0, "ndarray.cumsum", "Python UDF"),
        (lambda x: np.add.accumulate(x), 0, "np.add.accumulate", "Python UDF"),
        (lambda x: x.sum(where=True), 0, "'where'", "it takes (a, axis"),
        (lambda x: x * float(x.max()), 0, "an array as a Python number", ".astype"),
        (lambda x: x[: x.argmax()], 0, "an array as a Python number", "sizes cannot depend"),
        (lambda x: sum(x[i] for i in range(len(x))), 0, "a size", "np.arange"),
        (lambda x: np.vectorize(abs)(x), 0, "needs its values", "Python UDF"),
        (lambda x: x + SETTINGS.random.normal(), 0, "normal()", "stream"),
        (lambda x: x.astype(np.complex64), 0, "complex64", "float32"),
        (lambda x: x.squeeze(), 0, "rank", "axis="),
        (lambda x: np.pad(x, 1, "reflect"), 0, "'reflect'", "constant"),
        (lambda x: x @ x.T, 0, "two matrices", "BLAS"),
        (lambda x: x + np.random.default_rng().random(), 0, "same value in every call", "stream"),
        (lambda x: x + time.time(), 0, "time()", "stream"),
        (lambda x: x + time.perf_counter(), 0, "perf_counter()", "stream"),
        (lambda x: x + df.context().trans_id, 0, "context", "stream"),
        (lambda x: np.arange(2**20 + 1)[x.astype(int)], 0, "1,048,576", "stream"),
        (lambda x: functools.reduce(np.add, range(20_001), x), 0, "20,000 operations", "whole arrays"),
        (lambda x: x.shape[0], 0, "returns a Python int", "np.float32("),
        (lambda x: df.SKIP, 0, "returns a Python Skip", "Python UDF"),
        (lambda x: (x, x), 0, "a tuple of 2", "outputs=2"),
        (lambda x: x.astype(np.uint8) + 300, 0, "OverflowError", "correct that line"),
        (lambda x: x[0, 0, 0], 0, "too many indices", "correct that line"),
        (assign, 2, "assigns to a part", "np.where"),
        (change_input, 1, "changes its input", "x = x + 1"),
        (change_view, 3, "shares its memory", "x = x + 1"),
        (accumulate, 2, "changes a constant", "total = total + x"),
        (swallow, 2, "np.sort", "Python UDF"),
    ],
)
def test_what_is_outside_the_subset_names_its_line_and_the_way_out(function, line, problem, way_out):
    with raises("build.unsupported", problem) as caught:
        graph_of(function, Grid).start()
    report = caught.value.report
    assert report["message"].endswith(f"test_native.py:{function.__code__.co_firstlineno + line}")
    assert way_out in report["hint"]


@pytest.mark.parametrize(
    "annotation", [np.ndarray, spec(None, "n"), spec("float32", None), spec(np.floating, "n")]
)
def test_a_parameter_needs_a_dtype_and_a_rank(annotation):
    with raises("build.unsupported", "df.Spec(np.uint8"):
        graph_of(lambda x: x, annotation).start()


def test_only_plain_functions_are_native():
    class Counter:
        def __call__(self, x: Row):
            return x

    def items(x: Row):
        yield x

    def optional(x: Row | None):
        return x

    for udf, kind in ((Counter, "a class"), (items, "a generator"), (optional, "None")):
        with raises("build.unsupported", kind, "test_native.py"):
            df.graph(lambda x, *, udf=udf: df.pyflow(udf, native=True)(x)).start()
    with raises("misconfig.option", "C++ already"):
        df.cpp_udf("scale.cpp", "Scale", native=True)


def test_mismatches_are_found_before_anything_is_built():
    def wide(x: spec("float32", "n 3")) -> Row:
        return x.sum(1, np.float64)

    def clash(x: spec("float32", "n 3")):
        return x + np.ones(4)

    def unannotated(x: Row):
        return x.astype(np.int8)

    @df.graph
    def wrong(x):
        bad, worse, first = (df.pyflow(each, native=True) for each in (wide, clash, unannotated))
        return bad(x), worse(x), first(first(x))

    issues = wrong.validate().issues
    assert [(each.code, each.node) for each in issues] == [
        ("misconfig.type", name) for name in ("wide", "clash", "unannotated_2")
    ]
    assert "float64[n]" in issues[0].message and "(n, 3) (4,)" in issues[1].message


@pytest.mark.any_placement
def test_bad_data_fails_its_transaction_alone():
    def risky(x, at):
        spread = x.max() - x[3]
        return ((x[at] + x[4:]) * spread).reshape(2, -1)[0]

    risky.__annotations__["return"] = spec("float32", "1")
    x, at = np.arange(6, dtype=np.float32), np.int64([-6, 5])
    cases = [
        ((x[:0], at), "runtime.udf_failed", "there is no max of no elements", "in risky: spread = x.max()"),
        ((x[:3], at), "runtime.udf_failed", "index 3 is out of bounds for axis 0 with size 3"),
        ((x, np.int64([0, 6])), "runtime.udf_failed", "index 6 is out of bounds for axis 0 with size 6"),
        ((x, np.int64([-(2**63), 0])), "runtime.udf_failed", "is out of bounds"),
        ((x, np.int64([0, 1, 2])), "runtime.udf_failed", "broadcast together with shapes (3,) (2,)"),
        ((x[:5], at[:1] + 6), "runtime.udf_failed", "cannot reshape array of size 1 into shape (2, -1)"),
        ((x[:5], np.int64([0] * 4)), "misconfig.type", "expected  float32[1]", "received  float32[2]"),
        ((x.astype(np.float64), at), "misconfig.type", "expected  float32[n]", "received  float64[6]"),
        ((x[None], at), "misconfig.type", "received  float32[1 6]"),
        ((x.astype(">f4"), at), "misconfig.type", "byte order"),
        ((x, [1, 2]), "misconfig.type", "for at", "not a plain NumPy array"),
    ]
    with graph_of(risky, Row, spec("int64", "k")).start() as run:
        for arguments, *expected in cases:
            with raises(*expected) as caught:
                run(*arguments)
            assert caught.value.node == "risky"
            assert_identical(run(x, at), risky(x, at))


def test_a_result_past_the_memory_limit_fails_its_transaction():
    with graph_of(lambda x: x[:, None] * x, Row).start(memory_limit=2**24) as run:
        with raises("resource.memory", "float32[100000 100000]"):
            run(np.zeros(100_000, np.float32))
        assert run(np.float32([3])).tolist() == [[9]]


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("DFLOWC_CPU", "avx")
    with raises("misconfig.option", "DFLOWC_CPU"):
        graph_of(lambda x: x + 1, Row).start()
