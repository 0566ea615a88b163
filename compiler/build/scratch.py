"""The temporary folder of a build.

CMake splits a path at ";", Ninja and the linker have special characters of their own, and users' projects seldom quote
theirs. So a build sees only plain paths: it runs in a plainly named folder, and reaches its tools through links there.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dflowc.compiler.errors import DflowError, from_os_error

SYSTEM_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
# Less than any build needs.
_FEW_BYTES, _FEW_FILES = 512 << 10, 16
_PLAIN = re.compile(r"[A-Za-z0-9_./+-]+")


def is_plain(path: Path) -> bool:
    return _PLAIN.fullmatch(str(path)) is not None


def is_noexec(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def is_nearly_full(path: Path) -> bool:
    """A file system that has no limit gives 0 as its totals."""
    disk = os.statvfs(path)
    lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _FEW_BYTES
    return lacks_bytes or (disk.f_files > 0 and disk.f_favail < _FEW_FILES)


def _parent() -> Path:
    """TMPDIR, unless its name is odd or programs cannot run in it, and one of the system's folders is better."""
    folders = (Path(name).resolve() for name in (tempfile.gettempdir(), *SYSTEM_FOLDERS))
    usable = [folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)]
    default = Path(tempfile.gettempdir())
    return min(usable, key=lambda folder: (not is_plain(folder), is_noexec(folder)), default=default)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """An OSError in the block is taken for a fault of this folder, such as a full disk."""
    where = "a temporary folder"
    try:
        where = str(parent := _parent())
        with tempfile.TemporaryDirectory(prefix="dflowc-", dir=parent) as name:
            if not os.access(name, os.R_OK | os.W_OK | os.X_OK):
                message = f"cannot build in {where}: the umask denies this user access to its own new folders"
                raise DflowError("io.permission_denied", message, hint="use a umask such as 022 or 077")
            yield Path(name)
    except OSError as error:
        raise from_os_error(error, f"build in {where} (set TMPDIR)") from None


def plain_path(program: Path, root: Path) -> Path:
    """A plain path to the program, through a link in `root` if need be.

    The link is to the folder above bin/, since CMake and compilers find their own files from the path they are run by.
    """
    if is_plain(program):
        return program
    prefix = program.parent.parent if program.parent.name == "bin" else program.parent
    link = Path(tempfile.mkdtemp(prefix="tool-", dir=root), "prefix")
    link.symlink_to(prefix)
    return link / program.relative_to(prefix)
