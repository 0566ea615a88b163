"""A remote executor's journal: a file on its host that survives a crash.

It holds a count of bytes written, a ring of the latest records, and then faulthandler's traceback.
"""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import tempfile
import time
from pathlib import Path

_COUNT_BYTES = 8
# The runtime's limits on journal writes depend on these two sizes.
_RING_BYTES = 8 << 20
_PIECE_BYTES = 64 << 10
_SIZE = _COUNT_BYTES + _RING_BYTES
_PREFIX = "dflowc-journal-"
# A journal this old is abandoned: its driver would have collected it by now, unless it was killed too.
_STALE_SECONDS = 600


def _remove_stale() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # This fails, as it should, if the file is another user's or its executor still holds the lock.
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
        # Allocated now, so that a full disk is an error here and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, _SIZE)
        os.lseek(descriptor, _SIZE, os.SEEK_SET)
        self.memory = mmap.mmap(descriptor, _SIZE)
        faulthandler.enable(descriptor, all_threads=False)

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)


def recover(path: str, start: int) -> tuple[bytes | None, str]:
    """Waits for the executor to die. Gives its records from byte `start` on (None if overwritten), and the traceback."""
    with Path(path).open("rb") as file:
        Path(path).unlink()
        # ray.kill is asynchronous. A call that began after this read would be missed, and so made twice.
        fcntl.lockf(file, fcntl.LOCK_SH)
        content = file.read()
    count, ring = int.from_bytes(content[:_COUNT_BYTES], "little"), content[_COUNT_BYTES:_SIZE]
    # The count leaves out a piece that was being written, which may have overwritten the oldest records.
    is_whole = 0 <= count - start <= _RING_BYTES - _PIECE_BYTES
    records = (ring * 2)[start % _RING_BYTES :][: count - start] if is_whole else None
    return records, content[_SIZE:].decode(errors="replace")
