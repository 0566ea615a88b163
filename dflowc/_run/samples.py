"""Reading samples one by one: what `run.stream` gives, and `async for sample in run`."""

import asyncio
import time
from collections.abc import Generator, Iterator
from typing import Any, Self

from dflowc._base.waiter import Waiter
from dflowc._binding.native import bridge
from dflowc._run.ending import Ending
from dflowc._run.loops import EventLoops
from dflowc._run.reporter import Reporter
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Sample

# A reader whose samples are always ready lets the loop's other tasks, timeouts and cancellations in this often.
_TURN_SECONDS = 0.001


class _AsyncReader:
    """Not an async generator, since asyncio starts a task to close one that is left early."""

    _turn_ends = 0.0

    def __aiter__(self) -> Self:
        return self

    async def _give_way(self, waiter: Waiter | None = None) -> None:
        await (asyncio.sleep(0) if waiter is None else waiter)
        self._turn_ends = time.monotonic() + _TURN_SECONDS


def _read(
    run: object, held: list[bridge.Ticket], ending: Ending, reporter: Reporter
) -> Generator[Any, None, None]:
    """Yields None and then the samples of the ticket in `held`, which it empties at the end.

    `run` is only held, since a run ends once nothing refers to it.
    """
    [ticket] = held
    try:
        ending.add_stream(ticket)
        yield None
        while (sample := ticket.next_sample()) is not None:
            yield sample
    except DflowError as error:
        if ending.has_cancelled_streams and error.code == "runtime.dropped" and error.node is None:
            raise reporter.unread_stream_error(error.trans_id) from None
        raise
    finally:
        ticket.cancel(False)
        ending.streams.discard(ticket)
        held.clear()


class SampleStream(_AsyncReader, Generator[Sample, None, None]):
    """The samples of one transaction, for `for` or `async for`. Closing or dropping it cancels the rest."""

    _was_cancelled = False

    def __init__(
        self, run: object, ticket: bridge.Ticket, ending: Ending, reporter: Reporter, loops: EventLoops
    ) -> None:
        # A closed stream must not keep the ticket, which holds the unread samples.
        self._held = [ticket]
        self._samples: Generator[Sample, None, None] = _read(run, self._held, ending, reporter)
        self._loops = loops
        # Enters the generator's `try`, so that closing it cancels even before the first sample.
        next(self._samples)

    def __iter__(self) -> Generator[Sample, None, None]:
        # The generator itself, which saves a call for each sample.
        self._check_not_cancelled()
        return self._samples

    def send(self, value: None) -> Sample:
        return self.__iter__().send(value)

    def throw(self, *arguments: Any) -> Sample:
        return self._samples.throw(*arguments)

    def close(self) -> None:
        """Cancels the rest of the transaction."""
        self._samples.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    async def __anext__(self) -> Sample:
        try:
            if time.monotonic() >= self._turn_ends and self._held and self._held[0].has_news():
                await self._give_way()
            while self._held and not self._held[0].has_news():
                await self._give_way(self._loops.watch(self._held[0]))
        except BaseException:
            self._was_cancelled = True
            self.close()
            raise
        if (sample := next(self._samples, None)) is None:
            self._check_not_cancelled()
            raise StopAsyncIteration
        return sample

    def _check_not_cancelled(self) -> None:
        """A later reader must not take the samples so far for all of them."""
        if self._was_cancelled:
            raise DflowError(
                "runtime.cancelled",
                "the stream was cancelled with the task that was waiting for its next sample",
                hint="to go on after a timeout, keep a task of anext(samples), and wait for it with asyncio.wait()",
            )


class AsyncPuller(_AsyncReader):
    """`async for sample in run`."""

    def __init__(self, samples: Iterator[Any], port: bridge.Port, loops: EventLoops) -> None:
        """`samples` never waits. It yields False when it has no sample yet, and None after a failure."""
        self._samples = samples
        self._port = port
        self._loops = loops

    async def __anext__(self) -> Sample:
        while True:
            if time.monotonic() >= self._turn_ends:
                await self._give_way()
            sample: Sample | bool | None = next(self._samples, True)
            if isinstance(sample, Sample):
                return sample
            if sample is True:
                raise StopAsyncIteration
            if sample is False:
                await self._await_sample()

    async def _await_sample(self) -> None:
        try:
            await self._give_way(self._loops.watch(self._port))
        except BaseException:
            # Otherwise the run would go on setting samples aside for this reader.
            self._port.end_watches()
            raise
