"""The Python side of nodes and calls, as the bridge sees them."""

from typing import Any

from dflowc._binding.native import bridge
from dflowc._binding.plan import CallPlan, PythonTarget
from dflowc._errors import DflowError
from dflowc._spec import compare, describe_value


class _Complaints:
    """Words the errors that the bridge finds in one call."""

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


def make_call_site(node: str, call: CallPlan) -> bridge.CallSite:
    arguments = call.arguments
    return bridge.CallSite(
        _Complaints(node, call),
        tuple(argument.constant for argument in arguments),
        tuple(argument.keyword for argument in arguments if argument.keyword is not None),
        tuple((slot, each.parameter) for slot, each in enumerate(arguments) if each.stream is not None),
    )


class NodeSite:
    """A Python node. For a class, the bridge calls construct() and close() on the node's own thread."""

    def __init__(self, python: PythonTarget) -> None:
        self._python = python
        self._calls: list[tuple[str, bridge.CallSite]] = []
        self._instance: Any = None

    def add_call(self, proc: str, site: bridge.CallSite) -> None:
        self._calls.append((proc, site))
        site.function = self._python.target

    def construct(self) -> None:
        instance = self._python.target(*self._python.args, **self._python.kwargs)
        for proc, site in self._calls:
            site.function = getattr(instance, proc)
        self._instance = instance

    def close(self) -> None:
        # Dropped here, so that its finaliser runs on this thread too.
        instance, self._instance = self._instance, None
        for _, site in self._calls:
            site.function = None
        close = getattr(instance, "close", None)
        if callable(close):
            close()
