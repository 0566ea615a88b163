"""Tells the user's own files from Python's and from installed packages'."""

import contextlib
import functools
import os
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# The folder of dflowc, which also holds the templates, the headers and the runtime's sources.
PACKAGE = Path(__file__).parent.parent


@functools.cache
def _folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{folder}/" for folder in (*paths, *site.getsitepackages(), site.getusersitepackages()))


def _files_of(metadata: Path) -> Iterator[str]:
    """The files that an installer put beside this folder. An editable install lists none of its sources."""
    import csv

    with contextlib.suppress(OSError):
        if metadata.suffix == ".dist-info":
            lines = (metadata / "RECORD").read_text("utf-8", "surrogateescape").splitlines()
            yield from (row[0] for row in csv.reader(lines) if row)
        else:
            lines = (metadata / "installed-files.txt").read_text("utf-8", "surrogateescape").splitlines()
            yield from (line.removeprefix("../") for line in lines)


@functools.lru_cache(1024)
def _installed_in(folder: Path, changed_at: int) -> frozenset[str]:
    """`changed_at` makes a later install into the folder miss the cache."""
    names = (name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))  # noqa: PTH208
    return frozenset(file for name in names for file in _files_of(folder / name))


@functools.lru_cache(16384)
def _is_recorded(file: str) -> bool:
    """Whether it was installed into a folder of the user's choice, as `pip install --target` does."""
    path = Path(file)
    for folder in path.parents if path.is_absolute() else ():
        with contextlib.suppress(OSError, ValueError):
            if folder.suffix in (".egg", ".whl"):
                return True
            if str(path.relative_to(folder)) in _installed_in(folder, folder.stat().st_mtime_ns):
                return True
    return False


def is_installed(file: str) -> bool:
    return (
        file.startswith(_folders())
        or "/site-packages/" in file
        or "/dist-packages/" in file
        or _is_recorded(file)
    )
