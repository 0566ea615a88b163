"""A file on an executor's host that outlives a crash: a count of bytes, a ring of its last records, and a traceback."""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import tempfile
import time
from pathlib import Path

_COUNT_BYTES = 8
# runtime_c/src/remote/transport/mail.h has what goes with these two.
_RING_BYTES = 8 << 20
_PIECE_BYTES = 64 << 10
_SIZE = _COUNT_BYTES + _RING_BYTES
_PREFIX = "dflowc-journal-"
# By then, the driver of an executor that has died has come for it, or was killed too.
_STALE_SECONDS = 600


def _remove_stale() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # It is another user's, or its executor is alive.
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                path.unlink()


class Journal:
    def __init__(self) -> None:
        _remove_stale()
        descriptor, self.path = tempfile.mkstemp(prefix=_PREFIX)
        # Not flock, which a child that a UDF has forked would keep.
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        # Now, so that a full disk is an error and not a SIGBUS.
        os.posix_fallocate(descriptor, 0, _SIZE)
        os.lseek(descriptor, _SIZE, os.SEEK_SET)
        self.memory = mmap.mmap(descriptor, _SIZE)
        faulthandler.enable(descriptor, all_threads=False)

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)


def recover(path: str, start: int) -> tuple[bytes | None, str]:
    """Once its executor has died: the records from this byte on, unless they have been overwritten; and the traceback."""
    with Path(path).open("rb") as file:
        Path(path).unlink()
        # Ray kills in its own time, and a call that began after the reading would be made again.
        fcntl.lockf(file, fcntl.LOCK_SH)
        content = file.read()
    count, ring = int.from_bytes(content[:_COUNT_BYTES], "little"), content[_COUNT_BYTES:_SIZE]
    # The piece that it was writing is not in the count.
    is_whole = 0 <= count - start <= _RING_BYTES - _PIECE_BYTES
    records = (ring * 2)[start % _RING_BYTES :][: count - start] if is_whole else None
    return records, content[_SIZE:].decode(errors="replace")
