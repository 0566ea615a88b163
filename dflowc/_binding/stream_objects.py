"""The objects of a class with per="stream". The runtime says when to close each; see runtime_c/src/flow/closer.c."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, Final

from dflowc._binding import contexts
from dflowc._binding.checks import CallChecks
from dflowc._binding.hooks import close_generator
from dflowc._binding.native import bridge
from dflowc._binding.plan import CallPlan, PythonTarget
from dflowc._binding.replica_arguments import copier_of
from dflowc.compiler.values import SKIP

log = logging.getLogger("dflowc")

# The stream whose object is being closed with the run, when there is no call to tell df.context().
closing_stream = contexts.private_variable("dflowc.closing_stream")

# Where the bridge's tuple of metadata has it.
_STREAM_ID: Final = 6


def _current_stream() -> int | str:
    current = bridge.current()
    assert current is not None and current[3] is not None
    return current[3][_STREAM_ID]


class _StreamObject:
    __slots__ = ("context", "generator_count", "has_ended", "instance", "overrides")

    def __init__(self, python: PythonTarget, start_context: Context) -> None:
        # The constructor and close() share one context, so close() can reset a variable that the constructor set.
        self.context = contexts.copy_of(start_context)
        self.instance = self.context.run(python.target, *python.args, **python.kwargs)
        self.overrides = contexts.changes(start_context, self.context)
        self.generator_count = 0
        self.has_ended = False

    def method(self, proc: str) -> Any:
        """Also lays what the constructor set over the context of the call that this thread is in."""
        for variable, value in self.overrides.items():
            variable.set(contexts.detached(variable, value))
        return getattr(self.instance, proc)

    def items_of(self, generator: Iterator[Any]) -> Iterator[Any]:
        self.generator_count += 1
        try:
            yield from generator
        finally:
            self.generator_count -= 1
            if self.has_ended:
                self.close()

    def close(self) -> None:
        """Closes it now, or else when its last generator ends. One that another source feeds may still be open."""
        self.has_ended = True
        if self.generator_count > 0:
            return
        instance, self.instance = self.instance, None
        if callable(close := getattr(instance, "close", None)):
            self.context.run(close)


class StreamObjects:
    """One replica of such a node. The bridge uses it as it does a `NodeSite`, on the replica's own thread."""

    def __init__(self, name: str, python: PythonTarget, start_context: Context, has_loop: bool) -> None:
        self._name = name
        self._fresh_target = copier_of(python)
        self._start_context = start_context
        self._calls: list[tuple[CallPlan, bridge.CallSite]] = []
        self._objects: dict[int | str, _StreamObject] = {}

    def add_call(self, call: CallPlan, site: bridge.CallSite) -> None:
        self._calls.append((call, site))

    def construct(self) -> None:
        for call, site in self._calls:
            may_outlast_eos = call.is_generator and len(self._calls) > 1
            function = functools.partial(self._generate if may_outlast_eos else self._call, call.proc)
            site.function = CallChecks(self._name, call).guard(function)
            site.closer = self._close_current

    def _current_object(self) -> _StreamObject:
        stream_id = _current_stream()
        if (found := self._objects.get(stream_id)) is None:
            found = self._objects[stream_id] = _StreamObject(self._fresh_target(), self._start_context)
        return found

    def _call(self, proc: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._current_object().method(proc)(*args, **kwargs)

    def _generate(self, proc: str, /, *args: Any, **kwargs: Any) -> Any:
        result = self._call(proc, *args, **kwargs)
        return self._current_object().items_of(result) if isinstance(result, Iterator) else result

    def _close_current(self) -> Any:
        if (found := self._objects.pop(_current_stream(), None)) is not None:
            found.close()
        return SKIP

    def _last_steps(self) -> Iterator[Callable[[], None]]:
        for _, site in self._calls:
            site.function = site.closer = None
            for context, generator in iter(site.take_generator, None):
                yield functools.partial(context.run, close_generator, generator)
        for stream_id in list(self._objects):
            found = self._objects.pop(stream_id)
            found.context.run(closing_stream.set, stream_id)
            yield found.close

    def close(self) -> None:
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
