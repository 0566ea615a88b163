"""Packages that only some features need."""

import importlib
from typing import Any

from dflowc.compiler.errors import DflowError


def require_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = f'install the extra: pip install ".[{extra}]" in a clone of dflowc'
        raise DflowError("build.plugin_missing", f"{feature} needs {module}: {error}", hint=hint) from None
