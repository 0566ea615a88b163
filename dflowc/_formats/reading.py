"""Reads JSON and NumPy's files as the values of one transaction."""

import io
import json
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, BinaryIO

import numpy as np

from dflowc.compiler.errors import DflowError

# What np.load raises for a damaged header or zip file.
_DAMAGE = (
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError, EOFError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, RuntimeError, OSError),
)


def unreadable(label: object, problem: object, hint: str | None = None) -> DflowError:
    return DflowError("io.parse", f"cannot read {label}: {problem}", hint=hint)


def spread(value: Any, names: Sequence[str], label: str) -> tuple[Any, ...]:
    """Splits a value into one for each of the graph's inputs."""
    if len(names) == 1:
        return (value,)
    if isinstance(value, Mapping) and set(value) == set(names):
        return tuple(value[name] for name in names)
    if isinstance(value, list) and len(value) == len(names):
        return tuple(value)
    has = f"has {', '.join(value):.200}" if isinstance(value, Mapping) else "does not have one value for each"
    raise DflowError(
        "misconfig.graph_shape",
        f"the graph takes {', '.join(names)}, and {label} {has}",
        hint="use a .npz file, or JSON objects, with the inputs' names as keys",
    )


def array_bytes(values: Sequence[Any]) -> int:
    """The size of the arrays in the values that a file gave."""
    parts = (part for value in values for part in (value.values() if type(value) is dict else [value]))
    return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


def parse_json(text: str, label: str, hint: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise unreadable(label, f"{error.msg} at {line}column {error.colno}", hint) from None
    except RecursionError:
        raise unreadable(label, "it is nested too deeply", hint) from None
    except ValueError as error:
        raise unreadable(label, error, hint) from None


def _validated(array: np.ndarray) -> np.ndarray:
    """NumPy takes any bytes for a bool or a character, but native code and Python's str do not."""
    for field in array.dtype.names or ():
        _validated(array[field])
    if array.dtype.kind == "b":
        np.minimum(octets := array.view(np.uint8), 1, out=octets)
    elif array.dtype.kind == "U":
        characters = np.frombuffer(array.tobytes(), np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if characters.max(initial=0) > sys.maxunicode:
            raise ValueError("its text is not Unicode")
    return array


class _Member(io.RawIOBase):
    """A file in a zip file. zipfile unpacks all that one read asks for, even beyond the size that the file claims."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, size: int = -1) -> bytes:
        return self._file.read(min(size, self._size))


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    # zipfile puts no bound on what the other methods unpack.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is compressed in a way that NumPy does not write")
    with archive.open(member) as file:
        if not file.peek().startswith(np.lib.format.MAGIC_PREFIX):  # type: ignore[attr-defined]
            raise ValueError("it is a zip file with something other than arrays")
        return _validated(np.lib.format.read_array(_Member(file, member.file_size), allow_pickle=False))


def read_arrays(file: BinaryIO, names: Sequence[str], label: str, require_room: Callable[[int], None]) -> Any:
    """The array of a .npy file, or those of a .npz file as `spread` takes them. Nothing is unpickled.

    `require_room` is given the size of a .npz file's contents before they are unpacked.
    """
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _validated(loaded)
        members = loaded.zip.infolist()
        require_room(sum(member.file_size for member in members))
        arrays = {member.filename.removesuffix(".npy"): _unpack(loaded.zip, member) for member in members}
    except _DAMAGE as error:
        problem = "it is no NumPy file, or holds pickled objects" if "pickle" in str(error) else error
        raise unreadable(label, problem) from None
    if len(names) == 1 and len(arrays) == 1:
        return next(iter(arrays.values()))
    is_positional = list(arrays) == [f"arr_{place}" for place in range(len(names))]
    return list(arrays.values()) if is_positional else arrays
