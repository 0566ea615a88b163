"""Inspects a shared library before it is loaded.

Importing pyelftools takes tens of milliseconds, so the checks that every start makes read only the file's header.
"""

import contextlib
import io
import logging
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflowc.compiler.emit.sources import read
from dflowc.compiler.errors import DflowError, os_errors

# A 64-bit little-endian header, as far as the table of sections, which linkers put last.
_HEADER = struct.Struct("<4s36xQ10xHH")
# A linker sets the header's byte EI_OSABI to ELFOSABI_GNU in a library that has process-wide ("unique") symbols.
_OS_ABI_OFFSET, _GNU_ABI = 7, 3
_SYMBOL_INFO_OFFSET, _GNU_UNIQUE = 4, 10
_STANDARD_LIBRARY = re.compile(r"_Z(GV)?Z*N?K?(St|9__gnu_cxx|5dflow)")

# The library that each process-wide symbol was first seen in.
_owners: dict[str, tuple[Path, int]] = {}


def check_library(path: Path, udf: str) -> None:
    """Refuses a file that is no library, or is cut short: dlopen() would die of SIGBUS."""
    with os_errors(f"read the library {path}"):
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        size = path.stat().st_size
    magic, table_offset, entry_size, entry_count = _HEADER.unpack(header)
    if magic != b"\x7fELF" or size < max(_HEADER.size, table_offset + entry_size * entry_count):
        problem = "is cut short" if magic == b"\x7fELF" else "is not a shared library"
        raise DflowError("build.load", f"{path} {problem}", node=udf, hint="build it again, or copy it again")


@contextlib.contextmanager
def _parsed(path: Path) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        yield ELFFile(io.BytesIO(read(path)))
    except (ELFError, LookupError, ValueError, OverflowError):
        raise DflowError(
            "build.load", f"{path} is damaged", hint="build it again, or copy it again"
        ) from None


def needed_libraries(path: Path) -> list[str]:
    """The names by which it asks the dynamic loader for other libraries."""
    with _parsed(path) as elf:
        names = []
        for section in elf.iter_sections("SHT_DYNAMIC"):
            # From the raw table, since `tag.needed` would spoil a file name that is not UTF-8.
            strings = elf.get_section(section["sh_link"]).data()
            names += [strings[tag["d_val"] :].partition(b"\0")[0] for tag in section.iter_tags("DT_NEEDED")]
        return list(map(os.fsdecode, names))


def _unique_symbols(path: Path) -> set[str]:
    with path.open("rb") as file:
        if file.read(_HEADER.size)[_OS_ABI_OFFSET] != _GNU_ABI:
            return set()
    with _parsed(path) as elf:
        names = []
        for table in elf.iter_sections("SHT_DYNSYM"):
            # A library may have 100,000 symbols, so only the unique ones are parsed.
            infos = table.data()[_SYMBOL_INFO_OFFSET :: table["sh_entsize"]]
            names += [table.get_symbol(at).name for at, info in enumerate(infos) if info >> 4 == _GNU_UNIQUE]
        return {name for name in names if not _STANDARD_LIBRARY.match(name)}


def warn_of_shared_statics(path: Path) -> None:
    """GCC makes a visible static of an inline function or template one for the whole process, even with RTLD_LOCAL."""
    identity = (path, path.stat().st_mtime_ns)
    for name in sorted(_unique_symbols(path)):
        if (owner := _owners.setdefault(name, identity)) != identity:
            logging.getLogger("dflowc").warning(
                "%s will use the static %s of %s, which was loaded before it: build it with -fvisibility=hidden",
                *(path, name, owner[0]),
            )
            return
