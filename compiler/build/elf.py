"""A look at a library before it is loaded: dlopen() dies of SIGBUS on one that is cut short."""

import struct
from pathlib import Path

from dflowc._errors import DflowError, from_os_error

# A 64-bit little-endian header, as far as the table of sections, which linkers put last.
_HEADER = struct.Struct("<4s36xQ10xHH")


def check_library(path: Path, udf: str) -> None:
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
