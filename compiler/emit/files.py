"""A tree of files in memory. An entry is a plain file's bytes, or one of the subclasses of bytes here."""

import os
from pathlib import Path, PurePosixPath

# Contents by relative path.
Files = dict[PurePosixPath, bytes]


class Executable(bytes):
    """The content of a file that may be run."""


class Symlink(bytes):
    """The target of a symbolic link."""


class Folder(bytes):
    """A folder that must exist even if no file is in it."""


def write_files(root: Path, files: Files) -> None:
    for place, content in files.items():
        path = root / os.fspath(place)
        (path if isinstance(content, Folder) else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, Symlink):
            path.symlink_to(os.fsdecode(content))
        elif not isinstance(content, Folder):
            path.write_bytes(content)
        if isinstance(content, Executable):
            # Whoever the umask lets read it may run it.
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)
