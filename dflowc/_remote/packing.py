"""Pickles the objects and exceptions that pass between processes.

A class of the user's project needs its definition: its code, or its module with the globals that it uses. That
travels only once: it is appended to a file that the processes of a run share, and messages name its place there. In
a run that spans hosts, each message has the definition itself.
"""

import contextlib
import io
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from dflowc._base import importing, unpickling
from dflowc._base import raised as _raised
from dflowc.compiler.errors import DflowError, summarize
from dflowc.compiler.origins import is_installed

# Smaller arrays are quicker to copy with the pickle.
_OUT_OF_BAND_BYTES = 4096

_packers: weakref.WeakValueDictionary[int, "Packer"] = weakref.WeakValueDictionary()


def is_importable(value: Any) -> bool:
    """Whether another process would find this very class, function or module by its name alone."""
    is_module = isinstance(value, types.ModuleType)
    name = value.__name__ if is_module else value.__module__
    found = module = sys.modules.get(name)
    if module is None or name == "__main__":
        return False
    file = vars(module).get("__file__") or ""
    is_own = file.endswith((".py", ".pyc")) and not (is_installed(file) or name.partition(".")[0] == "dflowc")
    if is_own or name in importing.sources:
        return False
    for part in () if is_module else value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def class_at(run: int, offset: int, size: int) -> type:
    return _packers[run].load_class(offset, size)


def class_from(run: int, definition: bytes) -> type:
    return _packers[run].define_class(definition)


def code_from(run: int, definition: bytes) -> Any:
    return _packers[run].load(definition).value


class _Pickler(pickle.Pickler):
    packer: "Packer"

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | types.FunctionType | types.ModuleType):
            return NotImplemented
        if isinstance(value, type):
            return self.packer.reduce_class(value)
        return (
            NotImplemented
            if is_importable(value)
            else (code_from, (self.packer.run, self.packer.dumps(value)))
        )


class Packer:
    """Pickles values for one run in one process. `dumps` pickles the project's code.

    `classes` is the descriptor of the shared file. In an executor, `reseed` gets the random generators of each class.
    """

    def __init__(
        self,
        dumps: Callable[[Any], bytes],
        run: int,
        classes: int | None,
        reseed: Callable[[list[Any]], None] | None = None,
    ) -> None:
        self.dumps = dumps
        self._reseed = reseed
        self._defined: dict[bytes, type] = {}
        self.run = run
        self._lock = threading.RLock()
        # Opened again, not duplicated, so that no other process moves this file's position.
        self.file = None if classes is None else io.FileIO(f"/proc/self/fd/{classes}", "a+")
        self._content = b""
        self._reductions: dict[type, Any] = {}
        self._classes: dict[int, type] = {}
        _packers[run] = self

    def close(self) -> None:
        """Keeps the file's content in memory, since samples can still be pulled from a closed run."""
        with self._lock:
            if self.file and not self.file.closed:
                self._content = os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size, 0)
                self.file.close()

    def reduce_class(self, cls: type) -> Any:
        if cls not in self._reductions:
            self._reductions[cls] = NotImplemented if is_importable(cls) else self._publish(cls)
        return self._reductions[cls]

    def _publish(self, cls: type) -> Any:
        definition = self.dumps(cls)
        with self._lock:
            if self.file is None or self.file.closed:
                return class_from, (self.run, definition)
            self.file.write(definition)
            offset = self.file.tell() - len(definition)
        self._classes[offset] = cls
        return class_at, (self.run, offset, len(definition))

    def load(self, definition: bytes) -> unpickling.Loaded:
        """Only an executor applies the module globals that come with it. The driver's are the originals."""
        return unpickling.load(definition, "once" if self._reseed else "ignore")

    def define_class(self, definition: bytes) -> type:
        if definition not in self._defined:
            cls, generators = self.load(definition)
            if self._reseed:
                self._reseed(generators)
            self._defined[definition] = cls
        return self._defined[definition]

    def load_class(self, offset: int, size: int) -> type:
        if offset not in self._classes:
            assert self.file is not None
            with self._lock:
                is_kept = self.file.closed
                data = (
                    self._content[offset:][:size] if is_kept else os.pread(self.file.fileno(), size, offset)
                )
            cls = self._classes[offset] = self.define_class(data)
            self._reductions.setdefault(cls, (class_at, (self.run, offset, size)))
        return self._classes[offset]

    def _pickle(
        self, value: Any, keep_out: Callable[[pickle.PickleBuffer], bool] | None = None
    ) -> memoryview:
        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5, buffer_callback=keep_out)
        pickler.packer = self
        pickler.dump(value)
        return file.getbuffer()

    def pack(self, value: Any, node: str | None) -> list[memoryview]:
        """The pickle, and the arrays that were kept out of it."""
        arrays: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (array := buffer.raw()).nbytes < _OUT_OF_BAND_BYTES:
                return True
            arrays.append(array)
            return False

        try:
            return [self._pickle(value, is_in_band), *arrays]
        except Exception as error:
            message = f"a {type(value).__name__} cannot pass between processes: {summarize(error)}"
            hint = "send what can be pickled, or give its sender and its readers one group="
            raise DflowError("build.pickle", message, node=node, hint=hint) from error

    def pack_exception(self, step: str, error: BaseException) -> bytes:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = bytes(self._pickle(error))
        return pickle.dumps((_raised.describe(step, error), pickled))


def unpack_exception(data: bytes) -> tuple[_raised.Raised, BaseException | None]:
    """Gives the exception's description, and the exception itself if it survived pickling."""
    raised, pickled = pickle.loads(data)
    with contextlib.suppress(Exception):
        if isinstance(error := pickle.loads(pickled), BaseException):
            return raised, error
    return raised, None
