"""Gives a copy of a function's code that asks hooks before each call and subscript, and at a few other places.

Bytecode, since a prompt or a pickle has no source. A hook is asked by subscripting it, which takes the same instruction
in every version, and what it answers takes the place of the callable or the container on the stack.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bytecode import Bytecode, Instr

# From 3.13, a call's empty slot for `self` is above the callable.
_SLOT_IS_ABOVE = sys.version_info >= (3, 13)
_SUBSCRIPT = next(
    each
    for each in Bytecode.from_code((lambda a, b: a[b]).__code__)
    if isinstance(each, Instr) and "BINARY" in each.name
)


class Hook:
    def __init__(self, answer: Callable[[Any], Any]) -> None:
        self._answer = answer

    def __getitem__(self, value: Any) -> Any:
        return self._answer(value)


class Hooks(NamedTuple):
    calls: Hook
    subscripts: Hook
    # Asked about the left side of `is True` and `is False`.
    identities: Hook
    # Asked about None, at the end of each exception handler.
    handlers: Hook


def _ask(hook: Hook, depth: int) -> list[Instr]:
    """The instructions that pass one item of the stack through a hook. A depth of 1 is the top."""
    swap = [("SWAP", depth)] if depth > 1 else []
    steps: list[tuple[Any, ...]] = [
        *swap,
        ("LOAD_CONST", hook),
        ("SWAP", 2),
        (_SUBSCRIPT.name, _SUBSCRIPT.arg),
        *swap,
    ]
    return [Instr(*step) for step in steps]


def _is_decorator_call(call: Instr, previous: Any) -> bool:
    """Only a decorator's call ends on a line above its operand."""
    if not isinstance(previous, Instr) or call.location is None or previous.location is None:
        return False
    return 0 < (call.location.end_lineno or 0) < (previous.location.lineno or 0)


def _callable_depth(instruction: Instr, previous: Any) -> int | None:
    count: Any = instruction.arg
    match instruction.name:
        case "PRECALL":
            above = count
        case "CALL" if sys.version_info >= (3, 12):
            above = count
        case "CALL_KW":
            above = count + 1
        case "CALL_FUNCTION_EX":
            # From 3.14, the keywords have a slot even if there are none.
            above = 2 if sys.version_info >= (3, 14) else 1 + (count & 1)
        case _:
            return None
    # What is decorated takes the slot for `self`, and lies above its decorator in every version.
    has_slot_above = _SLOT_IS_ABOVE or (above == 0 and _is_decorator_call(instruction, previous))
    return int(above) + 1 + has_slot_above


def _container_depth(instruction: Instr) -> int | None:
    if (instruction.name, instruction.arg) == (_SUBSCRIPT.name, _SUBSCRIPT.arg):
        return 2
    return {"STORE_SUBSCR": 2, "BINARY_SLICE": 3, "STORE_SLICE": 3}.get(instruction.name)


def _loads_bool(item: Any) -> bool:
    return isinstance(item, Instr) and item.name == "LOAD_CONST" and isinstance(item.arg, bool)


def _with_bound_method(instruction: Instr) -> Iterator[Instr]:
    """So that a method is one callable, where CPython would keep its object apart."""
    name, arg = instruction.name, instruction.arg
    if name == "LOAD_METHOD":
        yield Instr("LOAD_ATTR", arg)
    elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and isinstance(arg, tuple) and arg[0]:
        plain: Any = (False, *arg[1:])
        yield Instr(name, plain)
    else:
        yield instruction
        return
    yield Instr("PUSH_NULL")
    yield from () if _SLOT_IS_ABOVE else [Instr("SWAP", 2)]


@functools.lru_cache(maxsize=1024)
def _instrumented(code: types.CodeType, file: str, hooks: Hooks) -> types.CodeType:
    """`file` tells apart codes that are otherwise equal."""
    program = Bytecode.from_code(code)
    changed: list[Any] = []
    for item in program:
        if not isinstance(item, Instr):
            changed.append(item)
            continue
        if isinstance(item.arg, types.CodeType):
            item.arg = instrumented(item.arg, hooks)
        # The names of keywords must stay right before their call.
        steps = [changed.pop()] if changed and getattr(changed[-1], "name", "") == "KW_NAMES" else []
        is_truth_test = item.name == "IS_OP" and _loads_bool(changed[-1])
        for hook, depth in (
            (hooks.calls, _callable_depth(item, changed[-1] if changed else None)),
            (hooks.subscripts, _container_depth(item)),
            (hooks.identities, 2 * is_truth_test),
        ):
            steps = [*_ask(hook, depth), *steps] if depth else steps
        steps += _with_bound_method(item)
        if item.name == "POP_EXCEPT":
            steps += [Instr("LOAD_CONST", None), *_ask(hooks.handlers, 1), Instr("POP_TOP")]
        for step in steps:
            step.location = item.location
            changed.append(step)
    program[:] = changed
    return program.to_code()


def is_instrumented(code: types.CodeType) -> bool:
    return any(isinstance(each, Hook) for each in code.co_consts)


def instrumented(code: types.CodeType, hooks: Hooks) -> types.CodeType:
    return code if is_instrumented(code) else _instrumented(code, code.co_filename, hooks)
