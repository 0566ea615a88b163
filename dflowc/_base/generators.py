"""Recognises the random generators of `random`, NumPy and torch, without importing any of them."""

import sys
from collections.abc import Callable
from typing import Any

_CLASSES = (
    ("random", "Random"),
    ("numpy.random", "BitGenerator"),
    ("numpy.random", "RandomState"),
    ("torch", "Generator"),
)


def generator_kind(value: Any) -> str | None:
    """The name of its class in `_CLASSES`."""
    loaded = ((vars(sys.modules[module]), name) for module, name in _CLASSES if sys.modules.get(module))
    return next((name for names, name in loaded if names.get(name) in type(value).__mro__), None)


def is_generator(value: Any) -> bool:
    """A NumPy `Generator` is not one itself, but holds a `BitGenerator`."""
    return type(value).__module__ != "builtins" and generator_kind(value) is not None


def reduce_unseeded(generator: Any, is_written: Callable[[int], bool]) -> tuple[Any, ...] | None:
    """For a NumPy generator that the system seeded: how to pickle it so that each load seeds it anew.

    The system's seed has 128 random bits. `is_written` tells it from a seed of that size in the program's text.
    """
    bits = generator._bit_generator if generator_kind(generator) == "RandomState" else generator
    seed = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if not (isinstance(seed, int) and 96 < seed.bit_length() <= 128) or is_written(seed):
        return None
    return type(generator), () if bits is generator else (bits,)
