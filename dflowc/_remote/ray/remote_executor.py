"""The program of an executor on another host, which runs inside a Ray actor.

In a chain, an executor forwards its batch of replies to the next hop, for which they are calls. That executor takes
the batch on towards the driver with its own ("piggybacks" it), so the driver gets a whole chain's replies at once.
"""

import collections
import contextlib
import io
import os
import queue
import stat
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from dflowc._binding import executors
from dflowc._remote import artifacts, control
from dflowc._remote.environment import device_variables
from dflowc._remote.hosting import NodeRunner
from dflowc._remote.ray import placement
from dflowc._remote.ray.journal import Journal
from dflowc._remote.ray.message_batches import DRIVER, Ack, Mailbox, MessageBatch, Outgoing, drain
from dflowc._remote.ray.redelivery import ReorderBuffer, Report, ReportBuffer

# How long a piggybacked batch waits for one of ours to travel with, and so how far the driver's view can lag.
_PIGGYBACK_SECONDS = 0.025


class _Printer(io.RawIOBase):
    def __init__(self, mailbox: Mailbox, stream: str, descriptor: int) -> None:
        self._mailbox, self._stream, self._descriptor, self._pid = mailbox, stream, descriptor, os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Writing to the descriptor directly goes to Ray's log, and not to the driver."""
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:
            return os.write(self._descriptor, data)
        self._mailbox.post(control.Printed(self._stream, bytes(data)))
        return len(data)


def _keep_sockets_from_children() -> None:
    """Ray notices an actor's death when its sockets close, so a child that a UDF forks must not keep them open."""

    def socket_at(descriptor: int) -> int | None:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                return status.st_ino
        return None

    def let_go() -> None:
        with Path(os.devnull).open("r+b") as nothing:
            for descriptor, inode in sockets.items():
                if inode and socket_at(descriptor) == inode:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    descriptors = [int(each.name) for each in Path("/proc/self/fd").iterdir()]
    sockets = {each: socket_at(each) for each in descriptors if each > 2}
    os.register_at_fork(after_in_child=let_go)


