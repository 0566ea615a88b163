"""Random NumPy programs, compiled many at a time, against NumPy itself."""

import os
import random
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.native import assert_identical

import dflowc as df

ROUNDS = int(os.environ.get("DFLOWC_TEST_NATIVE_ROUNDS", "3"))
SEED = int(os.environ.get("DFLOWC_TEST_NATIVE_SEED", "0"))
PROGRAMS = 12

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["bool", *INTEGERS, "uint8", "int32", "float16", "float32", "float32", "float32", "float64"]
AXES = ["m", "n", "k", "m", "n", 1, 2, 3, 4, 9, 20]
# The sizes m, n and k. Each program is valid for the first triple, and then runs on all.
SIZES = [
    (5, 6, 10),
    (1, 1, 1),
    (0, 3, 2),
    (4, 0, 1),
    (2, 1, 0),
    (1, 7, 3),
    (3, 3, 3),
    (67, 2, 35),
    (6, 130, 4),
]
MAX_ELEMENTS = 5000

UNARY = "negative absolute sign sqrt floor ceil trunc rint invert square isnan isinf isfinite logical_not round".split()  # noqa: SIM905
BINARY = [
    *("{} + {}", "{} - {}", "{} * {}", "{} / {}", "{} // {}", "{} % {}", "{} & {}", "{} | {}", "{} ^ {}"),
    *("{} << {}", "{} >> {}", "{} < {}", "{} <= {}", "{} == {}", "{} != {}", "{} > {}", "{} >= {}"),
    *("np.minimum({}, {})", "np.maximum({}, {})", "np.fmod({}, {})", "np.logical_and({}, {})"),
    *("np.logical_xor({}, {})", "unsigned_zeros(np.fmax({}, {}))", "np.copysign({}, np.nan_to_num({}))"),
]
LIBRARY = "exp log tanh sin cos log1p expm1 log2 arctan cbrt exp2 sinh arcsinh".split()  # noqa: SIM905


def unsigned_zeros(x):
    """Which zero is the larger is up to the processor."""
    return x + 0 if x.dtype.kind == "f" else x


def tame(x):
    return np.clip(np.nan_to_num(x), -100, 100) if x.dtype.kind == "f" else x.astype(np.int8)


