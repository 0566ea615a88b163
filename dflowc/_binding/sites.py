"""The Python side of nodes and calls, as the bridge sees them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from dflowc._binding.hooks import close_generator, unknown_model
from dflowc._binding.native import bridge
from dflowc._binding.plan import CallPlan, Driver, NodePlan, PythonTarget
from dflowc._binding.queue import Queue
from dflowc._errors import DflowError
from dflowc._spec import compare, describe_value
from dflowc._values import SKIP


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


def make_call_site(node: NodePlan, call: CallPlan) -> bridge.CallSite:
    arguments = () if call.is_low_level else call.arguments
    values = [argument.constant for argument in arguments]
    inputs = tuple((slot, each.parameter) for slot, each in enumerate(arguments) if each.stream is not None)
    if call.kind == "queue":
        for index, (slot, _) in enumerate(inputs):
            values[slot] = Queue(index)
    return bridge.CallSite(
        _Complaints(node.name, call),
        tuple(values),
        tuple(argument.keyword for argument in arguments if argument.keyword is not None),
        () if call.kind == "queue" else inputs,
        call.is_generator,
        node.batch is not None,
        bool(node.python and node.python.wants_tensors),
    )


def _sending_nothing(proc: Callable[[], None]) -> Callable[[], Any]:
    """A low-level proc has sent its outputs itself."""

    def call() -> Any:
        proc()
        return SKIP

    return call


class Models:
    """Those that a node may run. Its replicas in one process share them."""

    def __init__(self, node: str, openers: Mapping[str, Callable[[], Any]]) -> None:
        try:
            self._sessions = {name: open_model() for name, open_model in openers.items()}
        except DflowError as error:
            error.node = error.report["node"] = node
            raise

    def run(self, name: str, /, *arrays: Any, **by_input_name: Any) -> tuple[Any, ...]:
        if name not in self._sessions:
            raise unknown_model(name, self._sessions)
        results: tuple[Any, ...] = self._sessions[name].run(*arrays, **by_input_name)
        return results

    def run_list(self, name: str, arrays: list[Any]) -> list[Any]:
        """For RunFlowModel."""
        return list(self.run(name, *arrays))


class NodeSite:
    """One replica of a Python node. If it has a thread of its own, the bridge calls construct() and close() there."""

    def __init__(self, python: PythonTarget) -> None:
        self._python = python
        self._calls: list[tuple[CallPlan, bridge.CallSite]] = []
        self._instance: Any = None
        self._driver: Driver | None = None

    def add_call(self, call: CallPlan, site: bridge.CallSite) -> None:
        self._calls.append((call, site))
        site.function = self._python.target

    def construct(self) -> int | None:
        """Gives the status of a low-level class's init, and is called again if that asks for it."""
        python = self._python
        if not isinstance(python.target, type):
            return None
        if self._instance is None:
            self._instance = python.target(*python.args, **python.kwargs)
            for call, site in self._calls:
                method = getattr(self._instance, call.proc)
                site.function = _sending_nothing(self._drive().adapt(method)) if call.is_low_level else method
        return self._drive().init(getattr(self._instance, python.init_method)) if python.init_method else None

    def _drive(self) -> Driver:
        assert self._python.make_driver is not None
        self._driver = self._driver or self._python.make_driver()
        return self._driver

    def close(self) -> None:
        # Dropped here, so that its finaliser runs on this thread too.
        instance, self._instance = self._instance, None
        with contextlib.ExitStack() as steps:
            if callable(close := getattr(instance, "close", None)):
                steps.callback(close)
            for _, site in self._calls:
                steps.callback(close_generator, site.generator)
                site.function = None
                del site.generator
