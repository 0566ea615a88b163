from typing import Annotated

import numpy as np

import dflowc as df


def spec(dtype, shape=None):
    return Annotated[np.ndarray, df.Spec(dtype, shape)]


def numbers(dtype, *shape):
    random = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        return np.array(random.standard_normal(shape) * 3, dtype)
    return np.array(random.integers(0, 2 if dtype is bool else 256, shape)).astype(dtype)


def graph_of(function, *specs, **options):
    """One native node. `specs` stand in for the annotations of its first parameters."""
    function.__annotations__.update(zip(function.__code__.co_varnames, specs, strict=False))
    udf = df.pyflow(function, native=True, **options)
    return df.graph((lambda x, y: udf(x, y)) if len(specs) == 2 else (lambda x: udf(x)))


def assert_identical(found, expected):
    """Compares type, dtype, shape and bits, except that all NaNs are equal."""
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
        return
    assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)
    is_number = expected == expected
    np.testing.assert_array_equal(np.signbit(found)[is_number], np.signbit(expected)[is_number])


def assert_like_numpy(function, specs, *calls):
    """`function` gives a tuple, so that one compilation serves many expressions."""
    with np.errstate(all="ignore"):
        expected = [function(*arguments) for arguments in calls]
    with graph_of(function, *specs, outputs=len(expected[0])).start() as run:
        for arguments, wanted in zip(calls, expected, strict=True):
            assert_identical(run(*arguments), wanted)
