"""What `run.submit` gives: a future for threads that is also a coroutine for asyncio."""

import asyncio
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any, NoReturn

from dflowc._base.waiter import Waiter
from dflowc._binding.native import bridge
from dflowc._run.dispatcher import EventDispatcher
from dflowc._run.failures import UnseenFailures
from dflowc._run.reporter import DROPS
from dflowc.compiler.errors import DflowError

bridge.configure_futures(RUNNING, FINISHED)


class _UnreadFailure:
    """Reports a failure as unseen if its future is dropped before anyone has looked at it."""

    def __init__(self, error: DflowError, unseen: UnseenFailures) -> None:
        self.error: DflowError | None = error
        self._unseen = unseen

    def __del__(self) -> None:
        if self.error is not None:
            self._unseen.add(self.error)


class _LazyCondition:
    """Makes a future's lock, waiters and callbacks at their first use, since they cost more than a quick transaction.

    `Future` takes the lock before it touches the other two. See python/completing.c for a future that has none.
    """

    def __get__(self, future: "TransactionFuture | None", owner: type) -> Any:
        if future is None:
            return self
        if (ticket := future._ticket) is not None:
            ticket.share()
        # Two threads may be here at once, and must get the same objects.
        attributes = vars(future)
        attributes.setdefault("_waiters", [])
        attributes.setdefault("_done_callbacks", [])
        return attributes.setdefault("_condition", threading.Condition())


class TransactionFuture(Future[Any], Coroutine[Any, Any, Any]):
    """A future that cancels its transaction, and knows whether anyone has looked at its failure.

    It is a coroutine, and not just awaitable, so that `create_task` takes it, and so that a task which is cancelled
    before its first step still cancels the transaction.
    """

    # `Run.submit` sets these two. The run must stay reachable, since an unreachable run ends.
    _run: object
    _dispatcher: EventDispatcher
    # The bridge sets these three.
    _ticket: bridge.Ticket | None = None
    _state = PENDING
    _result = None

    _condition = _LazyCondition()
    _exception: BaseException | None = None
    _unread: _UnreadFailure | None = None

    # A constructor in Python would be a tenth of the cost of a quick transaction.
    __init__ = object.__init__

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and (ticket := self._ticket) is not None:
            ticket.cancel(False)
        return is_cancelled

    def done(self) -> bool:
        return self._state == FINISHED or super().done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._check_wait(timeout)
            super().exception(timeout)
        if self._unread is not None:
            self._unread.error = None
        return self._exception

    def result(self, timeout: float | None = None) -> Any:
        if (self._state == FINISHED and self._exception is None) or (
            error := self.exception(timeout)
        ) is None:
            return self._result
        try:
            raise error
        finally:
            # The error's traceback has this frame, and would make a cycle that keeps the inputs alive.
            del self, error

    def __await__(self) -> Generator[Waiter, None, Any]:
        try:
            if (ticket := self._ticket) is not None and (waiter := self._dispatcher.loops.watch(ticket)):
                # The ticket holds the transaction's memory.
                del ticket
                yield waiter
            if self._state != FINISHED:
                raise asyncio.CancelledError
            return self._result if self._exception is None else self.result()
        except (Exception, asyncio.CancelledError):
            # Not GeneratorExit, since `send` drops this generator at its yield.
            if self._state != FINISHED:
                self.cancel()
            raise
        finally:
            del self

    def send(self, value: None) -> Waiter:
        """One step of a task that runs this future as its coroutine. Several may, so it keeps no state for them."""
        try:
            return next(self.__await__())
        finally:
            del self

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        """How such a task is cancelled."""
        self.cancel()
        try:
            raise error if value is None else value
        finally:
            del self, error, value

    def close(self) -> None:
        self.cancel()

    def _check_wait(self, timeout: float | None) -> None:
        if timeout != 0 and not self.done():
            self._dispatcher.check_thread()

    def _fail(self, error: BaseException) -> None:
        """The bridge calls this in place of `set_exception`."""
        if isinstance(error, DflowError) and error.code not in DROPS:
            self._unread = _UnreadFailure(error, self._dispatcher.unseen)
        self.set_exception(error.with_traceback(None))


def hurry(future: Future[Any]) -> None:
    """Says that the caller submits nothing more until this future is done, so that no batch waits for more."""
    if isinstance(future, TransactionFuture) and (ticket := future._ticket) is not None:
        ticket.hurry()
