"""Reads the files of `dflowc run -i` as transactions."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dflowc import video
from dflowc._api.graphs import graph, recording_of
from dflowc._binding import resources
from dflowc._cli import index
from dflowc._formats.reading import array_bytes, parse_json, read_arrays, spread, unreadable
from dflowc._launch.preparing import plan_for
from dflowc._run.limits import check_settings
from dflowc._run.run import Run
from dflowc.compiler.errors import DflowError, from_os_error, os_errors
from dflowc.vision._decoding import reading as images

_VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi"),
    *(".divx", ".wmv", ".asf", ".flv", ".ogv", ".ts", ".mts", ".m2ts", ".m2t", ".mpg"),
    *(".mpeg", ".m1v", ".m2v", ".vob", ".mxf", ".dv", ".nut", ".rm", ".rmvb", ".y4m"),
    *(".ivf", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
_SUFFIXES = (".npy", ".npz", ".jsonl", *images.SUFFIXES, *_VIDEOS)
_FRAMES_AHEAD = 2
MAX_LINE = 64 * 2**20
# Hashing a larger file would delay its first transaction noticeably.
MAX_HASHED = 64 * 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_KINDS = f"dflowc run reads {', '.join(_SUFFIXES)}"


class Origin(NamedTuple):
    """Where a transaction's input comes from."""

    label: str
    file: Path | None = None
    # The line or frame, from 1; 0 for a whole file.
    part: int = 0
    # Changes when the input does. Empty if no digest was asked for, or the input cannot be read twice.
    digest: str = ""


# The origin of the single transaction of a graph that takes no input.
NO_INPUT = Origin("no input", digest="none")

# Gives the number of an input's transaction, or None to leave the input out.
Numbering = Callable[[Origin], int | None]


@dataclass(frozen=True)
class Item:
    origin: Origin
    number: int
    # One for each input of the graph, or why there are none.
    values: tuple[Any, ...] | DflowError
    # The metadata of its transaction.
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def array_bytes(self) -> int:
        return array_bytes(self.values) if isinstance(self.values, tuple) else 0


def _natural(path: Path) -> list[Any]:
    """A sort key that puts frame2 before frame10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path.name))]


def _is_shown(path: Path) -> bool:
    """Leaves out hidden files and the index, so that one run's results can be the next one's inputs."""
    return not path.name.startswith(".") and not index.is_index(path)


def expand(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Gives the files to read, and the other entries of the folders, which are skipped."""
    files, skipped = [], []
    for path in paths:
        with os_errors(f"read {path}"):
            path.stat()
            shown = sorted(filter(_is_shown, path.iterdir()), key=_natural) if path.is_dir() else None
        if shown is None:
            if path.suffix.lower() not in _SUFFIXES:
                raise DflowError("io.parse", f"{path} is of no kind that can be read", hint=_KINDS)
            files.append(path)
            continue
        known = {child for child in shown if child.suffix.lower() in _SUFFIXES and not child.is_dir()}
        if not known:
            raise DflowError("io.file_not_found", f"{path} holds no file that can be read", hint=_KINDS)
        files += [child for child in shown if child in known]
        skipped += [child for child in shown if child not in known]
    return files, skipped


def is_one_item(path: Path) -> bool:
    return path.suffix.lower() not in (".jsonl", *_VIDEOS)


def _require_room(path: Path, size: int) -> None:
    if size > (limit := resources.default_memory_limit()):
        message = f"{path} holds {size:,} bytes, and a run may use {limit:,}"
        raise DflowError("resource.memory", message, hint="split it into smaller files")


def _read_arrays(path: Path, names: Sequence[str]) -> Any:
    _require_room(path, path.stat().st_size)
    with path.open("rb") as file:
        return read_arrays(file, names, str(path), functools.partial(_require_room, path))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _digest_of(path: Path) -> str:
    """Empty for a pipe, and for an unreadable file, whose error is reported when it is read as an input."""
    with contextlib.suppress(OSError):
        if path.is_file():
            if (status := path.stat()).st_size > MAX_HASHED:
                return f"{status.st_size}@{status.st_mtime_ns}"
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return ""


def _frame_origin(video_file: Origin, number: int) -> Origin:
    digest = video_file.digest and f"{video_file.digest}:{number}"
    return Origin(f"{video_file.label}:{number}", video_file.file, number, digest)


