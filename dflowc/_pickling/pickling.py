"""Pickles UDFs for executors, bundles and dumps. `_base.unpickling` describes the layout.

Functions go by value, so they are the code that this process runs. A project module goes as its source, and the
process that loads the pickle imports it: its functions get that module's globals, and its classes go by name. The
main script and the file of a command are never imported, so their classes and globals are copied.
"""

import functools
import hashlib
import io
import random
import sys
import types
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from dflowc._base import importing, unpickling
from dflowc._base.attachments import Attachment
from dflowc._base.bytecode import uses_of
from dflowc._base.generators import is_generator, reduce_unseeded
from dflowc._base.introspection import closure_of
from dflowc._base.unpickling import rebuild, type_name
from dflowc._pickling.copying import CopyingPickler, by_value
from dflowc._pickling.module_state import ModuleState, Rebuilt
from dflowc._pickling.project import Project
from dflowc._udf.python import decorate_loaded_classes
from dflowc._udf.recorder import active

Placer = Callable[[Attachment], PurePosixPath]

# Each process has its own of these, and a copy would be cut off from it: a module and the object's name there.
_PER_PROCESS = (
    ("os", "environ"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
)
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__annotations__", "__defaults__", "__kwdefaults__"),
)
_PROCESS_TOKEN = uuid.uuid4().hex


class Pickle(NamedTuple):
    """Code for an executor."""

    data: bytes
    # The project's modules that it may import.
    modules: frozenset[str]
    # The random generators in it, in the order in which loading gives them.
    generators: list[Any]
    # What it uses of libraries, such as "numpy.random.rand".
    library_names: set[str]


class _Discard:
    def write(self, data: Any) -> None:
        pass


class _Job:
    """What the picklers of one value share."""

    def __init__(self, project: Project, may_import: Callable[[str], bool], is_stored: bool) -> None:
        self.state = ModuleState(project, self._is_picklable, may_import)
        self.copied = project.with_source()
        self.is_stored = is_stored
        self.classes: dict[str, type] = {}
        self.per_process = {
            id(found): (module, name)
            for module, name in _PER_PROCESS
            if (found := getattr(sys.modules.get(module), name, None)) is not None
        }

    def _is_picklable(self, value: Any) -> bool:
        try:
            _Pickler(_Discard(), self, on_trial=value, buffer_callback=lambda buffer: None).dump(value)
        except Exception:
            return False
        return True


class _Pickler(CopyingPickler):
    """With `on_trial`, it only finds out whether that value can be pickled, and notes nothing."""

    def __init__(self, file: Any, job: _Job, on_trial: Any = None, **options: Any) -> None:
        super().__init__(file, job.copied, **options)
        self.generators: list[Any] = []
        self._job, self._state, self._on_trial = job, job.state, on_trial
        self._is_real = on_trial is None
        self._cells: dict[int, tuple[Rebuilt, types.CellType]] = {}

    def dump_with_patches(self, value: Any) -> None:
        self.dump(value)
        while patches := self._state.take_patches():
            self.dump(patches)
        for each in ([], list(self.decorated_classes), list(self.generators)):
            self.dump(each)

    def reducer_override(self, value: Any) -> Any:
        state = self._state
        if value is rebuild or type(value) is Rebuilt:
            return NotImplemented
        if (reduced := self._reduce_per_process(value)) is not None:
            return reduced
        if module := state.module_name(value):
            if self._is_real:
                state.note_whole_module(module)
            return rebuild, ("module", module)
        if issubclass(type(value), type) and (place := state.place_of_class(value)):
            return rebuild, ("named_class", place, self._note_class(value, place) if self._is_real else None)
        if value is not self._on_trial and (place := state.place_of_global(value)):
            if not state.is_picklable(value):
                return self._reference(place, value).__reduce__()
            if not self._is_real:
                return tuple, ()
            # It may pickle itself by name.
            state.modules.add(place[0])
        if is_generator(value):
            if self._job.is_stored and (fresh := reduce_unseeded(value, state.project.mentions)):
                return fresh
            self.generators.append(value)
        reduced = super().reducer_override(value)
        if type(value) is types.FunctionType and reduced is not NotImplemented and len(reduced) > 2:
            return self._reduce_function(value, reduced)
        return reduced

    def _reduce_per_process(self, value: Any) -> Any:
        if found := self._job.per_process.get(id(value)):
            if self._is_real:
                self._state.library_names.add(f"{found[0]}.random")
            return getattr, (Rebuilt("module", found[0]), found[1])
        if type(value) is random.SystemRandom:
            return random.SystemRandom, ()
        if (namespace := importing.namespace_of_importlib(value)) is not None:
            module = Rebuilt("importlib", namespace)
            return (getattr, (module, "import_module")) if callable(value) else module.__reduce__()
        return None

    def _reference(self, place: unpickling.Place, value: Any) -> Rebuilt:
        if self._is_real:
            self._state.note_parts(place, value)
        return Rebuilt("imported", place, type_name(value))

    def _note_class(self, cls: type, place: unpickling.Place) -> str | None:
        """Gives the token by which this process would know it in a bundle."""
        self._state.note_class(cls, place)
        self.note_decorated(cls)
        if not self._job.is_stored:
            return None
        self._job.classes[token := f"{_PROCESS_TOKEN}:{id(cls)}"] = cls
        return token

    def _copied_global(self, value: Any) -> Any:
        """`note_function` has seen which parts of a module are used. A dict never reaches `reducer_override`."""
        if module := self._state.module_name(value):
            self._state.modules.add(module)
            return Rebuilt("module", module)
        place = self._state.place_of_global(value) if type(value) in (dict, list, tuple, set) else None
        return self._reference(place, value) if place and not self._state.is_picklable(value) else value

    def _reduce_function(self, function: types.FunctionType, reduced: tuple[Any, ...]) -> Any:
        """`reduced` is cloudpickle's, which would give the function a copy of its globals and the plain builtins."""
        _, (code, copied_globals, *_), (own, slots), *_ = reduced
        if self._is_real:
            self._state.note_function(function)
        if home := self._state.home_of(function):
            names, values = Rebuilt("globals", home), {}
        else:
            used = dict.fromkeys(path[0] for path in uses_of(code).paths if path[0] in function.__globals__)
            names, values = (
                copied_globals,
                {name: self._copied_global(function.__globals__[name]) for name in used},
            )
        attributes = {**{name: slots[name] for name in _FUNCTION_ATTRIBUTES}, "__dict__": own}
        submodules = [
            each
            for each in slots["_cloudpickle_submodules"]
            if each.__name__ not in self._state.project.modules
        ]
        if self._is_real:
            self._state.modules.update(
                filter(None, map(self._state.module_name, slots["_cloudpickle_submodules"]))
            )
        # Functions that share a variable through `nonlocal` must go on sharing it.
        cells = tuple(
            self._cells.setdefault(id(each), (Rebuilt("cell"), each))[0]
            for each in function.__closure__ or ()
        )
        arguments = ("function", code, names, importing.namespace_of_function(function), cells)
        state = (attributes, closure_of(function), values, submodules)
        return rebuild, arguments, state, None, None, functools.partial(rebuild, "fill")


