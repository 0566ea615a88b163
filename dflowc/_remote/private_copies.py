"""Copies of files that nothing but this process will change or delete.

An open descriptor or a hard link would not do: `cp` rewrites a file in place, under whoever has it mapped. The copies
lie in one temporary folder, which exists only while there is any. The process holds a lock on it, so the next process
can tell and remove a folder whose owner was killed.
"""

import atexit
import contextlib
import fcntl
import functools
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path

from dflowc.compiler.errors import DflowError, from_os_error

_PREFIX = "dflowc-pinned-"


class _Folder:
    """A new folder, which is removed with the last reference to this object.

    Nothing may refer to it weakly: a weak reference still works during `__del__`, and would hand another thread a
    folder that is being removed. `_Root` and `Copy` wrap one, and are what the store refers to.
    """

    _owner: int | None = None
    _lock: int | None = None

    def __init__(self, path: Path, parent: "_Root | None" = None) -> None:
        path.mkdir(mode=0o700)
        self._path, self._parent, self._owner = path, parent, os.getpid()
        self.before_removal: Callable[[], None] = lambda: None

    def lock(self) -> None:
        self._lock = os.open(self._path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def remove(self) -> None:
        owner, self._owner = self._owner, None
        # A forked child leaves its parent's folders alone.
        if owner == os.getpid():
            self.before_removal()
            shutil.rmtree(self._path, ignore_errors=True)
            if self._lock is not None:
                os.close(self._lock)

    def __del__(self) -> None:
        if self._owner is not None:
            self.remove()


class _Root:
    """The folder that holds the copies."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, _Folder(path)
        self.folder.lock()
        # Raises if another process removed the folder as abandoned before we locked it.
        path.stat()


class Copy:
    """Private copies of some files, at the same relative paths as the originals."""

    def __init__(self, root: _Root, name: str, files: Collection[Path], linked: Collection[Path]) -> None:
        self.path = root.path / name
        self._folder = _Folder(self.path, root)
        self._top = Path(os.path.commonpath([*(file.parent for file in files), *linked]))
        for folder in {*(file.parent for file in files), *linked} - {self._top}:
            self.path_of(folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            status, copy = file.stat(), self.path_of(file)
            shutil.copyfile(file, copy)
            # Keeps the modification time, because artifact digests are cached by path and time.
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        for folder in {above for each in linked for above in (each, *each.parents)}:
            for entry in _entries(folder) if folder.is_relative_to(self._top) else ():
                with contextlib.suppress(FileExistsError):
                    self.path_of(entry).symlink_to(entry)
        if linked:
            made = {entry for folder, _, _ in os.walk(self.path) for entry in Path(folder).iterdir()}
            own = {entry for entry in made if not entry.is_symlink()}
            self._folder.before_removal = functools.partial(_move_back, self.path, self._top, own)

    def remove(self) -> None:
        self._folder.remove()

    def path_of(self, original: Path) -> Path:
        return self.path / original.relative_to(self._top)


def _move_back(folder: Path, original: Path, own: Collection[Path]) -> None:
    """Moves what a library has written beside its copy to where it was meant to go. `own` are the copy's entries."""
    for entry in _entries(folder):
        target = original / entry.name
        try:
            if entry in own:
                if entry.is_dir():
                    _move_back(entry, target, own)
            elif entry.is_symlink():
                continue
            elif entry.is_dir():
                shutil.copytree(entry, target, symlinks=True, dirs_exist_ok=True)
            elif entry.is_file():
                shutil.move(entry, target)
        except OSError as error:
            logging.getLogger("dflowc").warning("%s, which a library wrote, is lost: %s", target, error)


def _entries(folder: Path) -> list[Path]:
    with contextlib.suppress(PermissionError, FileNotFoundError):
        return list(folder.iterdir())
    return []


def _places() -> Iterator[Path]:
    """Where the folder may go. A hardened system mounts the temporary folder noexec, or has none to write to."""
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir())
    # Imported late, so that executors, which import this module, start sooner.
    from dflowc.compiler.build.cache import cache_dir
    from dflowc.compiler.build.scratch import SYSTEM_FOLDERS

    yield from map(Path, SYSTEM_FOLDERS)
    with contextlib.suppress(DflowError):
        yield cache_dir()


def _remove_abandoned(place: Path) -> None:
    for folder in place.glob(f"{_PREFIX}*"):
        # This fails, as it should, if the folder is another user's or its owner still holds the lock.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


class _Store:
    """The copies of this process. Runs that use the same files at the same time share one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.roots: weakref.WeakValueDictionary[Path, _Root] = weakref.WeakValueDictionary()
        self.copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        # The same files get the same path each time. dlopen() knows a library by its path, and would load one that
        # cannot be unloaded once more for each run.
        self._root_names: dict[Path, str] = {}
        self._copy_names: dict[Hashable, str] = {}

    def _root_in(self, place: Path) -> _Root:
        if (root := self.roots.get(place)) is not None:
            return root
        if os.statvfs(place).f_flag & os.ST_NOEXEC:
            raise OSError(f"{place} is mounted noexec")
        if place not in self._root_names:
            _remove_abandoned(place)
        while root is None:
            name = self._root_names.setdefault(place, _PREFIX + os.urandom(8).hex())
            try:
                root = self.roots[place] = _Root(place / name)
            except (FileExistsError, FileNotFoundError):
                del self._root_names[place]
                place.stat()
        return root

    def copy_to(self, place: Path, key: Hashable, files: Collection[Path], linked: Collection[Path]) -> Copy:
        root = self._root_in(place)
        name = self._copy_names.setdefault(key, str(len(self._copy_names)))
        # Another thread may still be removing the last copy of these files.
        name += f"-{os.urandom(4).hex()}" if (root.path / name).exists() else ""
        return Copy(root, name, files, linked)


_store = _Store()


def _forget_parent() -> None:
    global _store
    _store = _Store()


os.register_at_fork(after_in_child=_forget_parent)


@atexit.register
def _remove_all() -> None:
    """Registered before the hook that ends open runs, so it runs after that. An abandoned run still has copies."""
    for copy in list(_store.copies.values()):
        copy.remove()
    for root in list(_store.roots.values()):
        root.folder.remove()


def _identity(files: Collection[Path]) -> Hashable:
    try:
        statuses = {file: file.stat() for file in files}
    except OSError as error:
        raise from_os_error(error, f"read {error.filename}") from None
    return tuple((file, each.st_ino, each.st_size, each.st_ctime_ns) for file, each in statuses.items())


def private_copy(files: Collection[Path], linked: Collection[Path] = ()) -> Copy | None:
    """Copies the files, whose paths are absolute. What else is in the `linked` folders appears as symbolic links.

    If there is no room for them anywhere, it warns and gives None.
    """
    key, problems = _identity(files), []
    with _store.lock:
        if (copy := _store.copies.get(key)) is not None:
            return copy
        for place in _places():
            try:
                copy = _store.copies[key] = _store.copy_to(place, key, files, linked)
            except OSError as error:
                problems.append(str(error))
            else:
                return copy
    logging.getLogger("dflowc").warning(
        "%s must not change while it is in use, since it cannot be copied (%s); set TMPDIR to a folder with room",
        next(iter(files)),
        "; ".join(problems),
    )
    return None
