"""The options that say when two floats are equal."""

import math
from typing import Annotated

import typer


def _check(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number from 0")
    return value


Rtol = Annotated[
    float,
    typer.Option("--rtol", callback=_check, help="A float may be off by this share of the expected one."),
]
Atol = Annotated[float, typer.Option("--atol", callback=_check, help="And by this much more.")]
