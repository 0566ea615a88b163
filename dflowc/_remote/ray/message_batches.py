"""What Ray carries between the driver and executors, and between executors. runtime_c/src/remote/transport/mail.h has the scheme."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import ray

from dflowc._binding.native import bridge, ffi, lib
from dflowc._remote import output
from dflowc.compiler.errors import summarize

DRIVER = 0
# With nothing to send, a thread still wakes this often, to let go of stored objects that are no longer used.
_IDLE_SECONDS = 0.5
# An object costs milliseconds whatever its size, so payloads with the same readers share one up to this size.
_SHARED_OBJECT_BYTES = 4 << 20

_Item = TypeVar("_Item")


class Stored(NamedTuple):
    """A payload in Ray's object store, as an item of a list. It is lost with its owner: a mailbox, or DRIVER."""

    reference: Any
    place: int
    size: int
    owner: int


class Enclosure(NamedTuple):
    key: int
    stored: Stored
    is_for_driver: bool
    follower: int


class Parcel(NamedTuple):
    sender: int
    # From 0. They may come twice, and in any order.
    number: int
    records: bytes
    enclosures: list[Enclosure]
    # For Python: the messages of `control` and `cargo`, and log records.
    notes: list[Any]
    # By mailbox, how many of its parcels the driver has had. It goes down a chain with the calls.
    heard: dict[int, int]


class Receipt(NamedTuple):
    """Tells an actor how many of its reports the driver has had, so that it need not keep them."""

    reports: int


@dataclass(eq=False)
class Held:
    """Keeps an enclosure alive for the runtime."""

    stored: Stored
    array: np.ndarray | None = None


class Outgoing(NamedTuple):
    # None if there was nothing of the mailbox's own.
    parcel: Parcel | None
    followers: list[int]
    wants_resending: bool


def drain(items: collections.deque[_Item]) -> list[_Item]:
    """Another thread may be appending."""
    return [items.popleft() for _ in range(len(items))]


def _fetch(references: list[Any]) -> dict[Any, list[np.ndarray]]:
    """Those that are lost are left out, and the runtime fails their transactions."""
    try:
        return dict(zip(references, ray.get(references), strict=True))
    except ray.exceptions.RayError as error:
        if len(references) > 1:
            return {each: arrays for reference in references for each, arrays in _fetch([reference]).items()}
        output.log_problem(f"Ray cannot fetch a message: {summarize(error)}")
        return {}


class Mailbox:
    def __init__(self, handle: Any, sender: int) -> None:
        self._handle = handle
        self._address = int(ffi.cast("uintptr_t", handle))
        self._sender = sender
        self._notes: collections.deque[Any] = collections.deque()
        self._number = 0

    def hurry(self, delay: float = 0.0) -> None:
        lib.dfrt_mailbox_flush_within(self._handle, delay)

    def post(self, *notes: Any) -> None:
        self._notes.extend(notes)
        self.hurry()

    def take(self, heard: dict[int, int]) -> Outgoing | None:
        """Waits a while for something to be due."""
        # Before the records, so that a note never comes ahead of those that were written before it.
        notes = drain(self._notes)
        if notes:
            self.hurry()
        if (mail := bridge.take_message_batch(self._address, _IDLE_SECONDS)) is None:
            return None
        records, contents, followers, wants_resending = mail
        if self._sender != DRIVER:
            # But what a call has printed comes with its result.
            notes += drain(self._notes)
        if not (records or notes):
            return Outgoing(None, [], wants_resending)
        enclosures = list(self._enclose(contents))
        self._number += 1
        parcel = Parcel(self._sender, self._number - 1, records, enclosures, notes, heard.copy())
        return Outgoing(parcel, followers, wants_resending)

    def _enclose(self, contents: list[tuple[int, np.ndarray | Held, bool, int]]) -> Iterator[Enclosure]:
        waiting: dict[tuple[bool, int], dict[int, np.ndarray]] = {}
        for key, content, is_for_driver, follower in contents:
            if isinstance(content, Held):
                yield Enclosure(key, content.stored, is_for_driver, follower)
                continue
            (arrays := waiting.setdefault(readers := (is_for_driver, follower), {}))[key] = content
            has_known_readers = is_for_driver or follower or self._sender == DRIVER
            if not has_known_readers or sum(each.nbytes for each in arrays.values()) >= _SHARED_OBJECT_BYTES:
                yield from self._store(waiting.pop(readers), *readers)
        for readers, arrays in waiting.items():
            yield from self._store(arrays, *readers)

    def _store(
        self, arrays: dict[int, np.ndarray], is_for_driver: bool, follower: int
    ) -> Iterator[Enclosure]:
        try:
            reference = ray.put(list(arrays.values()))
        except (ray.exceptions.RayError, OSError) as error:
            output.log_problem(f"Ray cannot store a message: {summarize(error)}")
            return
        for place, (key, array) in enumerate(arrays.items()):
            yield Enclosure(
                key, Stored(reference, place, array.nbytes, self._sender), is_for_driver, follower
            )

    def fetch(self, enclosures: list[Enclosure]) -> None:
        fetched = _fetch(list({each.stored.reference for each in enclosures})) if enclosures else {}
        for key, stored, _, _ in enclosures:
            if arrays := fetched.get(stored.reference):
                array = arrays[stored.place]
                bridge.receive_oob_payload(
                    self._address, key, Held(stored, array), stored.size, array.ctypes.data
                )

    def leave_stored(self, enclosure: Enclosure, note: Callable[[Held], None]) -> None:
        note(held := Held(enclosure.stored))
        bridge.receive_oob_payload(self._address, enclosure.key, held, enclosure.stored.size, 0)
