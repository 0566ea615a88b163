"""The context variables that UDFs see. NumPy's error state and the decimal context are two of them.

Each call runs in a copy of the context that its transaction was submitted in, or else that the run was started in.
So what a call sets reaches neither its caller nor another call. What a class's constructor sets is laid over each of
its calls' contexts. runtime_c/python/context.c does the part that each message pays for.
"""

import decimal
import operator
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from dflowc._binding.native import bridge

_DECIMAL_SETTINGS = operator.attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")
_UNSET = object()

# The decimal module does not export its variable, so it is found by having the module set it.
_probe = Context()
_probe.run(decimal.getcontext)
# What a copy of a context gets in place of a variable's value. A decimal context is changed in place, as in
# `getcontext().prec = 5`, so sharing it would carry a UDF's change to its caller.
_detachers: dict[ContextVar[Any], Callable[[Any], Any]] = dict.fromkeys(_probe, decimal.Context.copy)


def private_variable(name: str) -> ContextVar[Any]:
    """A variable that is None by default, and that UDFs do not inherit."""
    variable: ContextVar[Any] = ContextVar(name, default=None)
    _detachers[variable] = lambda _: None
    return variable


def detached(variable: ContextVar[Any], value: Any) -> Any:
    """What a copy of a context has in place of this value."""
    return _detachers[variable](value) if variable in _detachers else value


def snapshot() -> Context:
    """A copy of the current context, which later changes do not reach."""
    return bridge.snapshot_context()


def copy_of(context: Context) -> Context:
    """A copy of a snapshot, to run code in."""
    return context.copy().run(snapshot)


def _has(context: Context, variable: ContextVar[Any], value: Any) -> bool:
    own = context.get(variable, _UNSET)
    if own is value or variable not in _probe:
        return own is value
    # A context without a decimal context gets the default one as soon as it computes.
    settings = _DECIMAL_SETTINGS(decimal.Context() if own is _UNSET else own)
    return bool(settings == _DECIMAL_SETTINGS(value))


def changes(before: Context, after: Context) -> dict[ContextVar[Any], Any]:
    """The variables that were set in `after`, which began as a copy of `before`."""
    return {variable: value for variable, value in after.items() if not _has(before, variable, value)}


def merge(start: Context, members: list[Context]) -> Context:
    """A batch's context. A variable that differs between its members has the value that the run started with."""
    merged = start.copy()
    for variable, value in members[0].items():
        if all(_has(member, variable, value) for member in members):
            merged.run(variable.set, value)
    return merged


bridge.configure_contexts(_detachers, merge)
