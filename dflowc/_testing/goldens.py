"""A folder of goldens. Arrays are named by their content, so one rename replaces the old goldens with the new."""

import contextlib
import re
from pathlib import Path

from dflowc._dump import sealed
from dflowc._dump.sealed import reading
from dflowc._testing.snapshots import Arrays, find, name_of
from dflowc.compiler.build.cache import write_whole
from dflowc.compiler.bundle.codec import Json
from dflowc.compiler.errors import DflowError, os_errors

FORMAT_VERSION = 2
INDEX, ARRAYS = "dflowc-golden.json", "dflowc-arrays"
HINT = "restore it from git, or record it again with --update"

_ARRAY_NAME = re.compile(r"[0-9a-f]{32}\.npy")


class ArrayFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __getitem__(self, name: str) -> bytes:
        with reading(self._path / name, HINT):
            if (
                not _ARRAY_NAME.fullmatch(name)
                or name_of(content := (self._path / name).read_bytes()) != name
            ):
                raise ValueError("it is not the array that was recorded")
        return content

    def __setitem__(self, name: str, content: bytes) -> None:
        with os_errors(f"write to {self._path}"):
            (self._path / name).write_bytes(content)


def read_golden(directory: Path) -> tuple[Json, Arrays]:
    """The content of the goldens and their arrays. Every file is checked before it returns."""
    with reading(directory, HINT):
        if not (directory / INDEX).exists():
            hint = "record them with the same command and --update"
            raise DflowError("io.file_not_found", f"{directory} holds no goldens", hint=hint)
    content, arrays = sealed.unseal(directory / INDEX, FORMAT_VERSION, HINT), ArrayFolder(directory / ARRAYS)
    with reading(directory / INDEX, HINT):
        for name in set(find(content, "file")):
            arrays[name]
    return content, arrays


def counts_skips(content: Json) -> bool:
    """Whether the goldens were recorded since `yield df.SKIP` uses up a label, and in a source an id."""
    return bool(content["format_version"] >= 2)


def write_golden(directory: Path, content: Json, arrays: Arrays) -> None:
    """Replaces the goldens. It touches no other file, and after an error the old goldens are still whole."""
    folder, wanted = directory / ARRAYS, set(find(content, "file"))
    if len(index := sealed.seal(content, FORMAT_VERSION)) > sealed.MAX_BYTES:
        message = f"{directory / INDEX} would be larger than {sealed.MAX_BYTES >> 20} MiB"
        raise DflowError("misconfig.option", message, hint="record fewer inputs")
    with os_errors(f"write the goldens in {directory}"):
        earlier = {path.name for path in folder.glob("*.npy") if _ARRAY_NAME.fullmatch(path.name)}
        unused = wanted - earlier
        try:
            for name in wanted:
                write_whole(folder / name, arrays[name])
            write_whole(directory / INDEX, index)
            unused = earlier - wanted
        finally:
            for name in unused:
                (folder / name).unlink(missing_ok=True)
            # Only if it is empty.
            with contextlib.suppress(OSError):
                folder.rmdir()
