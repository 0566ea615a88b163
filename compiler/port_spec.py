"""A port's spec together with the lists around it, as in `list[Annotated[np.ndarray, df.Spec(...)]]`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dflowc.compiler import specs
from dflowc.compiler.specs import Parts, Spec

_spec_from = functools.lru_cache(maxsize=1024)(specs.from_parts)


@functools.lru_cache(maxsize=1024)
def _sizes_fixed_by(parts: Parts, dtype: np.dtype[Any], shape: tuple[int, ...]) -> dict[str, int] | None:
    """None if such an array does not meet the spec. It is cached, since a stream's arrays are mostly alike."""
    fixed: dict[str, int] = {}
    return fixed if specs.accepts_layout(_spec_from(*parts), (dtype, shape), fixed) else None


class Mismatch(NamedTuple):
    value: Any
    # Where that value lies in the lists, such as "[2]".
    path: str = ""
    # A named size that it contradicts, with the size that the name already had.
    size_name: str | None = None
    size: int = 0

    @property
    def received(self) -> str:
        return specs.describe_value(self.value) + (f" at {self.path}" if self.path else "")


def is_sequence(value: Any) -> bool:
    """Whether it can stand for a list. An array stands for the list of its rows."""
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes)
    layout = specs.layout_of(value)
    return layout is not None and len(layout[1]) > 0


class PortSpec(NamedTuple):
    parts: Parts
    # Whether None is allowed: for the value itself, and then for the items of each level of lists.
    allows_none: tuple[bool, ...]

    def __str__(self) -> str:
        return f"{'list[' * self.depth}{self.spec}{']' * self.depth}"

    @property
    def spec(self) -> Spec:
        return _spec_from(*self.parts)

    @property
    def depth(self) -> int:
        """How many lists are around the spec."""
        return len(self.allows_none) - 1

    def of_item(self) -> "PortSpec":
        return PortSpec(self.parts, self.allows_none[1:])

    def of_member(self) -> "PortSpec":
        """The spec of one member, if this is the spec of a batch."""
        if self.depth > 0:
            # An optional parameter gets None in the place of a member that lacks it.
            return PortSpec(self.parts, (any(self.allows_none[:2]), *self.allows_none[2:]))
        dtype, sizes = self.parts
        return PortSpec((dtype, sizes and sizes[1:]), self.allows_none)

    def find_mismatch(self, value: Any, named_sizes: dict[str, int]) -> Mismatch | None:
        """A name that an array fixes is added to `named_sizes`. One that an item of a list fixes is that item's alone."""
        if type(value) is np.ndarray and not named_sizes and len(self.allows_none) == 1:
            if (fixed := _sizes_fixed_by(self.parts, value.dtype, value.shape)) is not None:
                named_sizes.update(fixed)
                return None
        elif value is None and self.allows_none[0]:
            return None
        if self.depth == 0:
            return None if specs.accepts(self.spec, value, named_sizes) else self._blame(value, named_sizes)
        if not is_sequence(value):
            return Mismatch(value)
        item_spec = self.of_item()
        for index, item in enumerate(value):
            if found := item_spec.find_mismatch(item, dict(named_sizes)):
                return found._replace(path=f"[{index}]{found.path}")
        return None

    def _blame(self, value: Any, named_sizes: dict[str, int]) -> Mismatch:
        layout, sizes = specs.layout_of(value), self.parts[1] or ()
        if layout is not None and len(layout[1]) == len(sizes):
            for name, actual in zip(sizes, layout[1], strict=True):
                if isinstance(name, str) and named_sizes.get(name, actual) != actual:
                    return Mismatch(value, "", name, named_sizes[name])
        return Mismatch(value)
