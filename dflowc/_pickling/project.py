"""Finds the user's own modules, and takes snapshots of the sources of those that a UDF may import."""

import contextlib
import importlib.machinery
import importlib.util
import linecache
import marshal
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dflowc._base import importing
from dflowc._base.bytecode import Import, imports_of, names_of, nested
from dflowc._base.importing import Source
from dflowc.compiler.origins import is_installed

# Code that uses one of these imports modules that no statement names.
DYNAMIC_IMPORTS = frozenset(("import_module", "__import__", "iter_modules", "walk_packages"))

Spec = importlib.machinery.ModuleSpec


class _Snapshot(NamedTuple):
    source: Source
    imports: tuple[Import, ...] = ()
    # The strings that its code has, if it imports dynamically; otherwise None.
    strings: tuple[str, ...] | None = None
    # The names that its top level uses or sets.
    names: frozenset[str] = frozenset()


# A loaded module is read once, so later edits of its file stay out until it is reloaded, which gives it a new spec.
_snapshots: dict[str, tuple[Spec, _Snapshot | None]] = {}


def strings_of(code: types.CodeType) -> tuple[str, ...]:
    """The code's string constants that could be the name of a module, or the start of one."""
    texts = (each.strip(".") for inner in nested(code) for each in inner.co_consts if isinstance(each, str))
    return tuple(text for text in texts if all(map(str.isidentifier, text.split("."))))


def _read(spec: Spec) -> Source:
    folders = None if spec.submodule_search_locations is None else tuple(spec.submodule_search_locations)
    if not spec.has_location or spec.origin is None:
        return Source(folders=folders)
    if isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return Source(spec.origin, folders, library=spec.origin)
    # An import hook, such as pytest's, need not offer the code.
    has_code = hasattr(spec.loader, "get_code")
    loader: Any = spec.loader if has_code else importlib.machinery.SourceFileLoader(spec.name, spec.origin)
    return Source(
        spec.origin, folders, marshal.dumps(loader.get_code(spec.name)), loader.get_source(spec.name)
    )


def _take_snapshot(name: str, spec: Spec) -> _Snapshot | None:
    """Reads a module's source and its imports. None if its file is gone or no longer compiles."""
    try:
        source = importing.sources.get(name) or _read(spec)
    except (ImportError, OSError, SyntaxError, ValueError):
        return None
    if not isinstance(code := source.code and marshal.loads(source.code), types.CodeType):
        return _Snapshot(source)
    is_dynamic = DYNAMIC_IMPORTS & names_of(code)
    strings = strings_of(code) if is_dynamic else None
    return _Snapshot(source, tuple(imports_of(code)), strings, frozenset(code.co_names))


def _is_own_file(name: str, file: object) -> bool:
    return isinstance(file, str) and name.partition(".")[0] != "dflowc" and not is_installed(file)


def _is_namespace_package(module: object) -> bool:
    spec = None if hasattr(module, "__file__") else getattr(module, "__spec__", None)
    return getattr(spec, "submodule_search_locations", None) is not None


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _package_of(name: str, snapshot: _Snapshot) -> str:
    return name if snapshot.source.folders is not None else name.rpartition(".")[0]


def absolute_name(statement: Import, package: str | None, namespace: str) -> str:
    """The full name of the module that a statement imports. Empty if a relative import leads nowhere."""
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name("." * statement.level + statement.module, package)
        return importing.full_name(namespace, name)
    return ""


