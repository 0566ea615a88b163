"""Says what to do about a message of the dynamic loader's, whose own words seldom name the cause."""

import contextlib
import re
from pathlib import Path

from dflowc.compiler.build.scratch import is_noexec

_UNMAPPED = re.compile(r"(/.*): (failed to map segment|cannot map zero-fill pages)")
_HINTS = {
    r"^[^/]*: cannot open shared object file": "install that library, or add its folder to LD_LIBRARY_PATH",
    r"version `(GLIBC|GLIBCXX|CXXABI|GCC)_[\d.]+' not found": (
        "it was built for a later C or C++ library than this process has: build it again here, with a CXX that matches"
    ),
}


def load_hint(message: str) -> str | None:
    """`message` is what dlerror() gave."""
    if unmapped := _UNMAPPED.match(message):
        with contextlib.suppress(OSError):
            if is_noexec(folder := Path(unmapped[1]).parent):
                return (
                    f"{folder} is on a file system that is mounted noexec: "
                    "set DFLOWC_CACHE_DIR to a folder on another, or move the bundle or library there"
                )
        return (
            "the process is out of address space, or the library is on a file system that is mounted noexec"
        )
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, message)), None)
