"""Reads from compiled code which globals it uses and which modules it imports."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Import(NamedTuple):
    # The number of leading dots.
    level: int
    module: str
    # What follows `import` in a `from` statement.
    names: tuple[str, ...]


class Uses(NamedTuple):
    # Each global that is read, with the attributes that are then taken: ("np", "random", "rand").
    paths: tuple[tuple[str, ...], ...]
    assigned: frozenset[str]
    # Every name of a global or an attribute.
    names: frozenset[str]
    imports: tuple[Import, ...]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and classes inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from nested(inner)


@functools.lru_cache(8192)
def names_of(code: types.CodeType) -> frozenset[str]:
    """Every name of a global, an attribute or an imported module. Unlike `uses_of`, it does not disassemble."""
    return frozenset(name for each in nested(code) for name in each.co_names)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def imports_of(code: types.CodeType) -> Iterator[Import]:
    for each in nested(code):
        # Disassembling is slow, and most functions import nothing.
        steps = _instructions(each) if dis.opmap["IMPORT_NAME"] in each.co_code[::2] else []
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield Import(level.argval, step.argval, names.argval or ())


@functools.lru_cache(8192)
def uses_of(code: types.CodeType) -> Uses:
    paths: list[list[str]] = []
    assigned = set()
    for each in nested(code):
        is_in_path = False
        for step in _instructions(each):
            if step.opname in _GLOBAL_LOADS:
                paths.append([step.argval])
            elif is_in_path and step.opname in _ATTRIBUTE_LOADS:
                paths[-1].append(step.argval)
            elif step.opname == "STORE_GLOBAL":
                assigned.add(step.argval)
            is_in_path = step.opname in _GLOBAL_LOADS or (is_in_path and step.opname in _ATTRIBUTE_LOADS)
    return Uses(
        tuple(dict.fromkeys(map(tuple, paths))), frozenset(assigned), names_of(code), tuple(imports_of(code))
    )
