"""What Ray carries between the driver and executors, and between executors. runtime_c/src/hosts/mail.h has the scheme."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import ray

from dflowc._binding.native import bridge, ffi, lib
from dflowc._errors import summarize
from dflowc._process import output

DRIVER = 0
# With nothing to send, a thread still wakes this often, to let go of stored objects that are no longer used.
_IDLE_SECONDS = 0.5

_Item = TypeVar("_Item")


class Stored(NamedTuple):
    """A payload in Ray's object store. It is lost with its owner: a mailbox, or DRIVER."""

    reference: Any
    size: int
    owner: int


class Enclosure(NamedTuple):
    key: int
    stored: Stored
    is_for_driver: bool
    follower: int


class Parcel(NamedTuple):
    sender: int
    # From 0. One may come twice, and an executor's come to the driver in any order.
    number: int
    records: bytes
    enclosures: list[Enclosure]
    # For Python: the messages of `control` and `cargo`, and log records.
    notes: list[Any]
    # By mailbox, how many of its parcels the driver has had. It goes down a chain with the calls.
    heard: dict[int, int]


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


def _fetch(enclosures: list[Enclosure]) -> Iterator[tuple[Enclosure, np.ndarray]]:
    """Those that are lost are left out, and the runtime fails their transactions."""
    try:
        yield from zip(enclosures, ray.get([each.stored.reference for each in enclosures]), strict=True)
    except ray.exceptions.RayError as error:
        if len(enclosures) == 1:
            output.log_problem(f"Ray cannot fetch a message: {summarize(error)}")
        for each in enclosures if len(enclosures) > 1 else ():
            yield from _fetch([each])


class Mailbox:
    def __init__(self, handle: Any, sender: int) -> None:
        self._handle = handle
        self._address = int(ffi.cast("uintptr_t", handle))
        self._sender = sender
        self._notes: collections.deque[Any] = collections.deque()
        self._number = 0

    def hurry(self, delay: float = 0.0) -> None:
        lib.dfrt_mailbox_hurry(self._handle, delay)

    def post(self, *notes: Any) -> None:
        self._notes.extend(notes)
        self.hurry()

    def take(self, heard: dict[int, int]) -> Outgoing | None:
        """Waits a while for something to be due."""
        # Before the records, so that a note never comes ahead of those that were written before it.
        notes = drain(self._notes)
        if notes:
            self.hurry()
        if (mail := bridge.take_mail(self._address, _IDLE_SECONDS)) is None:
            return None
        records, contents, followers, wants_resending = mail
        if self._sender != DRIVER:
            # But what a call has printed comes with its result.
            notes += drain(self._notes)
        if not (records or notes):
            return Outgoing(None, [], wants_resending)
        enclosures = [
            Enclosure(key, stored, *rest)
            for key, content, *rest in contents
            if (stored := self._store(content))
        ]
        self._number += 1
        parcel = Parcel(self._sender, self._number - 1, records, enclosures, notes, heard.copy())
        return Outgoing(parcel, followers, wants_resending)

    def _store(self, content: np.ndarray | Held) -> Stored | None:
        if isinstance(content, Held):
            return content.stored
        try:
            return Stored(ray.put(content), content.nbytes, self._sender)
        except (ray.exceptions.RayError, OSError) as error:
            output.log_problem(f"Ray cannot store a message of {content.nbytes:,} bytes: {summarize(error)}")
            return None

    def fetch(self, enclosures: list[Enclosure]) -> None:
        for each, array in _fetch(enclosures) if enclosures else ():
            address = array.__array_interface__["data"][0]
            bridge.receive_enclosure(
                self._address, each.key, Held(each.stored, array), each.stored.size, address
            )

    def leave_stored(self, enclosure: Enclosure, note: Callable[[Held], None]) -> None:
        note(held := Held(enclosure.stored))
        bridge.receive_enclosure(self._address, enclosure.key, held, enclosure.stored.size, 0)
