"""Files that a UDF needs, which therefore go into a bundle, and to other hosts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dflowc._stamps import Stamps


@dataclass(frozen=True)
class Attachment:
    """In a pickle that takes it along, it becomes the path of the copy; in any other, its own path."""

    path: Path
    # Files that must stay beside it, from its folder.
    companions: tuple[PurePosixPath, ...] = ()
    stamps: Stamps = ()
    # Deletes them when the last reference goes, if they are temporary.
    keeper: object = field(default=None, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Callable[[str], str], tuple[str]]:
        return str, (str(self.path),)