class Writer:
    """Each method gives the text of one more expression, from the values so far."""

    def __init__(self, values, chance):
        self.values, self.pick, self.chance = values, chance.choice, chance
        self.x = self.pick(list(values)[-4:])
        self.shape = values[self.x].shape
        self.axis = chance.randrange(-len(self.shape), len(self.shape)) if self.shape else None

    def other(self):
        size = f"{self.x}.shape[{self.axis}]" if self.shape else "2"
        table = f"np.arange({self.shape[-1] if self.shape else 1}, dtype=np.{self.pick(DTYPES[1:])})"
        number = self.pick(
            ["0", "1", "-1", "3", "255", "1000", "0.5", "-0.0", "2.7", "True", "np.float32(0.3)"]
        )
        return self.pick([*[self.pick(list(self.values))] * 5, number, number, size, table])

    def axes(self):
        some = tuple(at for at in range(len(self.shape)) if self.chance.random() < 0.6)
        return f"axis={self.pick([None, self.axis, self.axis, some])}, keepdims={self.pick([False, True])}"

    def unary(self):
        return f"np.{self.pick(UNARY)}({self.x})"

    def binary(self):
        return self.pick(BINARY).format(*[self.x, f"({self.other()})"][:: self.pick([1, -1])])

    def power(self):
        is_float = self.values[self.x].dtype.kind == "f"
        return f"{self.x} ** {self.pick(['2', '0.5', '-1'] if is_float else ['0', '3', '11', self.x])}"

    def cast(self):
        dtype = self.pick(DTYPES)
        is_defined = self.values[self.x].dtype.kind != "f" or dtype not in INTEGERS
        return f"{self.x if is_defined else f'abs(tame({self.x}))'}.astype(np.{dtype})"

    def where(self):
        return f"np.where({self.x}, {self.other()}, {self.other()})"

    def clip(self):
        return f"unsigned_zeros(np.clip({self.x}, {self.pick(['None', '-3', '0.5', self.other()])}, {self.pick([2, 300])}))"

    def _slice(self, at):
        n = f"{self.x}.shape[{at}]"
        ends = ["", "", "", "0", "1", "2", "-1", "-2", "5", "-7", f"{n} // 2", f"{n} - 3", f"1 - {n}"]
        return f"{self.pick(ends)}:{self.pick(ends)}:{self.pick(['', '', '', '2', '3', '-1', '-2'])}"

    def _key(self, choices):
        keys = [
            self.pick([":", ":", self._slice(at), self._slice(at), *choices(at)])
            for at in range(len(self.shape))
        ]
        if keys and self.chance.random() < 0.3:
            keys[self.chance.randrange(len(keys))] = "..."
        if self.chance.random() < 0.3:
            keys.insert(self.chance.randint(0, len(keys)), "None")
        return f"{self.x}[{', '.join(keys) or '()'}]"

    def slice(self):
        return self._key(lambda at: [self.pick(["0", "-1", "1"])])

    def _indices(self, at):
        n, source = f"{self.x}.shape[{at}]", f"tame({self.pick(list(self.values))}).astype(np.int16)"
        return self.pick(
            [
                f"{source} % {n}",
                f"{source} % 3 - 1",
                "[1, 0, -1]",
                f"np.arange({n})[::-1] // 2",
                "[[0], [-1]]",
            ]
        )

    def lookup(self):
        return self._key(lambda at: [self._indices(at), self._indices(at), "0"])

    def take(self):
        mode = self.pick(["raise", "clip", "wrap"])
        return f"np.take({self.x}, {self._indices(self.axis)}, {self.pick([None, self.axis])}, mode={mode!r})"

    def table(self):
        return f"(np.arange(600).reshape(200, 3) * 7).astype(np.{self.pick(DTYPES)})[tame({self.x}).astype(np.int8)]"

    def transpose(self):
        order = self.chance.sample(range(len(self.shape)), len(self.shape))
        return self.pick([f"{self.x}.transpose({order})", f"{self.x}.T", f"np.flip({self.x}, {self.axis})"])

    def reshape(self):
        x = self.x
        shapes = [
            "-1",
            f"-1, {x}.shape[-1]",
            f"{x}.shape[0], -1",
            f"{x}.shape[::-1]",
            "-1, 2",
            f"*{x}.shape[:-1], 2, -1",
        ]
        others = [
            f"np.expand_dims({x}, {self.axis})",
            f"{x}.squeeze({self.axis})",
            f"{x}.repeat(2, {self.axis})",
        ]
        return self.pick([*(f"{x}.reshape({each})" for each in shapes), *others, f"np.tile({x}, (2, 1))"])

    def join(self):
        parts = [
            self.pick([self.x, f"{self.x}[::-1]", f"{self.x} * 2", self.pick(list(self.values))])
            for _ in range(3)
        ]
        return f"np.{self.pick(['stack', 'concatenate'])}([{', '.join(parts[: self.pick([2, 3])])}], {self.axis or 0})"

    def pad(self):
        widths = [(self.pick([0, 1, 2, f"{self.x}.shape[0] % 3"]), self.pick([0, 0, 1])) for _ in self.shape]
        return f"np.pad({self.x}, {str(widths).replace(chr(39), '')}, constant_values={self.pick([0, 1, (2, 3)])})"

    def make(self):
        x = self.x
        return self.pick(
            [
                f"np.full({x}.shape, 3, np.{self.pick(DTYPES)})",
                f"np.arange({x}.size, -2, -3)",
                f"np.zeros(len({x}))",
            ]
        )

    def extreme(self):
        return f"unsigned_zeros({self.x}.{self.pick(['min', 'max', 'argmin', 'argmax', 'any', 'all'])}({self.axes()}))"

    def total(self):
        x = self.x if self.values[self.x].dtype.kind != "f" else f"tame({self.x}).astype(np.int16)"
        return f"{x}.{self.pick(['sum', 'sum', 'prod'])}({self.axes()})"

    def product(self):
        return f"tame({self.x}).astype(np.int16) @ (np.arange({self.shape[-1] * 3}).reshape(-1, 3) - 4)"

    def inexact(self):
        x = f"tame({self.x}).astype(np.{self.pick(['float32', 'float64'])})"
        statistic = f"(abs({x}) + 1).{self.pick(['sum', 'mean', 'var', 'std'])}({self.axes()})"
        return self.pick(
            [f"np.{self.pick(LIBRARY)}({x} / 2)", f"np.hypot({x}, 3)", f"abs({x}) ** 1.7", *[statistic] * 3]
        )


STEPS = [
    name for name in vars(Writer) if not name.startswith("_") and name not in ("other", "axes", "inexact")
]
STEPS += ["binary"] * 4 + ["slice", "extreme", "cast"]


