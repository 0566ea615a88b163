"""Numbers the inputs of `dflowc run -o`, and for `--resume` matches them with the index of earlier runs."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from dflowc._cli import index, inputs
from dflowc._cli.result_folder import ResultFolder
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError, os_errors
from dflowc.compiler.wiring import resolve
from dflowc.video._sinks import files_written

NO_RESULT_FOR_EACH_INPUT = "so a result does not belong to one input"
_UNRESUMABLE = {"source": "a source", "window": "a window", "queue": "a Queue function"}


class _Input(NamedTuple):
    """The fields by which an entry names its input."""

    source: str
    path: str
    part: int
    digest: str


_Key = Callable[[_Input | index.Entry], Hashable]
# An input is the one that an entry names if it is in the same place; or is named as it was, though the folder of
# results has moved; or is a line that has moved within its file. The closest matches are made first.
_SAME_INPUT: tuple[_Key, ...] = (
    lambda each: (each.path, each.part, each.digest),
    lambda each: (each.source, each.digest),
    lambda each: (each.path, each.digest),
)


def refusal(reason: str) -> DflowError:
    hint = "use --overwrite to start afresh, or choose another folder"
    return DflowError("misconfig.option", f"cannot resume: {reason}", hint=hint)


def require_resumable(module: ir.Module) -> None:
    """Raises if leaving out some inputs of the module's one graph would change what it makes of the others."""
    for step in resolve(module, module.graphs[0]).steps:
        if kind := _UNRESUMABLE.get(step.kind):
            raise refusal(f"{step.label} is {kind}, {NO_RESULT_FOR_EACH_INPUT}")
    for path, sink in files_written(module).items():
        raise refusal(f"{sink} would write {path} again, without the frames that are skipped")


class Numbering:
    """An input keeps the number that it had in an earlier run, and a new one gets the lowest that is free."""

    def __init__(self, folder: ResultFolder) -> None:
        self._folder = folder
        self._root = folder.path.resolve()
        self._relative = functools.cache(lambda parent: os.path.relpath(os.path.realpath(parent), self._root))
        # The entries that stay in the index, and how many of them are of inputs that are not given now.
        self.kept: list[index.Entry] = []
        self.absent = 0
        self._complete: collections.Counter[tuple[str, int, str]] = collections.Counter()
        self._reserved: dict[tuple[str, int], int] = {}
        self._taken: set[int] = set()
        self._free = (number for number in itertools.count(1) if number not in self._taken)

    @property
    def complete(self) -> int:
        """How many of the given inputs are skipped."""
        return len(self.kept) - self.absent

    def path_of(self, file: Path | None) -> str:
        """The path relative to the result folder, which stays valid from any working directory, and if both move."""
        if file is None:
            return ""
        parent, name = os.path.split(file)
        return f"{self._relative(parent)}/{name}"

    def _identify(self, origin: inputs.Origin) -> _Input:
        return _Input(origin.label, self.path_of(origin.file), origin.part, origin.digest)

    def __call__(self, origin: inputs.Origin) -> int | None:
        if not self._taken:
            return next(self._free)
        path = self.path_of(origin.file)
        if self._complete[key := (path, origin.part, origin.digest)] > 0:
            self._complete[key] -= 1
            return None
        return self._reserved.pop((path, origin.part), None) or next(self._free)

    def resume(self, files: Sequence[Path], graph: str) -> None:
        """Decides which earlier results stay. It changes no file."""
        entries = self._folder.entries
        if self._folder.results and not self._folder.has_index:
            raise refusal(f"{self._folder.path} has no {index.NAME} to say which inputs its results are of")
        if other := next(
            (each.graph for each in entries if each.outcome == "done" and each.graph != graph), None
        ):
            raise refusal(f"{self._folder.path} holds results of {other}, and this is {graph}")
        left = {entry.number: entry for entry in entries if self._folder.is_complete(entry)}
        incomplete = [entry for entry in entries if entry.number not in left]
        unmatched = self._list_inputs(files)
        for key in _SAME_INPUT:
            unmatched = self._match(unmatched, left, key)
        places = {(each.path, each.part) for each in unmatched}
        paths = {self.path_of(file) for file in files}
        for entry in (*left.values(), *incomplete):
            if (entry.path, entry.part) in places:
                self._reserved[entry.path, entry.part] = entry.number
            elif entry.number in left:
                # Another line may have its place in the file now.
                is_removed = entry.part and entry.path in paths
                self.kept.append(
                    msgspec.structs.replace(entry, source=f"{entry.source} (removed)", part=0)
                    if is_removed
                    else entry
                )
                self.absent += 1
        self.kept.sort(key=lambda entry: entry.number)
        self._taken.update((entry.number for entry in self.kept), self._reserved.values())

    def _list_inputs(self, files: Sequence[Path]) -> list[_Input]:
        # A video would have to be decoded to count its frames, so only those in the index are looked for.
        parts = collections.defaultdict(set)
        for entry in self._folder.entries:
            if entry.part:
                parts[entry.path].add(entry.part)
                parts[entry.source.rpartition(":")[0]].add(entry.part)
        listed = [] if files else [self._identify(inputs.NO_INPUT)]
        for file in files:
            if not file.is_file():
                raise refusal(
                    f"{file} is not a regular file, so it cannot be compared with what was read before"
                )
            with os_errors(f"read {file}"):
                frames = sorted(parts.get(self.path_of(file), set()) | parts.get(str(file), set()))
                listed += map(self._identify, inputs.origins_in(file, frames))
        return listed

    def _match(self, given: list[_Input], left: dict[int, index.Entry], key: _Key) -> list[_Input]:
        """Takes from `left` the entries that agree with an input on `key`. Gives the other inputs."""
        candidates = collections.defaultdict(list)
        for entry in reversed(left.values()):
            if entry.digest:
                candidates[key(entry)].append(entry)
        unmatched = []
        for each in given:
            if same := candidates.get(key(each)):
                self.kept.append(msgspec.structs.replace(left.pop(same.pop().number), **each._asdict()))
                self._complete[each.path, each.part, each.digest] += 1
            else:
                unmatched.append(each)
        return unmatched
