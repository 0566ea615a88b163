"""The folder of `dflowc run -o`. runtime_c/exec/folder.c keeps the same rules for dflow-exec.

A result is committed in three steps: its files are written under draft names, they are renamed, and its line is
appended to the index. An error undoes all three. After a kill, the next run removes whatever has no line.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dflowc._cli import index
from dflowc.compiler.errors import DflowError, from_os_error, os_errors

_RESULT_NAME = re.compile(r"(\d{6}|[1-9]\d{6,18})((?:\.\w+)*\.(?:npy|json|bin))", re.ASCII)
_DRAFT = ".dflowc-draft-"
# From here on a number has no leading zero, and a name such as 202401.json may well be a user's.
_FIRST_UNPADDED = 100_000


def _results_among(names: Iterable[str], entries: Sequence[index.Entry], has_index: bool) -> set[str]:
    """The files that a run wrote: those in the index, and those whose line a kill or a power cut may have lost."""
    named = sorted(
        (int(match[1]), match[2], name) for name in names if (match := _RESULT_NAME.fullmatch(name))
    )
    listed = {name for entry in entries for name in entry.files}
    known = {0, *(entry.number for entry in entries)}
    # An unlisted file with a known number is the user's, and so is every file with its ending, such as labels.
    users_endings = {ending for number, ending, name in named if number in known and name not in listed}
    results = {name for _, _, name in named if name in listed}
    highest = max(known)
    for number, ending, name in named:
        may_be_result = number <= highest + 1 or (not has_index and number < _FIRST_UNPADDED)
        if may_be_result and number not in known and ending not in users_endings:
            results.add(name)
            highest = max(highest, number)
    return results


def _write_all(descriptor: int, content: bytes) -> None:
    written = os.write(descriptor, content)
    while written < len(content):
        written += os.write(descriptor, memoryview(content)[written:])


class ResultFolder:
    """Locked from its construction until `close`. Nothing in it changes before `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[index.Entry] = []
        self._folder = self._index = -1
        self._index_size = 0
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._survey()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                hint = "wait for it to end, or choose another folder"
                raise DflowError("misconfig.option", f"another run is writing to {path}", hint=hint) from None
            if isinstance(error, OSError):
                raise from_os_error(error, f"write to {path}") from None
            raise

    def _survey(self) -> None:
        with os.scandir(self.path) as children:
            is_folder = {child.name: child.is_dir() for child in children}
        self.has_index = index.NAME in is_folder
        if self.has_index:
            if not index.is_index(self.path / index.NAME):
                message = f"{self.path / index.NAME} is not an index of results, and -o would replace it"
                raise DflowError("misconfig.option", message, hint="move it, or choose another folder")
            self.entries = index.read(self.path / index.NAME)
        names = [name for name in is_folder if not is_folder[name]]
        # The names of the files of earlier runs.
        self.results = _results_among(names, self.entries, self.has_index)
        # All files that are named like a result, and that this run might therefore replace.
        self.named_like_results = [name for name in names if _RESULT_NAME.fullmatch(name)]
        self._drafts = [name for name in names if name.startswith(_DRAFT)]
        self._users_files = is_folder.keys() - self.results

    @property
    def has_results(self) -> bool:
        return bool(self.results) or any(entry.outcome == "done" for entry in self.entries)

    def is_complete(self, entry: index.Entry) -> bool:
        """Whether it succeeded, and its files are still as large as they were written."""
        return entry.outcome == "done" and all(
            name in self.results and self._size_of(name) == size for name, size in entry.files.items()
        )

    def _size_of(self, name: str) -> int | None:
        try:
            return os.stat(name, dir_fd=self._folder).st_size
        except OSError:
            return None

    def begin(self, kept: Sequence[index.Entry]) -> None:
        """Removes the results of earlier runs except those in `kept`, and starts a new index."""
        with os_errors(f"write to {self.path}"):
            # The files go first, since only the old index tells them from a user's.
            self._remove([*self._drafts, *self.results.difference(*(entry.files for entry in kept))])
            content = b"".join(map(index.encode, kept))
            self._place({index.NAME: content})
            self._index = os.open(index.NAME, os.O_WRONLY | os.O_APPEND, dir_fd=self._folder)
            self._index_size = len(content)

    def commit(self, entry: index.Entry, files: Mapping[str, bytes]) -> None:
        """Writes the files and the line, or neither."""
        if in_the_way := self._users_files.intersection(files):
            message = f"{self.path / min(in_the_way)} is not a result, and would be replaced"
            raise DflowError("misconfig.option", message, hint="move it, and run again with --resume")
        size_before = self._index_size
        try:
            try:
                self._place(files)
            except OSError as error:
                raise from_os_error(
                    error, f"write {' and '.join(str(self.path / name) for name in files)}"
                ) from None
            self._append(index.encode(entry))
        except BaseException:
            # What cannot be undone has no whole line, so the next run removes it.
            with contextlib.suppress(OSError):
                os.ftruncate(self._index, size_before)
                self._index_size = size_before
                self._remove(files)
            raise

    def _append(self, line: bytes) -> None:
        try:
            _write_all(self._index, line)
        except OSError as error:
            coded = from_os_error(error, f"write {self.path / index.NAME}")
            hint = f"{coded.report['hint']}, and run again with --resume"
            # No later result could be recorded either.
            raise DflowError(
                coded.code, coded.report["message"], hint=hint, facts={"ends_run": True}
            ) from None
        self._index_size += len(line)

    def _place(self, files: Mapping[str, bytes]) -> None:
        folder = self._folder
        try:
            for name, content in files.items():
                draft = os.open(_DRAFT + name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
                try:
                    _write_all(draft, content)
                finally:
                    os.close(draft)
            for name in files:
                os.rename(_DRAFT + name, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with contextlib.suppress(OSError):
                self._remove(_DRAFT + name for name in files)
            raise

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._folder)

    def close(self) -> None:
        for descriptor in (self._index, self._folder):
            if descriptor >= 0:
                os.close(descriptor)
        self._folder = self._index = -1
