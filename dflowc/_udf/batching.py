"""`df.batched`: continuous batching, in which concurrent requests share each step of their work."""

import asyncio
import collections
import contextlib
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Mapping, Set
from contextvars import Context
from typing import Any, NamedTuple

from dflowc._base.signatures import signature_of
from dflowc._binding import contexts
from dflowc._udf.context import context as current_context
from dflowc._udf.options import given_to
from dflowc.compiler import options
from dflowc.compiler.errors import DflowError
from dflowc.compiler.specs import describe_value
from dflowc.compiler.values import Batch

# A request that has just reached the loop needs this many of its turns to be opened, to start and to join.
_TURNS_TO_JOIN = 3


class _Member(NamedTuple):
    items: tuple[Any, ...]
    future: "asyncio.Future[Any]"
    context: Context
    joined_at: float


class _Queue:
    """The requests that wait for one function of one object, on one loop. It exists only while there are any."""

    def __init__(self, key: tuple[Any, ...], function: Callable[..., Any], step: "Batched") -> None:
        self._loop = asyncio.get_running_loop()
        self._key, self._function, self._name, self._batch = key, function, step.__name__, step.batch
        self._members: collections.deque[_Member] = collections.deque()
        self._has_news = asyncio.Event()
        # The async step under way, and the futures of the members that still wait for it.
        self._running: asyncio.Task[Any] | None = None
        self._awaiting: set[asyncio.Future[Any]] = set()
        self._task = asyncio.Task(self._serve(), context=Context())
        self._task.add_done_callback(self._close)

    def join(self, items: tuple[Any, ...]) -> "asyncio.Future[Any]":
        future = self._loop.create_future()
        self._members.append(_Member(items, future, contexts.snapshot(), self._loop.time()))
        if self._batch.timeout:
            self._has_news.set()
        return future

    async def leave(self, future: "asyncio.Future[Any]") -> None:
        """A step outlasts its cancelled members, but not the last one's deadline: a hung step would stop all others."""
        if future not in self._awaiting:
            return
        self._awaiting.remove(future)
        if (
            self._awaiting
            or (step := self._running) is None
            or (deadline := current_context().deadline) is None
        ):
            return
        if (delay := deadline - time.monotonic()) > 0:
            timer = self._loop.call_later(delay, step.cancel)
            step.add_done_callback(lambda _: timer.cancel())
        else:
            step.cancel()
            # The call stays open meanwhile, so that a step which ignores this counts as a hung call.
            await asyncio.wait([step])

    def _close(self, _: object = None) -> None:
        if _queues.get(self._key) is self:
            del _queues[self._key]
        while self._members:
            self._members.pop().future.cancel()

    async def _serve(self) -> None:
        while True:
            await self._gather()
            if not self._members:
                return self._close()
            await self._step(self._take())
            # The loop runs callbacks in order, so the tasks that the step has woken go before this one.
            await asyncio.sleep(0)

    async def _gather(self) -> None:
        for _ in range(_TURNS_TO_JOIN):
            if len(self._members) < self._batch.max_size:
                await asyncio.sleep(0)
        if self._batch.timeout and self._members:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._members[0].joined_at + self._batch.timeout):
                    while not self._is_full():
                        self._has_news.clear()
                        await self._has_news.wait()

    def _is_full(self) -> bool:
        if len(self._members) < self._batch.max_size:
            return False
        wanted = (member for member in self._members if not member.future.cancelled())
        return len(list(itertools.islice(wanted, self._batch.max_size))) == self._batch.max_size

    def _take(self) -> list[_Member]:
        members: list[_Member] = []
        while self._members and len(members) < self._batch.max_size:
            if not (member := self._members.popleft()).future.cancelled():
                members.append(member)
        return members

    async def _step(self, members: list[_Member]) -> None:
        try:
            outcomes = await self._call(members) if members else []
        except BaseException as error:
            if self._task.cancelling() or isinstance(error, GeneratorExit):
                self._members.extend(members)
                raise
            outcomes = [error] * len(members)
        for member, outcome in zip(members, outcomes, strict=True):
            if member.future.cancelled():
                continue
            if isinstance(outcome, StopIteration):
                # A future refuses this one exception.
                member.future.set_exception(RuntimeError(f"{self._name} gave {outcome!r}"))
            elif isinstance(outcome, BaseException):
                member.future.set_exception(outcome)
            else:
                member.future.set_result(outcome)

    async def _call(self, members: list[_Member]) -> list[Any]:
        context = contexts.merge(Context(), [member.context for member in members])
        lists = map(list, zip(*(member.items for member in members), strict=True))
        results = context.run(self._function, *lists)
        if inspect.iscoroutine(results):
            self._running = asyncio.Task(results, context=context)
            self._awaiting = {member.future for member in members}
            try:
                results = await self._running
            finally:
                self._running, self._awaiting = None, set()
        items = _items_of(results)
        if items is None or len(items) != len(members):
            gave = describe_value(results) if items is None else f"{len(items)} results"
            message = f"{self._name} gave {gave} for a step of {len(members)}"
            raise DflowError(
                "runtime.udf_failed", message, hint="return a list, with one item for each member"
            )
        return items


