"""The checks of a call that its wrapper cannot make, since it sees neither constants nor what a queue gives."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from dflowc._binding.hooks import close_generator
from dflowc._binding.plan import CallPlan
from dflowc._errors import DflowError
from dflowc._spec import Parts, accepts, compare, describe_value, from_parts, layout_of

Check = Callable[[Any], None]


class Complaints:
    """Words the errors that are found in one call, here or by the bridge."""

    def __init__(self, node: str, call: CallPlan) -> None:
        self._node = node
        self._proc = node if call.proc == "__call__" else f"{node}.{call.proc}"
        self._place = f", {call.location}" if call.location else ""
        self._senders = [argument.sender for argument in call.arguments if argument.stream is not None]
        self._output_count = call.output_count

    def mismatch(
        self,
        value: Any,
        is_output: int,
        index: int,
        port: str,
        expected: str,
        size_name: str | None,
        size: int,
    ) -> DflowError:
        received = describe_value(value)
        if is_output:
            which = f"output {index}" if self._output_count > 1 else "its result"
            message = f"{self._node} returned what its own annotation does not allow"
            detail = compare((expected, f"{which}{self._place}"), (received, ""))
        else:
            message = f"{self._node} cannot take what {self._senders[index]} gives"
            detail = compare(
                (expected, f"{self._proc}({port}){self._place}"), (received, self._senders[index])
            )
        if size_name is not None:
            detail += f"\n{size_name} is already {size} in this call"
        facts = {"expected": expected, "received": received}
        return DflowError("misconfig.type", message, detail=detail, facts=facts)

    def wrong_count(self, result: Any) -> DflowError:
        gave = (
            f"{len(result)} values" if isinstance(result, tuple | list) else f"one {describe_value(result)}"
        )
        return DflowError(
            "runtime.udf_failed",
            f"{self._proc} has {self._output_count} outputs, but returned {gave}{self._place}",
            hint=f"return a tuple of {self._output_count}, with df.SKIP where there is nothing",
        )


def queue_check(node: str, call: CallPlan, index: int) -> Check | None:
    """For each value that a Queue function reads from this input."""
    argument = [each for each in call.arguments if each.stream is not None][index]
    if argument.spec is None:
        return None
    spec, complaints = from_parts(*argument.spec), Complaints(node, call)

    def check(value: Any) -> None:
        if not (accepts(spec, value, {}) or (value is None and argument.optional)):
            raise complaints.mismatch(value, False, index, argument.port, str(spec), None, 0)

    return check


class ConstantSizes:
    """Holds the streams and results of a call to the named sizes that its constants have fixed."""

    def __init__(self, node: str, call: CallPlan) -> None:
        self._call = call
        self._complaints = Complaints(node, call)
        self._sizes: dict[str, int] = {}
        for each in call.arguments:
            if each.stream is None and each.spec is not None:
                accepts(from_parts(*each.spec), each.constant, self._sizes)
        streams = [(slot, each) for slot, each in enumerate(call.arguments) if each.stream is not None]
        self._inputs = [
            (slot, check)
            for index, (slot, each) in enumerate(streams)
            if (check := self._check_of(each.spec, False, index, each.port))
        ]
        self._outputs = [
            (index, check)
            for index, spec in enumerate(call.output_specs)
            if (check := self._check_of(spec, True, index, ""))
        ]

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function itself, unless a constant shares a name with a stream or a result."""
        return functools.partial(self._checked_call, function) if self._inputs or self._outputs else function

    def _check_of(self, parts: Parts | None, is_output: bool, index: int, port: str) -> Check | None:
        if parts is None or not (shape := parts[1]):
            return None
        fixed = [
            (axis, name, self._sizes[name])
            for axis, name in enumerate(shape)
            if isinstance(name, str) and name in self._sizes
        ]

        def check(value: Any) -> None:
            # Anything else that is wrong with it is for the wrapper to find.
            if (layout := layout_of(value)) is None or len(layout[1]) != len(shape):
                return
            for axis, name, size in fixed:
                if layout[1][axis] != size:
                    expected = str(from_parts(*parts))
                    raise self._complaints.mismatch(value, is_output, index, port, expected, name, size)

        return check if fixed else None

    def _checked_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        for slot, check in self._inputs:
            check(values[slot])
        result = function(*args, **kwargs)
        return self._checked_items(iter(result)) if self._call.is_generator else self._checked(result)

    def _checked(self, result: Any) -> Any:
        results = result if self._call.output_count > 1 else (result,)
        if isinstance(results, tuple | list) and len(results) == self._call.output_count:
            for index, check in self._outputs:
                check(results[index])
        return result

    def _checked_items(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            # Nothing here keeps an item, which would make it a copy.
            yield from map(self._checked, items)
        finally:
            close_generator(items)
