"""Sends a reply's server-sent events from a task of its own, so that the generator need not wait for a slow reader."""

import asyncio
from collections.abc import Callable

from dflowc.serving._exchange import Exchange

# How often a generator that waits for its reader looks whether it has begun to keep another request waiting.
_LOOK_SECONDS = 0.05
# Events that are ready together go out in pieces of this size. A generator may always be one piece ahead.
_PIECE_BYTES = 64 * 1024


class Outbox:
    """While `is_in_the_way()`, events that the client has not taken pile up here, to at most `max_body`."""

    def __init__(self, exchange: Exchange, timeout: float, is_in_the_way: Callable[[], bool]) -> None:
        self._exchange, self._timeout, self._is_in_the_way = exchange, timeout, is_in_the_way
        self._unsent = bytearray()
        self._sender: asyncio.Task[None] | None = None

    async def put(self, event: bytes) -> None:
        """Returns once the next event is wanted."""
        limits = self._exchange.limits
        self._unsent += event
        limits.free_bytes -= len(event)
        if self._sender is None or self._sender.done():
            await self.flush()
            self._sender = asyncio.create_task(self._send_all())
        while len(self._unsent) > _PIECE_BYTES and not (
            self._is_in_the_way() and len(self._unsent) < limits.max_body and limits.free_bytes > 0
        ):
            if (await asyncio.wait([self._sender], timeout=_LOOK_SECONDS))[0]:
                return

    async def flush(self) -> None:
        if self._sender is not None:
            await self._sender

    def close(self) -> None:
        self._exchange.limits.free_bytes += len(self._unsent)
        self._unsent.clear()
        if self._sender is not None:
            self._sender.cancel()

    async def _send_all(self) -> None:
        while piece := bytes(self._unsent[:_PIECE_BYTES]):
            del self._unsent[: len(piece)]
            self._exchange.limits.free_bytes += len(piece)
            await self._exchange.send_event(piece)
            self._exchange.allow(self._timeout)
