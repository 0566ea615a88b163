"""What the kernel template prints. Expressions in them are text already."""

from msgspec import Struct


class Let(Struct, frozen=True):
    type: str
    name: str
    value: str


class Tile(Struct, frozen=True):
    type: str
    name: str
    length: int


class Declare(Struct, frozen=True):
    type: str
    name: str
    arguments: str = ""


class Assign(Struct, frozen=True):
    target: str
    value: str


class Call(Struct, frozen=True):
    function: str
    arguments: list[str]


class For(Struct, frozen=True):
    variable: str
    start: str
    stop: str
    body: list["Statement"]
    step: int = 1
    # What the compiler is told: "vectorise", "scalar", or nothing.
    advice: str = ""


Statement = Let | Tile | Declare | Assign | Call | For
