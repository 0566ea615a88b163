"""The files of a dump, and the records of its messages file."""

import enum
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from dflowc._dump.sealed import digest
from dflowc.compiler.bundle import codec, layout

FORMAT_VERSION = 3
INDEX, MESSAGES, CODE = "dump.json", "messages.bin", "code"

# The size of a record's body and its CRC-32. Then comes the CRC-32 of those two, without which a damaged size
# would look like a file that was cut short.
_FRAME = struct.Struct("<QI")
_CHECK = struct.Struct("<I")
# Kind, marks, stream, sequence, trans_id, start_time, end_time, flags, stream_id, data_label, route_label, and the
# sizes of user_data and attributes, which follow. With the mark NAMED, so do a byte for a size and the stream's name.
MESSAGE = struct.Struct("<BBIQQddIqIIBI")

Bytes = bytes | memoryview


class Kind(enum.IntEnum):
    """The first byte of a body. All but the last two are messages."""

    EMPTY = 0
    ARRAY = 1
    SCALAR = 2
    BYTES = 3
    PICKLE = 4
    UNRECORDED = 5
    CLASS = 6
    CLOSE = 7


END, ITEM, FAILED, FLUSH, NAMED = 1, 2, 4, 8, 16


def runs_in(folder: Path) -> dict[int, Path]:
    """The folders of the dumped runs by their numbers, the earliest first."""
    matches = (re.fullmatch(r"run-([0-9]+)", path.name) for path in folder.iterdir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def code_digest(bundle: Path) -> str:
    """A digest of the bundle's JSON files, which its own manifest does not cover."""
    paths = [bundle / layout.GRAPH, *sorted(bundle.glob(f"*/{layout.CONFIG}"))]
    return digest([codec.load(path) for path in paths])


def write_record(file: BinaryIO, head: bytes, rest: Sequence[Bytes] = ()) -> None:
    size, checksum = len(head), zlib.crc32(head)
    for part in rest:
        size += len(part)
        checksum = zlib.crc32(part, checksum)
    frame = _FRAME.pack(size, checksum)
    file.write(frame + _CHECK.pack(zlib.crc32(frame)) + head)
    file.writelines(rest)


def read_records(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each whole body, with its offset. Raises ValueError for a damaged one."""
    end, offset = os.fstat(file.fileno()).st_size, 0
    while (start := offset + _FRAME.size + _CHECK.size) <= end:
        frame = file.read(_FRAME.size)
        size, checksum = _FRAME.unpack(frame)
        is_framed = file.read(_CHECK.size) == _CHECK.pack(zlib.crc32(frame))
        if is_framed and start + size > end:
            return
        if not is_framed or zlib.crc32(body := file.read(size)) != checksum:
            raise ValueError(f"the record at byte {offset} does not match its checksum")
        yield start, body
        offset = start + size
