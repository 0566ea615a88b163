"""Expressions as C++. One that is used twice, or is long, gets a name."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from dflowc.compiler.emit.kernel.statements import Let
from dflowc.compiler.native.expr import Expr, postorder
from dflowc.compiler.native.printing import INFIX, polynomial_text
from dflowc.compiler.native.scalars import Buffer

_TYPES = {"bool": "bool", "float16": "Half", "float32": "float", "float64": "double"}
_OPERATORS = {**INFIX, "add": "+", "subtract": "-", "bitwise_xor": "^"}
_HALF_CASTS = {
    ("float16", "float32"): "HalfToFloat",
    ("float32", "float16"): "FloatToHalf",
    ("float64", "float16"): "DoubleToHalf",
}
_LONG = 64


def value_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def memory_type(dtype: str) -> str:
    """NumPy takes any byte but 0 for true, which a C++ bool may not be."""
    return "Byte" if dtype == "bool" else value_type(dtype)


def function_name(op: str) -> str:
    return "".join(word.capitalize() for word in op.split("_"))


def literal(value: float, dtype: str) -> str:
    """The value as a C++ literal, for a place where its type is implied."""
    if dtype == "float16":
        return hex(np.array(value, dtype).view(np.uint16).item())
    if not dtype.startswith("float"):
        return "INT64_MIN" if value == -(2**63) else f"{int(value)}{'u' * (value >= 2**63)}"
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
    text = "-" * (math.copysign(1, value) < 0) + ("kNan" if math.isnan(value) else "kInfinity")
    return text if dtype == "float32" else f"double({text})"


def _typed_literal(node: Expr) -> str:
    if node.dtype == "bool":
        return "true" if node.attr else "false"
    text = literal(node.attr, node.dtype)
    is_typed = node.dtype in ("float32", "float64") or (node.dtype == "int32" and node.attr > -(2**31))
    return text if is_typed else f"{value_type(node.dtype)}({text})"


class Scope:
    """The names that are in force in one block."""

    def __init__(
        self, buffers: Mapping[Buffer, str], names: Mapping[Expr, str], numbers: Iterator[int] | None = None
    ) -> None:
        self.buffers = buffers
        self.names = dict(names)
        self._numbers = numbers or itertools.count()

    def inner(self) -> "Scope":
        return Scope(self.buffers, self.names, self._numbers)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def index(self, node: Expr) -> str:
        """The C++ text of an expression that is a constant, or that has a name already."""
        return literal(node.attr, node.dtype) if node.op == "const" else self.names[node]

    def name(self, roots: Iterable[Expr], stem: str = "v") -> list[Let]:
        """Declares a variable for each expression, which inner scopes then use."""
        roots = list(roots)
        return self._print(roots, {each for each in roots if each.args}, stem)[0]

    def evaluate(self, roots: Iterable[Expr], stem: str = "v") -> tuple[list[Let], list[str]]:
        """The statements that must come first, and the C++ text of each expression."""
        return self._print(list(roots), set(), stem)

    def _print(self, roots: list[Expr], to_name: set[Expr], stem: str) -> tuple[list[Let], list[str]]:
        nodes = postorder(roots, self.names)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        lets = []
        bare, factors = dict(self.names), dict(self.names)
        for node in nodes:
            text, is_factor = self._text(node, bare, factors)
            if node.args and (node in to_name or uses[node] > 1 or (len(text) > _LONG and node not in roots)):
                self.names[node] = self.fresh(stem)
                lets.append(Let(value_type(node.dtype), self.names[node], text))
                text, is_factor = self.names[node], True
            bare[node], factors[node] = text, text if is_factor else f"({text})"
        return lets, [bare[root] for root in roots]

    def _text(self, node: Expr, bare: dict[Expr, str], factors: dict[Expr, str]) -> tuple[str, bool]:
        """The expression's C++ text, and whether it can stand beside an operator without parentheses."""
        kind, args = value_type(node.dtype), [bare[arg] for arg in node.args]
        # Beside an operator, a literal takes the other side's type.
        sides = [
            literal(arg.attr, arg.dtype)
            if arg.op == "const" and arg.dtype.startswith("int")
            else factors[arg]
            for arg in node.args
        ]
        match node.op:
            case "const":
                return _typed_literal(node), True
            case "poly":
                return polynomial_text(node, factors), False
            case "load":
                place = literal(node.args[0].attr, "int64") if node.args[0].op == "const" else args[0]
                element = f"{self.buffers[node.attr]}[{place}]"
                return (f"{element} != 0", False) if node.dtype == "bool" else (element, True)
            case "word":
                return f"LoadWord<{kind}>({self.buffers[node.attr]}, {args[0]}, {sides[1]})", True
            case "cast":
                return _cast(node, args[0], sides[0])
            case "div" if node.range and node.range[0] >= 0 and (divisor := node.args[1].fixed or 0) > 0:
                is_shift = divisor.bit_count() == 1
                return f"{sides[0]} >> {divisor.bit_length() - 1}" if is_shift else " / ".join(sides), False
            case "invert" if node.dtype == "bool":
                return f"!{sides[0]}", False
            case "invert" | "negative":
                text = f"{'~' if node.op == 'invert' else '-'}{sides[0]}"
            case op if op in _OPERATORS:
                text = f" {_OPERATORS[op]} ".join(sides)
            case op:
                op = (
                    "floor_divide" if op == "div" else "integer_power" if op == "power" and node.range else op
                )
                return f"{function_name(op)}({', '.join(args)})", True
        # C++ promotes narrower types to int, so the result is cast back, to wrap around as in NumPy.
        is_widened = np.dtype(node.dtype).itemsize < 4 and (
            node.dtype != "bool" or node.op.startswith("bitwise")
        )
        return (f"{kind}({text})", True) if is_widened else (text, False)


def _cast(node: Expr, argument: str, factor: str) -> tuple[str, bool]:
    source, kind = node.args[0], value_type(node.dtype)
    if node.dtype == "bool":
        return f"{factor} != 0", False
    if (source.dtype, node.dtype) in _HALF_CASTS:
        return f"{_HALF_CASTS[source.dtype, node.dtype]}({argument})", True
    return f"{f'ToInteger<{kind}>' if node.range and not source.range else kind}({argument})", True
