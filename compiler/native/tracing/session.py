"""The trace that is under way, and the ways in which it can go wrong."""

import contextvars
import linecache
import sys

from dflowc._errors import is_our_file
from dflowc._origins import is_installed
from dflowc.compiler.native.expr import Expr
from dflowc.compiler.native.printing import expr_text
from dflowc.compiler.native.tensors import Builder, Check, Tensor

MAX_OPERATIONS = 20_000
MAX_CONSTANT_ELEMENTS = 2**20

active: contextvars.ContextVar[Builder] = contextvars.ContextVar("dflowc.tracing")


class Refusal(BaseException):
    """Not an Exception, or the function's own `except` could turn it into a wrong kernel.

    `problem` completes "the function ...", and `hint` is the way out.
    """

    def __init__(self, problem: str, hint: str | None = None, code: str = "build.unsupported") -> None:
        super().__init__(problem)
        self.hint = hint
        self.code = code


def builder() -> Builder:
    found = active.get()
    if len(found) > MAX_OPERATIONS:
        raise Refusal(
            f"has more than {MAX_OPERATIONS:,} operations",
            "a Python loop is unrolled: work on whole arrays instead",
        )
    return found


def _place() -> str:
    """Without a line number, so that moving a function changes no generated file."""
    frame = sys._getframe(1)
    while frame.f_back and (is_our_file(file := frame.f_code.co_filename) or is_installed(file)):
        if frame.f_back.f_code.co_name == "_call_traced":
            break
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"in {frame.f_code.co_name}" + (f": {line}" if line else "")


def require(holds: Expr, *message: str | Expr, witness: Tensor | None = None, is_spec: bool = False) -> None:
    """Refuses the function if this can never hold, and otherwise checks it in each call."""
    if holds.fixed == 0:
        text = "".join(part if isinstance(part, str) else expr_text(part) for part in message)
        raise Refusal(f"can never succeed: {text}", "correct that line, or the annotations", "misconfig.type")
    if not holds.fixed:
        builder().require(Check(holds, message, "" if is_spec else _place(), is_spec, witness))


def shape_parts(shape: tuple[Expr, ...]) -> list[str | Expr]:
    """For a message."""
    return ["(", *[part for extent in shape for part in (", ", extent)][1:], ",)" if len(shape) == 1 else ")"]
