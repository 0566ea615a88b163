"""Lets a trace reach what NumPy's protocols do not.

`table[indices]`, `np.zeros((h, w))`, `len(x)` and `min(h, w)` never ask their argument what to do. Patching NumPy would
change it for every thread, and look-alikes among the globals would fail `is`. So the function, and each Python function
that it calls, runs on its own globals and values, and its calls and subscripts come here first.
"""

import contextlib
import functools
import inspect
import io
import math
import operator
import random
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import const
from dflowc.compiler.native.tensors import DTYPES
from dflowc.compiler.native.tracing.effects import DIAGNOSTICS, active_effects
from dflowc.compiler.native.tracing.instrument import Hook, Hooks, instrumented
from dflowc.compiler.native.tracing.operands import converted, traced
from dflowc.compiler.native.tracing.session import Refusal, active, is_ours, operation, require
from dflowc.compiler.native.tracing.state import PLAIN_TYPES
from dflowc.compiler.native.tracing.symbols import (
    FUNCTIONS,
    Number,
    Symbol,
    Traced,
    assignment,
    call,
    holds_symbol,
    number,
    number_expr,
    subscript,
)
from dflowc.compiler.origins import is_installed

# These look at their caller's frame, so nothing may stand between.
_NEED_CALLER = (super, locals, globals, vars, dir, eval, exec, print, warnings.warn, sys._getframe)
# Their methods are pure, and take a symbol as they would its value, or else ask it for that value.
_CONTAINERS = frozenset({list, dict, set, tuple, str})

_MEMORY_FILES = (io.StringIO, io.BytesIO)
# By name, because importing numpy.random would slow every start.
_NUMPY_GENERATORS = frozenset({
    "default_rng", "Generator", "RandomState", "SeedSequence", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64",
})  # fmt: skip


