"""Loads what `_pickling.pickling` wrote. It stands apart so that an executor need not import the front end.

The data is several pickles in a row: a header with the project's modules, the value, lists of patches up to an empty
one, the classes that are UDFs, and the random generators. A patch gives something that an import made the value
that it had when it was pickled. Dumps and bundles of format 1 have only the value and the classes.
"""

import contextvars
import dataclasses
import functools
import io
import os
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from dflowc._base import importing, migration

HEADER_MARK = "modules"

# From an object to one of its parts: an attribute, a dict's or a list's item, a closure's cell, or an overload of a
# `singledispatch` function. The last step of a patch may also be all of a dict's keys, or all of a list's items.
Step = tuple[Literal["attribute", "item", "cell", "overload", "keys", "items"], Any]
# A module's name, and the steps from it to an object.
Place = tuple[str, tuple[Step, ...]]
# What a load does with its modules and patches. The process that has the originals ignores them.
Patching = Literal["ignore", "once", "overwrite"]

# cloudpickle resolves a class that this process already has to that class, and would then overwrite its methods.
complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# Loaded classes, with their options, that are to be made UDFs again before any graph is recorded.
undecorated_classes: list[tuple[type, dict[str, Any]]] = []
# The classes that this process has put into bundles, by token. Loading such a bundle here gives the very classes.
saved_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
# The classes that this process has only because it loaded a bundle.
_bundled_classes: weakref.WeakSet[type] = weakref.WeakSet()