def _lines_of(path: Path, with_digests: bool) -> Iterator[tuple[Origin, str]]:
    """A line that is too long, or is no text, ends the file."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, ended in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), ""), 1):
            label, line = f"{path}:{number}", ended.removesuffix("\n")
            if len(line) > MAX_LINE:
                problem = f"the line has more than {MAX_LINE:,} characters"
                raise unreadable(
                    label, problem, "put each value on a line of its own, and arrays in .npy files"
                )
            if _UNDECODED.search(line):
                raise unreadable(label, "it is not UTF-8", "save it as UTF-8")
            if text := line.strip():
                yield Origin(label, path, number, _hash(text.encode()) if with_digests else ""), line


def _parse_line(line: str, names: Sequence[str], label: str) -> tuple[Any, ...] | DflowError:
    try:
        return spread(parse_json(line, label, "each line must be one JSON value, in UTF-8"), names, label)
    except DflowError as error:
        return error


def _read_frames(path: Path, whole: Origin, names: Sequence[str], numbering: Numbering) -> Iterator[Item]:
    # Decoding is a run of its own, which stays out of the user's trace and dump.
    try:
        # The path is absolute, or a name that begins with ~ would be taken for a home folder.
        prepared = plan_for(recording_of(graph(lambda: video.source(path.absolute()))), {})
        with Run(prepared, check_settings(_FRAMES_AHEAD)._replace(trace=None, stall_time=0)) as run:
            while (frame := run.pull()) is not None:
                origin = _frame_origin(whole, frame.trans_id)
                values = spread(frame.value, names, origin.label)
                if (number := numbering(origin)) is not None:
                    meta = {name: getattr(frame, name) for name in ("start_time", "end_time", "flags")}
                    attributes = {**frame.attributes, "source": whole.label, "frame": str(origin.part)}
                    yield Item(origin, number, values, {**meta, "attributes": attributes})
    except DflowError as error:
        # Drops the node and `ends_run`: the failure is neither of a user's node nor the end of the user's run.
        told: dict[str, Any] = {name: error.report.get(name) for name in ("detail", "hint", "command")}
        raise DflowError(error.code, error.report["message"], **told) from None


def _read_file(path: Path, names: Sequence[str], numbering: Numbering, with_digests: bool) -> Iterator[Item]:
    suffix, number = path.suffix.lower(), None
    whole = Origin(str(path), path, 0, _digest_of(path) if with_digests and suffix != ".jsonl" else "")
    try:
        if suffix == ".jsonl":
            for origin, line in _lines_of(path, with_digests):
                if (line_number := numbering(origin)) is not None:
                    yield Item(origin, line_number, _parse_line(line, names, origin.label))
        elif suffix in _VIDEOS:
            yield from _read_frames(path, whole, names, numbering)
        elif (number := numbering(whole)) is not None:
            value = images.read_image(path) if suffix in images.SUFFIXES else _read_arrays(path, names)
            yield Item(whole, number, spread(value, names, whole.label))
    except (DflowError, OSError) as error:
        if number := number or numbering(whole):
            yield Item(
                whole,
                number,
                error if isinstance(error, DflowError) else from_os_error(error, f"read {path}"),
            )


def read_items(
    files: Sequence[Path], names: Sequence[str], numbering: Numbering | None = None
) -> Iterator[Item]:
    """A file or line that cannot be read is an item too, so that it costs the others nothing.

    Without `numbering`, they are numbered from 1 and their origins have no digest.
    """
    counter = itertools.count(1)
    for path in files:
        yield from _read_file(path, names, numbering or (lambda _: next(counter)), numbering is not None)


def origins_in(path: Path, frames: Iterable[int]) -> Iterator[Origin]:
    """The origins that `read_items` will give, found without decoding. For a video, only those of `frames`.

    It stops at a line that cannot be read, and leaves that for `read_items` to report.
    """
    if path.suffix.lower() == ".jsonl":
        with contextlib.suppress(DflowError):
            yield from (origin for origin, _ in _lines_of(path, True))
        return
    whole = Origin(str(path), path, 0, _digest_of(path))
    yield from [whole] if is_one_item(path) else (_frame_origin(whole, number) for number in frames)
