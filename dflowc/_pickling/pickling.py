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

# Objects that each process has its own of, as (module, name). They are pickled by name, since a copy would be detached.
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
            _Pickler(_Discard(), self, probed=value, buffer_callback=lambda buffer: None).dump(value)
        except Exception:
            return False
        return True


class _Pickler(CopyingPickler):
    """With `probed`, it is a dry run that only finds out whether that value can be pickled, and records nothing."""

    def __init__(self, file: Any, job: _Job, probed: Any = None, **options: Any) -> None:
        super().__init__(file, job.copied, **options)
        self.generators: list[Any] = []
        self._job, self._state, self._probed = job, job.state, probed
        self._is_recording = probed is None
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
            if self._is_recording:
                state.note_whole_module(module)
            return rebuild, ("module", module)
        if issubclass(type(value), type) and (place := state.place_of_class(value)):
            return rebuild, (
                "named_class",
                place,
                self._note_class(value, place) if self._is_recording else None,
            )
        if value is not self._probed and (place := state.place_of_global(value)):
            if not state.is_picklable(value):
                return self._reference(place, value).__reduce__()
            if not self._is_recording:
                return tuple, ()
            # Its own `__reduce__` may refer to it by name, which needs its module.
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
            if self._is_recording:
                self._state.library_names.add(f"{found[0]}.random")
            return getattr, (Rebuilt("module", found[0]), found[1])
        if type(value) is random.SystemRandom:
            return random.SystemRandom, ()
        if (namespace := importing.namespace_of_importlib(value)) is not None:
            module = Rebuilt("importlib", namespace)
            return (getattr, (module, "import_module")) if callable(value) else module.__reduce__()
        return None

    def _reference(self, place: unpickling.Place, value: Any) -> Rebuilt:
        if self._is_recording:
            self._state.note_parts(place, value)
        return Rebuilt("imported", place, type_name(value))

    def _note_class(self, cls: type, place: unpickling.Place) -> str | None:
        """Records a class that goes by name. For a bundle, gives the token by which this process knows the class again."""
        self._state.note_class(cls, place)
        self.note_decorated(cls)
        if not self._job.is_stored:
            return None
        self._job.classes[token := f"{_PROCESS_TOKEN}:{id(cls)}"] = cls
        return token

    def _copied_global(self, value: Any) -> Any:
        """What to pickle for one global of a function that is copied.

        A module goes by name, since `note_function` has recorded the parts in use. Plain containers are checked here
        because pickle never passes them to `reducer_override`.
        """
        if module := self._state.module_name(value):
            self._state.modules.add(module)
            return Rebuilt("module", module)
        place = self._state.place_of_global(value) if type(value) in (dict, list, tuple, set) else None
        return self._reference(place, value) if place and not self._state.is_picklable(value) else value

    def _reduce_function(self, function: types.FunctionType, reduced: tuple[Any, ...]) -> Any:
        """Rewrites cloudpickle's `reduced`, which would give the function a copy of its globals and the plain builtins."""
        _, (code, copied_globals, *_), (own, slots), *_ = reduced
        if self._is_recording:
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
        if self._is_recording:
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
    """Pickles a value with all of the project's code by value, so that loading it imports no project module."""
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
    """Pickles a value for an executor.

    Args:
        place: Given if the executor is on another host. Gives an attachment's path in the folder that `load` gets.
        carry: Modules to send even if the value needs none of them.
        known: Given for code inside a message. The modules that every executor already has, which are left out.
        only_known: Whether the code of any other module is copied by value instead of sent as source.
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
    """Pickles a value for a bundle. Patches go apart, as a process applies them once but may load the value often."""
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
