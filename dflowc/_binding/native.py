"""Loads the extension: the runtime through cffi, and the bridge that shares its library."""

from pathlib import Path

from dflowc._binding import _ffi, hooks
from dflowc._binding._ffi import ffi, lib
from dflowc._values import SKIP

lib.dfpy_install()

import dflowc._binding._bridge as bridge  # noqa: E402

bridge.configure(SKIP, hooks)

# Of what was compiled with the package. In an editable install, it is not this file's.
FOLDER = Path(_ffi.__file__).parent

__all__ = ["FOLDER", "bridge", "ffi", "lib"]
