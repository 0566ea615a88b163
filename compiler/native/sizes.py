"""What can be known of sizes before they have values.

Sizes that are proved equal need no check and no broadcasting at run time, so their loops merge and vectorise.
"""

from collections.abc import Sequence

from dflowc.compiler.native.expr import INDEX, ONE, ZERO, Expr, Terms, as_expr, from_terms, terms

Shape = tuple[Expr, ...]

# Each level of a proof may branch in two.
_PROOF_DEPTH = 4


def is_at_least(first: Expr, second: Expr | int) -> bool:
    """Whether the first can be proved to be at least the second."""
    return _is_not_negative(first - second, _PROOF_DEPTH)


def are_equal(first: Expr, second: Expr) -> bool:
    return first == second or (is_at_least(first, second) and is_at_least(second, first))


def _is_not_negative(value: Expr, depth: int) -> bool:
    assert value.range is not None
    if value.range[0] >= 0 or value.range[1] < 0 or depth == 0:
        return value.range[0] >= 0
    for atoms, factor in terms(value).items():
        if len(atoms) != 1 or (atom := atoms[0]).op not in ("minimum", "maximum", "div"):
            continue
        rest, (first, second) = value - atom * factor, atom.args
        if atom.op != "div":
            combine = any if (atom.op == "maximum") == (factor > 0) else all
            return combine(_is_not_negative(rest + each * factor, depth - 1) for each in atom.args)
        if (divisor := second.fixed or 0) > 0:
            # The quotient times the divisor is at most the dividend, and less than one divisor below it.
            nearest = first - (divisor - 1) if factor > 0 else first
            return _is_not_negative(rest * divisor + nearest * factor + (divisor - 1), depth - 1)
    return False


def smaller(first: Expr, second: Expr | int) -> Expr:
    return _extreme("minimum", first, as_expr(second))


def larger(first: Expr, second: Expr | int) -> Expr:
    if second in (0, ZERO):
        # The length of a slice of a slice: max(max(n - 1, 0) - 1, 0) is max(n - 2, 0).
        for atoms, factor in terms(first).items():
            is_slice = (
                factor == 1 and len(atoms) == 1 and atoms[0].op == "maximum" and atoms[0].args[1] == ZERO
            )
            if is_slice and is_at_least(atoms[0], first):
                return larger(first - atoms[0] + atoms[0].args[0], 0)
    return _extreme("maximum", first, as_expr(second))


def _extreme(op: str, first: Expr, second: Expr) -> Expr:
    for high, low in ((first, second), (second, first)):
        if is_at_least(high, low):
            return high if op == "maximum" else low
    return Expr(op, INDEX, tuple(sorted((first, second), key=lambda each: (each.op == "const", each.key))))


def divided(dividend: Expr, divisor: Expr | int) -> Expr:
    """The quotient, rounded down."""
    divisor = as_expr(divisor)
    if dividend == divisor:
        return ONE
    whole: Terms = {}
    if len(parts := terms(divisor)) == 1:
        [(common, step)] = parts.items()
        for atoms, factor in terms(dividend).items():
            is_multiple = factor % step == 0 and all(
                atoms.count(each) >= common.count(each) for each in common
            )
            if is_multiple or not (atoms or common):
                left = list(atoms)
                for atom in common:
                    left.remove(atom)
                whole[tuple(left)] = factor // step
    quotient = from_terms(whole)
    rest = dividend - quotient * divisor
    if rest == ZERO or (is_at_least(rest, 0) and is_at_least(divisor - 1, rest)):
        return quotient
    return quotient + Expr("div", INDEX, (rest, divisor))


def offset_of(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The offset of an element, in C order."""
    offset = ZERO
    for place, extent in zip(index, shape, strict=True):
        offset = offset * extent + place
    return offset
