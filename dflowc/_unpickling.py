"""Loads what `_graph.pickling` wrote. It stands apart so that an executor need not import the front end."""

import dataclasses
import functools
import io
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

# cloudpickle resolves a class that this process already has to that class, and would then overwrite its methods.
complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# Loaded classes, with their options, that are to be made UDFs again before any graph is recorded.
undecorated_classes: list[tuple[type, dict[str, Any]]] = []
# The classes that this process has only because it loaded a bundle.
_bundled_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _make_own_class(
    udf_classes: Collection[str], make: Callable[..., type], metaclass: type, name: str, *rest: Any
) -> type:
    """Gives each load of a bundle its own classes, with their own attributes and their own globals.

    cloudpickle's `make` gives the one class that this process has under a tracking id, or a new one for None. Types
    of values stay shared, so that the results of two runs compare equal; so do the program's own classes.
    """
    bases, keywords, _tracking_id, extra = rest
    cls = make(metaclass, name, *rest)
    if cls not in complete_classes:
        _bundled_classes.add(cls)
        return cls
    is_value_type = dataclasses.is_dataclass(cls) or issubclass(cls, tuple | BaseException)
    if name in udf_classes or (cls in _bundled_classes and not is_value_type):
        return make(metaclass, name, bases, keywords, None, extra)
    return cls


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, bundle: object, udf_classes: Collection[str] | None) -> None:
        super().__init__(io.BytesIO(data))
        self._bundle = bundle
        self._udf_classes = udf_classes
        self.updates: dict[type, Callable[[], None]] = {}

    def persistent_load(self, place: str) -> str:
        """A file that was copied into the bundle, or to this host."""
        return f"{self._bundle}/{place}"

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (
            self._udf_classes is not None
            and module.startswith("cloudpickle")
            and name == "_make_skeleton_class"
        ):
            return functools.partial(_make_own_class, self._udf_classes, found)
        if not (module.startswith("cloudpickle") and name == "_class_setstate"):
            return found
        # Not through `self`, whose memo holds the function.
        updates = self.updates

        def set_state_once(cls: type, state: Any) -> None:
            if cls in complete_classes:
                updates[cls] = lambda: found(cls, state)
            else:
                found(cls, state)
                complete_classes.add(cls)

        return set_state_once


def loads(
    data: bytes,
    to_update: Callable[[Any], Iterable[type]] = lambda value: (),
    bundle: object = None,
    udf_classes: Collection[str] | None = None,
) -> Any:
    """`to_update` names the classes in the value that are to be overwritten even so.

    `udf_classes` is given for a bundle, and names those of its classes that are UDFs.
    """
    unpickler = _Unpickler(data, bundle, udf_classes)
    value = unpickler.load()
    undecorated_classes.extend(unpickler.load())
    for cls in to_update(value):
        if cls in unpickler.updates:
            unpickler.updates[cls]()
    return value
