"""Loads the extension: the runtime through cffi, and the bridge that shares its library."""

import sys
from pathlib import Path

from dflowc._binding import _ffi, hooks
from dflowc._binding._ffi import ffi, lib
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP

# Importing the extension has turned it on, unless the user forbade that.
if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
    raise DflowError(
        "misconfig.option", "dflowc needs the GIL, which is off", hint="drop PYTHON_GIL=0 or -X gil=0"
    )

# The extension has put this module in sys.modules.
import dflowc._binding._bridge as bridge

bridge.configure(SKIP, hooks)

# Of what was compiled with the package. In an editable install, it is not this file's.
FOLDER = Path(_ffi.__file__).parent

__all__ = ["FOLDER", "bridge", "ffi", "lib"]
