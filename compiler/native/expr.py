"""Scalar expressions: sizes, indices and the values of single elements.

Two with the same structure are equal, which eliminates common subexpressions. The operators + - * are for sizes
and indices. They keep a polynomial in one form, so that what cancels is gone and a stride can be read off.
"""

import functools
import hashlib
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

from dflowc.compiler.native import ranges
from dflowc.compiler.native.ranges import Range

INDEX = "int64"
_COUNT = (0, 2**63 - 1)

# Coefficients by product of atoms. An atom is any expression but a constant or a polynomial.
Terms = dict[tuple["Expr", ...], int]


class Expr:
    """`op` is a NumPy ufunc's name, or one of these:

    const, size, variable: `attr` is the value or the name. A variable counts a loop from 0.
    poly: `attr` has each term's coefficient and the places of its atoms among `args`.
    div: an index rounded down; nothing uses its value where the divisor is 0.
    cast, where: as in NumPy.
    choose: the second argument if the first is negative, else the third. Only that one may be evaluated.
    load: the element of the buffer `attr` at an offset.
    word, quotient: see `rewrites`.
    """

    __slots__ = ("args", "attr", "dtype", "key", "op", "range", "variables")

    def __init__(
        self, op: str, dtype: str, args: tuple["Expr", ...] = (), attr: Any = None, known: Range | None = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr
        # The same in every process, since it decides the order of terms in generated code.
        text = b"".join([repr((op, dtype, attr)).encode(), *(arg.key for arg in args)])
        self.key: bytes = hashlib.blake2b(text, digest_size=16).digest()
        self.range: Range | None = known or ranges.result_range(op, dtype, [arg.range for arg in args])
        self.variables: frozenset[Expr] = (
            frozenset([self]) if op == "variable" else frozenset().union(*(arg.variables for arg in args))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<{self.op} {self.key.hex()}>"

    @property
    def fixed(self) -> int | None:
        """The value of an integer constant."""
        return int(self.attr) if self.op == "const" and self.range is not None else None

    def __add__(self, other: "Expr | int") -> "Expr":
        total = terms(self)
        for atoms, coefficient in terms(other).items():
            total[atoms] = total.get(atoms, 0) + coefficient
        return from_terms(total)

    def __mul__(self, other: "Expr | int") -> "Expr":
        total: Terms = {}
        for left, first in terms(self).items():
            for right, second in terms(other).items():
                atoms = tuple(sorted(left + right, key=_rank))
                total[atoms] = total.get(atoms, 0) + first * second
        return from_terms(total)

    def __neg__(self) -> "Expr":
        return self * -1

    def __sub__(self, other: "Expr | int") -> "Expr":
        return self + -other

    def __rsub__(self, other: int) -> "Expr":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


def const(value: float, dtype: str = INDEX) -> Expr:
    """`value` must be one that the dtype has."""
    if dtype.startswith("float"):
        return Expr("const", dtype, attr=float(value))
    return _integer(int(value), dtype)


@functools.lru_cache(maxsize=1024)
def _integer(value: int, dtype: str) -> Expr:
    return Expr("const", dtype, attr=value, known=(value, value))


ZERO, ONE = const(0), const(1)


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def size(name: str) -> Expr:
    return Expr("size", INDEX, attr=name, known=_COUNT)


@functools.lru_cache(maxsize=1024)
def variable(name: str) -> Expr:
    return Expr("variable", INDEX, attr=name, known=_COUNT)


def product(factors: Iterable[Expr]) -> Expr:
    return math.prod(factors, start=ONE)


def terms(value: Expr | int) -> Terms:
    if isinstance(value, int):
        return {(): value} if value else {}
    if value.op == "const":
        return terms(value.attr)
    if value.op == "poly":
        return {tuple(value.args[at] for at in places): coefficient for coefficient, places in value.attr}
    return {(value,): 1}


def _rank(atom: Expr) -> tuple[bool, str, bytes]:
    return not atom.variables, atom.attr if atom.op in ("size", "variable") else "~", atom.key


def from_terms(total: Mapping[tuple[Expr, ...], int]) -> Expr:
    kept = sorted(
        ((atoms, coefficient) for atoms, coefficient in total.items() if coefficient),
        key=lambda term: (not term[0], term[1] < 0, [_rank(atom) for atom in term[0]]),
    )
    match kept:
        case []:
            return ZERO
        case [((), value)]:
            return const(value)
        case [((atom,), 1)]:
            return atom
    args = tuple(dict.fromkeys(atom for atoms, _ in kept for atom in atoms))
    low = high = 0
    for atoms, coefficient in kept:
        spans = [atom.range for atom in atoms if atom.range is not None]
        least, most = functools.reduce(ranges.times, spans, (coefficient, coefficient))
        low, high = low + least, high + most
    layout = tuple((coefficient, tuple(map(args.index, atoms))) for atoms, coefficient in kept)
    return Expr("poly", INDEX, args, layout, (low, high))


def stride(index: Expr, along: Expr) -> Expr | None:
    """How far the index moves for each step of a variable. None if that depends on the step."""
    found: Terms = {}
    for atoms, coefficient in terms(index).items():
        moving = [atom for atom in atoms if along in atom.variables]
        if moving == [along]:
            found[tuple(atom for atom in atoms if atom != along)] = coefficient
        elif moving:
            return None
    return from_terms(found)


def postorder(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each expression once, after its arguments; but not the `known` ones, nor what only they need."""
    found: dict[Expr, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found and node not in known:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(found)