class _Table:
    """A constant array, for the length of one subscript."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        return subscript(self._array, key) if holds_symbol(key) else self._array[key]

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
    if None in found or kwargs or any(each != each for each in values if type(each) is float):
        return plain(*args, **kwargs)
    dtypes = {each.dtype for each in found if each}
    if dtypes == {"bool"}:
        return functools.reduce(operator.and_ if op == "minimum" else operator.or_, values)
    dtype = "float64" if "float64" in dtypes else "int64"
    return number(
        functools.reduce(functools.partial(scalars.apply, op), (scalars.cast(x, dtype) for x in found if x))
    )


def _sqrt(value: Any) -> Any:
    value = _python_number(float, value)
    require(scalars.apply("greater_equal", value.value, const(0, "float64")), "math domain error")
    return number(scalars.apply("sqrt", value.value))


def _isinstance(value: Any, kinds: Any) -> bool:
    if not isinstance(value, Symbol):
        return isinstance(value, kinds)
    return isinstance(value.example(), kinds)


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(value.example() if isinstance(value, Symbol) else value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if not isinstance(value, Symbol):
        return getattr(value, name, *default)
    return getattr(value, name) if _hasattr(value, name) else getattr(value.example(), name, *default)


def _type(*args: Any) -> Any:
    return args[0].__class__ if len(args) == 1 else type(*args)


# What to call in their place, when a symbol is among the arguments.
_ON_SYMBOLS: dict[Any, Callable[..., Any]] = {
    len: _len,
    type: _type,
    isinstance: _isinstance,
    hasattr: _hasattr,
    getattr: _getattr,
    sys.getsizeof: lambda *args: int(args[0]),
    min: operation(functools.partial(_extreme, min, "minimum")),
    max: operation(functools.partial(_extreme, max, "maximum")),
    math.sqrt: operation(_sqrt),
    **{kind: operation(functools.partial(_python_number, kind)) for kind in (int, float)},
    **{np.dtype(name).type: operation(functools.partial(_numpy_scalar, name)) for name in DTYPES},
}


def _opaque(function: Callable[..., Any], symbolic: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Wraps code that is not instrumented. `symbolic` is called in its place if a symbol is among the arguments."""

    # The profile hook knows this name, and keeps watching whatever is called from here.
    def call_opaque(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        if not PLAIN_TYPES.issuperset(map(type, values)):
            if symbolic is not None and holds_symbol(values):
                return symbolic(*args, **kwargs)
            args = _callbacks_checked(function, args, values)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # It may have rejected a symbol for its type, where it would have taken the real value.
            if holds_symbol(values) and not isinstance(error, StopIteration):
                active.get().error = active.get().error or error
            raise

    return call_opaque


def _callbacks_checked(function: Any, args: tuple[Any, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives the arguments to use. No hook sees compiled code call compiled code, as in map(os.urandom, sizes)."""
    for each in values:
        if type(each) is types.BuiltinFunctionType:
            active_effects().note_call(each)
    return (intercepted(args[0]), *args[1:]) if function is map and args else args


def _package(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _is_foreign(function: types.FunctionType) -> bool:
    package = _package(function)
    # A user's module may have the name of one of Python's.
    return package in ("numpy", "dflowc") or (
        package in sys.stdlib_module_names and is_installed(function.__code__.co_filename)
    )


def _rewrapped(wrapper: types.FunctionType) -> types.FunctionType:
    """A library's decorator, such as np.errstate, would call the user's function without its instrumentation."""
    wrapped = getattr(wrapper, "__wrapped__", None)
    if not isinstance(wrapped, types.FunctionType) or not wrapper.__closure__:
        return wrapper
    cells = list(wrapper.__closure__)
    for at, cell in enumerate(cells):
        # An empty cell raises.
        with contextlib.suppress(ValueError):
            if cell.cell_contents is wrapped:
                cells[at] = types.CellType(intercepted(wrapped))
    return _copy_of(wrapper, wrapper.__code__, tuple(cells))


def _copy_of(
    function: types.FunctionType, code: types.CodeType, closure: tuple[types.CellType, ...] | None
) -> types.FunctionType:
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def intercepted(function: Any) -> Any:
    """What to call in place of the function while tracing."""
    # Instrumented code can outlive its trace, in a function that the trace has cached.
    if not callable(function) or (session := active.get(None)) is None:
        return function
    owner = type(function.__self__) if type(function) is types.BuiltinFunctionType else None
    if owner in _CONTAINERS:
        return function
    if owner is types.ModuleType or type(function) is type:
        # These never change, and a Python loop may call one many times.
        if (known := session.intercepted.get(function)) is None:
            known = session.intercepted[function] = _substitute(function)
        return known
    return _substitute(function)


def _substitute(function: Any) -> Any:
    if any(function is each for each in _NEED_CALLER):
        return function
    if _is_generator_maker(function) or any(function is each for each in _MEMORY_FILES):
        return functools.partial(_make_local, function)
    if active_effects().is_local_method(function):
        return _opaque(function)
    symbolic = _on_symbols(function)
    if symbolic is None and (written := _in_python(function)) is not None:
        return written
    active_effects().note_call(function)
    return _opaque(function, symbolic)


def _is_generator_maker(function: Any) -> bool:
    module = sys.modules.get("numpy.random")
    return function is random.Random or (
        module is not None and any(function is getattr(module, name) for name in _NUMPY_GENERATORS)
    )


def _is_seed(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_seed, value))
    return (value is not None and type(value) in PLAIN_TYPES) or active_effects().is_local(value)


def _make_local(maker: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes a generator or an in-memory file. Using it is no effect if it starts the same in every call."""
    effects = active_effects()
    seed = args[0] if args else kwargs.get("seed", kwargs.get("entropy"))
    if maker not in _MEMORY_FILES and not _is_seed(seed):
        effects.note_call(maker)
        return maker(*args, **kwargs)
    effects.note_local(made := _opaque(maker)(*args, **kwargs))
    return made


def _on_symbols(function: Any) -> Callable[..., Any] | None:
    owner = function.__self__ if isinstance(function, types.BuiltinMethodType) else None
    if isinstance(owner, np.ufunc):
        return operation(lambda *args, **kwargs: FUNCTIONS[np.ufunc](owner, function.__name__, args, kwargs))
    if isinstance(owner, np.ndarray):
        return operation(lambda *args, **kwargs: getattr(traced(owner), function.__name__)(*args, **kwargs))
    # A callable object of the user's may have no hash.
    has_own_hash = any("__hash__" in vars(base) for base in type(function).__mro__[:-1])
    if has_own_hash and not isinstance(function, types.BuiltinFunctionType):
        return None
    if function in FUNCTIONS and not isinstance(function, np.ufunc):
        return lambda *args, **kwargs: call(function, args, kwargs)
    return _ON_SYMBOLS.get(function)


def _in_python(function: Any) -> Any:
    """What to call in place of a callable that is written in Python. None for any other."""
    if isinstance(function, types.MethodType):
        return types.MethodType(intercepted(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(intercepted(function.func), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        is_written = isinstance(method, types.FunctionType) and not isinstance(function, type)
        return types.MethodType(_in_python(method), function) if is_written else None
    if (function.__module__, function.__name__) == ("dflowc", "context"):
        hint = "it does not run in Python for each message: pass such a value in as a stream"
        raise Refusal("calls context(), which would give the same value in every call", hint)
    if is_ours(function.__code__.co_filename) and hasattr(function, "__wrapped__"):
        return intercepted(function.__wrapped__)
    if _is_foreign(function):
        # A logger looks at its caller's frame.
        return function if _package(function) in DIAGNOSTICS else _opaque(_rewrapped(function))
    if (code := instrumented(function.__code__, _HOOKS)) is function.__code__:
        return function
    return _copy_of(function, code, function.__closure__)


def _known_identity(value: Any) -> Any:
    """`(n > 3) is True` is a branch on n."""
    return bool(value) if type(value) is Number and value.kind is bool else value


def _raise_refusal(_: None) -> None:
    """Stops a function that has caught a refusal, which might otherwise try again for ever."""
    if (session := active.get(None)) and session.refusal:
        raise session.refusal


_HOOKS = Hooks(
    calls=Hook(intercepted),
    subscripts=Hook(lambda value: _Table(value) if type(value) is np.ndarray else value),
    identities=Hook(_known_identity),
    handlers=Hook(_raise_refusal),
)
