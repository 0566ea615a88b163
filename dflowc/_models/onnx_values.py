"""From Python's values to those that ONNX Runtime reads correctly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dflowc.compiler import specs
from dflowc.compiler.errors import DflowError
from dflowc.compiler.port_spec import PortSpec
from dflowc.compiler.specs import Spec

Kind = Literal["tensor", "strings", "sequence", "string_sequence", "other"]


class Input(NamedTuple):
    name: str
    kind: Kind
    # Of the tensor, or of each tensor in the sequence.
    spec: Spec | None
    is_optional: bool

    def check(self, value: Any) -> None:
        if self.spec is None or (self.kind == "tensor" and specs.accepts(self.spec, value, {})):
            return
        allows_none = (self.is_optional, False) if self.kind == "sequence" else (self.is_optional,)
        wanted = PortSpec((specs.dtype_name(self.spec), specs.sizes(self.spec)), allows_none)
        if found := wanted.find_mismatch(value, {}):
            raise DflowError(
                "misconfig.type", f"the model takes {wanted} for {self.name}, not {found.received}"
            )


def bind(inputs: Sequence[Input], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """One value for each input, in the model's order, with None for an optional one that is left out. Raises TypeError."""
    if len(args) == len(inputs) and not kwargs:
        return list(args)
    names = [each.name for each in inputs]
    given = dict(zip(names, args, strict=False), **kwargs)
    if (
        len(given) != len(args) + len(kwargs)
        or given.keys() - names
        or not all(each.name in given or each.is_optional for each in inputs)
    ):
        raise TypeError(
            f"it takes ({', '.join(names)}), and is given ({', '.join([*['_'] * len(args), *kwargs])})"
        )
    return [given.get(name) for name in names]


def _as_array(value: Any) -> Any:
    """A scalar, or a torch tensor on the CPU, in the same dtype."""
    return np.asarray(value) if hasattr(value, "__array__") else value


def _as_text(item: Any) -> Any:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = item.item()
    if isinstance(item, list | tuple | np.ndarray):
        raise ValueError("the rows of a tensor of strings differ in length")
    try:
        return item.decode() if isinstance(item, bytes | bytearray) else item
    except UnicodeDecodeError:
        raise ValueError(f"ONNX's strings are UTF-8, and {item!r:.60} is not") from None


def _as_strings(value: Any) -> Any:
    """An object array of `str`, the only form that ONNX Runtime reads whole.

    It reads NumPy's fixed-width strings up to a NUL, even into the next item, and takes `bytes` by their repr.
    """
    if value is None or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return value
    items = np.array(value, object)
    return np.fromiter(map(_as_text, items.flat), object, items.size).reshape(items.shape)


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: None if items is None else [convert(item) for item in items]


CONVERTERS: dict[Kind, Callable[[Any], Any]] = {
    "tensor": _as_array,
    "strings": _as_strings,
    "sequence": _each(_as_array),
    "string_sequence": _each(_as_strings),
    "other": _as_array,
}
