"""Configures a library once it has been imported, so that an executor imports none that its UDFs do not use."""

import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

_Action = Callable[[Any], None]


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[_Action]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Python calls this with its import lock held."""
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                execute(module)
                for action in self.actions.pop(module.__name__, ()):
                    action(module)

            loader.exec_module = exec_module
        return spec


_watcher = _Watcher()


def loaded(name: str) -> Any:
    """The module, or None if its import has not ended."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def when_imported(name: str, action: _Action) -> None:
    """Calls `action` with the module: now, or before the first import of it returns."""
    if name in sys.modules:
        action(importlib.import_module(name))
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.actions.setdefault(name, []).append(action)
