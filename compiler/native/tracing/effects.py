"""Finds what a function does that could differ from one call to the next.

The clock, random numbers, files and the rest of the world are reached only through compiled code. So a profile hook
sees each call of that, however it was imported and whichever library makes it, and anything that is not known to be
pure counts as an effect. The other kind of effect is a change to the function's own state: see `state`.
"""

import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from dflowc.compiler.native.tracing import session
from dflowc.compiler.native.tracing.instrument import is_instrumented
from dflowc.compiler.native.tracing.session import Refusal
from dflowc.compiler.native.tracing.state import State, namespace_of
from dflowc.compiler.native.tracing.symbols import holds_symbol
from dflowc.compiler.origins import is_installed

# Compiled modules whose results depend only on their arguments, without any leading underscore.
_PURE_MODULES = frozenset({
    "abc", "array", "ast", "binascii", "bisect", "blake2", "builtins", "cmath", "codecs", "collections", "csv",
    "datetime", "decimal", "functools", "hashlib", "heapq", "itertools", "json", "math", "numpy", "opcode", "operator",
    "pickle", "re", "sre", "statistics", "string", "struct", "sys", "types", "typing", "unicodedata", "warnings",
    "weakref", "zlib",
})  # fmt: skip
_IMPURE_NAMES = frozenset({"input", "now", "today", "utcnow", "fromfile", "tofile", "dump"})
# Of other modules: paths as text, and locks.
_PURE_NAMES = frozenset({"fspath", "_path_normpath", "_path_splitroot_ex", "allocate_lock"})
_LOCK_NAMES = frozenset({"acquire", "release", "__enter__", "__exit__"})
# What these do is not looked at. It cannot reach the result.
DIAGNOSTICS = frozenset({"logging", "warnings", "_py_warnings", "pprint", "traceback"})
# These keep settings, or guard a repr against recursion, in context variables and by thread.
_KEEP_BY_THREAD = ("numpy._core.", "dataclasses", "reprlib")
_UNSEEN = frozenset({"importlib", "_frozen_importlib"})
# An `assert` raises too, but its span holds its condition.
_LOADS_OF_ASSERT = ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
_TRACER = __name__.rpartition(".tracing.")[0]

_STREAM_HINT = (
    "it does not run in Python for each message: pass a changing value in as a stream, "
    "and compute a fixed one outside the function or under @functools.cache"
)


def _module_of(function: Any) -> str:
    """The module with the compiled code that calling this runs."""
    if isinstance(function, type):
        return next(each for each in function.__mro__ if _has_compiled_constructor(each)).__module__
    if isinstance(function, types.BuiltinFunctionType):
        owner = function.__self__
        if function.__module__ or owner is None:
            return function.__module__ or ""
        bases = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        return next((each for each in bases if function.__name__ in vars(each)), bases[0]).__module__
    if isinstance(
        function, types.MethodDescriptorType | types.WrapperDescriptorType | types.MethodWrapperType
    ):
        return function.__objclass__.__module__
    return type(function).__module__


