"""Seeded random values of nested containers, and ways to describe and overwrite them."""

import collections
import dataclasses
import random
import typing

import numpy as np

from support.arrays import Exported


@dataclasses.dataclass
class Box:
    first: typing.Any
    second: typing.Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: typing.Any
    second: typing.Any


class Point(typing.NamedTuple):
    first: typing.Any
    second: typing.Any


class Tagged(list):
    pass


def objects(first, second):
    array = np.empty(2, object)
    array[0], array[1] = first, second
    return array


def tagged(first, second):
    result = Tagged([first])
    result.tag = second
    return result


LEAVES = [
    lambda n: n,
    lambda n: f"text {n}",
    lambda n: np.full(3, n),
    lambda n: np.full((40, 40), n)[::2].T,
    lambda n: np.full(2000, n),
    lambda n: np.ma.masked_array([n, n], [False, True]),
    lambda n: Exported(np.full(3, n)),
    lambda n: bytearray([n]),
    lambda n: {n, (n, "a")},
    lambda n: collections.Counter(a=n),
]
BRANCHES = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"a": a, (1, (2, 3)): b},
    lambda a, b: collections.OrderedDict(z=a, y=b),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
    *(Box, Frozen, Point, objects, tagged),
]


def random_value(seed):
    """A random value with shared parts, and cycles through its lists."""
    rng = random.Random(seed)
    parts = [rng.choice(LEAVES)(rng.randrange(100)) for _ in range(rng.randint(1, 6))]
    for _ in range(rng.randint(1, 12)):
        parts.append(rng.choice(BRANCHES)(parts[-1], rng.choice(parts)))
    lists = [part for part in parts if type(part) is list]
    if lists and rng.random() < 0.3:
        rng.choice(lists).append(rng.choice(lists))
    return parts[-1]


def children(value):
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, Box | Frozen):
        return [value.first, value.second]
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [*value, value.tag] if isinstance(value, Tagged) else list(value)
    return []


def parts_of(value):
    parts = {id(value): value}
    waiting = [value]
    while waiting:
        found = {id(child): child for child in children(waiting.pop()) if id(child) not in parts}
        parts |= found
        waiting += found.values()
    return list(parts.values())


def describe(value):
    """Its types and contents, and which of its parts are one object."""
    parts = [part for part in parts_of(value) if not isinstance(part, int | str)]
    numbers = {id(part): number for number, part in enumerate(parts)}

    def contents(part):
        if isinstance(part, dict):
            return list(part), getattr(part, "default_factory", None)
        if isinstance(part, Exported) or (isinstance(part, np.ndarray) and part.dtype != object):
            return getattr(part, "array", part).tolist()
        return sorted(map(repr, part)) if isinstance(part, set | bytearray) else None

    return [
        (
            type(part).__name__,
            contents(part),
            [("part", numbers[id(c)]) if id(c) in numbers else c for c in children(part)],
        )
        for part in parts
    ]


def scribble(value):
    """Changes every part that can be changed."""
    for part in parts_of(value):
        if isinstance(part, dict | list | set | bytearray):
            part.clear()
        if isinstance(part, Box | Tagged):
            part.first = part.tag = "scribbled"
        array = getattr(part, "array", part)
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = -1


def describe_and_scribble(value):
    description = describe(value)
    scribble(value)
    return description