_MISSING = object()
_patched: set[Place] = set()
# By namespace: the objects in a bundle's patches, which all loads of that bundle share.
_bundle_objects: dict[str, Mapping[int, Any]] = {}
_bundle_lock = threading.RLock()
os.register_at_fork(after_in_child=_bundle_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Loaded(NamedTuple):
    value: Any
    generators: list[Any]


def type_name(value: Any) -> str:
    return type(value).__qualname__


def _part(owner: Any, step: Step) -> Any:
    kind, key = step
    try:
        if kind == "attribute":
            own = getattr(owner, "__dict__", {})
            return own[key] if key in own else getattr(owner, key)
        if kind == "overload":
            return owner.registry[key]
        if isinstance(owner, dict) and key not in owner:
            # A defaultdict would make the item.
            return _MISSING
        return owner[key] if kind == "item" else owner.__closure__[key].cell_contents
    except (AttributeError, LookupError, TypeError, ValueError):
        return _MISSING


def _set_part(owner: Any, step: Step, value: Any) -> None:
    kind, key = step
    if kind == "item":
        owner[key] = value
    elif kind == "cell":
        owner.__closure__[key].cell_contents = value
    elif kind == "overload":
        owner.register(key, value)
    elif kind == "keys":
        # A node that is already running may be reading the dict, so it changes only if it must.
        if list(owner) != list(kept := {each: owner[each] for each in value if each in owner}):
            owner.clear()
            for each, item in kept.items():
                owner[each] = item
    elif kind == "items":
        owner[:] = [each for each in value if each is not _MISSING]
    elif isinstance(owner, type):
        type.__setattr__(owner, key, value)
    else:
        # A frozen dataclass would refuse setattr.
        object.__setattr__(owner, key, value)


class _Rebuilder:
    """Its methods are the operations of `rebuild`. Bundles store their names and arguments."""

    def __init__(self, namespace: str, own_classes: Mapping[str, type]) -> None:
        self.namespace = namespace
        self._own_classes = own_classes

    def module(self, name: str) -> types.ModuleType:
        return importing.import_from(self.namespace, name)

    def globals(self, name: str) -> dict[str, Any]:
        return vars(self.module(name))

    def importlib(self, namespace: str) -> types.ModuleType:
        return importing.import_from(self.namespace + namespace, "importlib")

    def find(self, place: Place) -> Any:
        return functools.reduce(_part, place[1], self.module(place[0]))

    def imported(self, place: Place, expected: str) -> Any:
        """Finds an unpicklable object where the import made it, and checks that it is of the expected type."""
        found, name = self.find(place), ".".join([place[0], *(str(key) for _, key in place[1])])
        if cause := importing.why_incomplete(found):
            raise pickle.UnpicklingError(
                f"{name} cannot be pickled, and its set-up needs a file that is not here ({cause});"
                " keep the file's content in a global, and make the object from that in a constructor"
            )
        if type_name(found) != expected:
            made = "does not set it" if found is _MISSING else f"makes it a {type_name(found)}"
            raise pickle.UnpicklingError(
                f"{name} is a {expected}, which cannot be pickled, and importing {place[0]} {made};"
                " make it as the module is imported, or in a constructor"
            )
        return found

    def imported_part(self, place: Place, expected: str) -> Any:
        """Like `imported`, but the import may leave it out or unset, as it does a connection made at first use."""
        found = self.find(place)
        return found if found is None or type(found) is object else self.imported(place, expected)

    def named_class(self, place: Place, token: str | None) -> Any:
        if token is not None and token in self._own_classes:
            return self._own_classes[token]
        if not isinstance(found := self.find(place), type):
            raise pickle.UnpicklingError(f"importing {place[0]} does not define the class {place[1][-1][1]}")
        return found

    def cell(self) -> types.CellType:
        return types.CellType()

    def function(
        self,
        code: types.CodeType,
        names: dict[str, Any],
        namespace: str,
        cells: tuple[types.CellType, ...] = (),
    ) -> types.FunctionType:
        names.setdefault("__builtins__", importing.builtins_for(self.namespace + namespace))
        return types.FunctionType(code, names, closure=cells or tuple(self.cell() for _ in code.co_freevars))

    def fill(self, function: types.FunctionType, state: tuple[Any, ...]) -> None:
        attributes, cells, names, _imported_submodules = state
        for name, value in attributes.items():
            setattr(function, name, value)
        function.__module__ = function.__module__ and importing.full_name(self.namespace, function.__module__)
        for at, value in cells.items():
            _set_part(function, ("cell", at), value)
        function.__globals__.update(names)

    def patch(self, patches: list[tuple[Place, Any]], patching: Patching) -> None:
        """Applies patches. Their owners are all found first, since one patch may replace an object on the way to another."""
        owners = [self.find((module, steps[:-1])) for (module, steps), _ in patches]
        for owner, ((module, steps), value) in zip(owners, patches, strict=True):
            place = (self.namespace + module, steps)
            is_absent = owner is _MISSING or owner is None or value is _MISSING
            if is_absent or (patching == "once" and place in _patched):
                continue
            _patched.add(place)
            _set_part(owner, steps[-1], value)


_rebuilder: contextvars.ContextVar[_Rebuilder] = contextvars.ContextVar("rebuilder")


def rebuild(operation: str, *arguments: Any) -> Any:
    """What a pickle calls for all that has to do with the project's modules."""
    return getattr(_rebuilder.get(), operation)(*arguments)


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
    def __init__(self, file: io.BytesIO, bundle: object, udf_classes: Collection[str] | None) -> None:
        super().__init__(file)
        self._bundle = bundle
        self._udf_classes = udf_classes
        self.namespace = ""
        self.shared: Mapping[int, Any] = {}
        self.updates: dict[type, Callable[[], None]] = {}

    def persistent_load(self, key: str | int | tuple[()]) -> Any:
        """A str names a file copied into the bundle or to this host, an int an object in its patches, and () `rebuild`."""
        if isinstance(key, tuple):
            return rebuild
        return self.shared[key] if isinstance(key, int) else f"{self._bundle}/{key}"

    def find_class(self, module: str, name: str) -> Any:
        module, name = migration.current_name(module, name)
        found = super().find_class(importing.full_name(self.namespace, module), name)
        helper = name if module.startswith("cloudpickle") else None
        if helper == "subimport":
            return lambda stored: found(migration.current_name(stored)[0])
        if helper == "_make_skeleton_class" and self._udf_classes is not None:
            return functools.partial(_make_own_class, self._udf_classes, found)
        if helper != "_class_setstate":
            return found
        # The closure must not refer to `self`, whose memo holds the closure: that would be a reference cycle.
        updates = self.updates

        def set_state_once(cls: type, state: Any) -> None:
            if cls in complete_classes:
                updates[cls] = lambda: found(cls, state)
            else:
                found(cls, state)
                complete_classes.add(cls)

        return set_state_once

    def load_with_patches(self, rebuilder: _Rebuilder, patching: Patching) -> Loaded:
        self.namespace = rebuilder.namespace
        token = _rebuilder.set(rebuilder)
        try:
            value = self.load()
            if patching == "ignore":
                return Loaded(value, [])
            patches = [patch for batch in iter(self.load, []) for patch in batch]
            undecorated_classes.extend(self.load())
            rebuilder.patch(patches, patching)
            return Loaded(value, self.load())
        finally:
            _rebuilder.reset(token)


def _objects_of_bundle(rebuilder: _Rebuilder, unpickler: _Unpickler) -> Mapping[int, Any]:
    """A bundle's modules are imported and patched once in a process, however often it is loaded."""
    with _bundle_lock:
        if rebuilder.namespace not in _bundle_objects:
            unpickler.load_with_patches(rebuilder, "overwrite")
            _bundle_objects[rebuilder.namespace] = unpickler.memo.copy()
        return _bundle_objects[rebuilder.namespace]


def _own_classes(tokens: Iterable[str], udf_classes: Collection[str]) -> dict[str, type]:
    """This process's classes that stand in for a bundle's. A UDF is always the bundle's, with the saved globals."""
    classes = {token: cls for token in tokens if (cls := saved_classes.get(token)) is not None}
    udfs = {base for cls in classes.values() if cls.__name__ in udf_classes for base in cls.__mro__}
    return {token: cls for token, cls in classes.items() if cls not in udfs}


def load(
    data: bytes,
    patching: Patching = "once",
    to_update: Callable[[Any], Iterable[type]] = lambda value: (),
    bundle: object = None,
    udf_classes: Collection[str] | None = None,
) -> Loaded:
    """Loads a pickle, after making its project modules importable.

    Args:
        to_update: Gives the classes in the value that are overwritten even if this process has them already.
        bundle: The folder that holds the pickle's attachments.
        udf_classes: Given for a bundle. The names of its classes that are UDFs.
    """
    file = io.BytesIO(data)
    unpickler = _Unpickler(file, bundle, udf_classes)
    first = unpickler.load()
    if not (type(first) is tuple and first[:1] == (HEADER_MARK,)):
        undecorated_classes.extend(unpickler.load())
        return Loaded(first, [])
    _, modules, digest, tokens, bundle_patches = first
    namespace = f"{importing.NAMESPACE_PREFIX}{digest}." if digest else ""
    if modules and patching != "ignore":
        sources = {namespace + name: importing.Source(*fields) for name, fields in modules.items()}
        if namespace:
            sources[namespace[:-1]] = importing.Source(folders=())
        importing.install(sources, loads, patching == "overwrite")
    rebuilder = _Rebuilder(namespace, _own_classes(tokens, udf_classes or ()))
    unpickler = _Unpickler(file, bundle, udf_classes)
    if bundle_patches:
        unpickler.shared = _objects_of_bundle(
            rebuilder, _Unpickler(io.BytesIO(bundle_patches), bundle, udf_classes)
        )
    loaded = unpickler.load_with_patches(rebuilder, patching)
    for cls in to_update(loaded.value):
        if cls in unpickler.updates:
            unpickler.updates[cls]()
    return loaded


def loads(data: bytes) -> Any:
    return load(data).value