def _items_of(results: Any) -> list[Any] | None:
    """None for what could be dealt out wrongly: `return tokens, states` would pass for a step of two."""
    if isinstance(results, tuple | str | bytes | Mapping | Set):
        return None
    try:
        count = len(results)
    except TypeError:
        return None
    items = list(results)
    return items if len(items) == count else None


_queues: dict[tuple[Any, ...], _Queue] = {}


class Batched:
    """What `df.batched` makes of a function or a method."""

    def __init__(self, function: Callable[..., Any], batch: Batch) -> None:
        self.function, self.batch = function, batch
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        signature = signature_of(function)
        # The annotations are those of lists, and callers pass single items.
        self.__signature__ = inspect.Signature(
            [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self._join, (instance,))

    async def __call__(self, /, *items: Any, **named: Any) -> Any:
        return await self._join((), *items, **named)

    async def _join(self, bound: tuple[Any, ...], /, *items: Any, **named: Any) -> Any:
        # Binding takes microseconds, so it is left to the calls that may be wrong or name an item.
        if named or len(bound) + len(items) != len(self.__signature__.parameters):
            items = self.__signature__.bind(*bound, *items, **named).args[len(bound) :]
        key = (asyncio.get_running_loop(), self, len(items), *map(id, bound))
        if key not in _queues:
            _queues[key] = _Queue(key, functools.partial(self.function, *bound), self)
        queue = _queues[key]
        future = queue.join(items)
        try:
            return await future
        except asyncio.CancelledError:
            await queue.leave(future)
            raise


def batched(max_size: int, timeout: float = 0.0) -> Callable[[Callable[..., Any]], Batched]:
    """Turns a function or method from lists to a list into one that is awaited with single items.

    The tasks that await it share a step: one call, on their event loop, with at most `max_size` of their items. A step
    that is not full waits up to `timeout` seconds for more. An exception in a result's place fails that member alone,
    and one that is raised fails the whole step.
    """
    if callable(max_size):
        raise DflowError("misconfig.option", "df.batched needs a size", hint="write @df.batched(max_size=32)")
    with given_to("df.batched"):
        batch = Batch(options.BATCH_SIZE.check("max_size", max_size), options.DELAY.check("timeout", timeout))

    def decorate(function: Callable[..., Any]) -> Batched:
        is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        kinds = {each.kind for each in signature_of(function).parameters.values()}
        if is_generator or kinds & {inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD}:
            raise DflowError(
                "misconfig.option",
                f"df.batched cannot take {getattr(function, '__name__', function)}, "
                + ("a generator" if is_generator else "which has keyword-only parameters"),
                hint="it takes one list for each positional parameter, and returns one list",
            )
        return Batched(function, batch)

    return decorate
