"""What a port accepts: a dtype and a shape."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dflowc.compiler.errors import DflowError

MAX_RANK = 32
_MAX_SIZE = 2**63 - 1

# The dtypes that C++ knows.
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

# Scalar types that stand for many dtypes: of any width, length or unit.
_FAMILIES: dict[str, type] = {
    family.__name__: family
    for family in (
        *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger, np.inexact, np.floating),
        *(np.complexfloating, np.flexible, np.character, np.str_, np.bytes_, np.void),
        *(np.datetime64, np.timedelta64),
    )
}

Size = int | str
# The arguments of `from_parts`.
Parts = tuple[str | None, tuple[Size, ...] | None]


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The dtype and shape that a port accepts, as in `Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]`.

    Args:
        dtype: A NumPy or torch dtype, a family such as `np.floating`, or None for any.
        shape: Sizes and names with spaces between them, or None for any. A name is one size throughout a call.
    """

    _dtype_name: str | None
    _sizes: tuple[Size, ...] | None

    def __init__(self, dtype: Any = None, shape: str | None = None) -> None:
        self.__dict__.update(
            dtype=dtype, shape=shape, _dtype_name=_name_dtype(dtype), _sizes=parse_shape(shape)
        )

    def __str__(self) -> str:
        return _format(self._dtype_name or "any", self._sizes)

    def __repr__(self) -> str:
        return f"df.Spec({self._dtype_name!r}, {self.__dict__['shape']!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.__dict__["dtype"], self.__dict__["shape"])


Spec.__module__ = "dflowc"


def dtype_name(spec: Spec) -> str | None:
    return spec._dtype_name


def sizes(spec: Spec) -> tuple[Size, ...] | None:
    return spec._sizes


def from_parts(dtype: str | None, shape: tuple[Size, ...] | None) -> Spec:
    """The spec with this `dtype_name` and these `sizes`."""
    spec = Spec(None, None if shape is None else " ".join(map(str, shape)))
    spec.__dict__.update(dtype=dtype, _dtype_name=dtype)
    return spec


def with_sizes(spec: Spec, named_sizes: Mapping[str, int]) -> Spec:
    """With these in place of their names."""
    if not any(size in named_sizes for size in spec._sizes or ()):
        return spec
    fixed = (named_sizes.get(size, size) if isinstance(size, str) else size for size in spec._sizes or ())
    return from_parts(spec._dtype_name, tuple(fixed))


def _name_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    if isinstance(dtype, type) and dtype in _FAMILIES.values():
        return dtype.__name__
    if str(dtype) == "bfloat16" or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        concrete = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise DflowError(
            "misconfig.option", f"{dtype!r} is not a dtype", hint='write df.Spec(np.float32, "h w 3")'
        ) from None
    is_open = concrete.itemsize == 0 or str(concrete) in _FAMILIES
    return concrete.type.__name__ if is_open else str(concrete)


def parse_shape(shape: str | None) -> tuple[Size, ...] | None:
    if shape is None:
        return None
    hint = 'a shape is a string of sizes and names with spaces between them, such as "h w 3"'
    if not isinstance(shape, str):
        raise DflowError("misconfig.option", f"the shape {shape!r} is not a string", hint=hint)
    words = shape.split()
    if len(words) > MAX_RANK:
        raise DflowError(
            "misconfig.option", f"a shape has {len(words)} axes; the limit is {MAX_RANK}", hint=hint
        )
    for word in words:
        is_size = word.isascii() and word.isdigit() and len(word) < 20 and int(word) <= _MAX_SIZE
        if not (is_size or word.isidentifier()):
            raise DflowError(
                "misconfig.option", f"{word!r} in the shape {shape!r} is no size or name", hint=hint
            )
    return tuple(word if word.isidentifier() else int(word) for word in words)


@functools.lru_cache(maxsize=256)
def dtype_matches(name: str, dtype: np.dtype[Any] | str) -> bool:
    """Whether a spec's dtype takes this one. A string is a dtype that NumPy lacks."""
    if name in _FAMILIES and isinstance(dtype, np.dtype):
        return issubclass(dtype.type, _FAMILIES[name])
    return name == str(dtype)


def dtypes_overlap(first: str, second: str) -> bool:
    """Whether some dtype could meet both."""
    if first in _FAMILIES and second in _FAMILIES:
        return issubclass(_FAMILIES[first], _FAMILIES[second]) or issubclass(
            _FAMILIES[second], _FAMILIES[first]
        )
    family, concrete = (first, second) if first in _FAMILIES else (second, first)
    if family not in _FAMILIES:
        return first == second
    if concrete == "bfloat16":
        return False
    is_structured = concrete.startswith(("[", "{", "("))
    return dtype_matches(family, np.dtype("V1" if is_structured else concrete))


def is_numpys_own(dtype_name: str) -> bool:
    """Not one that a package has added, as importing onnx does with bfloat16 and float8."""
    return dtype_name in np.sctypeDict and np.dtype(dtype_name).isbuiltin == 1


def layout_of(value: Any) -> tuple[np.dtype[Any] | str, tuple[int, ...]] | None:
    """The dtype and shape of an array, a NumPy scalar or a torch tensor."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.dtype, value.shape
    if any(base.__name__ == "TensorBase" and base.__module__ == "torch._C" for base in type(value).__mro__):
        name = str(value.dtype).removeprefix("torch.")
        return (np.dtype(name) if is_numpys_own(name) else name), tuple(value.shape)
    return None


def accepts(spec: Spec, value: Any, named_sizes: dict[str, int]) -> bool:
    """Whether the value meets the spec. Names that it fixes are added to `named_sizes`."""
    layout = layout_of(value)
    return layout is not None and accepts_layout(spec, layout, named_sizes)


def accepts_layout(
    spec: Spec, layout: tuple[np.dtype[Any] | str, tuple[int, ...]], named_sizes: dict[str, int]
) -> bool:
    if not (spec._dtype_name is None or dtype_matches(spec._dtype_name, layout[0])):
        return False
    if spec._sizes is None:
        return True
    return len(spec._sizes) == len(layout[1]) and all(
        actual == (named_sizes.setdefault(size, actual) if isinstance(size, str) else size)
        for size, actual in zip(spec._sizes, layout[1], strict=True)
    )


def describe_value(value: Any) -> str:
    layout = layout_of(value)
    if layout is not None:
        return _format(str(layout[0]), layout[1])
    return "None" if value is None else type(value).__name__


def compare(expected: tuple[str, str], received: tuple[str, str]) -> str:
    """Two lines of a message, each a type and where it stands."""
    width = max(len(expected[0]), len(received[0])) + 3
    return f"expected  {expected[0]:{width}}{expected[1]}\nreceived  {received[0]:{width}}{received[1]}"


def _format(dtype: str, shape: tuple[Size, ...] | None) -> str:
    return f"{dtype}[{'...' if shape is None else ' '.join(map(str, shape))}]"
