"""Lets a trace reach what NumPy's protocols do not.

`table[indices]`, `np.zeros((h, w))`, `len(x)` and `min(h, w)` never ask their argument what to do. Patching NumPy would
change it for every thread, and look-alikes among the globals would fail `is`. So the function, and each Python function
that it calls, runs on its own globals and values, and only its calls and subscripts come here first.
"""

import functools
import inspect
import math
import operator
import random
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from dflowc._errors import is_our_file
from dflowc._origins import is_installed
from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import const
from dflowc.compiler.native.tensors import DTYPES
from dflowc.compiler.native.tracing.instrument import Hook, instrumented
from dflowc.compiler.native.tracing.operands import converted, traced
from dflowc.compiler.native.tracing.session import Refusal, require
from dflowc.compiler.native.tracing.symbols import (
    FUNCTIONS,
    Number,
    Traced,
    assignment,
    call,
    holds_symbol,
    number,
    number_expr,
)

_CLOCKS = (
    time.time,
    time.time_ns,
    time.monotonic,
    time.monotonic_ns,
    time.perf_counter,
    time.perf_counter_ns,
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _Table:
    """A constant array, for the length of one subscript."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        return FUNCTIONS[operator.getitem](self._array, key) if holds_symbol(key) else self._array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if holds_symbol((key, value)):
            raise assignment()
        self._array[key] = value


def _python_number(kind: type, value: Any) -> Any:
    if isinstance(value, Traced) and value.ndim == 0 and value.tensor.op == "formula":
        value = value.item()
    if not isinstance(value, Number):
        return kind(value)
    return value.to_integer("trunc") if kind is int else value * 1.0


def _numpy_scalar(dtype: str, value: Any) -> Traced:
    return Traced(converted(value, dtype), is_scalar=True)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Traced) and value.ndim else len(value)


def _extreme(plain: Callable[..., Any], op: str, *args: Any, **kwargs: Any) -> Any:
    values = args[0] if len(args) == 1 else args
    found = [number_expr(each) for each in values]
    if None in found or kwargs:
        return plain(*args, **kwargs)
    dtype = "float64" if any(each and each.dtype == "float64" for each in found) else "int64"
    return number(
        functools.reduce(functools.partial(scalars.apply, op), (scalars.cast(x, dtype) for x in found if x))
    )


def _sqrt(value: Any) -> Any:
    value = _python_number(float, value)
    require(scalars.apply("greater_equal", value.value, const(0, "float64")), "math domain error")
    return number(scalars.apply("sqrt", value.value))


# What to call in their place, when a symbol is among the arguments.
_ON_SYMBOLS: dict[Any, Callable[..., Any]] = {
    len: _len,
    type: operator.attrgetter("__class__"),
    min: functools.partial(_extreme, min, "minimum"),
    max: functools.partial(_extreme, max, "maximum"),
    math.sqrt: _sqrt,
    **{kind: functools.partial(_python_number, kind) for kind in (int, float)},
    **{np.dtype(name).type: functools.partial(_numpy_scalar, name) for name in DTYPES},
}


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (symbolic if holds_symbol((*args, *kwargs.values())) else plain)(*args, **kwargs)

    return choose


def _refuse_what_varies(function: Any) -> None:
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    is_random = isinstance(getattr(function, "__self__", None), _GENERATORS) or module.startswith(
        "numpy.random"
    )
    if is_random or any(function is clock for clock in _CLOCKS) or (module, name) == ("dflowc", "context"):
        hint = "it runs in Python only once, when the graph is recorded: pass such a value in as a stream"
        raise Refusal(f"calls {name}(), which would give the same value in every call", hint)


def _is_foreign(function: types.FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    # A user's module may have the name of one of Python's.
    return package in ("numpy", "dflowc") or (
        package in sys.stdlib_module_names and is_installed(function.__code__.co_filename)
    )


def intercepted(function: Any) -> Any:
    """What to call in its place."""
    if not callable(function):
        return function
    _refuse_what_varies(function)
    symbolic = _on_symbols(function)
    return _in_python(function) if symbolic is None else _either(function, symbolic)


def _on_symbols(function: Any) -> Callable[..., Any] | None:
    owner = function.__self__ if isinstance(function, types.BuiltinMethodType) else None
    if isinstance(owner, np.ufunc):
        return lambda *args, **kwargs: FUNCTIONS[np.ufunc](owner, function.__name__, args, kwargs)
    if isinstance(owner, np.ndarray):
        return lambda *args, **kwargs: getattr(traced(owner), function.__name__)(*args, **kwargs)
    # A callable object of the user's may have no hash.
    has_own_hash = any("__hash__" in vars(base) for base in type(function).__mro__[:-1])
    if has_own_hash and not isinstance(function, types.BuiltinFunctionType):
        return None
    if function in FUNCTIONS and not isinstance(function, np.ufunc):
        return lambda *args, **kwargs: call(function, args, kwargs)
    return _ON_SYMBOLS.get(function)


def _in_python(function: Any) -> Any:
    if isinstance(function, types.MethodType):
        return types.MethodType(intercepted(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(intercepted(function.func), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        is_written = isinstance(method, types.FunctionType) and not isinstance(function, type)
        return types.MethodType(_in_python(method), function) if is_written else function
    if is_our_file(function.__code__.co_filename) and hasattr(function, "__wrapped__"):
        return intercepted(function.__wrapped__)
    if (
        _is_foreign(function)
        or (code := instrumented(function.__code__, _CALLS, _SUBSCRIPTS)) is function.__code__
    ):
        return function
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_CALLS = Hook(intercepted)
_SUBSCRIPTS = Hook(lambda value: _Table(value) if type(value) is np.ndarray else value)
