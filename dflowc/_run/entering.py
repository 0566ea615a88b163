"""`async with graph.start()`, which starts the run on another thread.

Python calls `start()` before it looks for `__aenter__`, and a start may compile and load for seconds. But a plain
`graph.start()` in a coroutine must still give a started run, or raise. So `start()` looks at its caller's next
instruction, and puts its work off only if that enters the result with `async with`.
"""

import asyncio
import contextvars
import dis
import inspect
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

from dflowc._run.ending import Ending
from dflowc._run.loops import outlast_cancellation
from dflowc._run.run import Run


def _enters_with_async(frame: FrameType) -> bool:
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    first, second = next(later), next(later, None)
    # Python 3.14 has no instruction for it, and looks up the two methods itself.
    return first.opname == "BEFORE_ASYNC_WITH" or (
        first.opname == "COPY"
        and second is not None
        and (second.opname, second.argrepr) == ("LOAD_SPECIAL", "__aexit__")
    )


def may_start_later(caller: FrameType) -> bool:
    """Whether `caller`, which is in a call of `start()`, says `async with graph.start(...)`."""
    if not caller.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return False
    # Another thread could not import a module that this one is in the middle of importing.
    is_importing = any(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(caller))
    return not is_importing and _enters_with_async(caller)


class PendingStart:
    """Starts a run when it is entered, and is then that run's context manager."""

    def __init__(self, start: Callable[[Callable[[Ending], None]], Run]) -> None:
        """`start` takes a function, which it calls with the run's ending before it waits for the nodes."""
        self._start = start
        self._started: Future[Run] = Future()
        self._ending: Ending | None = None
        self._is_cancelled = False

    async def __aenter__(self) -> Run:
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._serve,), name="dflowc-start", daemon=True).start()
        try:
            await outlast_cancellation(self._started, self._cancel)
        except asyncio.CancelledError:
            if self._ending is not None:
                await self._ending.wait_in_loop()
            raise
        return await self._started.result().__aenter__()

    async def __aexit__(self, *details: Any) -> None:
        await self._started.result().__aexit__(*details)

    def _serve(self) -> None:
        try:
            self._started.set_result(self._start(self._note))
        except BaseException as error:
            self._started.set_exception(error)

    # Each of these two sets its own field before it reads the other's, so one of them cancels the run.
    def _note(self, ending: Ending) -> None:
        self._ending = ending
        if self._is_cancelled:
            ending.cancel()

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._ending is not None:
            self._ending.cancel()