def array_of(dtype, shape, numbers):
    """With the values at the edges of the dtype among them."""
    if dtype == "bool":
        return np.array(numbers.random(shape) < 0.5)
    if dtype in INTEGERS:
        span = np.iinfo(dtype)
        odd = np.array([span.min, span.max, 0, 1, span.max - 1, 8 * span.dtype.itemsize], dtype)
        usual = numbers.integers(-9 if span.min else 0, 70, shape).astype(dtype)
    else:
        span = np.finfo(dtype)
        odd = np.array(
            [np.nan, np.inf, -np.inf, 0, -0.0, span.max, span.smallest_subnormal, 0.5, 2.5, -1], dtype
        )
        usual = np.array(numbers.standard_normal(shape) * 20, dtype)
    return np.where(numbers.random(shape) < 0.1, numbers.choice(odd, shape), usual)


@dataclass
class Program:
    inputs: list
    source: str
    inexact: list

    def arguments(self, sizes):
        named, numbers = dict(zip("mnk", sizes, strict=True)), np.random.default_rng(sizes)
        return [
            array_of(dtype, [named.get(axis, axis) for axis in axes], numbers) for dtype, axes in self.inputs
        ]

    def function(self):
        scope = {"np": np, "tame": tame, "unsigned_zeros": unsigned_zeros}
        exec(self.source, scope)
        scope["program"].__annotations__ = {
            f"a{at}": Annotated[np.ndarray, df.Spec(dtype, " ".join(map(str, axes)))]
            for at, (dtype, axes) in enumerate(self.inputs)
        }
        return scope["program"]

    def udf(self):
        return df.pyflow(self.function(), native=True, outputs=len(self.inexact))


def write(inputs, steps, chance):
    program = Program(inputs, "", [])
    values = {f"a{at}": each for at, each in enumerate(program.arguments(SIZES[0]))}
    lines, last = [], {}
    for step in (*steps, "inexact"):
        name = f"v{len(lines)}"
        # NumPy says whether it is a valid expression.
        for _ in range(8):
            try:
                text = getattr(Writer(values, chance), step)()
                value = eval(text, {"np": np, "tame": tame, "unsigned_zeros": unsigned_zeros, **values})
            except (TypeError, ValueError, IndexError, OverflowError):
                continue
            if 0 < value.size <= MAX_ELEMENTS and value.ndim < 6:
                lines.append(f"    {name} = {text}\n")
                (last if step == "inexact" else values)[name] = value
                break
    exact = [name for name in values if sum(name in line for line in lines) < 2 or name == list(values)[-1]][
        -4:
    ]
    program.inexact = [False] * len(exact) + [True] * len(last)
    parameters = ", ".join(f"a{at}" for at in range(len(inputs)))
    program.source = f"def program({parameters}):\n{''.join(lines)}    return {', '.join([*exact, *last])}\n"
    return program


INPUTS = st.lists(
    st.tuples(st.sampled_from(DTYPES), st.lists(st.sampled_from(AXES), max_size=3)), min_size=2, max_size=2
)
RECIPES = st.tuples(INPUTS, st.lists(st.sampled_from(STEPS), min_size=5, max_size=12), st.integers(0, 2**32))


def assert_same(found, expected, is_inexact):
    if is_inexact:
        tolerance = 200 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, tolerance, tolerance * 10, strict=True)
    else:
        assert_identical(found, expected)


def check(program, udf):
    with df.graph(lambda a, b: udf(a, b)).start() as run:
        for sizes in SIZES:
            arguments = program.arguments(sizes)
            try:
                expected = program.function()(*arguments)
            except (ValueError, IndexError, OverflowError, ZeroDivisionError) as refusal:
                error = run.submit(*arguments).exception()
                assert getattr(error, "code", None) == "runtime.udf_failed", (sizes, refusal)
                continue
            found = run(*arguments)
            pairs = zip(found, expected, strict=True) if len(program.inexact) > 1 else [(found, expected)]
            for at, pair in enumerate(pairs):
                try:
                    assert_same(*pair, program.inexact[at])
                except AssertionError as error:
                    error.add_note(f"output {at}, with m, n, k = {sizes}")
                    raise


@pytest.mark.timeout(60 * (ROUNDS + 1))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seed(SEED)
# Each try at shrinking would be a compilation. A failure shows its one program instead.
@settings(
    max_examples=ROUNDS,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
@given(st.lists(RECIPES, min_size=PROGRAMS, max_size=PROGRAMS, unique_by=lambda recipe: recipe[2]))
def test_random_programs_give_what_numpy_gives(recipes):
    programs = [write(inputs, steps, random.Random(number)) for inputs, steps, number in recipes]
    udfs = [program.udf() for program in programs]
    together = df.graph(lambda a, b: [udf(a, b) for udf in udfs] and None)
    if together.validate().ok:
        together.start().close()
    failures = []
    for program, udf in zip(programs, udfs, strict=True):
        try:
            check(program, udf)
        except (AssertionError, df.DflowError) as error:
            error.add_note(f"{program.inputs}\n{program.source}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("programs that differ from NumPy", failures)
