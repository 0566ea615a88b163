"""Lets a function reach what NumPy's protocols do not.

`table[indices]`, `np.zeros((h, w))`, `len(x)` and `min(h, w)` never ask their argument what to do. Patching NumPy or the
built-ins would change them for every thread. So the trace runs a copy of the function, and of each helper that it names,
whose globals, closure and defaults are stand-ins. What is reached another way, as through an object's attribute, stays as
it is, and a symbol that is given to it refuses.
"""

import builtins
import dis
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dflowc._errors import is_our_file
from dflowc._origins import is_installed
from dflowc.compiler.native import scalars
from dflowc.compiler.native.tensors import DTYPES
from dflowc.compiler.native.tracing.operands import converted
from dflowc.compiler.native.tracing.session import Refusal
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

_SCALAR_TYPES = tuple(np.dtype(name).type for name in DTYPES)
# A longer list is data, and not worth a search for arrays and helpers.
_MAX_ITEMS = 256


class Table(np.ndarray[Any, Any]):
    """A constant array that symbols can index."""

    def __getitem__(self, key: Any) -> Any:
        return FUNCTIONS[operator.getitem](self, key) if holds_symbol(key) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if holds_symbol((key, value)):
            raise assignment()
        super().__setitem__(key, value)

    def take(self, indices: Any, *args: Any, **kwargs: Any) -> Any:
        if holds_symbol(indices):
            return call(np.take, (self, indices, *args), kwargs)
        return super().take(indices, *args, **kwargs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(Table)


class _Conversion(type):
    """Stands for int, float or a NumPy scalar type in all but `is`."""

    original: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not holds_symbol(args):
            return cls.original(*args, **kwargs)
        [value] = args
        if cls.original in _SCALAR_TYPES:
            return Traced(converted(value, np.dtype(cls.original).name), is_scalar=True)
        if isinstance(value, Traced) and value.ndim == 0 and value.tensor.op == "formula":
            value = value.item()
        if not isinstance(value, Number):
            return cls.original(value)
        return value.to_integer("trunc") if cls.original is int else value * 1.0

    def __instancecheck__(cls, value: Any) -> bool:
        return _isinstance(value, cls.original)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(getattr(subclass, "original", subclass), cls.original)

    def __eq__(cls, other: object) -> bool:
        return bool(cls.original == getattr(other, "original", other))

    def __hash__(cls) -> int:
        return hash(cls.original)

    def __getattr__(cls, name: str) -> Any:
        # np.dtype() takes anything that has this.
        return np.dtype(cls.original) if name == "dtype" else getattr(cls.original, name)


@functools.cache
def _conversion(original: type) -> type:
    return _Conversion(original.__name__, (), {"original": original})


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced):
        return issubclass(value.dtype.type if value.is_scalar else np.ndarray, kinds)
    return issubclass(value.kind, kinds) if isinstance(value, Number) else isinstance(value, kinds)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Traced) and value.ndim else len(value)


def _extreme(plain: Callable[..., Any], op: str, *args: Any, **kwargs: Any) -> Any:
    values = args[0] if len(args) == 1 else args
    found = (
        [number_expr(each) for each in values] if isinstance(values, list | tuple) and not kwargs else [None]
    )
    if None in found or not holds_symbol(values):
        return plain(*args, **kwargs)
    dtype = "float64" if any(each and each.dtype == "float64" for each in found) else "int64"
    return number(
        functools.reduce(functools.partial(scalars.apply, op), (scalars.cast(x, dtype) for x in found if x))
    )


_BUILTINS: dict[str, Any] = {
    "isinstance": _isinstance,
    "len": _len,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
}


def _numpy_function(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if function in FUNCTIONS and holds_symbol((*args, *kwargs.values())):
            return call(function, args, kwargs)
        result = function(*args, **kwargs)
        return result.view(Table) if type(result) is np.ndarray else result

    return stand_in


def _refusing(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        hint = "it runs in Python only once, when the graph is recorded: pass such a value in as a stream"
        raise Refusal(f"calls {name}, which would give the same value in every call", hint)

    return refuse


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, types.CodeType) else ()


class _Module:
    def __init__(self, module: types.ModuleType, adapt: Callable[[Any], Any]) -> None:
        self.__module = module
        self.__adapt = adapt

    def __getattr__(self, name: str) -> Any:
        return self.__adapt(getattr(self.__module, name))


class Rebinder:
    def __init__(self) -> None:
        self._copies: dict[types.FunctionType, types.FunctionType] = {}

    def adapt(self, value: Any, *, with_types: bool = False) -> Any:
        adapt = functools.partial(self.adapt, with_types=with_types)
        if type(value) is np.ndarray:
            return value.view(Table)
        if isinstance(value, type):
            return _conversion(value) if with_types and value in (int, float, *_SCALAR_TYPES) else value
        if isinstance(value, types.ModuleType):
            is_own = not is_installed(getattr(value, "__file__", None) or np.__file__)
            is_watched = value.__name__.partition(".")[0] in ("numpy", "dflowc", "random", "time")
            return _Module(value, adapt) if is_own or is_watched else value
        if type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
            return self._container(value)
        if type(value) is functools.partial:
            return functools.partial(adapt(value.func), *adapt(value.args), **adapt(value.keywords))
        return self._callable(value) if callable(value) else value

    def _container(self, value: Any) -> Any:
        """One level deep, since it may contain itself. It is copied only if it must be."""
        items = list(value.values() if isinstance(value, dict) else value)
        adapted = [each if type(each) in (list, tuple, dict) else self.adapt(each) for each in items]
        if all(map(operator.is_, items, adapted)):
            return value
        return type(value)(zip(value, adapted, strict=True) if isinstance(value, dict) else adapted)

    def _callable(self, value: Callable[..., Any]) -> Any:
        owner = type(getattr(value, "__self__", None)).__module__
        module, name = str(getattr(value, "__module__", None) or owner), getattr(value, "__name__", "")
        if (
            module.startswith("numpy.random")
            or module in ("random", "time")
            or (module, name) == ("dflowc", "context")
        ):
            return _refusing(f"{module}.{name}")
        if module.partition(".")[0] == "numpy" and not isinstance(value, np.ufunc | np.vectorize) and name:
            return _numpy_function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.adapt(value.__func__), value.__self__)
        if not isinstance(value, types.FunctionType):
            return value
        file = value.__code__.co_filename
        if is_our_file(file) and hasattr(value, "__wrapped__"):
            return self.adapt(value.__wrapped__)
        return value if is_our_file(file) or is_installed(file) else self.copy_of(value)

    def copy_of(self, function: types.FunctionType) -> types.FunctionType:
        if function in self._copies:
            return self._copies[function]
        codes = list(_codes(function.__code__))
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        adapt = functools.partial(self.adapt, with_types=all(each.opname != "IS_OP" for each in instructions))
        scope = dict(function.__globals__)
        cells = [types.CellType() for _ in function.__closure__ or ()]
        copy = self._copies[function] = types.FunctionType(function.__code__, scope, None, None, tuple(cells))
        for name in dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"):
            if name in scope or hasattr(builtins, name):
                scope[name] = adapt(
                    scope[name] if name in scope else _BUILTINS.get(name, getattr(builtins, name))
                )
        for cell, own in zip(cells, function.__closure__ or (), strict=True):
            if own != types.CellType():
                cell.cell_contents = adapt(own.cell_contents)
        copy.__defaults__ = self.adapt(function.__defaults__)
        copy.__kwdefaults__ = self.adapt(function.__kwdefaults__)
        vars(copy).update(vars(function))
        return copy
