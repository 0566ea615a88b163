"""An executor's program on another host, inside a Ray actor."""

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

from dflowc._binding.native import ffi, lib
from dflowc._remote import artifacts, control
from dflowc._remote.environment import device_variables
from dflowc._remote.hosting import Host
from dflowc._remote.ray import cluster
from dflowc._remote.ray.journal import Logbook
from dflowc._remote.ray.message_batches import DRIVER, Mailbox, Outgoing, Parcel, Receipt, drain
from dflowc._remote.ray.redelivery import Arrivals, Report, Reports

# How long other executors' parcels wait for one of ours to go with, and so how far the driver's view can lag.
_CARRYING_SECONDS = 0.025


class _Printer(io.RawIOBase):
    def __init__(self, mailbox: Mailbox, stream: str, descriptor: int) -> None:
        self._mailbox, self._stream, self._descriptor, self._pid = mailbox, stream, descriptor, os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """What is written to it goes to Ray's log."""
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:
            return os.write(self._descriptor, data)
        self._mailbox.post(control.Printed(self._stream, bytes(data)))
        return len(data)


def _keep_sockets_from_children() -> None:
    """Ray notices a death when these close, and a child that a UDF has forked would hold them open."""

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


class Outpost:
    def __init__(
        self, greeting: control.Greeting, mailbox: int, device: tuple[str, int] | None, cpus: tuple[int, ...]
    ) -> None:
        if device is not None:
            os.environ |= device_variables(*device)
        for thread in Path("/proc/self/task").iterdir() if cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
        _keep_sockets_from_children()
        self.logbook = Logbook()
        self._id, self._run = mailbox, greeting.run
        self._memory = ffi.from_buffer(self.logbook.memory)
        self._mailbox = Mailbox(
            lib.dfrt_remote_executor_connect(mailbox, self._memory, len(self._memory)), mailbox
        )
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Printer(self._mailbox, *each), "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
            for each in (("stdout", 1), ("stderr", 2))
        )
        self._host = Host(greeting, self._mailbox.post)
        self._arrivals, self._reports = Arrivals(), Reports()
        # Each time that the driver loses its connection, it numbers the next one higher.
        self._connection = self._last_reported_to = 0
        # The mailboxes that the driver last said it had heard from.
        self._living: set[int] = set()
        self._followers: dict[int, Any] = {}
        # By follower, the number of the last parcel that it was sent.
        self._last_passed: dict[int, int] = {}
        # Other executors' parcels for the driver; and ours that others have been given for it.
        self._carried: collections.deque[Parcel] = collections.deque()
        self._entrusted: collections.deque[Parcel] = collections.deque()
        self._heard: dict[int, int] = {}
        self._is_dismissed = False
        self._assignments: queue.SimpleQueue[control.Assignment] = queue.SimpleQueue()
        self._shipments: queue.SimpleQueue[artifacts.Shipment] = queue.SimpleQueue()
        threading.Thread(target=self._load, name="dflowc-cargo", daemon=True).start()

    def deliver(self, parcel: Parcel) -> None:
        """From the driver."""
        with _dying_of_failure():
            for each in self._arrivals.accept(DRIVER, parcel.number - 1, parcel.number, parcel):
                self._open(each)

    def _open(self, parcel: Parcel) -> None:
        for buried in self._living - parcel.heard.keys():
            self._arrivals.give_up_on(buried)
        self._living, self._heard = set(parcel.heard), parcel.heard
        self._mailbox.fetch(parcel.enclosures)
        lib.dfrt_remote_executor_deliver(parcel.records, len(parcel.records))
        for note in parcel.notes:
            if isinstance(note, control.Assignment):
                self._assignments.put(note)
            elif isinstance(note, artifacts.Shipment):
                self._shipments.put(note)
            elif isinstance(note, control.Dismissal):
                self._is_dismissed = True
                self._mailbox.hurry()
            elif isinstance(note, Receipt):
                self._reports.confirm(note.reports)
            else:
                self._host.obey(note)

    def overhear(self, parcel: Parcel, carried: list[Parcel] | None, previous: int) -> None:
        """From the executor before it in a chain. With `carried`, it is to take those and this one to the driver."""
        # Ray stores a large parcel, and skips it if its sender has died. The driver then sends those calls, and later
        # ones stay behind the gap for good.
        with _dying_of_failure():
            for each, others in self._arrivals.accept(
                parcel.sender, previous, parcel.number, (parcel, carried)
            ):
                self._heard = each.heard
                if others is not None:
                    self._carried.extend((*others, each))
                    self._mailbox.hurry(_CARRYING_SECONDS)
                self._mailbox.fetch([one for one in each.enclosures if one.follower == self._id])
                lib.dfrt_remote_executor_deliver_forwarded(each.records, len(each.records))

    def reconnect(self, connection: int) -> None:
        """Ends the calls of `report` from earlier connections, whose replies nobody will read."""
        self._connection = max(self._connection, connection)
        self._mailbox.hurry()

    def report(self, connection: int, received: int) -> Report | None:
        """Sends to other executors until there is something for the driver. None once it is dismissed.

        `received` is how many reports the driver has had. The first of a new connection repeats the others.
        """
        self._reports.confirm(received)
        if connection > self._last_reported_to:
            self._last_reported_to = connection
            return self._reports.unconfirmed()
        while connection == self._connection:
            if self._is_dismissed:
                self.logbook.remove()
                break
            while self._entrusted and self._entrusted[0].number < self._heard.get(self._id, 0):
                self._entrusted.popleft()
            if (outgoing := self._mailbox.take(self._heard)) and (parcels := self._dispatch(outgoing)):
                return self._reports.add(parcels)
            # It keeps stored objects alive.
            del outgoing
        return None

    def _dispatch(self, outgoing: Outgoing) -> list[Parcel]:
        """Gives what no other executor takes along."""
        parcel, carried = outgoing.parcel, drain(self._carried)
        if outgoing.wants_resending:
            self._followers.clear()
        followers = [mailbox for mailbox in outgoing.followers if self._find(mailbox)]
        # No note should wait for a carrier.
        if parcel and followers and not (parcel.notes or outgoing.wants_resending):
            self._entrusted.append(parcel)
            self._pass_on(followers.pop(), parcel, carried)
            direct = []
        else:
            direct = [
                *(drain(self._entrusted) if outgoing.wants_resending else ()),
                *carried,
                *([parcel] if parcel else ()),
            ]
        for mailbox in followers:
            assert parcel is not None
            self._pass_on(mailbox, parcel._replace(notes=[]), None)
        return direct

    def _pass_on(self, mailbox: int, parcel: Parcel, carried: list[Parcel] | None) -> None:
        self._followers[mailbox].overhear.remote(parcel, carried, self._last_passed.get(mailbox, -1))
        self._last_passed[mailbox] = parcel.number

    def _find(self, mailbox: int) -> bool:
        """False if it has died, which the driver will see to."""
        if mailbox not in self._followers:
            with contextlib.suppress(ValueError):
                self._followers[mailbox] = ray.get_actor(cluster.actor_name(self._run, mailbox))
        return mailbox in self._followers

    def _ask(self, wanted: artifacts.Wanted) -> artifacts.Shipment:
        self._mailbox.post(wanted)
        return self._shipments.get()

    def _unload(self, assignment: control.Assignment) -> Any:
        for digest in assignment.crates:
            artifacts.obtain(digest, self._ask)
        return artifacts.folder()

    def _load(self) -> None:
        with _dying_of_failure():
            while assignment := self._assignments.get():
                addresses = [
                    (offset and lib.dfrt_remote_executor_address(channel), channel)
                    for offset, channel in assignment.addresses
                ]
                self._host.take(assignment._replace(addresses=addresses), self._unload)


@contextlib.contextmanager
def _dying_of_failure() -> Iterator[None]:
    """Nobody reads these calls' results, so the driver would wait for ever. A death it does notice."""
    try:
        yield
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
