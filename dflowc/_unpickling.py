"""Loads what `_graph.pickling` wrote. It stands apart so that an executor need not import the front end."""

import io
import pickle
import weakref
from typing import Any

# cloudpickle resolves a class that this process already has to that class, and would then overwrite its methods.
complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# Loaded classes, with their options, that are to be made UDFs again before any graph is recorded.
undecorated_classes: list[tuple[type, dict[str, Any]]] = []


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name == "_class_setstate"):
            return found

        def set_state_once(cls: type, state: Any) -> None:
            if cls not in complete_classes:
                found(cls, state)
                complete_classes.add(cls)

        return set_state_once


def loads(data: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    value = unpickler.load()
    undecorated_classes.extend(unpickler.load())
    return value
