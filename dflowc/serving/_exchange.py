"""One HTTP request and its reply, over ASGI: the body's limits, deadlines, and clients that go away."""

import asyncio
import contextvars
import urllib.parse
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from dflowc.serving._refusals import Refusal, malformed, overloaded, too_large

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
# The status under which the metrics count a request whose client went away, as nginx does.
CLIENT_GONE = 499
# Watching for a disconnection takes a task, which costs as much as a quick request. So only a request that has
# lasted this long is watched, and has a timer for its deadline.
_QUICK_SECONDS = 0.02
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(slots=True)
class Reply:
    body: bytes
    headers: Headers
    status: int = 200


@dataclass(slots=True)
class Limits:
    timeout: float
    max_waiting: int
    max_body: int
    # How many more bytes the bodies of all requests together may take.
    free_bytes: int


class _Cohort:
    """The unfinished requests that began at about the same time. They share one timer, until they prove slow."""

    newest: "_Cohort | None" = None

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.members: set[Exchange] = set()
        loop.call_later(_QUICK_SECONDS / 2, self._admit_no_more, context=contextvars.Context())
        _Cohort.newest = self

    def _admit_no_more(self) -> None:
        if _Cohort.newest is self:
            _Cohort.newest = None
        if self.members:
            self.loop.call_later(_QUICK_SECONDS / 2, self._expire)

    def _expire(self) -> None:
        for exchange in self.members:
            exchange.become_slow()


def _gone() -> Refusal:
    return Refusal(CLIENT_GONE, "runtime.cancelled", "the client has gone")


def _no_memory() -> Refusal:
    return overloaded("the bodies of other requests fill the server's memory")


class Exchange:
    """A deadline or a disconnection cancels the request's task, and leaves the reason in `interruption`."""

    interruption: Refusal | None = None
    is_streaming = is_sending = False
    _task: "asyncio.Task[Any] | None" = None
    _watcher: "asyncio.Task[None] | None" = None
    _timer: asyncio.TimerHandle | None = None
    _cohort: _Cohort | None = None
    _has_body = False
    _held_bytes = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope, self.limits = scope, limits
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive, self._send = receive, send

    def query(self) -> dict[str, Any]:
        try:
            return dict(urllib.parse.parse_qsl(self.scope["query_string"].decode(), True, errors="strict"))
        except ValueError:
            raise malformed("the query is not UTF-8") from None

    async def read_body(self) -> bytes:
        limits = self.limits
        if (length := self.headers.get(b"content-length", b"")).isdigit() and float(length) > limits.max_body:
            raise too_large("the body", limits.max_body)
        self._loop = loop = asyncio.get_running_loop()
        self._task = asyncio.current_task(loop)
        if (cohort := _Cohort.newest) is None or cohort.loop is not loop:
            cohort = _Cohort(loop)
        self._cohort = cohort
        cohort.members.add(self)
        chunks = []
        while True:
            message = await self._receive()
            if message["type"] != "http.request":
                raise _gone()
            chunks.append(chunk := message.get("body", b""))
            self._held_bytes += len(chunk)
            limits.free_bytes -= len(chunk)
            if self._held_bytes > limits.max_body:
                raise too_large("the body", limits.max_body)
            if not message.get("more_body"):
                break
            if limits.free_bytes < 0:
                raise _no_memory()
        self._has_body = True
        if self._timer is not None or limits.timeout < _QUICK_SECONDS:
            self.allow(limits.timeout)
        return b"".join(chunks)

    def hold(self, size: int) -> None:
        """Counts a body that has grown to this size in being decoded, until the request ends."""
        growth = min(size, self.limits.max_body) - self._held_bytes
        if growth > 0:
            if growth > self.limits.free_bytes:
                raise _no_memory()
            self._held_bytes += growth
            self.limits.free_bytes -= growth

    def allow(self, seconds: float) -> None:
        """Sets the deadline this far from now, and watches for a disconnection once the body has been read."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._time_out, seconds)
        if self._has_body and self._watcher is None:
            self._watcher = self._loop.create_task(self._watch())

    def become_slow(self) -> None:
        if self._timer is None:
            self.allow(self.limits.timeout)

    async def send_event(self, event: bytes, *, is_last: bool = False) -> None:
        """Sends a server-sent event, and the headers before the first."""
        self.is_sending = True
        if not self.is_streaming:
            self.is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        await self._send({"type": "http.response.body", "body": event, "more_body": not is_last})
        self.is_sending = False

    def close(self) -> None:
        """After this, nothing interrupts the task."""
        self.limits.free_bytes += self._held_bytes
        if self._cohort is not None:
            self._cohort.members.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        if self._watcher is not None:
            self._watcher.cancel()

    def take_interruption(self) -> Refusal | None:
        """For a task that was cancelled: why, unless someone else has cancelled it too."""
        if self.interruption is None or self._task is None or self._task.uncancel() > 0:
            return None
        return self.interruption

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._interrupt(_gone())

    def _time_out(self, seconds: float) -> None:
        what = "the next item" if self.is_streaming else "the result" if self._has_body else "the body"
        text = f"{what} did not come within {seconds:g} s"
        self._interrupt(Refusal(504 if self._has_body else 408, "runtime.timeout", text))

    def _interrupt(self, refusal: Refusal) -> None:
        if self.interruption is None and self._task is not None:
            self.interruption = refusal
            self._task.cancel()
