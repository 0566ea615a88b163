"""The small message, the pass-through node and the chain that several benchmarks time."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import dflowc as df

SMALL = np.arange(16, dtype=np.float32)


@df.pyflow
def relay(x: np.ndarray) -> np.ndarray:
    return x


def repeat(stage: Callable[[Any], Any], length: int) -> df.Graph:
    """A chain of `length` nodes of one UDF."""

    @df.graph
    def stages(x: df.Stream) -> df.Stream:
        for _ in range(length):
            x = stage(x)
        return x

    return stages


def drain(results: Iterable[Any]) -> None:
    collections.deque(results, maxlen=0)
