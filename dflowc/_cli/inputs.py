"""Reads the files of `dflowc run -i` as transactions."""

import functools
import json
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dflowc import video
from dflowc._errors import DflowError, from_os_error
from dflowc._extras import require_extra
from dflowc._graph.graphs import graph, recording_of
from dflowc._graph.revising import plan_for
from dflowc._run.limits import check_settings
from dflowc._run.run import Run

_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mpg", ".mpeg", ".flv", ".ogv")
_SUFFIXES = (".npy", ".npz", ".jsonl", *_IMAGES, *_VIDEOS)
_FRAMES_AHEAD = 2
MAX_LINE = 64 * 2**20
# What np.load raises for a damaged header or zip file.
_DAMAGE = (
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError, EOFError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, RuntimeError, OSError),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_KINDS = f"dflowc run reads {', '.join(_SUFFIXES)}"


@dataclass(frozen=True)
class Item:
    label: str
    # One for each input of the graph, or why there are none.
    values: tuple[Any, ...] | DflowError
    # Of its transaction.
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def array_bytes(self) -> int:
        values = self.values if isinstance(self.values, tuple) else ()
        parts = (part for value in values for part in (value.values() if type(value) is dict else [value]))
        return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


def memory_limit() -> int:
    """That of the run which the items go to."""
    return check_settings(1, "block", None, None).memory_limit


def _natural(path: Path) -> list[Any]:
    """So that frame2 comes before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]


def expand(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, and what the folders hold besides."""
    files, skipped = [], []
    for path in paths:
        try:
            path.stat()
            children = sorted(path.iterdir(), key=_natural) if path.is_dir() else None
        except OSError as error:
            raise from_os_error(error, f"read {path}") from None
        if children is None:
            if path.suffix.lower() not in _SUFFIXES:
                raise DflowError("io.parse", f"{path} is of no kind that can be read", hint=_KINDS)
            files.append(path)
            continue
        shown = [child for child in children if not child.name.startswith(".")]
        known = {child for child in shown if child.suffix.lower() in _SUFFIXES and not child.is_dir()}
        if not known:
            raise DflowError("io.file_not_found", f"{path} holds no file that can be read", hint=_KINDS)
        files += [child for child in shown if child in known]
        skipped += [child for child in shown if child not in known]
    return files, skipped


def is_one_item(path: Path) -> bool:
    return path.suffix.lower() not in (".jsonl", *_VIDEOS)


def _unreadable(label: object, problem: object, hint: str | None = None) -> DflowError:
    return DflowError("io.parse", f"cannot read {label}: {problem}", hint=hint)


def _spread(value: Any, names: Sequence[str], label: str) -> tuple[Any, ...]:
    """One value for each input."""
    if len(names) == 1:
        return (value,)
    if isinstance(value, Mapping) and set(value) == set(names):
        return tuple(value[name] for name in names)
    if isinstance(value, list) and len(value) == len(names):
        return tuple(value)
    has = f"has {', '.join(value)}" if isinstance(value, Mapping) else "does not have one value for each"
    raise DflowError(
        "misconfig.graph_shape",
        f"the graph takes {', '.join(names)}, and {label} {has}",
        hint="use a .npz file, or JSON objects, with the inputs' names as keys",
    )


def _require_room(path: Path, size: int) -> None:
    if size > (limit := memory_limit()):
        message = f"{path} holds {size:,} bytes, and a run may use {limit:,}"
        raise DflowError("resource.memory", message, hint="split it into smaller files")


def _read_arrays(path: Path, names: Sequence[str]) -> Any:
    _require_room(path, path.stat().st_size)
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            _require_room(path, sum(member.file_size for member in loaded.zip.infolist()))
            arrays = dict(loaded)
        except _DAMAGE as error:
            problem = "it is no NumPy file, or holds pickled objects" if "pickle" in str(error) else error
            raise _unreadable(path, problem) from None
    if len(names) == 1 and len(arrays) == 1:
        return next(iter(arrays.values()))
    is_positional = list(arrays) == [f"arr_{index}" for index in range(len(names))]
    return list(arrays.values()) if is_positional else arrays


def _read_image(path: Path) -> np.ndarray:
    require_extra("PIL", "images", f"reading {path}")
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file:
        try:
            with Image.open(file) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I;16"):
                    # Pillow would clip it to white.
                    upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                if upright.mode in ("I", "F"):
                    raise ValueError("its pixels have 32 bits; save it as .npy")
                return np.asarray(upright.convert("RGB"))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            problem = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
            raise DflowError("codec.failed", f"cannot decode {path}: {problem}") from None


def _lines_of(path: Path) -> Iterator[tuple[str, str]]:
    """Each with its label. A line that is too long, or is no text, ends the file."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, ended in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), ""), 1):
            label, line = f"{path}:{number}", ended.removesuffix("\n")
            if len(line) > MAX_LINE:
                problem = f"the line has more than {MAX_LINE:,} characters"
                raise _unreadable(
                    label, problem, "put each value on a line of its own, and arrays in .npy files"
                )
            if _UNDECODED.search(line):
                raise _unreadable(label, "it is not UTF-8", "save it as UTF-8")
            if line.strip():
                yield label, line


def _read_lines(path: Path, names: Sequence[str]) -> Iterator[Item]:
    for label, line in _lines_of(path):
        try:
            yield Item(label, _spread(json.loads(line), names, label))
        except DflowError as error:
            yield Item(label, error)
        except (ValueError, RecursionError) as error:
            problem = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            yield Item(label, _unreadable(label, problem, "each line must be one JSON value, in UTF-8"))


def _read_frames(path: Path, names: Sequence[str]) -> Iterator[Item]:
    # Its own run is no part of what the user has asked to trace or dump.
    try:
        plan = plan_for(recording_of(graph(lambda: video.source(path))), {})
        with Run(
            plan, check_settings(_FRAMES_AHEAD, "block", None, None)._replace(trace=None, stall_time=0)
        ) as run:
            while (frame := run.pull()) is not None:
                label = f"{path}:{frame.trans_id}"
                meta = {name: getattr(frame, name) for name in ("start_time", "end_time", "flags")}
                yield Item(label, _spread(frame.value, names, label), meta)
    except DflowError as error:
        # Nor is its failure that of one of the user's nodes, or the end of the user's run.
        told: dict[str, Any] = {name: error.report.get(name) for name in ("detail", "hint", "command")}
        raise DflowError(error.code, error.report["message"], **told) from None


def read_items(files: Sequence[Path], names: Sequence[str]) -> Iterator[Item]:
    """A file or line that cannot be read is an item too, so that it costs the others nothing."""
    for path in files:
        try:
            if not is_one_item(path):
                yield from (_read_frames if path.suffix.lower() in _VIDEOS else _read_lines)(path, names)
                continue
            value = _read_image(path) if path.suffix.lower() in _IMAGES else _read_arrays(path, names)
            yield Item(str(path), _spread(value, names, str(path)))
        except DflowError as error:
            yield Item(str(path), error)
        except OSError as error:
            yield Item(str(path), from_os_error(error, f"read {path}"))
