"""Loads the extension: the runtime through cffi, and the bridge that shares its library."""

from dflowc._binding import hooks
from dflowc._binding._ffi import ffi, lib
from dflowc._values import SKIP

lib.dfpy_install()

import dflowc._binding._bridge as bridge  # noqa: E402

bridge.configure(SKIP, hooks)

__all__ = ["bridge", "ffi", "lib"]
