"""One run of a function on symbols, and the ways in which it can go wrong."""

import contextvars
import dis
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from dflowc.compiler.errors import is_our_file, summarize
from dflowc.compiler.native.expr import Expr
from dflowc.compiler.native.printing import expr_text
from dflowc.compiler.native.tensors import Builder, Check, Tensor, fingerprint
from dflowc.compiler.origins import is_installed

_F = TypeVar("_F", bound=Callable[..., Any])

MAX_OPERATIONS = 20_000
MAX_CONSTANT_ELEMENTS = 2**20

active: contextvars.ContextVar["Session"] = contextvars.ContextVar("dflowc.tracing")

is_ours = functools.lru_cache(maxsize=1024)(is_our_file)


class Refusal(BaseException):
    """Says why a function cannot be compiled. `problem` completes "the function ...", and `hint` is the way out.

    Making one fails the session, so catching it does not help. With `is_final=False`, the caller decides later
    whether to raise it, and it keeps the user's current line for then.
    """

    def __init__(
        self, problem: str, hint: str | None = None, code: str = "build.unsupported", *, is_final: bool = True
    ) -> None:
        super().__init__(problem)
        self.hint = hint
        self.code = code
        if not is_final:
            for frame in user_frames():
                self.__traceback__ = types.TracebackType(
                    self.__traceback__, frame, frame.f_lasti, frame.f_lineno or 0
                )
        elif (session := active.get(None)) and session.refusal is None:
            session.refusal = self


class InjectedError(IndexError, ValueError, OverflowError, ZeroDivisionError, FloatingPointError):
    """Stands for any error that NumPy or Python raises for only some inputs."""


class Watcher(Protocol):
    """What the operations on symbols ask of the profile hook that watches the traced function for effects."""

    @property
    def is_watching(self) -> bool: ...
    @property
    def is_in_diagnostic(self) -> bool: ...


class Session:
    """`fail_at` is the number of the possible failure at which to raise an InjectedError."""

    def __init__(self, watcher: Watcher, fail_at: int | None = None) -> None:
        self.watcher = watcher
        self.builder = Builder()
        self.refusal: Refusal | None = None
        # An operation on symbols raised this. It may not have on arrays, so no handler may recover from it.
        self.error: Exception | None = None
        # The first possible failure under each `try` or `with`: its number, and the refusal if it is caught.
        self.guarded: dict[Hashable, tuple[int, Refusal]] = {}
        # Where a symbol was made into text that has not been printed or logged, by code and line.
        self.texts: dict[tuple[types.CodeType, int], Refusal] = {}
        # Constant arrays that have a symbolic view, which would not follow a later change.
        self.viewed: dict[int, tuple[np.ndarray[Any, Any], str]] = {}
        # What to call in place of each built-in function and class.
        self.intercepted: dict[Any, Any] = {}
        self.is_in_operation = False
        self.has_returned = False
        self._fail_at = fail_at
        self._failures = 0
        self._operations = 0
        self._outer_traps = _float_traps()

    def begin_operation(self) -> None:
        self._operations += 1
        # Repeats make no new tensors, but take as long to trace.
        require_few(self._operations // 2)
        if traps := _float_traps():
            if traps - self._outer_traps:
                raise Refusal(
                    "turns floating-point warnings into errors, which native code never raises",
                    "test the result with np.isfinite, and choose with np.where",
                )
            self.may_fail("a floating-point error")

    def may_fail(self, what: str) -> None:
        """Notes that the current line would raise for some inputs."""
        self._failures += 1
        if self._failures == self._fail_at:
            raise InjectedError(what)
        if (handlers := _handlers()) and handlers not in self.guarded:
            hint = "native code cannot recover from an error: avoid it with np.where or np.clip, or use a Python UDF"
            refusal = Refusal(f"catches an error that depends on its input ({what})", hint, is_final=False)
            self.guarded[handlers] = self._failures, refusal

    def finish(self) -> None:
        """Refuses what is wrong only if the function has returned."""
        if self.error is not None:
            problem = f"catches {summarize(self.error)}, which real arrays might not raise"
            hint = "remove the handler, and write that line with what docs/native.md lists"
            raise Refusal(problem, hint).with_traceback(self.error.__traceback__)
        if self.texts:
            raise next(iter(self.texts.values()))
        if any(fingerprint(array) != before for array, before in self.viewed.values()):
            raise Refusal("changes a constant array after taking a view of it", "copy the array first")


def operation(function: _F) -> _F:
    """Marks a way into the tracer from the user's code."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        session = active.get()
        if session.is_in_operation:
            return function(*args, **kwargs)
        session.is_in_operation = True
        # The tracer needs no watching, and is half as fast under a profile hook.
        hook = sys.getprofile() if session.watcher.is_watching else None
        if hook:
            sys.setprofile(None)
        try:
            session.begin_operation()
            return function(*args, **kwargs)
        except Exception as error:
            session.error = session.error or error
            raise
        finally:
            session.is_in_operation = False
            if hook:
                sys.setprofile(hook)

    return cast(_F, run)


def _float_traps() -> set[str]:
    """The settings under which an overflow or a division by zero would raise."""
    traps = {kind for kind, action in np.geterr().items() if action in ("raise", "call")}
    for action, message, category, module, _ in warnings.filters:
        if issubclass(RuntimeWarning, category) and (action == "error" or not (message or module)):
            return traps | {"warning"} if action == "error" else traps
    return traps


def require_few(count: int) -> None:
    """Call it before any work that grows with a count of the user's."""
    if count > MAX_OPERATIONS:
        raise Refusal(
            f"has more than {MAX_OPERATIONS:,} operations",
            "a Python loop or a list of arrays is unrolled: work on whole arrays instead",
        )


def builder() -> Builder:
    found = active.get().builder
    require_few(len(found))
    return found


def user_frames() -> Iterator[types.FrameType]:
    """The frames of the traced function and of what it calls, innermost first."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_traced":
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=256)
def _exception_table(code: types.CodeType) -> list[Any]:
    return list(dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]


def _handlers() -> tuple[Hashable, ...]:
    """Identifies the innermost `try` or `with` around the current line, and the calls that led to it."""
    found: list[Hashable] = []
    for frame in user_frames():
        code, at = frame.f_code, frame.f_lasti
        if found:
            found.append((code, at))
        elif code.co_exceptiontable:
            found += [(code, each.target) for each in _exception_table(code) if each.start <= at < each.end]
    return tuple(found)


def _place() -> str:
    """The user's current line as text. It has no line number, so that moving a function changes no generated file."""
    frames = list(user_frames())
    if not frames:
        return ""
    frame = next((each for each in frames if not is_installed(each.f_code.co_filename)), frames[-1])
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"in {frame.f_code.co_name}" + (f": {line}" if line else "")


def require(holds: Expr, *message: str | Expr, witness: Tensor | None = None, is_spec: bool = False) -> None:
    """Refuses the function if this can never hold, and otherwise checks it in each call."""
    if builder().is_sure(holds):
        return
    if not is_spec:
        active.get().may_fail("".join(part if isinstance(part, str) else "_" for part in message))
    if holds.fixed == 0:
        text = "".join(part if isinstance(part, str) else expr_text(part) for part in message)
        raise Refusal(f"can never succeed: {text}", "correct that line, or the annotations", "misconfig.type")
    builder().require(Check(holds, message, "" if is_spec else _place(), is_spec, witness))


def shape_parts(shape: tuple[Expr, ...]) -> list[str | Expr]:
    """The shape as the parts of a check's message."""
    return ["(", *[part for extent in shape for part in (", ", extent)][1:], ",)" if len(shape) == 1 else ")"]
