"""What Ray carries between processes: batches of the runtime's records, with large payloads in the object store."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import ray

from dflowc._binding.executors import MailboxHandle
from dflowc._binding.native import bridge
from dflowc._remote import output
from dflowc.compiler.errors import summarize

DRIVER = 0
# With nothing to send, a thread still wakes this often, to let go of stored objects that are no longer used.
_IDLE_SECONDS = 0.5
# An object costs milliseconds whatever its size, so payloads with the same readers share one up to this size.
_SHARED_OBJECT_BYTES = 4 << 20

_Item = TypeVar("_Item")


class StoredPayload(NamedTuple):
    """Item `place` of a list in Ray's object store. It is lost if its owner, a mailbox id or DRIVER, dies."""

    reference: Any
    place: int
    size: int
    owner: int


class Payload(NamedTuple):
    key: int
    stored: StoredPayload
    is_for_driver: bool
    next_hop: int


class MessageBatch(NamedTuple):
    sender: int
    # Counted from 0 for each sender. A batch may arrive twice, and out of order.
    number: int
    records: bytes
    payloads: list[Payload]
    # The messages of `control` and `artifacts`, and log records.
    control_messages: list[Any]
    # By mailbox, how many of its batches the driver has received. Executors pass this along a chain.
    acked: dict[int, int]


class Ack(NamedTuple):
    """Tells an actor how many of its reports the driver has received, so that it can drop them."""

    reports: int


@dataclass(eq=False)
class PayloadRef:
    """Keeps a payload alive for as long as the runtime has a buffer for it."""

    stored: StoredPayload
    array: np.ndarray | None = None


class Outgoing(NamedTuple):
    # None if the mailbox had no records and no control messages.
    batch: MessageBatch | None
    next_hops: list[int]
    wants_resending: bool


def drain(items: collections.deque[_Item]) -> list[_Item]:
    """Takes the items that are there now. Another thread may be appending more."""
    return [items.popleft() for _ in range(len(items))]


def _fetch(references: list[Any]) -> dict[Any, list[np.ndarray]]:
    """Leaves out objects that are lost. The runtime then fails their transactions."""
    try:
        return dict(zip(references, ray.get(references), strict=True))
    except ray.exceptions.RayError as error:
        if len(references) > 1:
            return {each: arrays for reference in references for each, arrays in _fetch([reference]).items()}
        output.log_problem(f"Ray cannot fetch a message: {summarize(error)}")
        return {}


class Mailbox:
    def __init__(self, handle: MailboxHandle, sender: int) -> None:
        self.flush_within = handle.flush_within
        self._address = handle.address
        self._sender = sender
        self._control_messages: collections.deque[Any] = collections.deque()
        self._number = 0

    def post(self, *control_messages: Any) -> None:
        self._control_messages.extend(control_messages)
        self.flush_within(0)

    def take(self, acked: dict[int, int]) -> Outgoing | None:
        """Waits until a batch is due. Gives None if none is within `_IDLE_SECONDS`."""
        # Taken before the records, so that a control message never overtakes a record that was written before it.
        control_messages = drain(self._control_messages)
        if control_messages:
            self.flush_within(0)
        if (mail := bridge.take_message_batch(self._address, _IDLE_SECONDS)) is None:
            return None
        records, contents, next_hops, wants_resending = mail
        if self._sender != DRIVER:
            # In an executor, what a call printed must arrive no later than its result.
            control_messages += drain(self._control_messages)
        if not (records or control_messages):
            return Outgoing(None, [], wants_resending)
        payloads = list(self._store_payloads(contents))
        self._number += 1
        batch = MessageBatch(
            self._sender, self._number - 1, records, payloads, control_messages, acked.copy()
        )
        return Outgoing(batch, next_hops, wants_resending)

    def _store_payloads(
        self, contents: list[tuple[int, np.ndarray | PayloadRef, bool, int]]
    ) -> Iterator[Payload]:
        waiting: dict[tuple[bool, int], dict[int, np.ndarray]] = {}
        for key, content, is_for_driver, next_hop in contents:
            if isinstance(content, PayloadRef):
                yield Payload(key, content.stored, is_for_driver, next_hop)
                continue
            (arrays := waiting.setdefault(readers := (is_for_driver, next_hop), {}))[key] = content
            has_known_readers = is_for_driver or next_hop or self._sender == DRIVER
            if not has_known_readers or sum(each.nbytes for each in arrays.values()) >= _SHARED_OBJECT_BYTES:
                yield from self._store(waiting.pop(readers), *readers)
        for readers, arrays in waiting.items():
            yield from self._store(arrays, *readers)

    def _store(self, arrays: dict[int, np.ndarray], is_for_driver: bool, next_hop: int) -> Iterator[Payload]:
        try:
            reference = ray.put(list(arrays.values()))
        except (ray.exceptions.RayError, OSError) as error:
            output.log_problem(f"Ray cannot store a message: {summarize(error)}")
            return
        for place, (key, array) in enumerate(arrays.items()):
            yield Payload(
                key, StoredPayload(reference, place, array.nbytes, self._sender), is_for_driver, next_hop
            )

    def fetch(self, payloads: list[Payload]) -> None:
        fetched = _fetch(list({each.stored.reference for each in payloads})) if payloads else {}
        for key, stored, _, _ in payloads:
            if arrays := fetched.get(stored.reference):
                array = arrays[stored.place]
                bridge.receive_oob_payload(
                    self._address, key, PayloadRef(stored, array), stored.size, array.ctypes.data
                )

    def leave_stored(self, payload: Payload, note: Callable[[PayloadRef], None]) -> None:
        note(held := PayloadRef(payload.stored))
        bridge.receive_oob_payload(self._address, payload.key, held, payload.stored.size, 0)
