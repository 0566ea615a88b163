"""Tells the user's own files from Python's and from installed packages'."""

import functools
import site
import sysconfig


@functools.cache
def _folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{folder}/" for folder in (*paths, *site.getsitepackages(), site.getusersitepackages()))


def is_installed(file: str) -> bool:
    return file.startswith(_folders()) or "/site-packages/" in file or "/dist-packages/" in file
