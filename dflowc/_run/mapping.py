"""`run.map`: a window of transactions in flight, read in order."""

import collections
import contextvars
import queue
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from dflowc._binding.native import bridge
from dflowc._errors import DflowError

Submit = Callable[[tuple[Any, ...]], bridge.Ticket]

# Taking an item from one of these never waits.
_IN_MEMORY = (list, tuple, range, np.ndarray, str, bytes, dict, set, frozenset)
_SECONDS_BETWEEN_CHECKS = 0.05


class _Refusal:
    """Stands in for the ticket of an item that could not be submitted, so that its error keeps its place."""

    def __init__(self, error: DflowError) -> None:
        self._error = error

    def result(self) -> Any:
        raise self._error

    def cancel(self, is_excused: bool, /) -> None:
        pass


_Slot = bridge.Ticket | _Refusal


def _read_ahead(
    items: Iterator[Any], submit: Submit, size: int, is_crowded: Callable[[], bool]
) -> Generator[_Slot, None, None]:
    window: collections.deque[_Slot] = collections.deque()
    try:
        for values in items:
            try:
                window.append(submit(values))
            except DflowError as error:
                window.append(_Refusal(error))
            while len(window) >= size or (window and is_crowded()):
                yield window.popleft()
        while window:
            yield window.popleft()
    finally:
        while window:
            window.pop().cancel(True)


class _Feeder:
    """Reads an iterable that may block, on a thread of its own, so that finished results need not wait for it."""

    def __init__(
        self, items: Iterator[Any], submit: Submit, size: int, is_crowded: Callable[[], bool]
    ) -> None:
        self._slots: queue.SimpleQueue[_Slot | BaseException | None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._size = size
        self._is_crowded = is_crowded
        self._is_wanted = True
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._feed, items, submit), name="dflowc-map", daemon=True).start()

    def _feed(self, items: Iterator[Any], submit: Submit) -> None:
        try:
            in_flight = 0
            for values in items:
                if not self._is_wanted:
                    break
                try:
                    self._slots.put(submit(values))
                except DflowError as error:
                    self._slots.put(_Refusal(error))
                in_flight += 1
                while self._is_wanted and (in_flight >= self._size or (in_flight and self._is_crowded())):
                    self._room.get()
                    in_flight -= 1
                if not self._is_wanted:
                    break
            self._slots.put(None)
        except BaseException as error:
            self._slots.put(error)
        if not self._is_wanted:
            self._cancel_slots()

    def _cancel_slots(self) -> None:
        try:
            while True:
                if isinstance(slot := self._slots.get_nowait(), bridge.Ticket):
                    slot.cancel(True)
        except queue.Empty:
            pass

    def slots(self, check_open: Callable[[], None]) -> Generator[_Slot, None, None]:
        try:
            while True:
                try:
                    slot = self._slots.get(timeout=_SECONDS_BETWEEN_CHECKS)
                except queue.Empty:
                    check_open()
                    continue
                if slot is None:
                    return
                if isinstance(slot, BaseException):
                    raise slot
                yield slot
                self._room.put(None)
        finally:
            self._is_wanted = False
            self._room.put(None)
            self._cancel_slots()


def map_in_order(
    iterables: tuple[Iterable[Any], ...],
    submit: Submit,
    size: int,
    is_crowded: Callable[[], bool],
    check_open: Callable[[], None],
    return_exceptions: bool,
) -> Iterator[Any]:
    """`is_crowded` says that memory is short. `check_open` raises once the run has stopped."""
    items = zip(*iterables, strict=False)
    if all(type(iterable) in _IN_MEMORY for iterable in iterables):
        slots = _read_ahead(items, submit, size, is_crowded)
    else:
        slots = _Feeder(items, submit, size, is_crowded).slots(check_open)
    try:
        for slot in slots:
            try:
                result = slot.result()
            except DflowError as error:
                if not return_exceptions or error.code in ("runtime.closed", "runtime.node_failed"):
                    raise
                # Many may be kept, and their frames would keep their inputs.
                traceback.clear_frames(error.__cause__.__traceback__ if error.__cause__ else None)
                result = error
            except BaseException:
                slot.cancel(True)
                raise
            yield result
    finally:
        slots.close()
