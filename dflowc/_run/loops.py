"""Lets the tasks of any number of asyncio loops wait for one run, with no thread for any of them.

Each loop has a completion queue, and watches that queue's eventfd.
"""

import asyncio
import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from dflowc._base.waiter import Waiter, wake
from dflowc._binding.native import bridge
from dflowc._udf.context import log


def _wake_from_any_thread(waiters: Iterable[Waiter]) -> None:
    by_loop = collections.defaultdict(list)
    for waiter in waiters:
        by_loop[waiter.loop].append(waiter)
    for loop, own in by_loop.items():
        _call_unless_closed(loop, wake, own)


def _call_unless_closed(
    loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object
) -> None:
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)


async def outlast_cancellation(work: Future[Any], cut_short: Callable[[], None]) -> None:
    """Waits until `work` is done. If the task is cancelled, it calls `cut_short`, and raises only once that is so."""
    loop = asyncio.get_running_loop()
    is_done = asyncio.Event()
    work.add_done_callback(lambda _: _call_unless_closed(loop, is_done.set))
    try:
        await is_done.wait()
    except asyncio.CancelledError:
        cut_short()
        while not is_done.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await is_done.wait()
        raise


def _deliver_all(queue: bridge.Port | bridge.LoopQueue) -> None:
    has_more = True
    while has_more:
        woken: list[Waiter] = []
        try:
            has_more = queue.deliver(woken)
        except BaseException:
            log.exception("a callback of a future raised")
        if woken:
            _wake_from_any_thread(woken)


class _Reader:
    """Reads one loop's queue. Only the loop refers to it, so it is finalised when the loop closes."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        queue: bridge.LoopQueue,
        readers: "dict[int, weakref.ref[_Reader]]",
    ) -> None:
        self.loop = loop
        self.queue = queue
        self._readers = readers
        self._descriptor = queue.open()
        # In a context of its own, or the loop would keep the variables of the first task that waited.
        contextvars.Context().run(loop.add_reader, self._descriptor, self._deliver)
        readers[id(loop)] = weakref.ref(self)

    def __del__(self) -> None:
        self._readers.pop(id(self.loop), None)
        self.queue.close()

    def leave_loop(self) -> None:
        self.loop.remove_reader(self._descriptor)

    def _deliver(self) -> None:
        woken: list[Waiter] = []
        try:
            self.queue.deliver(woken)
        finally:
            self._take_turn(woken)

    def _take_turn(self, woken: list[Waiter]) -> None:
        self.queue.begin_turn()
        try:
            wake(woken)
        finally:
            self.queue.end_turn()


class EventLoops:
    """The loops that have waited for one run."""

    def __init__(self, port: bridge.Port, check_thread: Callable[[], None]) -> None:
        """`check_thread` raises on a thread that must not wait for the run."""
        self._port = port
        # Weak, since its object holds this one, and a cycle would keep a closed run in memory.
        self._check_thread = weakref.WeakMethod(check_thread)
        # By the id of the loop, so that a loop which is dropped unclosed can be collected.
        self._readers: dict[int, weakref.ref[_Reader]] = {}
        self._is_closed = False

    def watch(self, source: bridge.Ticket | bridge.Port) -> Waiter | None:
        """A waiter for a ticket's next news, or for a port's next sample to pull. None if there is no need to wait."""
        loop = asyncio.get_running_loop()
        known = self._readers.get(id(loop))
        reader = known and known()
        queue = reader.queue if reader else self._join(loop)
        waiter = Waiter(loop)
        return waiter if source.watch(queue, waiter) else None

    def deliver(self, *, for_loops: bool) -> None:
        """Empties the dispatcher's queue, on its thread. With `for_loops`, it first empties those of the loops."""
        if for_loops:
            for queue in [reader.queue for reader in self._live_readers()]:
                _deliver_all(queue)
        _deliver_all(self._port)

    def close(self) -> None:
        """Once the run is over: delivers all that is left, and has each loop close its eventfd."""
        self._is_closed = True
        self.deliver(for_loops=True)
        for reader in self._live_readers():
            _call_unless_closed(reader.loop, reader.leave_loop)

    def _join(self, loop: asyncio.AbstractEventLoop) -> bridge.LoopQueue | None:
        queue = bridge.LoopQueue(self._port)
        if check_thread := self._check_thread():
            check_thread()
        reader = _Reader(loop, queue, self._readers)
        # Looked at only now, since `close` may have missed this reader.
        if not self._is_closed:
            return queue
        reader.leave_loop()
        return None

    def _live_readers(self) -> list[_Reader]:
        return [reader for known in self._readers.copy().values() if (reader := known())]
