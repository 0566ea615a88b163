"""The objects of a class with per="stream", on a replica that has an event loop.

The runtime lets the calls of different objects overlap, and makes those of one object's proc one after another.
"""

import asyncio
import collections
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context
from typing import Any

from dflowc._binding.native import bridge
from dflowc._binding.plan import NodePlan, PythonTarget
from dflowc._binding.stream_objects import StreamObject, StreamObjects, current_stream
from dflowc.compiler.values import SKIP, Skip


class AsyncStreamObjects(StreamObjects):
    def __init__(self, node: NodePlan, python: PythonTarget, start_context: Context) -> None:
        super().__init__(node, python, start_context)
        self._call_timeout: float | None = node.descriptor["call_timeout"]
        self._concurrency = node.calls_on_loop
        # The closings that no call waits for. One that fails stays here, to be raised when the run ends.
        self._late_closings: set[asyncio.Task[None]] = set()

    def _construct(self) -> None:
        super()._construct()
        for call, site in self._calls:
            if len(self._calls) > 1 and (call.is_generator or call.is_async):
                site.start = functools.partial(self._start_and_note, site.start)

    def _start_and_note(self, start: Any, result: Any, context: Context) -> Any:
        if (call := start(result, context)) is not None:
            calls = self._current_object().calls
            calls.add(call)
            call.task.add_done_callback(lambda _: calls.discard(call))
        return call

    def _close_current(self, _: object, context: Context) -> bridge.OpenCall | None:
        assert self._loop is not None
        if (ended := self._objects.pop(current_stream(), None)) is None:
            return None
        if ended.calls:
            work = _close_after_calls(ended)
        elif inspect.isawaitable(result := ended.context.run(ended.close)):
            work = _await(result)
        else:
            return None
        closing = asyncio.Task(work, context=ended.context)
        # A call that another source feeds may go on for long, and must not hold up this stream.
        if any(call.is_open() and not call.is_cancelled for call in ended.calls):
            self._late_closings.add(closing)
            closing.add_done_callback(self._forget_if_closed)
            return None
        return self._loop.start_call(self._see_through(closing), context)

    def _forget_if_closed(self, closing: "asyncio.Task[None]") -> None:
        if closing.cancelled() or closing.exception() is None:
            self._late_closings.discard(closing)

    async def _see_through(self, closing: "asyncio.Task[None]") -> Skip:
        """A close() goes on when its transaction is cancelled. Only call_timeout cuts it short."""
        deadline = self._call_timeout and asyncio.get_running_loop().time() + self._call_timeout
        try:
            await asyncio.wait([closing])
        except asyncio.CancelledError:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await closing
            raise
        closing.result()
        return SKIP

    def _last_steps(self) -> Iterator[Callable[[], object]]:
        for closing in list(self._late_closings):
            yield functools.partial(closing.get_loop().run_until_complete, closing)
        self._late_closings.clear()
        assert self._loop is not None
        # As many objects close at once as calls may overlap, since a run that is cancelled has 5 s for them all.
        closings: collections.deque[asyncio.Task[BaseException | None]] = collections.deque()
        for stream_id in list(self._objects):
            if len(closings) == self._concurrency:
                yield functools.partial(_finish, closings.popleft())
            ended = self._objects.pop(stream_id)
            closings.append(asyncio.Task(_try_to_close(ended), loop=self._loop.loop, context=ended.context))
        while closings:
            yield functools.partial(_finish, closings.popleft())


async def _try_to_close(ended: StreamObject) -> BaseException | None:
    """Returns its error, since a SystemExit that a task raises would stop the loop under the other closings."""
    try:
        await _close_after_calls(ended)
    except BaseException as error:
        return error
    return None


def _finish(closing: "asyncio.Task[BaseException | None]") -> None:
    if (error := closing.get_loop().run_until_complete(closing)) is not None:
        raise error


async def _await(result: Awaitable[Any]) -> None:
    await result


async def _close_after_calls(ended: StreamObject) -> None:
    while ended.calls:
        await asyncio.wait([call.task for call in ended.calls])
    if inspect.isawaitable(result := ended.close()):
        await result
