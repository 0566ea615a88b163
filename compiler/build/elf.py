"""A look at a library before it is loaded."""

import logging
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError, from_os_error

# A 64-bit little-endian header, as far as the table of sections, which linkers put last.
_HEADER = struct.Struct("<4s36xQ10xHH")


_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<IB19x")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_DYNAMIC_SYMBOLS, _GNU_UNIQUE = 11, 10
_DYNAMIC, _NEEDED = 6, 1
_STANDARD_LIBRARY = re.compile(rb"_Z(GV)?Z*N?K?(St|9__gnu_cxx|5dflow)")

# The library that each process-wide symbol was first seen in.
_owners: dict[bytes, tuple[Path, int]] = {}


def check_library(path: Path, udf: str) -> None:
    """dlopen() dies of SIGBUS on a library that is cut short."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        size = path.stat().st_size
    except OSError as error:
        raise from_os_error(error, f"read the library {path}") from None
    magic, table_offset, entry_size, entry_count = _HEADER.unpack(header)
    if magic != b"\x7fELF" or size < max(_HEADER.size, table_offset + entry_size * entry_count):
        problem = "is cut short" if magic == b"\x7fELF" else "is not a shared library"
        raise DflowError("build.load", f"{path} {problem}", node=udf, hint="build it again, or copy it again")


def _records(data: bytes, wanted: int, record: struct.Struct) -> Iterator[tuple[int, ...]]:
    """Those of one kind of section, each after the offset of that section's names."""
    _, table_offset, entry_size, entry_count = _HEADER.unpack_from(data)
    sections = [_SECTION.unpack_from(data, table_offset + index * entry_size) for index in range(entry_count)]
    for kind, offset, size, link in sections:
        if kind == wanted:
            yield from (
                (sections[link][1], *each) for each in record.iter_unpack(data[offset : offset + size])
            )


def _name_at(data: bytes, start: int) -> bytes:
    return data[start : data.index(0, start)]


def needed_libraries(path: Path) -> list[str]:
    data = read(path)
    try:
        entries = _records(data, _DYNAMIC, _DYNAMIC_ENTRY)
        return [os.fsdecode(_name_at(data, base + name)) for base, tag, name in entries if tag == _NEEDED]
    except (struct.error, LookupError, ValueError):
        raise DflowError(
            "build.load", f"{path} is damaged", hint="build it again, or copy it again"
        ) from None


def _unique_symbols(data: bytes) -> set[bytes]:
    symbols = _records(data, _DYNAMIC_SYMBOLS, _SYMBOL)
    names = (_name_at(data, base + name) for base, name, info in symbols if info >> 4 == _GNU_UNIQUE)
    return {name for name in names if not _STANDARD_LIBRARY.match(name)}


def warn_of_shared_statics(path: Path) -> None:
    """GCC makes a visible static of an inline function or template one for the whole process, even with RTLD_LOCAL."""
    identity = (path, path.stat().st_mtime_ns)
    for name in sorted(_unique_symbols(path.read_bytes())):
        if (owner := _owners.setdefault(name, identity)) != identity:
            logging.getLogger("dflowc").warning(
                "%s will use the static %s of %s, which was loaded before it: build it with -fvisibility=hidden",
                *(path, name.decode(errors="replace"), owner[0]),
            )
            return
