"""What the kernel template prints. Expressions in them are text already."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Let:
    type: str
    name: str
    value: str


@dataclass(frozen=True)
class Tile:
    type: str
    name: str
    length: int


@dataclass(frozen=True)
class Declare:
    type: str
    name: str
    arguments: str = ""


@dataclass(frozen=True)
class Assign:
    target: str
    value: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: list[str]


@dataclass(frozen=True)
class For:
    variable: str
    start: str
    stop: str
    body: list["Statement"]
    step: int = 1
    # What the compiler is told: "vectorise", "scalar", or nothing.
    advice: str = ""


Statement = Let | Tile | Declare | Assign | Call | For
