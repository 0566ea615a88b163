"""The Python side of nodes and calls, as the bridge sees them."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import TYPE_CHECKING, Any

from dflowc._binding import contexts
from dflowc._binding.checks import CallChecks, Complaints, queue_check
from dflowc._binding.hooks import close_generator, unknown_model
from dflowc._binding.native import bridge
from dflowc._binding.plan import CallPlan, Driver, NodePlan, PythonTarget
from dflowc._binding.queue import Queue
from dflowc._binding.torch_use import may_import_torch
from dflowc.compiler.errors import DflowError

if TYPE_CHECKING:
    from dflowc._binding.event_loop import EventLoop


def make_call_sites(node: NodePlan, call: CallPlan, replicas: int) -> list[bridge.CallSite]:
    arguments = () if call.is_low_level else call.arguments
    values = [argument.constant for argument in arguments]
    complaints = Complaints(node.name, call)
    if replicas and node.python and may_import_torch((node.python.target, *values)):
        # Only while a site lives, so that later runs share arrays again.
        bridge.expect_torch(1)
        weakref.finalize(complaints, bridge.expect_torch, -1).atexit = False
    inputs = tuple((slot, each.parameter) for slot, each in enumerate(arguments) if each.stream is not None)
    if call.kind == "queue":
        for index, (slot, _) in enumerate(inputs):
            values[slot] = Queue(index, queue_check(node.name, call, index))
    fields = (
        complaints,
        tuple(values),
        tuple(argument.keyword for argument in arguments if argument.keyword is not None),
        () if call.kind == "queue" else inputs,
        call.is_generator,
        node.batch is not None,
        bool(node.python and node.python.wants_tensors),
    )
    return [bridge.CallSite(*fields) for _ in range(replicas)]


class Models:
    """The loaded models of a node's `models=`. Its replicas in one process share them."""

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
        """`run` as C++ calls it, through RunFlowModel."""
        return list(self.run(name, *arrays))


class NodeSite:
    """One replica of a Python node. If it has a thread of its own, the bridge calls construct() and close() there."""

    def __init__(self, node: NodePlan, python: PythonTarget, start_context: Context) -> None:
        self._name = node.name
        self._has_loop = node.calls_on_loop is not None
        self._loop: EventLoop | None = None
        self._python = python
        self._start_context = start_context
        # The constructor and close() share one context, so close() can reset a variable that the constructor set.
        self._context = contexts.copy_of(start_context)
        self._calls: list[tuple[CallPlan, bridge.CallSite]] = []
        self._instance: Any = None
        self._driver: Driver | None = None

    def add_call(self, call: CallPlan, site: bridge.CallSite) -> None:
        self._calls.append((call, site))
        if not isinstance(self._python.target, type):
            site.function = CallChecks(self._name, call).guard(self._python.target)

    def construct(self) -> int | None:
        """Makes the instance. Returns the status of a flow_func class's init, which may ask to be called again."""
        status = self._construct_in_loop() if self._has_loop else self._context.run(self._construct)
        if overrides := contexts.changes(self._start_context, self._context):
            for _, site in self._calls:
                site.overrides = overrides
        return status

    def _construct_in_loop(self) -> int | None:
        loop = self._loop = self._loop or _new_loop()
        for call, site in self._calls:
            if call.is_generator:
                site.start = functools.partial(loop.start_generator, Complaints(self._name, call))
            elif call.is_async:
                site.start = loop.start_call
        try:
            status: int | None = loop.run(self._construct, self._context)
        except BaseException:
            loop.close()
            raise
        return status

    def serve(self) -> None:
        """Runs the calls of a replica that has an event loop. The bridge calls this."""
        assert self._loop is not None
        self._loop.serve()

    def _construct(self) -> int | None:
        python = self._python
        if not isinstance(python.target, type):
            return None
        if self._instance is None:
            self._instance = python.target(*python.args, **python.kwargs)
            for call, site in self._calls:
                method = getattr(self._instance, call.proc)
                site.function = (
                    self._drive().adapt(method)
                    if call.is_low_level
                    else CallChecks(self._name, call).guard(method)
                )
        return self._drive().init(getattr(self._instance, python.init_method)) if python.init_method else None

    def _drive(self) -> Driver:
        assert self._python.make_driver is not None
        self._driver = self._driver or self._python.make_driver()
        return self._driver

    def close(self) -> None:
        with contextlib.ExitStack() as steps:
            if self._loop is not None:
                steps.callback(self._loop.close)
            steps.callback(self._close_instance)
            for _, site in self._calls:
                for context, generator in iter(site.take_generator, None):
                    steps.callback(context.run, close_generator, generator)
                site.function = site.start = site.closer = None

    def _close_instance(self) -> None:
        # Dropped here, so that its finaliser runs on this thread too.
        instance, self._instance = self._instance, None
        if callable(close := getattr(instance, "close", None)):
            self._call_close(close, self._context)

    def _call_close(self, close: Callable[[], Any], context: Context) -> None:
        """Calls it to its end. The replica's event loop, if it has one, must not be running."""
        if self._loop is not None:
            self._loop.run(close, context)
        elif inspect.isawaitable(closing := context.run(close)):
            with contextlib.closing(_new_loop()) as loop:
                loop.run(lambda: closing, context)


def _new_loop() -> "EventLoop":
    # Imported here, since asyncio would add a tenth to the start of every executor.
    from dflowc._binding.event_loop import EventLoop

    return EventLoop()
