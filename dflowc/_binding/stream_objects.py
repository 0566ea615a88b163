"""The objects of a class with per="stream". The runtime says when to close each; see runtime_c/src/flow/closer.c."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, Final

from dflowc._binding import contexts
from dflowc._binding.checks import CallChecks
from dflowc._binding.native import bridge
from dflowc._binding.plan import NodePlan, PythonTarget
from dflowc._binding.replica_arguments import copier_of
from dflowc._binding.sites import NodeSite

log = logging.getLogger("dflowc")

# The stream whose object is being closed, for df.context() where no call is under way.
closing_stream = contexts.private_variable("dflowc.closing_stream")

# Where the bridge's tuple of metadata has it.
_STREAM_ID: Final = 6


def current_stream() -> int | str:
    current = bridge.current()
    assert current is not None and current[3] is not None
    return current[3][_STREAM_ID]


class StreamObject:
    __slots__ = ("calls", "context", "has_ended", "instance", "overrides", "stream_id")

    def __init__(self, stream_id: int | str, python: PythonTarget, start_context: Context) -> None:
        self.stream_id = stream_id
        # The constructor and close() share one context, so close() can reset a variable that the constructor set.
        self.context = contexts.copy_of(start_context)
        self.instance = self.context.run(python.target, *python.args, **python.kwargs)
        self.overrides = contexts.changes(start_context, self.context)
        # With several procs: its generators or tasks that have not ended. Its close() must come after them.
        self.calls: set[Any] = set()
        self.has_ended = False

    def method(self, proc: str) -> Any:
        """Also lays what the constructor set over the context of the call that this thread is in."""
        for variable, value in self.overrides.items():
            variable.set(contexts.detached(variable, value))
        return getattr(self.instance, proc)

    def close(self) -> Any:
        """Runs in `context`. Lets go of the instance, and returns what its close() does, which may be awaitable."""
        closing_stream.set(self.stream_id)
        instance, self.instance = self.instance, None
        return close() if callable(close := getattr(instance, "close", None)) else None


class StreamObjects(NodeSite):
    """One replica of such a node."""

    def __init__(self, node: NodePlan, python: PythonTarget, start_context: Context) -> None:
        super().__init__(node, python, start_context)
        self._fresh_target = copier_of(python)
        self._objects: dict[int | str, StreamObject] = {}

    def _construct(self) -> None:
        for call, site in self._calls:
            may_outlast_eos = call.is_generator and len(self._calls) > 1 and self._loop is None
            function = functools.partial(self._generate if may_outlast_eos else self._call, call.proc)
            site.function = CallChecks(self._name, call).guard(function)
            site.closer = self._close_current

    def _current_object(self) -> StreamObject:
        stream_id = current_stream()
        if (found := self._objects.get(stream_id)) is None:
            found = StreamObject(stream_id, self._fresh_target(), self._start_context)
            self._objects[stream_id] = found
        return found

    def _call(self, proc: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._current_object().method(proc)(*args, **kwargs)

    def _generate(self, proc: str, /, *args: Any, **kwargs: Any) -> Any:
        result = self._call(proc, *args, **kwargs)
        return self._items_of(self._current_object(), result) if isinstance(result, Iterator) else result

    def _items_of(self, owner: StreamObject, generator: Iterator[Any]) -> Iterator[Any]:
        owner.calls.add(id(generator))
        try:
            yield from generator
        finally:
            owner.calls.discard(id(generator))
            if owner.has_ended:
                self._end(owner)

    def _close_current(self, _: object, context: Context) -> bridge.OpenCall | None:
        """The bridge calls this. It may return a task, made in `context`, that finishes the closing."""
        if (found := self._objects.pop(current_stream(), None)) is not None:
            self._end(found)
        return None

    def _end(self, ended: StreamObject) -> None:
        """Closes it now, or else when its last generator ends. One that another source feeds may still be open."""
        ended.has_ended = True
        if not ended.calls:
            self._call_close(ended.close, ended.context)

    def _last_steps(self) -> Iterator[Callable[[], object]]:
        for stream_id in list(self._objects):
            found = self._objects.pop(stream_id)
            yield functools.partial(self._call_close, found.close, found.context)

    def _close_instance(self) -> None:
        """Closes every object, oldest first. It raises the first error, and logs any others."""
        first: BaseException | None = None
        for step in self._last_steps():
            try:
                step()
            except BaseException as error:
                if first is not None:
                    log.error("%s failed to close another of its objects", self._name, exc_info=error)
                first = error if first is None else first
        if first is not None:
            raise first
