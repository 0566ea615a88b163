"""Works out which parts of the project's modules some code uses, and so which need this process's values.

Another process imports those modules, and then applies patches. What can be pickled is replaced. What cannot, such
as a lock or an object that holds one, stays as the import made it, and its picklable parts are replaced.
"""

import enum
import functools
import gc
import io
import types
from collections.abc import Callable, Iterator
from typing import Any

from dflowc._base import importing, unpickling
from dflowc._base.bytecode import uses_of
from dflowc._base.introspection import closure_of
from dflowc._base.unpickling import Place, Step
from dflowc._pickling.project import DYNAMIC_IMPORTS, Project, absolute_name, strings_of
from dflowc._udf.python import is_marked_class, unmarked

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)
# Code that uses one of these may reach a global that it does not name.
_REFLECTION = frozenset(("getattr", "vars", "__dict__"))
_OWN_REFLECTION = frozenset((("globals",), ("eval",), ("exec",), ("sys", "modules")))
# How many objects inside a library's unpicklable object are searched for callbacks into the project.
_SEARCHED_OBJECTS = 200


class Rebuilt:
    """Unpickles as the result of an operation of `_base.unpickling.rebuild`."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickling.rebuild, self._arguments


def _inside(place: Place, step: Step) -> Place:
    return place[0], (*place[1], step)


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, from its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {**(own or {}), **slots}


def _is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    """Its methods and data, without what Python or a library generates for a class."""
    attributes = unmarked(cls, dict(vars(cls))) if is_marked_class(cls) else dict(vars(cls))
    for name, value in attributes.items():
        if isinstance(value, _METHODS):
            is_enums = issubclass(cls, enum.Enum) and name.startswith("_")
            is_own = name not in ("__new__", "__annotate_func__") and not is_enums
        else:
            is_generated = _is_dunder(name) or name == "_abc_impl" or issubclass(cls, enum.Enum)
            is_own = not is_generated and (
                hasattr(value, "__wrapped__") or not hasattr(type(value), "__get__")
            )
        if is_own:
            yield name, value


class ModuleState:
    """Collects the patches of one pickle. `may_import` says which modules the other process may import."""

    def __init__(
        self, project: Project, is_picklable: Callable[[Any], bool], may_import: Callable[[str], bool]
    ) -> None:
        self.project = project
        # The modules that are referred to, and what the functions' import statements name.
        self.modules: set[str] = set()
        self.statements: set[tuple[str, tuple[str, ...]]] = set()
        # The dotted names that the code uses in libraries, such as "numpy.random.rand".
        self.library_names: set[str] = set()
        # Whether loading fails if the import does not make an unpicklable global that the code uses.
        self.checks_imports = True
        self._try = is_picklable
        self._may_import = may_import
        self._patches: list[tuple[Place, Any]] = []
        self._visited: set[object] = set()
        self._alive: list[object] = []
        self._verdicts: dict[int, bool] = {}
        self._assigned: set[tuple[str, str]] = set()
        self._unpicklable: dict[tuple[str, str], Any] = {}
        self._owners: dict[int, list[tuple[str, str]]] = {}
        for module, contents in project.modules.items():
            for name, value in vars(contents).copy().items():
                if not (type(value) in _ATOMS or _is_dunder(name)):
                    self._owners.setdefault(id(value), []).append((module, name))
                    self._alive.append(value)

    def is_imported(self, name: object) -> bool:
        return isinstance(name, str) and self.project.is_importable(name) and self._may_import(name)

    def module_name(self, value: Any) -> str | None:
        """The value's name, if it is a module that the other process imports."""
        name = value.__name__ if issubclass(type(value), types.ModuleType) else ""
        return name if self.project.modules.get(name) is value and self.is_imported(name) else None

    def home_of(self, function: types.FunctionType) -> str | None:
        """The name of the module whose globals the function has, if the other process imports that."""
        name = function.__globals__.get("__name__")
        is_home = self.is_imported(name) and vars(self.project.modules[str(name)]) is function.__globals__
        return name if is_home else None

    def place_of_class(self, cls: type) -> Place | None:
        """Where the other process finds the class, if an import defines it."""
        module, names = cls.__module__, cls.__qualname__.split(".")
        if not (self.is_imported(module) and self.project.defines(module, names[0])):
            return None
        found: Any = self.project.modules[module]
        for name in names:
            found = getattr(found, "__dict__", {}).get(name)
        return (module, tuple(("attribute", name) for name in names)) if found is cls else None

    def place_of_global(self, value: Any) -> Place | None:
        owners = (each for each in self._owners.get(id(value), ()) if self.is_imported(each[0]))
        return next(((module, (("attribute", name),)) for module, name in owners), None)

    def is_picklable(self, value: Any) -> bool:
        if type(value) in _ATOMS:
            return True
        if id(value) not in self._verdicts:
            self._alive.append(value)
            # Assumed meanwhile, for a value that refers to itself.
            self._verdicts[id(value)] = True
            # cloudpickle would turn an open file into a copy of its text.
            is_file = issubclass(type(value), io.TextIOWrapper)
            # A copy of a sentinel would differ from the one that the import has handed out.
            is_sentinel = type(value) is object and self.place_of_global(value) is not None
            self._verdicts[id(value)] = not (is_file or is_sentinel) and self._try(value)
        return self._verdicts[id(value)]

    def take_patches(self) -> list[tuple[Place, Any]]:
        """The patches found since the last call. Pickling them may find more."""
        if self.checks_imports and not self._patches:
            # The import must make these, unless the code does so itself, as in `if _client is None: ...`.
            for (module, name), value in self._unpicklable.items():
                if (module, name) not in self._assigned:
                    place: Place = (module, (("attribute", name),))
                    self._patches.append((place, Rebuilt("imported", place, unpickling.type_name(value))))
            self._unpicklable = {}
        patches, self._patches = self._patches, []
        return patches

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new

    def note_function(self, function: types.FunctionType) -> None:
        """Notes the globals and modules that it uses."""
        names, home = function.__globals__, self.home_of(function)
        if not self._is_new((function.__code__, id(names))):
            return
        self._alive.append(names)
        uses = uses_of(function.__code__)
        for first, *rest in uses.paths:
            if first in names:
                if home:
                    self._note_global(home, first)
                self._follow(names[first], rest)
        if home:
            self.modules.add(home)
            self._assigned.update((home, name) for name in uses.assigned)
            if _OWN_REFLECTION.intersection(uses.paths):
                self.note_whole_module(home)
        namespace = importing.namespace_of_function(function)
        self._note_imports(function.__code__, names.get("__package__"), namespace)

    def _note_imports(self, code: types.CodeType, package: str | None, namespace: str) -> None:
        uses = uses_of(code)
        statements = [(absolute_name(each, package, namespace), each.names) for each in uses.imports]
        if uses.names & DYNAMIC_IMPORTS:
            named = self.project.named_by(strings_of(code), package, namespace)
            statements += [(name, ()) for name in named]
        self.statements.update(statements)
        for module, parts in statements:
            self.library_names.update(f"{module}.{name}" for name in uses.names)
            for each in {module, module.removeprefix(namespace).partition(".")[0]}:
                self._note_names(importing.full_name(namespace, each), uses.names)
            # A module that this process has yet to import uses the globals of those that it has imported.
            for name, late_code, late_package in self.project.not_loaded(module, parts):
                if self._is_new((name, "not loaded")):
                    self._note_imports(late_code, late_package, importing.namespace_of(name))

    def _note_names(self, module: str, names: frozenset[str]) -> None:
        """For a module that is imported in a function's body: any of the function's names may be a global of it."""
        if not self.is_imported(module) or not self._is_new((module, names)):
            return
        if names & _REFLECTION:
            self.note_whole_module(module)
        contents = vars(self.project.modules[module])
        for name in sorted(names & contents.keys()):
            self._note_global(module, name)
            if inner := self.module_name(contents[name]):
                self._note_names(inner, names)

    def _follow(self, value: Any, attributes: list[str]) -> None:
        while module := self.module_name(value):
            if not attributes or attributes[0] not in vars(value):
                return self.note_whole_module(module)
            name, *attributes = attributes
            self._note_global(module, name)
            value = vars(value)[name]
        if issubclass(type(value), types.ModuleType):
            self.library_names.add(".".join([value.__name__, *attributes]))
        elif type(value) in (types.FunctionType, types.BuiltinFunctionType):
            self.library_names.add(f"{value.__module__}.{value.__name__}")
        return None

    def note_whole_module(self, module: str) -> None:
        """Notes every global of a module that is passed around as a value, since any of them may be used."""
        self.modules.add(module)
        if not self._is_new(module):
            return
        for name, value in vars(self.project.modules[module]).copy().items():
            if name == "__getattr__" or not _is_dunder(name):
                self._note((module, (("attribute", name),)), value)
                if (inner := self.module_name(value)) and inner.startswith(f"{module}."):
                    self.note_whole_module(inner)

    def _note_global(self, module: str, name: str) -> None:
        self.modules.add(module)
        value = vars(self.project.modules[module])[name]
        if not _is_dunder(name):
            self._note((module, (("attribute", name),)), value)
            if not self.is_picklable(value) and self._is_new((module, name, "check")):
                self._unpicklable[module, name] = value

    def note_class(self, cls: type, place: Place) -> None:
        self.modules.add(place[0])
        if not self._is_new((id(cls), "class")):
            return
        self._alive.append(cls)
        patched = dict(_class_attributes(cls))
        for name, value in patched.items():
            self._note(_inside(place, ("attribute", name)), value)
        for name, value in vars(cls).copy().items():
            if name not in patched and not (_is_dunder(name) and not isinstance(value, _METHODS)):
                self._note_callbacks(value)
        for base in (*cls.__bases__, type(cls)):
            if inherited := self.place_of_class(base):
                self.note_class(base, inherited)

    def _note(self, place: Place, value: Any) -> None:
        if not self._is_new(place):
            return
        if module := self.module_name(value):
            self.modules.add(module)
            self._patches.append((place, Rebuilt("module", module)))
        elif self.is_picklable(value):
            self._patches.append((place, value))
        else:
            self.note_parts(place, value)

    def note_parts(self, place: Place, value: Any) -> None:
        """Patches the picklable parts of an object that cannot be pickled whole."""
        self.modules.add(place[0])
        if not self._is_new((id(value), "parts")):
            return
        self._alive.append(value)
        parts: list[tuple[Step, Any]] = []
        if type(value) is types.FunctionType and self.home_of(value):
            self.note_function(value)
            parts = [(("cell", at), each) for at, each in closure_of(value).items()]
            defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            parts += [(("attribute", name), each) for name, each in (vars(value) | defaults).items()]
        elif type(value) is types.FunctionType and {"registry", "dispatch"} <= vars(value).keys():
            parts = [(("overload", kind), each) for kind, each in vars(value)["registry"].items()]
        elif issubclass(type(value), dict):
            parts = [(("item", key), each) for key, each in dict.items(value) if self.is_picklable(key)]
        elif issubclass(type(value), list):
            self._note_list(place, value)
        if (cls := self.place_of_class(type(value))) or type(value) is types.SimpleNamespace:
            parts += [(("attribute", name), each) for name, each in _attributes(value).items()]
            if cls:
                self.note_class(type(value), cls)
        for step, part in parts:
            self._note(inner := _inside(place, step), part)
            if self.checks_imports and not self.is_picklable(part) and self.place_of_class(type(part)):
                # The program may have put an object of another class in its place.
                self._patches.append((inner, Rebuilt("imported_part", inner, unpickling.type_name(part))))
        if issubclass(type(value), dict) and all(map(self.is_picklable, dict.keys(value))):
            self._patches.append((_inside(place, ("keys", None)), list(value)))
        if not parts or type(value) is types.FunctionType:
            self._note_callbacks(value)

    def _note_list(self, place: Place, value: list[Any]) -> None:
        """Patches a list as a whole, since its length may have changed since the import."""
        items = list(value)
        for at, item in enumerate(items):
            if not self.is_picklable(item):
                self.note_parts(inner := _inside(place, ("item", at)), item)
                items[at] = Rebuilt("imported_part", inner, unpickling.type_name(item))
        self._patches.append((_inside(place, ("items", None)), items))

    def _note_callbacks(self, value: Any) -> None:
        """Finds the project's code inside an object that stays as it is, since that code uses globals too."""
        found = [value]
        for at, each in enumerate(found):
            if type(each) is types.FunctionType:
                if self.home_of(each):
                    self.note_function(each)
                found += [*closure_of(each).values(), *vars(each).values()] if at < _SEARCHED_OBJECTS else []
            elif issubclass(type(each), type):
                if place := self.place_of_class(each):
                    self.note_class(each, place)
            elif at < _SEARCHED_OBJECTS and not issubclass(type(each), (types.ModuleType, types.FrameType)):
                found += gc.get_referents(each)[:_SEARCHED_OBJECTS]
