"""`run.map`: a window of transactions in flight, read in order."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dflowc._binding import contexts
from dflowc._binding.native import bridge
from dflowc._run.reporter import ends_the_run
from dflowc.compiler.errors import DflowError

# Taking an item from one of these never waits.
_IN_MEMORY = (list, tuple, range, np.ndarray, str, bytes, dict, set, frozenset)
_SECONDS_BETWEEN_CHECKS = 0.05
# The runtime's DFRT_AWAITED.
_AWAITED = 0


@dataclass(frozen=True)
class Target:
    """The run that is mapped over."""

    port: bridge.Port
    check_inputs: Callable[[tuple[Any, ...], int | None], None] | None
    # Raises once the run has stopped.
    check_open: Callable[[], None]
    window_size: int
    # That of map()'s caller, wherever its results are read.
    context: Context = field(default_factory=contexts.snapshot)


class _IterableFailed(Exception):
    """Carries the iterable's own exception, which is no item's failure even if it is a DflowError."""


class _Feeder:
    """As bridge.Window, for an iterable that may block: it is read on a thread, so that no finished result waits for it."""

    def __init__(self, target: Target, items: Iterator[Any]) -> None:
        self._target = target
        self._slots: queue.SimpleQueue[bridge.Ticket | Exception | None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_wanted = True
        run = target.context.run
        threading.Thread(target=run, args=(self._feed, items), name="dflowc-map", daemon=True).start()

    def _submit(self, values: tuple[Any, ...]) -> bridge.Ticket | Exception:
        try:
            if self._target.check_inputs:
                self._target.check_inputs(values, None)
            return self._target.port.submit(values, None, None, _AWAITED, 0)
        except DflowError as error:
            return error

    def _feed(self, items: Iterator[Any]) -> None:
        size, has_use_for_more = self._target.window_size, self._target.port.has_use_for_more
        in_flight = 0
        try:
            for values in items:
                if self._is_wanted:
                    self._slots.put(self._submit(values))
                    in_flight += 1
                while self._is_wanted and (
                    in_flight >= size or (in_flight and not has_use_for_more(in_flight))
                ):
                    self._room.get()
                    in_flight -= 1
                if not self._is_wanted:
                    break
            self._slots.put(None)
        except BaseException as error:
            self._slots.put(_IterableFailed(error))
        if not self._is_wanted:
            self._cancel_slots()

    def _cancel_slots(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if isinstance(slot := self._slots.get_nowait(), bridge.Ticket):
                    slot.cancel(True)

    def _next_slot(self) -> bridge.Ticket | Exception | None:
        while True:
            try:
                return self._slots.get(timeout=_SECONDS_BETWEEN_CHECKS)
            except queue.Empty:
                pass
            try:
                self._target.check_open()
            except DflowError as error:
                return _IterableFailed(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        slot = self._next_slot()
        if not isinstance(slot, bridge.Ticket):
            self._room.put(None)
            raise slot or StopIteration
        try:
            return slot.result()
        except KeyboardInterrupt:
            slot.cancel(True)
            raise
        finally:
            self._room.put(None)

    def close(self) -> None:
        self._is_wanted = False
        self._room.put(None)
        self._cancel_slots()


def map_in_order(
    target: Target, iterables: tuple[Iterable[Any], ...], return_exceptions: bool
) -> Iterator[Any]:
    items = zip(*iterables, strict=False)
    is_in_memory = all(type(iterable) in _IN_MEMORY for iterable in iterables)
    results = (
        bridge.Window(target.port, items, target.check_inputs, target.window_size, target.context)
        if is_in_memory
        else _Feeder(target, items)
    )
    with contextlib.closing(results):
        while True:
            try:
                # Not `yield from`, which never lets a signal or another thread in.
                for result in results:  # noqa: UP028
                    yield result
                return
            except _IterableFailed as carrier:
                raise carrier.args[0] from carrier.args[0].__cause__
            except DflowError as error:
                if not return_exceptions or ends_the_run(error):
                    raise
                failure = error
            yield failure
