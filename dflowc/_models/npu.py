"""`df.npu_model`."""

import functools
from typing import Any, TypeVar, overload

from dflowc._base.extras import require_extra
from dflowc._udf.python import Decorator, declare
from dflowc.compiler.errors import DflowError

_C = TypeVar("_C", bound=type)


def _declare(cls: Any, options: dict[str, Any], *, is_decorator: bool) -> Any:
    torch = require_extra("torch", "torch", "df.npu_model")
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        hint = "give the class, and construct it in the graph, so that it is built where it runs: Net(...)(stream)"
        raise DflowError(
            "misconfig.option", f"npu_model takes a torch.nn.Module class, not {cls!r:.60}", hint=hint
        )
    return declare(cls, {**options, "device": options.get("device") or "auto"}, is_decorator=is_decorator)


@overload
def npu_model(cls: _C, /, **options: Any) -> _C: ...
@overload
def npu_model(**options: Any) -> Decorator: ...
def npu_model(cls: Any = None, /, **options: Any) -> Any:
    """`df.pyflow` for a `torch.nn.Module` class: it is built on its device, and called in inference mode.

    Args:
        cls: The class, and not an instance. Without it, this returns a decorator.
        options: As for `df.pyflow`. `device=` insists on "npu", "cuda" or "cpu"; by default it is the first that is there.
    """
    if cls is None:
        return functools.partial(_declare, options=options, is_decorator=True)
    return _declare(cls, options, is_decorator=not options)


npu_model.__module__ = "dflowc"
