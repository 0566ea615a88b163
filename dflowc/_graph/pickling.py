"""Pickles UDFs so that they load without the user's source tree, and with no private name of ours in them."""

import contextlib
import dis
import functools
import io
import marshal
import operator
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import cloudpickle

from dflowc import _unpickling
from dflowc._attachments import Attachment
from dflowc._graph.configured import parts_of
from dflowc._graph.python import as_configured, is_marked_class, pyflow, unmarked
from dflowc._graph.recorder import active
from dflowc._origins import is_installed

if sys.version_info >= (3, 14):
    import annotationlib

Placer = Callable[[Attachment], PurePosixPath]

# cloudpickle's list of modules to pickle by value is the whole process's.
_registry_lock = threading.RLock()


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


def _late_imports(code: types.CodeType) -> Iterator[tuple[types.CodeType, str]]:
    """The packages that are imported only when the function runs. "" stands for its own."""
    instructions = dis.get_instructions(code) if not is_installed(code.co_filename) else ()
    whole = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    # An import's level, the number of its dots, is loaded two instructions before it.
    for level, instruction in zip(whole, whole[2:], strict=False):
        if instruction.opname == "IMPORT_NAME":
            yield code, "" if level.argval else instruction.argval.partition(".")[0]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _late_imports(inner)


def _refuse_late_imports(function: types.FunctionType) -> None:
    """Those of the project would be missing from the bundle."""
    for code, name in _late_imports(function.__code__):
        folder = Path(code.co_filename).parent
        if not name or (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file():
            where = f"{code.co_name} imports {name or 'its own package'} in its body"
            raise pickle.PicklingError(
                f"{where}; import it at the top of the file, so that it goes into the bundle"
            )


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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, project: dict[str, types.ModuleType], for_bundle: bool) -> None:
        super().__init__(file, protocol=5)
        self.decorated_classes: list[tuple[type, dict[str, Any]]] = []
        self.late_imports: set[str] = set()
        self._project = project
        self._for_bundle = for_bundle

    def _reduce_wrapper(self, value: Any) -> Any:
        """Some wrappers of functions are pickled by name, which needs the module that they are in."""
        if isinstance(value, types.FunctionType) or not hasattr(value, "__wrapped__"):
            return NotImplemented
        if getattr(value, "__module__", None) not in (*self._project, "__main__"):
            return NotImplemented
        if hasattr(value, "cache_parameters"):
            return operator.call, (_Call(functools.lru_cache, **value.cache_parameters()), value.__wrapped__)
        if self._for_bundle and isinstance(value.__reduce_ex__(5), str):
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

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and self._project.get(value.__name__) is value:
            # Filled after it is made, since modules refer to each other.
            left_out = ("__builtins__", "__loader__", "__spec__")
            contents = {name: item for name, item in vars(value).items() if name not in left_out}
            return types.ModuleType, (value.__name__,), contents
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        reduced = self._reduce_with_cloudpickle(value)
        if reduced is NotImplemented:
            return self._reduce_wrapper(value) if callable(value) and not isinstance(value, type) else reduced
        if isinstance(value, types.FunctionType) and self._for_bundle:
            _refuse_late_imports(value)
        elif isinstance(value, types.FunctionType):
            own = (value.__globals__.get("__package__") or "").partition(".")[0]
            self.late_imports.update(name or own for _, name in _late_imports(value.__code__))
        if isinstance(value, type):
            _unpickling.complete_classes.add(value)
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


class _PlacingPickler(_Pickler):
    place: Placer | None

    def persistent_id(self, value: Any) -> str | None:
        return str(self.place(value)) if self.place and type(value) is Attachment else None


def dumps(value: Any, by_name: set[str] | None = None, place: Placer | None = None) -> bytes:
    """Two pickles with one memo: the value, and the classes in it that are to be decorated again.

    `by_name` is None for a bundle. An executor can import the project's packages, and where a function's body does
    so, a copy by value would be a second, different module. Such packages are added to it, and go by name.
    `place` gives the path that the pickle has for an attachment, from the folder that is given to `loads`.
    """
    file = io.BytesIO()
    project = {
        name: module
        for name, module in _project_modules().items()
        if name.partition(".")[0] not in (by_name or ())
    }
    with _by_value(project):
        pickler = (_Pickler if place is None else _PlacingPickler)(file, project, by_name is None)
        pickler.place = place
        pickler.dump(value)
        pickler.dump(list(pickler.decorated_classes))
    if by_name is None:
        return file.getvalue()
    by_name |= pickler.late_imports
    return dumps(value, by_name, place) if pickler.late_imports & project.keys() else file.getvalue()


def decorate_loaded_classes() -> None:
    while _unpickling.undecorated_classes:
        cls, options = _unpickling.undecorated_classes.pop()
        if not is_marked_class(cls):
            pyflow(**options)(cls)


def loads(data: bytes, bundle: Path | None = None, udf_classes: Collection[str] | None = None) -> Any:
    # A graph's function may load a bundle, whose objects are not nodes.
    token = active.set(None)
    try:
        value = _unpickling.loads(data, bundle=bundle, udf_classes=udf_classes)
        decorate_loaded_classes()
    finally:
        active.reset(token)
    return value
