"""Pickles the project's code by value, so that it loads with no source tree and no private name of ours."""

import contextlib
import functools
import marshal
import operator
import pickle
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from dflowc._base import unpickling
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.python import as_configured, is_marked_class, pyflow, unmarked

if sys.version_info >= (3, 14):
    import annotationlib

# cloudpickle's list of modules to pickle by value is the whole process's.
_registry_lock = threading.RLock()


@contextlib.contextmanager
def by_value(modules: Mapping[str, types.ModuleType]) -> Iterator[None]:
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


if sys.version_info >= (3, 14):

    def _with_text_annotations(function: types.FunctionType) -> types.FunctionType:
        copy = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
            function.__kwdefaults__,
        )
        for name in ("__module__", "__qualname__", "__doc__", "__dict__"):
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
        return copy


def _with_slots(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle sets `__slots__` only after it has made the class, too late for it to have any effect.

    The copy's instances would have a `__dict__`, and the original class could not unpickle them.
    """
    make, arguments, *rest = reduced
    # typing.NamedTuple refuses __slots__.
    has_slots = "__slots__" in vars(cls) and not issubclass(cls, tuple)
    if not has_slots or make is not cloudpickle.cloudpickle._make_skeleton_class:
        return reduced
    metaclass, name, bases, namespace, *others = arguments
    namespace = {**namespace, "__slots__": vars(cls)["__slots__"]}
    return make, (metaclass, name, bases, namespace, *others), *rest


class CopyingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the code of `modules` by value. Use it only inside `by_value(modules)`."""

    def __init__(self, file: Any, modules: Mapping[str, types.ModuleType], **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.decorated_classes: list[tuple[type, dict[str, Any]]] = []
        self._modules = modules

    def _reduce_wrapper(self, value: Any) -> Any:
        """Some wrappers of functions are pickled by name, which needs the module that they are in."""
        if isinstance(value, types.FunctionType) or not hasattr(value, "__wrapped__"):
            return NotImplemented
        if getattr(value, "__module__", None) not in (*self._modules, "__main__"):
            return NotImplemented
        if hasattr(value, "cache_parameters"):
            return operator.call, (_Call(functools.lru_cache, **value.cache_parameters()), value.__wrapped__)
        if isinstance(value.__reduce_ex__(5), str):
            raise pickle.PicklingError(
                f"{value!r} can be pickled only by name, and its module is not installed"
            )
        return NotImplemented

    def _reduce_with_cloudpickle(self, value: Any) -> Any:
        """From 3.14, an annotation may name what exists only for type checking. Such a one goes as text."""
        if sys.version_info >= (3, 14):
            if isinstance(value, annotationlib.ForwardRef):
                # Its own state has all the globals of its module.
                return annotationlib.ForwardRef, (value.__forward_arg__,)
            if isinstance(value, types.FunctionType):
                try:
                    return super().reducer_override(value)
                except NameError:
                    value = _with_text_annotations(value)
        return super().reducer_override(value)

    def note_decorated(self, cls: type) -> None:
        if is_marked_class(cls) and (configured := as_configured(cls)):
            self.decorated_classes.append((cls, dict(parts_of(configured)[1])))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and self._modules.get(value.__name__) is value:
            # Filled after it is made, since modules refer to each other.
            left_out = ("__builtins__", "__loader__", "__spec__")
            contents = {name: item for name, item in vars(value).items() if name not in left_out}
            return types.ModuleType, (value.__name__,), contents
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is types.MethodType and value.__func__ is Configured.options:
            # A UDF without options loads as the decorated function or class, which is no `self` for this method.
            return getattr, (value.__self__, "options")
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, types.FunctionType) and (configured := as_configured(value)):
            code, options = parts_of(configured)
            if (
                value.__module__ in self._modules
                or self._reduce_with_cloudpickle(value) is not NotImplemented
            ):
                return functools.partial(pyflow, **options), (code.target,)
        reduced = self._reduce_with_cloudpickle(value)
        if reduced is NotImplemented:
            return self._reduce_wrapper(value) if callable(value) and not isinstance(value, type) else reduced
        if not isinstance(value, type):
            return reduced
        unpickling.complete_classes.add(value)
        reduced = _with_slots(value, reduced)
        if not is_marked_class(value):
            return reduced
        self.note_decorated(value)
        make, arguments, (attributes, slots), *rest = reduced
        return make, arguments, (unmarked(value, attributes), slots), *rest
