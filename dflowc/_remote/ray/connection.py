"""The driver's connection to one Ray actor, which carries message batches both ways. A restart makes a new one."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import ray

from dflowc._binding.executors import ExecutorHandle
from dflowc._remote import control, output
from dflowc._remote.ray.message_batches import DRIVER, Ack, Mailbox, MessageBatch, PayloadRef
from dflowc._remote.ray.redelivery import ReorderBuffer
from dflowc.compiler.errors import summarize


class ConnectionRegistry:
    """The connections of one run, and the state that they share."""

    def __init__(self) -> None:
        self.by_mailbox: dict[int, Connection] = {}
        self.acked: dict[int, int] = {}
        # By owning mailbox: the stored payloads that the driver's queues still refer to.
        self.stored: collections.defaultdict[int, weakref.WeakSet[PayloadRef]] = collections.defaultdict(
            weakref.WeakSet
        )

    def note(self, held: PayloadRef) -> None:
        self.stored[held.stored.owner].add(held)


class Connection:
    def __init__(
        self,
        executor: ExecutorHandle,
        label: str,
        registry: ConnectionRegistry,
        on_message: Callable[["Connection", Any], None],
    ) -> None:
        """`on_message` gets each control message other than printed text."""
        handle = executor.open_mailbox()
        self.id = handle.id
        self.mailbox = Mailbox(handle, DRIVER)
        self.received_bytes = 0
        self.streams = {name: output.Lines(name, label) for name in ("stdout", "stderr")}
        self._executor, self._label, self._registry, self._on_message = executor, label, registry, on_message
        # Batches are forwarded along chains, so this actor's may arrive on any other actor's thread.
        self._inbox = threading.Lock()
        self._reorder = ReorderBuffer()
        self._next_number = 0
        self._is_sealed = False
        # How many reports, each a reply to `actor.report`, have arrived.
        self._reports = 0
        registry.by_mailbox[self.id] = self

    @property
    def has_stored_messages(self) -> bool:
        """Whether the driver's queues refer to payloads that would be lost with the actor."""
        return bool(self._registry.stored[self.id])

    @contextlib.contextmanager
    def sending(self, actor: Any) -> Iterator[None]:
        """Runs a thread that sends the actor whatever is put in the mailbox."""
        is_over = threading.Event()
        sender = threading.Thread(
            target=self._send_loop, args=(actor, is_over), name="dflowc-sender", daemon=True
        )
        sender.start()
        try:
            yield
        finally:
            is_over.set()
            self.mailbox.post()
            sender.join()

    def listen(self, actor: Any, reconnect: Callable[[int], bool]) -> None:
        """Receives until the actor shuts down. Raises if it dies, or if `reconnect` cannot reach it again."""
        epoch = 0
        while True:
            try:
                return self._read_reports(actor, epoch)
            except ray.exceptions.ActorUnavailableError:
                epoch += 1
                if not reconnect(epoch):
                    raise

    def _read_reports(self, actor: Any, epoch: int) -> None:
        # Two requests are outstanding, so the actor always has one to answer.
        asked = collections.deque(actor.report.remote(epoch, self._reports) for _ in range(2))
        while (report := ray.get(asked.popleft())) is not None:
            self._reports, batches = report
            while batches:
                if connection := self._registry.by_mailbox.get(batches[0].sender):
                    connection._receive(batches[0])
                # Dropped at once, since a batch keeps its payloads alive in the object store.
                del batches[0]
            asked.append(actor.report.remote(epoch, self._reports))
        ray.get(asked.pop())

    def seal(self) -> None:
        """Ignores this actor's batches from now on. Other actors may still be forwarding some."""
        with self._inbox:
            self._is_sealed = True
            self._reorder.give_up_on(self.id)

    def close(self) -> None:
        self.seal()
        for lines in self.streams.values():
            lines.finish()
        del self._registry.by_mailbox[self.id]
        self._registry.stored.pop(self.id, None)
        self._registry.acked.pop(self.id, None)

    def _send_loop(self, actor: Any, is_over: threading.Event) -> None:
        told = confirmed = 0
        try:
            while not is_over.is_set():
                outgoing = self.mailbox.take(self._registry.acked)
                if outgoing is None and (told < self._next_number or confirmed < self._reports):
                    # Acknowledgements usually ride on calls. Without calls, the actor would keep its batches for ever.
                    self.mailbox.post(Ack(confirmed := self._reports))
                elif outgoing and outgoing.batch:
                    told = outgoing.batch.acked.get(self.id, 0)
                    actor.deliver.remote(outgoing.batch)
                del outgoing
        except Exception as error:
            output.log_problem(f"{self._label}: its calls cannot be sent: {summarize(error)}")
            ray.kill(actor)

    def _receive(self, batch: MessageBatch) -> None:
        with self._inbox:
            if self._is_sealed:
                return
            for each in self._reorder.accept(self.id, batch.number - 1, batch.number, batch):
                self._next_number = each.number + 1
                self._open(each)

    def _open(self, batch: MessageBatch) -> None:
        for message in batch.control_messages:
            if isinstance(message, control.Printed):
                self.streams[message.stream].add(message.data)
            else:
                self._on_message(self, message)
        self.mailbox.fetch([each for each in batch.payloads if each.is_for_driver])
        for each in batch.payloads:
            if not each.is_for_driver:
                self.mailbox.leave_stored(each, self._registry.note)
        self._executor.deliver(batch.records)
        self.received_bytes += len(batch.records)
        self._registry.acked[batch.sender] = self._next_number
