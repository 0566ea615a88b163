"""Traces one call of a function into a kernel."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dflowc.compiler import specs
from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import Expr, const, size
from dflowc.compiler.native.printing import type_text
from dflowc.compiler.native.tensors import DTYPES, Kernel

# They register what they implement.
from dflowc.compiler.native.tracing import building, indexing, reductions, session, ufuncs, views  # noqa: F401
from dflowc.compiler.native.tracing.effects import Effects, active_effects
from dflowc.compiler.native.tracing.interception import intercepted
from dflowc.compiler.native.tracing.operands import traced
from dflowc.compiler.native.tracing.session import Refusal, Session, require
from dflowc.compiler.native.tracing.symbols import Traced
from dflowc.compiler.specs import MAX_RANK, Spec


@dataclass(frozen=True)
class Given:
    """An argument: a stream that is to meet `spec`, or a constant."""

    parameter: str
    keyword: str | None
    spec: Spec | None
    is_stream: bool
    constant: Any = None


def trace(
    name: str, function: Callable[..., Any], given: Sequence[Given], outputs: Sequence[Spec | None]
) -> Kernel:
    """Raises a Refusal, or what the function raises.

    Most functions run once. One that has an effect runs again, because a first call may fill a cache: the second must
    have none, and give the same kernel. One that could fail under a `try` or `with` runs again with that failure
    injected, which must not be caught.
    """

    def run(current: Session) -> Kernel:
        token = session.active.set(current)
        try:
            return _kernel(name, function, given, outputs)
        finally:
            session.active.reset(token)

    def refuse_caught_errors(current: Session) -> None:
        for number, refusal in current.guarded.values():
            probe = Session(Effects(is_strict=False), fail_at=number)
            with contextlib.suppress(Exception, Refusal):
                run(probe)
            if probe.has_returned or probe.refusal:
                raise refusal

    effects = Effects(is_strict=False)
    current = Session(effects)
    try:
        kernel = run(current)
    except Refusal as refusal:
        if refusal.code == "misconfig.type":
            refuse_caught_errors(current)
        raise
    if effects.found:
        current = Session(Effects(is_strict=True))
        if run(current).digest() != kernel.digest():
            raise Refusal(
                "computes something else in its second call than in its first",
                "native code keeps no state: pass what changes in as a stream",
            )
    refuse_caught_errors(current)
    return kernel


def _kernel(
    name: str, function: Callable[..., Any], given: Sequence[Given], outputs: Sequence[Spec | None]
) -> Kernel:
    values = [_input(each, given[:at]) if each.is_stream else each.constant for at, each in enumerate(given)]
    inputs = tuple(value.tensor for value, each in zip(values, given, strict=True) if each.is_stream)
    results = _results(_call_watched(function, values, given), len(outputs))
    named = {extent.attr: extent for each in inputs for extent in each.shape if extent.op == "size"}
    for at, (result, spec) in enumerate(zip(results, outputs, strict=True)):
        _require_spec(result, spec, f"output {at}" if len(outputs) > 1 else "its result", named)
    tensors, checks = tuple(each.tensor for each in results), tuple(session.builder().checks)
    return Kernel(name, inputs, tensors, tuple(each.is_scalar for each in results), checks)


def _call_watched(function: Callable[..., Any], values: list[Any], given: Sequence[Given]) -> Any:
    current, effects = session.active.get(), active_effects()
    effects.state.watch("its own state", function)
    for each in given:
        if not each.is_stream:
            effects.state.watch(each.parameter, each.constant)
    pairs = list(zip(values, given, strict=True))
    args = [value for value, each in pairs if each.keyword is None]
    kwargs = {each.keyword: value for value, each in pairs if each.keyword is not None}
    function = intercepted(function)
    try:
        with effects.watching():
            returned = _call_traced(function, args, kwargs)
    except (Exception, Refusal):
        # A handler may have turned the refusal into another error.
        if current.refusal is None:
            raise
    if current.refusal is not None:
        raise current.refusal
    current.has_returned = True
    current.finish()
    effects.finish()
    return returned


def _call_traced(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Its frame marks where the user's frames begin."""
    return function(*args, **kwargs)


def _input(given: Given, earlier: Sequence[Given]) -> Traced:
    dtype, shape = (specs.dtype_name(given.spec), specs.sizes(given.spec)) if given.spec else (None, None)
    if dtype not in DTYPES or shape is None:
        problem = (
            f"takes {given.parameter} as {given.spec}" if given.spec else f"has no spec for {given.parameter}"
        )
        hint = 'give it one dtype of bool, integers or floats, and a rank: Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]'
        raise Refusal(problem, hint)
    repeats = sum(each.parameter == given.parameter for each in earlier)
    name = f"{given.parameter}[{repeats}]" if repeats else given.parameter
    extents = tuple(size(each) if isinstance(each, str) else const(each) for each in shape)
    return Traced(session.builder().make("input", str(dtype), extents, (), name), is_input=True)


def _results(returned: Any, count: int) -> list[Traced]:
    is_many = isinstance(returned, tuple | list)
    if count == 0:
        raise Refusal("has no output", "native code has no other effect: return an array")
    if (len(returned) if is_many else 1) != count or (is_many and count == 1):
        what = f"a {type(returned).__name__} of {len(returned)}" if is_many else "one value"
        hint = "for several outputs, annotate it `-> tuple[A, B]` or give it outputs=2"
        raise Refusal(f"has {count} output(s), but returns {what}", hint)
    results = list(returned) if is_many else [returned]
    for each in results:
        if not isinstance(each, np.ndarray | np.generic):
            what = each.__class__.__name__
            hint = "return arrays or NumPy scalars, such as np.float32(scale); to skip messages, use a Python UDF"
            raise Refusal(f"returns a Python {what}", hint)
        if each.ndim > MAX_RANK:
            raise Refusal(f"returns an array of {each.ndim} axes", f"the limit is {MAX_RANK}")
    return [traced(each) for each in results]


def _require_spec(result: Traced, spec: Spec | None, which: str, named: dict[str, Expr]) -> None:
    if spec is None:
        return
    dtype, wanted, shape = specs.dtype_name(spec), specs.sizes(spec), result.tensor.shape
    is_possible = (dtype is None or specs.dtype_matches(dtype, result.dtype)) and (
        wanted is None or len(wanted) == len(shape)
    )
    conditions = [
        scalars.apply("equal", found, named.setdefault(each, found) if isinstance(each, str) else const(each))
        for each, found in zip(wanted or (), shape, strict=False)
    ]
    if not is_possible or any(each.fixed == 0 for each in conditions):
        problem = f"returns {type_text(result.tensor.dtype, shape)}, but {which} is annotated {spec}"
        raise Refusal(
            problem, "nothing is converted silently: use .astype(...), or change the spec", "misconfig.type"
        )
    sizes = [part for extent in shape for part in (" ", extent)][1:]
    message = (
        f"it returned what its own annotation does not allow\nexpected  {spec}\nreceived  {result.dtype}[",
        *sizes,
        "]",
    )
    for holds in conditions:
        require(holds, *message, is_spec=True)
