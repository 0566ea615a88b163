"""Decorators that change what kind of function they wrap."""

import functools

import pytest
from support.helpers import raises

import dflowc as df

pytestmark = pytest.mark.any_placement


def squares(n):
    yield from ((number, number * number) for number in range(n))


def numbers(n) -> list[int]:
    return list(range(n))


def passed_through(convert, function):
    @functools.wraps(function)
    def wrapper(*args):
        return convert(function(*args))

    return wrapper


def flattened(function):
    @functools.wraps(function)
    def wrapper(*args):
        yield from function(*args)

    return wrapper


class Flattened:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args):
        yield from self.__wrapped__(*args)


def graph_of(function):
    udf = df.pyflow(function)
    return df.graph(lambda n: df.gather(udf(n)))


@pytest.mark.parametrize("convert", [dict, list, str, lambda items: None])
def test_a_generator_that_is_made_a_plain_function_is_refused(convert):
    with raises("misconfig.type", "squares is a generator under its decorator"):
        graph_of(passed_through(convert, squares)).run(3)


@pytest.mark.parametrize(
    "function",
    [
        passed_through(iter, squares),
        passed_through(enumerate, squares),
        flattened(numbers),
        Flattened(numbers),
        functools.partial(flattened(numbers)),
        passed_through(iter, flattened(functools.partial(numbers))),
    ],
)
def test_a_decorated_function_that_gives_an_iterator_is_a_generator(function):
    assert graph_of(function).run(3) == list(function(3))


def test_a_method_that_is_made_a_generator_is_one():
    @df.pyflow
    class Counter:
        @flattened
        def __call__(self, n):
            return range(n)

    assert df.graph(lambda n: Counter()(n)).run(3) == [0, 1, 2]


def test_a_generator_that_is_made_a_coroutine_is_refused():
    @functools.wraps(squares)
    async def wrapper(n):
        return squares(n)

    with raises("misconfig.type", "is a generator under its decorator"):
        graph_of(wrapper).run(3)