def _has_compiled_constructor(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _is_pure(function: Any) -> bool:
    module, name = _module_of(function), getattr(function, "__name__", "")
    if module.lstrip("_").partition(".")[0] in _PURE_MODULES:
        return name not in _IMPURE_NAMES and not module.startswith("numpy.random")
    return name in _PURE_NAMES or (module == "_thread" and name in _LOCK_NAMES)


def _is_diagnostic(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    is_warning = getattr(function, "__module__", None) == "_warnings"
    return function is print or is_warning or owner is sys.stdout or owner is sys.stderr


@functools.lru_cache(maxsize=1024)
def _mentioned(code: types.CodeType) -> frozenset[str]:
    """The names that it may look up. Its strings count, because of getattr."""
    strings = (each for each in code.co_consts if isinstance(each, str) and len(each) < 64)
    return frozenset((*code.co_names, code.co_name, *strings))


class Effects:
    """Watches one run. If `is_strict`, an effect is refused at once; otherwise it only sets `found`."""

    def __init__(self, *, is_strict: bool) -> None:
        self.found = False
        self.state = State()
        self._is_strict = is_strict
        self._seen: set[tuple[int, int]] = set()
        # Seeded generators and in-memory files that this run has made, by id. Every call would make the same.
        self._local: dict[int, Any] = {}
        # These two spare a Python loop from classifying the same code in every turn.
        self._tracer_codes: dict[int, types.CodeType] = {}
        self._pure: set[tuple[type, str | None, str]] = set()
        # Nothing is looked at until this frame has one of these events.
        self._skipped: types.FrameType | None = None
        self._until: tuple[str, ...] = ()
        self._skips_diagnostic = False

    @property
    def is_watching(self) -> bool:
        return bool(sys.getprofile() == self._on_event)

    @property
    def is_in_diagnostic(self) -> bool:
        """Whether print() or a logger is running."""
        return self._skipped is not None and self._skips_diagnostic

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
            # Python removes a hook that raises, and the function may have caught that error.
            if not self.is_watching:
                raise Refusal("stopped the profile hook that watches it", "do not profile a native function")
        finally:
            # Python 3.11's cProfile can be put back only by itself.
            sys.setprofile(previous) if previous is None or callable(previous) else previous.enable()

    def note_local(self, value: Any) -> None:
        self._local[id(value)] = value

    def is_local(self, value: Any) -> bool:
        return id(value) in self._local

    def is_local_method(self, function: Any) -> bool:
        """`seed` is left out, since without an argument it reads the system's entropy."""
        is_method = isinstance(function, types.MethodType | types.BuiltinMethodType)
        return is_method and self.is_local(function.__self__) and function.__name__ != "seed"

    def note_call(self, function: Any) -> None:
        """`function` is compiled code. The profile hook sees only some kinds of that."""
        if not (_is_pure(function) or _is_diagnostic(function) or self.is_local_method(function)):
            name = getattr(function, "__name__", type(function).__name__)
            self._note(f"calls {name}(), which would give the same value in every call")

    def finish(self) -> None:
        if (name := self.state.changed()) is not None:
            self._note(f"changes {name} in every call, but native code keeps no state")
        # NumPy reads the clock when it parses these words as a date, in many functions and without any call to see.
        names = self.state.names
        if {"now", "today"} & set(map(str.lower, names)) and (
            np.datetime64 in self.state or any("datetime64" in each or "M8" in each for each in names)
        ):
            self._note("asks np.datetime64 for the time, which would give the same value in every call")

    def _note(self, problem: str) -> None:
        self.found = True
        if self._is_strict:
            raise Refusal(problem, _STREAM_HINT)

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._skipped is None:
            if event == "call":
                if id(frame.f_code) in self._tracer_codes:
                    self._skipped, self._until, self._skips_diagnostic = frame, ("return",), False
                elif frame.f_code.co_name != "call_opaque":
                    self._enter(frame)
            elif (
                event == "c_call"
                and (type(function.__self__), function.__module__, function.__qualname__) not in self._pure
            ):
                self._enter_compiled(frame, function)
        elif frame is self._skipped and event in self._until:
            self._skipped = None

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        is_diagnostic = package in DIAGNOSTICS and (
            is_installed(code.co_filename) or session.is_ours(code.co_filename)
        )
        is_tracer = module.startswith(_TRACER) and code.co_name != "_call_traced"
        if is_tracer:
            self._tracer_codes[id(code)] = code
        if is_tracer or is_diagnostic or package in _UNSEEN or code.co_name == "__del__":
            self._skipped, self._until, self._skips_diagnostic = frame, ("return",), is_diagnostic
            if is_diagnostic and frame.f_back:
                _excuse_texts(frame.f_back)
        elif package not in ("numpy", "dflowc", "contextlib"):
            if (key := (id(code), id(frame.f_globals))) not in self._seen:
                self._seen.add(key)
                self.state.watch_globals(frame.f_globals, _mentioned(code))
            if package not in sys.stdlib_module_names and (construct := _needs_instrumenting(code)):
                _require_no_symbols(frame, construct)

    def _enter_compiled(self, frame: types.FrameType, function: Any) -> None:
        if _is_diagnostic(function):
            self._skipped, self._until, self._skips_diagnostic = frame, ("c_return", "c_exception"), True
            _excuse_texts(frame)
        elif _is_pure(function):
            self._pure.add((type(function.__self__), function.__module__, function.__qualname__))
        elif not (
            str(frame.f_globals.get("__name__")).startswith(_KEEP_BY_THREAD)
            and _module_of(function) in ("_contextvars", "_thread")
        ):
            self.note_call(function)


def active_effects() -> Effects:
    watcher = session.active.get().watcher
    assert isinstance(watcher, Effects)
    return watcher


def _excuse_texts(frame: types.FrameType) -> None:
    """Allows the text of a symbol in the arguments of the print or log call that this frame is making."""
    first, last, *_ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    for line in range(first or 0, (last or 0) + 1):
        session.active.get().texts.pop((frame.f_code, line), None)


@functools.lru_cache(maxsize=1024)
def _needs_instrumenting(code: types.CodeType) -> str | None:
    """What it has that would go wrong on symbols, because Python itself called it, as a constructor or a property."""
    if is_instrumented(code):
        return None
    if "type" in code.co_names and _may_ask_type_of_symbol(code):
        return "type()"
    steps = itertools.pairwise(each.opname for each in dis.get_instructions(code) if code.co_exceptiontable)
    has_try = any(first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in steps)
    return "an exception handler" if has_try or "suppress" in code.co_names else None


def _may_ask_type_of_symbol(code: types.CodeType) -> bool:
    """Not so for `type(self)`, an attribute such as `dtype.type`, or the message of a `raise`."""
    steps = list(dis.get_instructions(code))
    raises = [each.positions for each in steps if each.opname == "RAISE_VARARGS" and each.positions]
    asserts = {each.positions for each in steps if each.opname in _LOADS_OF_ASSERT}
    for load, argument, after in zip(steps, steps[1:], steps[2:], strict=False):
        if (load.opname, load.argval) == ("LOAD_GLOBAL", "type"):
            is_of_self = argument.argval == "self" and after.opname in ("PRECALL", "CALL")
            is_raised = any(_is_within(load.positions, each) for each in raises if each not in asserts)
            if not is_of_self and not is_raised:
                return True
    return False


def _is_within(inner: Any, outer: Any) -> bool:
    return None not in (*inner, *outer) and (
        (outer.lineno, outer.col_offset)
        <= (inner.lineno, inner.col_offset)
        < (outer.end_lineno, outer.end_col_offset)
    )


def _require_no_symbols(frame: types.FrameType, construct: str) -> None:
    values = list(frame.f_locals.values())
    if holds_symbol([values, [list((namespace_of(each) or {}).values()) for each in values]]):
        raise Refusal(
            f"has {construct} in {frame.f_code.co_qualname}, which a constructor, a property or an operator runs",
            "call that code as a plain function or method",
        )