class Project:
    """The user's modules that are loaded now."""

    def __init__(self) -> None:
        loaded = {
            name: module
            for name, module in sys.modules.copy().items()
            if issubclass(type(module), types.ModuleType)
        }
        # Not getattr, which would set off a lazy module.
        contents = {name: object.__getattribute__(module, "__dict__") for name, module in loaded.items()}
        own = {
            name
            for name, names in contents.items()
            if names.get("__name__") == name
            and (name in importing.sources or _is_own_file(name, names.get("__file__")))
        }
        own |= {
            parent
            for name in own
            for parent in _parents(name)
            if parent in loaded and not contents[parent].get("__file__") and "__path__" in contents[parent]
        }
        # In the order in which their imports ended, so a module comes before those that import from it.
        self.modules = {name: module for name, module in loaded.items() if name in own}
        self._found: dict[str, _Snapshot | None] = {}

    def with_source(self) -> dict[str, types.ModuleType]:
        """The modules that are Python and not extensions, so that their code can be copied."""
        files = {name: vars(module).get("__file__") or "" for name, module in self.modules.items()}
        return {name: self.modules[name] for name, file in files.items() if file.endswith((".py", ".pyc"))}

    def is_script(self, name: str) -> bool:
        """Whether it is the main script or the file given to a command, neither of which an import can make."""
        return name == "__main__" or (name in self.modules and self.modules[name].__spec__ is None)

    def is_importable(self, name: str) -> bool:
        """Whether another process can import this loaded module. One that is still being imported may be the
        very one that starts that process."""
        parent = name.rpartition(".")[0]
        return (
            name in self.modules
            and not self.is_script(name)
            and not getattr(self.modules[name].__spec__, "_initializing", False)
            and self._find(name) is not None
            and (
                not parent
                or (parent in sys.modules and (parent not in self.modules or self.is_importable(parent)))
            )
        )

    def defines(self, module: str, name: str) -> bool:
        snapshot = self._find(module)
        return snapshot is not None and name in snapshot.names

    def mentions(self, number: int) -> bool:
        """Whether the source of a loaded module has this number, in decimal or hexadecimal."""
        files = (vars(module).get("__file__") or "" for module in self.with_source().values())
        texts = ("".join(linecache.getlines(file)).lower().replace("_", "") for file in files)
        return any(str(number) in text or f"{number:x}" in text for text in texts)

    def not_loaded(self, module: str, parts: Iterable[str]) -> Iterator[tuple[str, types.CodeType, str]]:
        """The name, code and package of each module that `from module import parts` would be the first to run."""
        for name in (*_parents(module), module, *(f"{module}.{part}" for part in parts)):
            if name not in self.modules and (snapshot := self._find(name)) and snapshot.source.code:
                yield name, marshal.loads(snapshot.source.code), _package_of(name, snapshot)

    def _find(self, name: str) -> _Snapshot | None:
        """The snapshot of a project module, found without importing it. None for any other module."""
        if name not in self._found:
            self._found[name] = self._find_loaded(name) if name in self.modules else self._find_on_disk(name)
        return self._found[name]

    def _find_loaded(self, name: str) -> _Snapshot | None:
        if (spec := self.modules[name].__spec__) is None:
            return None
        if name not in _snapshots or _snapshots[name][0] is not spec:
            _snapshots[name] = spec, _take_snapshot(name, spec)
        return _snapshots[name][1]

    def _find_on_disk(self, name: str) -> _Snapshot | None:
        parent, _, tail = name.rpartition(".")
        if name in importing.sources:
            return _take_snapshot(name, Spec(name, None))
        if name in sys.modules and (parent or not _is_namespace_package(sys.modules[name])):
            return None
        if not tail or name.partition(".")[0] == "dflowc" or importing.namespace_of(name):
            return None
        if parent:
            folders = (snapshot := self._find(parent)) and snapshot.source.folders
            # By its last name alone, because the full name of a namespace package needs its parent loaded.
            spec = importlib.machinery.PathFinder.find_spec(tail, list(folders)) if folders else None
        else:
            spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        is_own = (
            _is_own_file(name, spec.origin) if spec.has_location else bool(spec.submodule_search_locations)
        )
        return _take_snapshot(name, spec) if is_own else None

    def _submodules(self, name: str) -> Iterator[str]:
        snapshot = self._find(name)
        children = [
            f"{name}.{each.name}"
            for each in pkgutil.iter_modules((snapshot and snapshot.source.folders) or [])
        ]
        for child in {*children, *(each for each in importing.sources if each.rpartition(".")[0] == name)}:
            yield child
            yield from self._submodules(child)

    def named_by(self, strings: Iterable[str], package: str | None, namespace: str) -> list[str]:
        """What code with these strings may import dynamically: any that they name, and all of its own package."""
        roots = [*(importing.full_name(namespace, text) for text in strings), package or ""]
        named = [name for name in roots if self._find(name)]
        return [*named, *(each for name in named for each in self._submodules(name))]

    def sources(
        self,
        names: Iterable[str],
        statements: Iterable[tuple[str, tuple[str, ...]]],
        pickle_globals: Callable[[dict[str, Any]], bytes],
    ) -> dict[str, Source]:
        """The sources of the named modules, of those that the statements import, and of all that these import in turn."""
        waiting = [*((name, ()) for name in names), *statements]
        snapshots: dict[str, _Snapshot] = {}
        # By script, the globals that are imported from it.
        wanted: dict[str, set[str]] = {}
        while waiting:
            name, parts = waiting.pop()
            if self.is_script(name):
                wanted.setdefault(name, set()).update(parts or "*")
                continue
            if (snapshot := self._find(name)) is None:
                waiting += [(parent, ()) for parent in _parents(name)]
                continue
            if snapshot.source.folders is not None:
                waiting += [(f"{name}.{part}", ()) for part in parts if part != "*"]
                waiting += [(each, ()) for each in self._submodules(name)] if "*" in parts else []
            if name not in snapshots:
                snapshots[name] = snapshot
                waiting += self._needs(name, snapshot)
        # A folder that holds none of the project's modules is not one of its namespace packages.
        filled = {
            parent
            for name, snapshot in snapshots.items()
            if snapshot.source.file
            for parent in _parents(name)
        }
        found = {
            name: snapshot.source
            for name, snapshot in snapshots.items()
            if snapshot.source.file or name in filled
        }
        for name, keys in wanted.items():
            script = vars(sys.modules[name])
            taken = {key: script[key] for key in script if key in keys or ("*" in keys and key[:2] != "__")}
            found[name] = Source(script.get("__file__") or name, values=pickle_globals(taken))
        return dict(sorted(found.items()))

    def _needs(self, name: str, snapshot: _Snapshot) -> Iterator[tuple[str, tuple[str, ...]]]:
        package, namespace = _package_of(name, snapshot), importing.namespace_of(name)
        yield from ((parent, ()) for parent in _parents(name))
        yield from ((absolute_name(each, package, namespace), each.names) for each in snapshot.imports)
        if snapshot.strings is not None:
            yield from ((each, ()) for each in self.named_by(snapshot.strings, package, namespace))
