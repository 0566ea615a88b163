"""What a traced function holds in place of arrays and of their sizes."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import INDEX, Expr, const, product
from dflowc.compiler.native.printing import expr_text, type_text
from dflowc.compiler.native.tensors import Tensor, fingerprint
from dflowc.compiler.native.tracing.arithmetic import arithmetic
from dflowc.compiler.native.tracing.session import Refusal, active, builder, operation, require, user_frames

_F = TypeVar("_F", bound=Callable[..., Any])

# What stands in for each function of NumPy. np.ufunc is the key for all ufuncs.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

_LEAVE_IT = "or leave that step to a Python UDF"
_MASK_HINT = f"the size of a result cannot depend on the data: use np.where(mask, a, b), {_LEAVE_IT}"
_HINTS = {
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract"), _MASK_HINT),
    **dict.fromkeys(("item", "tolist"), "return the array or the NumPy scalar itself"),
    **dict.fromkeys(
        ("einsum", "tensordot", "inner", "outer"), "write it with broadcasting, * and sum(axis=...)"
    ),
}
# NumPy looks for these on any operand, before it turns to __array_ufunc__ or __array__.
_PROBED_BY_NUMPY = ("__array_priority__", "__array_struct__", "__array_interface__")
_METHODS = {
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("astype", "clip", "dot", "ravel", "repeat", "round", "squeeze", "swapaxes", "take"),
}


def implements(*functions: Any) -> Callable[[_F], _F]:
    def register(implementation: _F) -> _F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def not_covered(name: str) -> Refusal:
    hint = _HINTS.get(name.rpartition(".")[2], f"write it with what docs/native.md lists, {_LEAVE_IT}")
    return Refusal(f"uses {name}, which is outside the native subset", hint)


def _is_default(keyword: str, value: Any) -> bool:
    """Whether this is a keyword that many NumPy functions take, with a value that makes no difference here."""
    if keyword == "order":
        return bool(value == "C")
    return keyword == "like" or (keyword in ("out", "device") and value is None)


_signature = functools.cache(inspect.signature)


@operation
def call(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}".replace("numpy.", "np.")
    if function not in FUNCTIONS:
        raise not_covered(name)
    kwargs = {key: value for key, value in kwargs.items() if not _is_default(key, value)}
    try:
        _signature(FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(_signature(FUNCTIONS[function]).parameters)
        raise Refusal(f"calls {name} in a way that is not covered: {error}", f"it takes ({takes})") from None
    return FUNCTIONS[function](*args, **kwargs)


@operation
def subscript(array: Any, key: Any) -> Any:
    return FUNCTIONS[operator.getitem](array, key)


def holds_symbol(value: Any) -> bool:
    if isinstance(value, slice):
        return holds_symbol((value.start, value.stop, value.step))
    if isinstance(value, list | tuple):
        # Looking at the types first keeps a long list of numbers quick.
        kinds = set(map(type, value))
        if any(issubclass(kind, Symbol) for kind in kinds):
            return True
        return any(issubclass(kind, list | tuple | slice) for kind in kinds) and any(map(holds_symbol, value))
    return isinstance(value, Symbol)


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    _what = ""
    _conversion_hint = ""

    def example(self) -> Any:
        """A real value of the type that it stands for."""
        raise NotImplementedError

    @operation
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[np.ufunc](ufunc, method, args, kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return call(function, args, kwargs)

    def __bool__(self) -> NoReturn:
        raise Refusal(
            f"branches on {self._what}, which is not known until it runs",
            "choose with np.where(condition, a, b), np.minimum or np.maximum",
        )

    def __index__(self) -> NoReturn:
        raise Refusal(f"needs {self._what} as a Python number", self._conversion_hint)

    __int__ = __float__ = __complex__ = __index__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(
            f"gives {self._what} to code that needs its values now",
            f"use only NumPy on it, {_LEAVE_IT}",
        )

    def __hash__(self) -> int:
        hash(self.example())
        return self.__index__()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.__array__()

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        """A placeholder, which may be printed, logged or raised. Any other use is refused when the function returns."""
        session, frame = active.get(None), next(user_frames(), None)
        if session and frame and not session.watcher.is_in_diagnostic:
            problem = f"makes text of {self._what}, which is not known until it runs"
            hint = "use the value itself; such text can only go straight into print() or a log call"
            session.texts[frame.f_code, frame.f_lineno] = Refusal(problem, hint, is_final=False)
        return self._text()

    def _text(self) -> str:
        raise NotImplementedError

    def _lacks(self, name: str) -> BaseException:
        """The error for an attribute that the symbol does not have."""
        example = self.example()
        if hasattr(example, name) and name not in _PROBED_BY_NUMPY:
            return not_covered(f"{type(example).__name__}.{name}")
        return AttributeError(f"{type(example).__name__!r} object has no attribute {name!r}")


def number(value: Expr) -> Any:
    if value.op != "const":
        return Number(value)
    return bool(value.attr) if value.dtype == "bool" else value.attr


def number_expr(value: Any) -> Expr | None:
    """The expression of a Python number or of a symbol for one. None for any other value."""
    if isinstance(value, Number):
        return value.value
    if isinstance(value, Symbol | np.generic) or not isinstance(value, int | float):
        return None
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Refusal("combines a size with an int of more than 64 bits", "use a float, or a smaller int")
    return const(value, "bool" if isinstance(value, bool) else INDEX if isinstance(value, int) else "float64")


def _operator(op: str, *, is_reflected: bool = False) -> Callable[["Number", Any], Any]:
    @operation
    def method(self: "Number", other: Any) -> Any:
        if isinstance(other, list | tuple):
            return int(self)
        if (value := number_expr(other)) is None:
            operands = (other, self) if is_reflected else (self, other)
            if op == "power":
                return FUNCTIONS[operator.pow](operator.pow, *operands)
            return getattr(np, op)(*operands)
        return number(arithmetic(op, *((value, self.value) if is_reflected else (self.value, value))))

    return method


class Number(Symbol):
    """A Python int, float or bool that depends on the sizes of the inputs."""

    _what = "a size that is named in its annotations"
    _conversion_hint = "work on whole arrays, with np.arange(n) for positions; or give that axis a fixed size"

    def __init__(self, value: Expr) -> None:
        self.value = value

    def _text(self) -> str:
        return expr_text(self.value)

    def example(self) -> Any:
        return self.kind()

    def __getattr__(self, name: str) -> NoReturn:
        raise self._lacks(name)

    def __copy__(self, memo: Any = None) -> "Number":
        return self

    __deepcopy__ = __copy__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def kind(self) -> type:
        return {"bool": bool, INDEX: int, "float64": float}[self.value.dtype]

    def require_at_run_time(self, message: str) -> None:
        """Checks this condition in each call. df.vision uses it."""
        require(self.value, message)

    @operation
    def to_integer(self, rounding: str) -> Any:
        if self.kind is not float:
            return number(scalars.cast(self.value, INDEX))
        fits = scalars.apply("less", scalars.apply("absolute", self.value), const(2**63, "float64"))
        require(fits, "a float that is computed from sizes is too large for an int")
        return number(scalars.cast(scalars.apply(rounding, self.value), INDEX))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            raise Refusal("rounds a size to decimals", "write np.round(x, digits)")
        return self.to_integer("rint")

    def __floor__(self) -> Any:
        return self.to_integer("floor")

    def __ceil__(self) -> Any:
        return self.to_integer("ceil")

    def __trunc__(self) -> Any:
        return self.to_integer("trunc")

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    def __abs__(self) -> Any:
        return number(scalars.apply("absolute", (+self).value))

    def __invert__(self) -> Any:
        return -1 - self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


for _name, _op in {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift"},
}.items():
    setattr(Number, f"__{_name}__", _operator(_op))
    setattr(Number, f"__i{_name}__", _operator(_op))
    setattr(Number, f"__r{_name}__", _operator(_op, is_reflected=True))
for _name, _op in zip(("lt", "le", "gt", "ge", "eq", "ne"), scalars.COMPARISONS, strict=True):
    setattr(Number, f"__{_name}__", _operator(_op))


class Traced(Symbol):
    """An array, or a NumPy scalar."""

    _what = "an array"
    _conversion_hint = (
        "keep it a NumPy value, and convert it with .astype(...); sizes cannot depend on the data"
    )

    def __init__(
        self,
        tensor: Tensor,
        *,
        base: "Traced | None" = None,
        is_scalar: bool = False,
        is_input: bool = False,
        constant: np.ndarray[Any, Any] | None = None,
    ) -> None:
        """`base` is the array whose memory NumPy would, or might, let it share. `constant` is the real array that it is."""
        self._tensor = tensor
        self._builder = builder()
        self.is_scalar = is_scalar and tensor.rank == 0
        base = None if base is None or base.is_scalar or self.is_scalar else base
        self._is_input: bool = is_input if base is None else base._is_input
        self._constant: np.ndarray[Any, Any] | None = constant if base is None else base._constant
        if (
            base is not None
            and (viewed := base._constant) is not None
            and id(viewed) not in active.get().viewed
        ):
            active.get().viewed[id(viewed)] = viewed, fingerprint(viewed)
        self._sharers: list[weakref.ref[Traced]] = [] if base is None else base._sharers
        self._sharers.append(weakref.ref(self))

    def example(self) -> Any:
        return self.dtype.type() if self.is_scalar else np.zeros((1,) * self.ndim, self.dtype)

    def _text(self) -> str:
        return f"<traced {type_text(self._tensor.dtype, self._tensor.shape)}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes isinstance() answer as for a real array, so that the traced code takes the same branch."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def tensor(self) -> Tensor:
        if self._builder is not builder():
            raise Refusal(
                "uses an array that was kept from another native call", "keep no array between calls"
            )
        return self._tensor

    def overwrite(self, tensor: Tensor) -> None:
        if self._is_input:
            raise Refusal("changes its input, which is read-only", "make a new array: x = x + 1")
        if self._constant is not None or sum(each() is not None for each in self._sharers) > 1:
            raise Refusal(
                "changes an array that shares its memory with another", "make a new array: x = x + 1"
            )
        self._tensor = tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "strides", "flat", "real"):
            raise Refusal(f"assigns to an array's {name}", "make a new array, with reshape or astype")
        super().__setattr__(name, value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._tensor.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(number, self._tensor.shape))

    @property
    def ndim(self) -> int:
        return self._tensor.rank

    @property
    def size(self) -> Any:
        return number(product(self._tensor.shape))

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    @operation
    def item(self, *index: Any) -> Any:
        if index or self.ndim > 0 or self.tensor.op != "formula" or self.dtype == np.uint64:
            raise not_covered("ndarray.item")
        return number(
            scalars.cast(self.tensor.attr, {"f": "float64", "b": "bool"}.get(self.dtype.kind, INDEX))
        )

    @operation
    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order=order).copy()

    @operation
    def copy(self, order: str = "C") -> "Traced":
        return Traced(self.tensor, is_scalar=self.is_scalar)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: call(getattr(np, name), (self, *args), kwargs)
        if hasattr(np.ndarray, name) and not self.is_scalar and name not in _PROBED_BY_NUMPY:
            raise not_covered(f"ndarray.{name}")
        raise self._lacks(name)

    def __copy__(self, memo: Any = None) -> "Traced":
        return self.copy()

    __deepcopy__ = __copy__

    def __mul__(self, other: Any) -> Any:
        return self._times(other, self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._times(other, other, self)

    def __imul__(self, other: Any) -> Any:
        return self * other if self.is_scalar else super().__imul__(other)

    def _times(self, other: Any, left: Any, right: Any) -> Any:
        # A scalar times a list repeats the list.
        return int(self) if self.is_scalar and isinstance(other, list | tuple) else np.multiply(left, right)

    @operation
    def __pow__(self, exponent: Any) -> Any:
        return FUNCTIONS[operator.pow](operator.pow, self, exponent)

    @operation
    def __rpow__(self, base: Any) -> Any:
        return FUNCTIONS[operator.pow](operator.pow, base, self)

    @operation
    def __ipow__(self, exponent: Any) -> Any:
        return FUNCTIONS[operator.pow](operator.pow if self.is_scalar else operator.ipow, self, exponent)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        # A named size is refused only once an element is asked for, since np.iterable() just calls iter().
        if self.ndim == 0:
            raise TypeError("iteration over a 0-d array")
        return self._rows()

    def _rows(self) -> Iterator[Any]:
        for at in range(len(self)):
            yield self[at]

    def __getitem__(self, key: Any) -> Any:
        return subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise assignment()


def assignment() -> Refusal:
    return Refusal(
        "assigns to a part of an array", "build a new one with np.where, np.stack, np.concatenate or np.pad"
    )
