"""A replica's event loop, and the tasks that make its calls.

The runtime wakes the loop through an eventfd, and then opens, resumes and cancels calls from inside it. Each task hands
its result or item to the runtime before it suspends again, so no other task can change a value that has been given.
runtime_c/src/local/event_loop.c is the other half.
"""

import asyncio
import contextlib
import inspect
import math
import os
import selectors
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import Context
from typing import Any

from dflowc._base import stacks
from dflowc._binding import contexts
from dflowc._binding.checks import Complaints
from dflowc._binding.hooks import close_async_generator, close_generator
from dflowc._binding.native import bridge
from dflowc.compiler.values import SKIP, Skip

# A generator that never awaits lets the other tasks run after this many items.
_ITEMS_PER_TURN = 64
# A turn of the loop that has lasted this long is reported as blocking it.
_BLOCKING_SECONDS = 0.1

# By thread.
_serving: dict[int, "EventLoop"] = {}
_current_call = contexts.private_variable("dflowc.open_call")
bridge.configure_open_calls(_current_call)


class _Selector(selectors.EpollSelector):
    """Counts the loop's turns, and tells the runtime when the loop waits, so that explain() can see it is blocked."""

    turns = 0
    is_serving = False
    # By time.monotonic(); infinite while the loop waits.
    turn_began = math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.turns += 1
        if not self.is_serving:
            return super().select(timeout)
        self.turn_began = math.inf
        bridge.set_loop_waiting(True)
        try:
            return super().select(timeout)
        finally:
            bridge.set_loop_waiting(False)
            self.turn_began = time.monotonic()


class _Call(bridge.OpenCall):
    """One call's task. The runtime calls resume() and cancel()."""

    __slots__ = ("_is_cancelled", "_is_closing", "_loop", "_owner", "_room", "_task", "_work")

    def __init__(self, owner: "EventLoop", work: Any, context: Context, is_generator: bool) -> None:
        """`work` is an async iterator if `is_generator`, and otherwise an awaitable."""
        self._owner, self._loop, self._work = owner, owner.loop, work
        self._is_cancelled = self._is_closing = False
        self._room: asyncio.Future[None] | None = None
        self._task = asyncio.Task(self._run(is_generator), loop=self._loop, context=context)
        self._task.add_done_callback(self._ensure_delivery)
        owner.calls[self] = None

    @property
    def task(self) -> "asyncio.Task[None]":
        return self._task

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def locate(self) -> str | None:
        return stacks.locate_await(self._work) if self._room is None else None

    def resume(self) -> None:
        if self._room is not None and not self._room.done():
            self._room.set_result(None)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._room is not None:
            self.resume()
        else:
            # A task that is cancelled before its first step runs no code, and so would never await the UDF's coroutine.
            self._loop.call_soon(self._interrupt)

    def _interrupt(self) -> None:
        if self.is_open() and not self._is_closing:
            self._task.cancel()

    async def _run(self, is_generator: bool) -> None:
        _current_call.set(self)
        try:
            self.outcome = await (self._give_items(self._work) if is_generator else self._work)
        except BaseException as error:
            is_expected = self._is_cancelled and isinstance(error, asyncio.CancelledError)
            self.outcome = SKIP if is_expected else error
        else:
            is_expected = True
        # A future would keep a second reference to its result.
        self._work = None
        if is_expected:
            self.deliver_result()
        else:
            self.deliver_error()

    def _ensure_delivery(self, task: "asyncio.Task[None]") -> None:
        """The UDF's own code may cancel every task of the loop, and Ctrl-C may strike anywhere."""
        del self._task, self._owner.calls[self]
        if self.is_open():
            self.outcome = asyncio.CancelledError() if task.cancelled() else task.exception()
            self.deliver_error()

    async def _give_items(self, items: AsyncIterator[Any]) -> Skip:
        selector = self._owner.selector
        try:
            turn, streak = selector.turns, 0
            # No variable holds an item, because an item with a second reference is copied when it is sent.
            async for self.outcome in items:
                if not self.deliver_item() and not self._is_cancelled:
                    await self._await_room()
                if self._is_cancelled:
                    break
                turn, streak = selector.turns, streak + 1 if turn == selector.turns else 0
                if streak == _ITEMS_PER_TURN:
                    await asyncio.sleep(0)
        finally:
            self._is_closing = True
            await close_async_generator(items)
        return SKIP

    async def _await_room(self) -> None:
        self._room = self._loop.create_future()
        try:
            await self._room
        finally:
            self._room = None


class _InTurns:
    """A plain generator as an async one, which lets the loop's other tasks run before each item."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __aiter__(self) -> "_InTurns":
        return self

    async def __anext__(self) -> Any:
        await asyncio.sleep(0)
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        close_generator(self._items)


class EventLoop:
    """Made, used and closed on the replica's own thread."""

    def __init__(self) -> None:
        self.selector = _Selector()
        self.loop = asyncio.SelectorEventLoop(self.selector)
        # The open calls, oldest first.
        self.calls: dict[_Call, None] = {}
        asyncio.set_event_loop(self.loop)

    def start_call(self, result: Any, context: Context) -> _Call | None:
        """Makes a task of an async function's result. None if a decorator has given a plain value in its place."""
        return _Call(self, result, context, False) if inspect.isawaitable(result) else None

    def start_generator(self, complaints: Complaints, items: Any, context: Context) -> _Call:
        if isinstance(items, Iterator):
            items = _InTurns(items)
        elif not isinstance(items, AsyncIterator):
            complaints.refuse_non_iterator(items)
        return _Call(self, items, context, True)

    def run(self, function: Callable[[], Any], context: Context) -> Any:
        """Calls a constructor or close() inside the running loop, and awaits what it returns."""
        return self.loop.run_until_complete(
            asyncio.Task(_call_and_await(function), loop=self.loop, context=context)
        )

    def serve(self) -> None:
        """Runs the replica's calls, until the runtime has no more."""
        descriptor = os.eventfd(1, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

        def poll() -> None:
            if not bridge.poll_loop(descriptor):
                self.selector.is_serving = False
                self.loop.stop()

        self.loop.add_reader(descriptor, poll)
        self.selector.is_serving = True
        _serving[threading.get_ident()] = self
        while self.selector.is_serving:
            # These two pass through the loop from any task, and loop.stop() from any code. None may end the node.
            with contextlib.suppress(KeyboardInterrupt, SystemExit):
                self.loop.run_forever()
        del _serving[threading.get_ident()]
        self.loop.remove_reader(descriptor)
        os.close(descriptor)

    def close(self) -> None:
        """Cancels the tasks that the UDF has left. Unlike asyncio.run(), it waits for no thread, which may hang."""
        try:
            if tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        finally:
            asyncio.set_event_loop(None)
            self.loop.close()


def locate(thread: int) -> str | None:
    """The line that blocks the loop on this thread, or else the one at which its oldest call awaits."""
    if (owner := _serving.get(thread)) is None:
        return stacks.locate(thread)
    if time.monotonic() - owner.selector.turn_began > _BLOCKING_SECONDS and (place := stacks.locate(thread)):
        return f"blocking its event loop, and so every other call, {place}"
    return next(filter(None, (call.locate() for call in owner.calls.copy())), None)


async def _call_and_await(function: Callable[[], Any]) -> Any:
    result = function()
    return await result if inspect.isawaitable(result) else result
