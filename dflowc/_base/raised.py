"""Describes an exception in a UDF, in a form that can be sent to another process."""

import traceback
from typing import Any, NamedTuple

from dflowc.compiler.errors import DflowError, summarize, user_traceback


class Raised(NamedTuple):
    type_name: str
    summary: str
    traceback: str
    wrote_to_an_input: bool
    # The report of a DflowError that dflowc raised about this very call, which keeps its code.
    own_report: dict[str, Any] | None


def _raising_module(error: BaseException) -> str:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return str(modules[-1]) if modules else ""


def _is_about_this_call(step: str, error: DflowError) -> bool:
    """Whether dflowc raised the error about this call, and not about a graph that the UDF runs itself."""
    if step == "bridge" or error.code in ("resource.memory", "runtime.deadlock"):
        return True
    return _raising_module(error).startswith(("dflowc._binding.low_level", "dflowc._binding.checks"))


def describe(step: str, error: BaseException) -> Raised:
    summary = summarize(error)
    return Raised(
        type(error).__name__,
        summary,
        user_traceback(error),
        isinstance(error, ValueError | TypeError) and ("read-only" in summary or "readonly" in summary),
        error.report if isinstance(error, DflowError) and _is_about_this_call(step, error) else None,
    )
