"""Imports project modules from the copies that an executor was sent, or that a bundle holds.

A bundle's modules go under a package of their own, its namespace, so that they never meet another bundle's or the
program's. Their `import` statements are redirected there by an `__import__` in their own copy of the builtins.
"""

import builtins
import functools
import importlib
import importlib.machinery
import marshal
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

NAMESPACE_PREFIX = "_bundle_"


class Source(NamedTuple):
    """A snapshot of one module. Bundles store these fields in this order."""

    # None for a namespace package.
    file: str | None = None
    # A package's `__path__`.
    folders: tuple[str, ...] | None = None
    # Marshalled.
    code: bytes | None = None
    text: str | None = None
    # The path of an extension module.
    library: Any = None
    # For a script, which is never run again: a pickle of the globals that other modules import from it.
    values: bytes | None = None
    # It is in a bundle or on another host, and its globals get saved values, so its import may skip a missing file.
    may_lack_files: bool = False


# By full name.
sources: dict[str, Source] = {}


def namespace_of(module: str) -> str:
    """The prefix of a bundled module's name, with its dot, or "". It has several parts if bundles were nested."""
    head, _, rest = module.partition(".")
    return f"{head}.{namespace_of(rest)}" if head.startswith(NAMESPACE_PREFIX) else ""


def full_name(namespace: str, module: str) -> str:
    """The module that `import module` gives to code in this namespace."""
    return namespace + module if namespace and namespace + module.partition(".")[0] in sources else module


# By id: importlib and its `import_module`, and each namespace's copies of them.
_importlibs = {id(importlib): "", id(importlib.import_module): ""}


@functools.cache
def _importlib_for(namespace: str) -> types.ModuleType:
    def import_module(name: str, package: str | None = None) -> types.ModuleType:
        return importlib.import_module(full_name(namespace, name), package and full_name(namespace, package))

    copy = types.ModuleType("importlib")
    vars(copy).update(__getattr__=functools.partial(getattr, importlib), import_module=import_module)
    _importlibs.update({id(copy): namespace, id(import_module): namespace})
    return copy


def namespace_of_importlib(value: object) -> str | None:
    """The namespace of importlib, `import_module` or a copy of either, which redirect as `import` does. Else None."""
    return _importlibs.get(id(value))


def import_from(namespace: str, module: str) -> types.ModuleType:
    if namespace and module == "importlib":
        return _importlib_for(namespace)
    return importlib.import_module(full_name(namespace, module))


class _Import:
    """A namespace's `__import__`."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def __call__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> types.ModuleType:
        if level:
            package = {"__package__": full_name(self.namespace, globals.get("__package__") or "")}
            return builtins.__import__(name, package, None, fromlist, level)
        top, full = name.partition(".")[0], full_name(self.namespace, name)
        found = builtins.__import__(full, globals, locals, fromlist)
        if full == name and top != "importlib":
            return found
        return import_from(self.namespace, name if fromlist else top)


@functools.cache
def builtins_for(namespace: str) -> dict[str, Any]:
    return {**vars(builtins), "__import__": _Import(namespace)} if namespace else vars(builtins)


def namespace_of_function(function: types.FunctionType) -> str:
    importer = cast(Any, function).__builtins__.get("__import__")
    return importer.namespace if isinstance(importer, _Import) else ""


# By id: each object whose set-up was skipped for a missing file, and that error's text.
incomplete_objects: dict[int, tuple[object, str]] = {}


def why_incomplete(value: object) -> str | None:
    return incomplete_objects.get(id(value), (None, None))[1]


class _Finder:
    """Finds and loads the modules in `sources`."""

    load_values: Callable[[bytes], Mapping[str, Any]]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        namespace = namespace_of(name)
        if (source := sources.get(name)) is None:
            parent = sources.get(name.rpartition(".")[0])
            # Other parts of a namespace package may be installed.
            is_outside = parent is not None and parent.file is None and parent.folders != ()
            return importlib.machinery.ModuleSpec(name, self) if namespace and is_outside else None  # type: ignore[arg-type]
        loader: Any = (
            importlib.machinery.ExtensionFileLoader(name, source.library) if source.library else self
        )
        spec = importlib.machinery.ModuleSpec(name, loader, origin=source.library or source.file)
        spec.has_location = source.file is not None
        if source.folders is not None:
            found = None if source.file or namespace else importlib.machinery.PathFinder.find_spec(name, path)
            here = (found and not found.origin and found.submodule_search_locations) or ()
            spec.submodule_search_locations = list(dict.fromkeys((*source.folders, *here)))
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        name, names = module.__name__, vars(module)
        namespace = namespace_of(name)
        if (source := sources.get(name)) is None:
            sys.modules[name] = importlib.import_module(name.removeprefix(namespace))
            return
        names["__builtins__"] = builtins_for(namespace)
        if source.values is not None:
            names.update(self.load_values(source.values))
        elif source.code is not None and source.may_lack_files and source.text is not None:
            from dflowc._base.missing_files import run_module

            run_module(source.text, marshal.loads(source.code), names, incomplete_objects)
        elif source.code is not None:
            exec(marshal.loads(source.code), names)
        # The module may have added builtins, as gettext.install does.
        names["__builtins__"] |= {key: each for key, each in vars(builtins).items() if key != "__import__"}

    def get_source(self, name: str) -> str | None:
        """For tracebacks and `inspect`."""
        return sources[name].text if name in sources else None


finder = _Finder()


def install(new: Mapping[str, Source], load_values: Callable[[bytes], Any], may_reload: bool) -> None:
    """Makes modules importable. With `may_reload`, one whose text has changed is reloaded, as the driver's was."""
    finder.load_values = load_values
    if finder not in sys.meta_path[:1]:
        sys.meta_path.insert(0, finder)
    stale = [name for name, each in new.items() if may_reload and sources.get(name, each).text != each.text]
    added = {name: each for name, each in new.items() if name not in sources or name in stale}
    sources.update(added)
    for name, source in added.items():
        if name in sys.modules and source.values is not None:
            vars(sys.modules[name]).update(load_values(source.values))
        elif name in sys.modules and name in stale:
            importlib.reload(sys.modules[name])