class _PlacingPickler(_Pickler):
    """For a pickle that leaves this host."""

    place: Placer
    # By id: the objects that are in the bundle's patches, with their numbers there.
    shared: Mapping[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> str | int | tuple[()] | None:
        if type(value) is Attachment:
            return str(self.place(value))
        if value is rebuild:
            return ()
        return self.shared[id(value)][0] if id(value) in self.shared else None


def _pickler(file: Any, job: _Job, place: Placer | None) -> _Pickler:
    if place is None:
        return _Pickler(file, job)
    pickler = _PlacingPickler(file, job)
    pickler.place = place
    return pickler


def copy(value: Any) -> bytes:
    """With all of the project's code by value, so that loading it imports none."""
    file, modules = io.BytesIO(), Project().with_source()
    with by_value(modules):
        pickler = CopyingPickler(file, modules)
        pickler.dump(value)
        pickler.dump(list(pickler.decorated_classes))
    return file.getvalue()


def _copy_picklable(values: dict[str, Any]) -> bytes:
    def is_picklable(value: Any) -> bool:
        try:
            return bool(copy(value))
        except Exception:
            return False

    return copy({name: value for name, value in values.items() if is_picklable(value)})


def _sources(job: _Job, is_moved: bool, others: Collection[str] = ()) -> dict[str, tuple[Any, ...]]:
    state = job.state
    found = state.project.sources({*state.modules, *others}, state.statements, _copy_picklable)
    for name, each in found.items() if is_moved else ():
        library = each.library and Attachment(Path(each.library))
        found[name] = each._replace(may_lack_files=name in state.project.modules, library=library)
    return {name: tuple(each) for name, each in found.items()}


def _header(job: _Job, place: Placer | None, *fields: Any) -> bytes:
    file = io.BytesIO()
    _pickler(file, job, place).dump((unpickling.HEADER_MARK, *fields))
    return file.getvalue()


def for_executor(
    value: Any,
    place: Placer | None = None,
    *,
    carry: Collection[str] = (),
    known: Collection[str] | None = None,
    only_known: bool = False,
) -> Pickle:
    """`place` is for another host. It gives an attachment's path from the folder that is given to `load`.

    The modules in `carry` go along even if the value needs none of them. `known` is given for code inside a
    message: the modules that every executor has, which are left out. With `only_known`, any other's code is copied.
    """
    job = _Job(Project(), lambda name: not only_known or name in (known or ()), is_stored=False)
    job.state.checks_imports = known is None
    file = io.BytesIO()
    with by_value(job.copied):
        (pickler := _pickler(file, job, place)).dump_with_patches(value)
    sources = _sources(job, place is not None, carry)
    header = _header(
        job, place, {name: each for name, each in sources.items() if name not in (known or ())}, "", (), b""
    )
    return Pickle(header + file.getvalue(), frozenset(sources), pickler.generators, job.state.library_names)


def for_bundle(value: Any, place: Placer) -> bytes:
    """The patches are a pickle of their own, because a process applies them once and may load the value often."""
    job = _Job(Project(), lambda name: True, is_stored=True)
    patches, file = io.BytesIO(), io.BytesIO()
    with by_value(job.copied):
        _pickler(_Discard(), job, None).dump(value)
        (first := _pickler(patches, job, place)).dump_with_patches(None)
        second: Any = _pickler(file, job, place)
        second.shared = {key: each for key, each in first.memo.copy().items() if type(each[1]) is not str}
        second.dump_with_patches(value)
    sources = _sources(job, is_moved=True)
    digest = hashlib.sha256(_header(job, place, sources) + patches.getvalue()).hexdigest()[:16]
    unpickling.saved_classes.update(job.classes)
    return _header(job, place, sources, digest, list(job.classes), patches.getvalue()) + file.getvalue()


def loads(data: bytes, bundle: Path | None = None, udf_classes: Collection[str] | None = None) -> Any:
    # A graph's function may load a bundle, whose objects are not nodes.
    token = active.set(None)
    try:
        value = unpickling.load(data, bundle=bundle, udf_classes=udf_classes).value
        decorate_loaded_classes()
    finally:
        active.reset(token)
    return value
