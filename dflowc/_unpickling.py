"""Loads what `_graph.pickling` wrote. It stands apart so that an executor need not import the front end."""

import io
import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any

# cloudpickle resolves a class that this process already has to that class, and would then overwrite its methods.
complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# Loaded classes, with their options, that are to be made UDFs again before any graph is recorded.
undecorated_classes: list[tuple[type, dict[str, Any]]] = []


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, bundle: object) -> None:
        super().__init__(io.BytesIO(data))
        self._bundle = bundle
        self.updates: dict[type, Callable[[], None]] = {}

    def persistent_load(self, place: str) -> str:
        """A file that was copied into the bundle, or to this host."""
        return f"{self._bundle}/{place}"

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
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
    data: bytes, to_update: Callable[[Any], Iterable[type]] = lambda value: (), bundle: object = None
) -> Any:
    """`to_update` names the classes in the value that are to be overwritten even so."""
    unpickler = _Unpickler(data, bundle)
    value = unpickler.load()
    undecorated_classes.extend(unpickler.load())
    for cls in to_update(value):
        if cls in unpickler.updates:
            unpickler.updates[cls]()
    return value
