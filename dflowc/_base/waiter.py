"""What an asyncio task waits on for news of a run.

It has the part of `asyncio.Future` that a task uses. Completing a real one would schedule a callback to resume the task,
and that costs more than a quick transaction does. A waiter resumes its task at once, from the callback that has the news.
"""

import asyncio
import contextvars
from collections.abc import Callable, Generator, Iterable
from typing import Self


class Waiter:
    """For one task, and only on its loop's thread."""

    __slots__ = ("_asyncio_future_blocking", "_cancellation", "_context", "_loop", "_resume")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # A task reads these two.
        self._loop = loop
        self._asyncio_future_blocking = True
        # Set while the task waits. It yields this waiter before the loop runs anything else, so no wake comes earlier.
        self._resume: Callable[[Waiter], object] | None = None
        # The arguments of its CancelledError.
        self._cancellation: tuple[object, ...] | None = None

    def __await__(self) -> Generator[Self, None, None]:
        yield self

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def add_done_callback(
        self, resume: Callable[["Waiter"], object], *, context: contextvars.Context
    ) -> None:
        self._resume = resume
        self._context = context

    def cancel(self, msg: object = None) -> bool:
        if (resume := self._resume) is None:
            return False
        self._resume = None
        self._cancellation = () if msg is None else (msg,)
        self._loop.call_soon(resume, self, context=self._context)
        return True

    def result(self) -> None:
        if self._cancellation is not None:
            raise asyncio.CancelledError(*self._cancellation)


def wake(waiters: Iterable[Waiter]) -> None:
    """Resumes each one's task, unless that was cancelled. For a callback of their loop, and never for a task."""
    waiters = iter(waiters)
    for waiter in waiters:
        if (resume := waiter._resume) is None:
            continue
        waiter._resume = None
        try:
            waiter._context.run(resume, waiter)
        except BaseException:
            # A task has raised SystemExit or KeyboardInterrupt, and the loop may yet be run again.
            waiter._loop.call_soon(wake, waiters)
            raise
