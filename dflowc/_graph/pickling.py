"""Pickles UDFs so that they load without the user's source tree, and with no private name of ours in them."""

import contextlib
import dis
import functools
import io
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from dflowc._graph.configured import parts_of
from dflowc._graph.origins import is_installed
from dflowc._graph.python import as_configured, is_marked_class, pyflow, unmarked
from dflowc._graph.recorder import active

# cloudpickle's list of modules to pickle by value is the whole process's.
_registry_lock = threading.RLock()
# cloudpickle resolves a class that this process already has to that class, and would then overwrite its methods.
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _project_modules() -> dict[str, types.ModuleType]:
    """Modules whose source is neither Python's own nor installed."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType)
        and isinstance(file := vars(module).get("__file__"), str)
        and file.endswith(".py")
        and not is_installed(file)
        and name.partition(".")[0] != "dflowc"
        and name == module.__name__
    }


@contextlib.contextmanager
def _by_value(modules: dict[str, types.ModuleType]) -> Iterator[None]:
    with _registry_lock:
        added = set(modules) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(modules[name])
        try:
            yield
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(modules[name])


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, **kwargs: Any) -> None:
        self._call = functools.partial(function, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call, ()


def _refuse_late_imports(code: types.CodeType) -> None:
    """A module that is imported only when the function runs is not in the pickle."""
    folder = Path(code.co_filename).parent
    for instruction in dis.get_instructions(code) if not is_installed(code.co_filename) else ():
        if instruction.opname == "IMPORT_NAME":
            name = instruction.argval.partition(".")[0]
            if not name or (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file():
                where = f"{code.co_name} imports {name or 'its own package'} in its body"
                raise pickle.PicklingError(
                    f"{where}; import it at the top of the file, so that it goes into the bundle"
                )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _refuse_late_imports(inner)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, project: dict[str, types.ModuleType]) -> None:
        super().__init__(file, protocol=5)
        self.decorated_classes: list[tuple[type, dict[str, Any]]] = []
        self._project = project

    def _reduce_wrapper(self, value: Any) -> Any:
        """Some wrappers of functions are pickled by name, which needs the module that they are in."""
        if isinstance(value, types.FunctionType) or not hasattr(value, "__wrapped__"):
            return NotImplemented
        if getattr(value, "__module__", None) not in (*self._project, "__main__"):
            return NotImplemented
        if hasattr(value, "cache_parameters"):
            return operator.call, (_Call(functools.lru_cache, **value.cache_parameters()), value.__wrapped__)
        if isinstance(value.__reduce_ex__(5), str):
            raise pickle.PicklingError(
                f"{value!r} can be pickled only by name, and its module is not installed"
            )
        return NotImplemented

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and self._project.get(value.__name__) is value:
            # Filled after it is made, since modules refer to each other.
            left_out = ("__builtins__", "__loader__", "__spec__")
            contents = {name: item for name, item in vars(value).items() if name not in left_out}
            return types.ModuleType, (value.__name__,), contents
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return self._reduce_wrapper(value) if callable(value) and not isinstance(value, type) else reduced
        if isinstance(value, types.FunctionType):
            _refuse_late_imports(value.__code__)
        if isinstance(value, type):
            _complete_classes.add(value)
        if isinstance(value, type) and not is_marked_class(value):
            return reduced
        if (configured := as_configured(value)) is None:
            return reduced
        code, options = parts_of(configured)
        if not isinstance(value, type):
            return functools.partial(pyflow, **options), (code.target,)
        self.decorated_classes.append((value, dict(options)))
        make, arguments, (attributes, slots), *rest = reduced
        return make, arguments, (unmarked(value, attributes), slots), *rest


def dumps(value: Any) -> bytes:
    """Two pickles with one memo: the value, and the classes in it that are to be decorated again."""
    file = io.BytesIO()
    project = _project_modules()
    with _by_value(project):
        pickler = _Pickler(file, project)
        pickler.dump(value)
        pickler.dump(list(pickler.decorated_classes))
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name == "_class_setstate"):
            return found

        def set_state_once(cls: type, state: Any) -> None:
            if cls not in _complete_classes:
                found(cls, state)
                _complete_classes.add(cls)

        return set_state_once


def loads(data: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    # A graph's function may load a bundle, whose objects are not nodes.
    token = active.set(None)
    try:
        value = unpickler.load()
        for cls, options in unpickler.load():
            if not is_marked_class(cls):
                pyflow(**options)(cls)
    finally:
        active.reset(token)
    return value