class RemoteExecutor:
    def __init__(
        self,
        handshake: control.Handshake,
        mailbox: int,
        device: tuple[str, int] | None,
        cpus: tuple[int, ...],
    ) -> None:
        if device is not None:
            os.environ |= device_variables(*device)
        for thread in Path("/proc/self/task").iterdir() if cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
        _keep_sockets_from_children()
        self.journal = Journal()
        self._id, self._run = mailbox, handshake.run
        self._mailbox = Mailbox(executors.connect_remote(mailbox, self.journal.memory), mailbox)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Printer(self._mailbox, *each), "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
            for each in (("stdout", 1), ("stderr", 2))
        )
        self._runner = NodeRunner(handshake, self._mailbox.post)
        self._reorder, self._reports = ReorderBuffer(), ReportBuffer()
        # The driver raises the epoch each time that it reconnects.
        self._epoch = self._last_reported_epoch = 0
        # The mailboxes in the driver's latest acknowledgements. One that drops out of them has died.
        self._living: set[int] = set()
        self._next_hops: dict[int, Any] = {}
        # For each next hop, the number of the last batch that was forwarded to it.
        self._last_passed: dict[int, int] = {}
        # Other executors' batches that we must take to the driver; and ours that others are taking, until acknowledged.
        self._piggybacked: collections.deque[MessageBatch] = collections.deque()
        self._forwarded: collections.deque[MessageBatch] = collections.deque()
        self._acked: dict[int, int] = {}
        self._is_exit_requested = False
        self._assignments: queue.SimpleQueue[control.Assignment] = queue.SimpleQueue()
        self._artifact_replies: queue.SimpleQueue[artifacts.ArtifactReply] = queue.SimpleQueue()
        threading.Thread(target=self._load, name="dflowc-artifacts", daemon=True).start()

    def deliver(self, batch: MessageBatch) -> None:
        """Receives a batch from the driver."""
        with _exit_on_error():
            for each in self._reorder.accept(DRIVER, batch.number - 1, batch.number, batch):
                self._open(each)

    def _open(self, batch: MessageBatch) -> None:
        for dead in self._living - batch.acked.keys():
            self._reorder.give_up_on(dead)
        self._living, self._acked = set(batch.acked), batch.acked
        self._mailbox.fetch(batch.payloads)
        executors.deliver_from_driver(batch.records)
        for message in batch.control_messages:
            if isinstance(message, control.Assignment):
                self._assignments.put(message)
            elif isinstance(message, artifacts.ArtifactReply):
                self._artifact_replies.put(message)
            elif isinstance(message, control.Shutdown):
                self._is_exit_requested = True
                self._mailbox.flush_within(0)
            elif isinstance(message, Ack):
                self._reports.confirm(message.reports)
            else:
                self._runner.handle(message)

    def deliver_forwarded(
        self, batch: MessageBatch, piggybacked: list[MessageBatch] | None, previous: int
    ) -> None:
        """Receives a batch from the previous hop. Unless `piggybacked` is None, we take both on to the driver."""
        # Ray skips a large batch whose sender has died. The driver then sends those calls again, and the sender's
        # later batches stay in the reorder buffer, so that none overtakes them.
        with _exit_on_error():
            for each, others in self._reorder.accept(
                batch.sender, previous, batch.number, (batch, piggybacked)
            ):
                self._acked = each.acked
                if others is not None:
                    self._piggybacked.extend((*others, each))
                    self._mailbox.flush_within(_PIGGYBACK_SECONDS)
                self._mailbox.fetch([one for one in each.payloads if one.next_hop == self._id])
                executors.deliver_forwarded(each.records)

    def reconnect(self, epoch: int) -> None:
        """Ends the `report` calls of earlier epochs, whose replies nobody will read."""
        self._epoch = max(self._epoch, epoch)
        self._mailbox.flush_within(0)

    def report(self, epoch: int, received: int) -> Report | None:
        """Forwards batches to other executors until there are some for the driver. Gives None after a shutdown.

        `received` is how many reports the driver has. The first report of an epoch repeats the unconfirmed ones.
        """
        self._reports.confirm(received)
        if epoch > self._last_reported_epoch:
            self._last_reported_epoch = epoch
            return self._reports.unconfirmed()
        while epoch == self._epoch:
            if self._is_exit_requested:
                self.journal.remove()
                break
            while self._forwarded and self._forwarded[0].number < self._acked.get(self._id, 0):
                self._forwarded.popleft()
            if (outgoing := self._mailbox.take(self._acked)) and (batches := self._dispatch(outgoing)):
                return self._reports.add(batches)
            # Dropped before the next wait, since it keeps payloads alive in the object store.
            del outgoing
        return None

    def _dispatch(self, outgoing: Outgoing) -> list[MessageBatch]:
        """Forwards the batch to its next hops, and gives the batches that must go straight to the driver."""
        batch, piggybacked = outgoing.batch, drain(self._piggybacked)
        if outgoing.wants_resending:
            self._next_hops.clear()
        next_hops = [mailbox for mailbox in outgoing.next_hops if self._find(mailbox)]
        # Control messages must not be delayed, so a batch that has any goes straight to the driver.
        if batch and next_hops and not (batch.control_messages or outgoing.wants_resending):
            self._forwarded.append(batch)
            self._pass_on(next_hops.pop(), batch, piggybacked)
            direct = []
        else:
            direct = [
                *(drain(self._forwarded) if outgoing.wants_resending else ()),
                *piggybacked,
                *([batch] if batch else ()),
            ]
        for mailbox in next_hops:
            assert batch is not None
            self._pass_on(mailbox, batch._replace(control_messages=[]), None)
        return direct

    def _pass_on(self, mailbox: int, batch: MessageBatch, piggybacked: list[MessageBatch] | None) -> None:
        self._next_hops[mailbox].deliver_forwarded.remote(
            batch, piggybacked, self._last_passed.get(mailbox, -1)
        )
        self._last_passed[mailbox] = batch.number

    def _find(self, mailbox: int) -> bool:
        """Looks up another executor's actor. False if it has died; the driver then sends its calls again."""
        if mailbox not in self._next_hops:
            with contextlib.suppress(ValueError):
                self._next_hops[mailbox] = ray.get_actor(placement.actor_name(self._run, mailbox))
        return mailbox in self._next_hops

    def _ask(self, request: artifacts.ArtifactRequest) -> artifacts.ArtifactReply:
        self._mailbox.post(request)
        return self._artifact_replies.get()

    def _fetch_artifacts(self, assignment: control.Assignment) -> Any:
        for digest in assignment.digests:
            artifacts.obtain(digest, self._ask)
        return artifacts.folder()

    def _load(self) -> None:
        with _exit_on_error():
            while assignment := self._assignments.get():
                addresses = [
                    (offset and executors.channel_offset(channel), channel)
                    for offset, channel in assignment.addresses
                ]
                self._runner.assign(assignment._replace(addresses=addresses), self._fetch_artifacts)


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """Nobody reads the results of these calls, so an exception would hang the driver. It does notice an exit."""
    try:
        yield
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
