"""Files that a UDF needs, which therefore go into a bundle, and to other hosts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dflowc.compiler.stamps import Stamps


@dataclass(frozen=True)
class Attachment:
    """A file that a UDF needs. It unpickles as a path: that of its copy if the pickle took it along, or else its own."""

    path: Path
    # Files that must stay beside it, relative to its folder. A library's may begin with "..".
    companions: tuple[PurePosixPath, ...] = ()
    stamps: Stamps = ()
    # What keeps the files alive, if they are this process's private copies and so cannot change.
    keeper: object = field(default=None, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Callable[[str], str], tuple[str]]:
        return str, (str(_substitute.get()(self).path),)

    def files(self) -> list[Path]:
        """It and its companions, with no ".." in their paths."""
        folder = self.path.parent.resolve()
        return [Path(os.path.normpath(folder / str(name))) for name in (self.path.name, *self.companions)]


_substitute: ContextVar[Callable[[Attachment], Attachment]] = ContextVar(
    "substitute", default=lambda each: each
)


@contextlib.contextmanager
def pickled_as(substitute: Callable[[Attachment], Attachment]) -> Iterator[None]:
    """Meanwhile, this thread pickles each attachment as the path of its substitute."""
    token = _substitute.set(substitute)
    try:
        yield
    finally:
        _substitute.reset(token)
