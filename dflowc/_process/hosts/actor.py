"""An executor that is a Ray actor, as the driver sees it."""

import collections
import contextlib
import threading
import time
import weakref
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dflowc._binding.machine import Machine
from dflowc._binding.native import ffi, lib
from dflowc._errors import DflowError, summarize
from dflowc._process import control, output
from dflowc._process.executor import Code, Executor, Launch
from dflowc._process.hosts import cluster, logbook
from dflowc._process.hosts.cargo import Shipment, Wanted
from dflowc._process.hosts.parcels import DRIVER, Held, Mailbox, Parcel

_SECONDS_BETWEEN_LOOKS = 0.05
# For a task to start on the host of an actor that has died.
_SALVAGE_SECONDS = 5.0
_DYING_SECONDS = 1.0
# As faulthandler words them.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


class Registry:
    """What the actors of one run share."""

    def __init__(self) -> None:
        self.by_mailbox: dict[int, RayExecutor] = {}
        self.heard: dict[int, int] = {}
        # By owner, what the driver's queues hold in the object store.
        self.stored: collections.defaultdict[int, weakref.WeakSet[Held]] = collections.defaultdict(
            weakref.WeakSet
        )

    def note(self, held: Held) -> None:
        self.stored[held.stored.owner].add(held)


class RayExecutor(Executor):
    def __init__(self, machine: Machine, launch: Launch, code: Code, registry: Registry) -> None:
        super().__init__(machine, launch, code)
        self._registry = registry
        self._patience = cluster.placement_seconds()
        self._actor: Any = None
        self._mailbox: Mailbox | None = None
        # Any actor's thread may bring this one's parcels.
        self._inbox = threading.Lock()
        self._id = 0
        # The host of its last actor, if that did not answer.
        self._suspect: str | None = None

    def kill(self) -> None:
        super().kill()
        if (actor := self._actor) is not None and ray.is_initialized():
            ray.kill(actor)

    def dismiss(self) -> None:
        super().dismiss()
        with self._lock:
            self._send(control.Dismissal())

    def _send(self, *messages: Any) -> None:
        if self._mailbox is not None:
            self._mailbox.post(*messages)

    def _spawn(self) -> None:
        launch, handle = self._launch, lib.dfrt_executor_use_mail(self._handle)
        with self._inbox:
            self._id, self._mailbox = lib.dfrt_mailbox_id(handle), Mailbox(handle, DRIVER)
            self._early: dict[int, Parcel] = {}
            self._next_number = self._heard_bytes = 0
            self._streams = {name: output.Lines(name, launch.label) for name in ("stdout", "stderr")}
        self._registry.by_mailbox[self._id] = self
        self._send(*map(self._assign, self._codes))
        if self._is_dismissed:
            self.dismiss()

    def _await(self, reference: Any, deadline: float) -> bool:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_LOOKS)[0]:
            if self._was_killed or time.monotonic() > deadline or self._machine.run_stats().is_stopping:
                return False
        return True

    def _place(self) -> Any:
        """Gives what the new actor says of itself; None if it is no longer wanted."""
        launch, deadline = self._launch, time.monotonic() + self._patience
        if not ray.is_initialized():
            raise DflowError("io.connection_failed", "Ray has been shut down")
        while True:
            name = cluster.actor_name(launch.greeting.run, self._id)
            self._actor = cluster.create_actor(name, launch.resources, launch.environment, self._suspect)
            if not self._await(introduction := self._actor.introduce.remote(), deadline):
                if self._was_killed or self._machine.run_stats().is_stopping:
                    return None
                raise cluster.no_room(launch.resources, self._patience)
            try:
                return ray.get(introduction)
            except ray.exceptions.ActorDiedError as error:
                if "its node has died" not in str(error):
                    raise
            # Its host had gone before Ray chose it. The next needs a name of its own, and so a new mailbox.
            with self._lock:
                self._hang_up()
                if not lib.dfrt_executor_bury(self._handle, ffi.NULL, True):
                    return None
                self._spawn()

    def _settle(self) -> tuple[str, str] | None:
        """Gives its Ray node and its logbook, unless it is no longer wanted."""
        if (introduction := self._place()) is None:
            return None
        launch, actor = self._launch, self._actor
        facts, self.host, node, self.pid = introduction
        cluster.check_host(facts, self.host)
        path = ray.get(actor.settle.remote(launch.greeting, self._id, launch.device, launch.cpus))
        before, theirs, after = time.monotonic_ns(), ray.get(actor.clock.remote()), time.monotonic_ns()
        # Within the round trip, it is likely the same clock.
        lib.dfrt_executor_set_clock(
            self._handle, 0 if before <= theirs <= after else theirs - (before + after) // 2
        )
        return node, path

    def _listen(self) -> str | None:
        try:
            place = self._settle()
        except ValueError as error:
            return self._refuse(DflowError("misconfig.option", f"Ray refuses its options: {error}"))
        except (DflowError, ray.exceptions.RayError) as error:
            return self._refuse(getattr(error, "cause", error))
        if place is None:
            return None
        is_over = threading.Event()
        sender = threading.Thread(target=self._carry, args=(is_over,), name="dflowc-sender", daemon=True)
        sender.start()
        try:
            self._hear_all()
        except Exception as error:
            return self._hold_inquest(error, *place)
        finally:
            is_over.set()
            self._send()
            sender.join()
        # Behind the last parcel. Ray would complain of one that was cut off.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        self._outlast_its_messages()
        return None

    def _refuse(self, error: BaseException) -> str | None:
        if self._was_killed:
            return None
        if not isinstance(error, DflowError):
            return f"its Ray actor could not be started\nRay says: {error}"
        # Another try would be refused too.
        self._is_dismissed, report = True, error.report
        text = report["message"] + (f"\nhint: {report['hint']}" if report.get("hint") else "")
        lib.dfrt_executor_refuse(self._handle, error.code.encode(), text.encode(errors="replace"))
        return f"its executor could not be started again: {report['message']}"

    def _carry(self, is_over: threading.Event) -> None:
        mailbox, actor = self._mailbox, self._actor
        assert mailbox is not None
        told = 0
        try:
            while not is_over.is_set():
                outgoing = mailbox.take(self._registry.heard)
                if outgoing is None and told < self._next_number:
                    # When the stream pauses, nothing else would tell it to let go of what it has kept.
                    mailbox.post(None)
                elif outgoing and outgoing.parcel:
                    told = outgoing.parcel.heard.get(self._id, 0)
                    actor.deliver.remote(outgoing.parcel)
                del outgoing
        except Exception as error:
            output.log_problem(f"{self._launch.label}: its calls cannot be sent: {summarize(error)}")
            ray.kill(actor)

    def _hear_all(self) -> None:
        # The next is there before the last is answered, so the actor never waits to be asked.
        asked = collections.deque([self._actor.report.remote(), self._actor.report.remote()])
        while (parcels := ray.get(asked.popleft())) is not None:
            while parcels:
                if executor := self._registry.by_mailbox.get(parcels[0].sender):
                    executor._receive(parcels[0])
                # It keeps stored objects alive.
                del parcels[0]
            asked.append(self._actor.report.remote())
        ray.get(asked.pop())

    def _receive(self, parcel: Parcel) -> None:
        with self._inbox:
            if parcel.sender == self._id and parcel.number >= self._next_number:
                self._early[parcel.number] = parcel
            while self._next_number in self._early:
                self._next_number += 1
                self._open(self._early.pop(self._next_number - 1))

    def _open(self, parcel: Parcel) -> None:
        assert self._mailbox is not None
        for note in parcel.notes:
            if isinstance(note, control.Printed):
                self._streams[note.stream].add(note.data)
            elif isinstance(note, Wanted):
                threading.Thread(
                    target=self._ship, args=(note, self._mailbox), name="dflowc-cargo", daemon=True
                ).start()
            else:
                self._hear(note)
        self._mailbox.fetch([each for each in parcel.enclosures if each.is_for_driver])
        for each in parcel.enclosures:
            if not each.is_for_driver:
                self._mailbox.leave_stored(each, self._registry.note)
        lib.dfrt_executor_deliver(self._handle, parcel.records, len(parcel.records))
        self._heard_bytes += len(parcel.records)
        self._registry.heard[parcel.sender] = self._next_number

    def _ship(self, wanted: Wanted, mailbox: Mailbox) -> None:
        try:
            [cargo, *_] = (
                code.cargo for code in self._codes if code.cargo and wanted.digest in code.cargo.crates
            )
            shipment = cargo.ship(wanted.digest)
        except Exception as error:
            shipment = Shipment(f"the driver cannot send its files: {summarize(error)}")
        with self._lock:
            if mailbox is self._mailbox:
                self._send(shipment)

    def _salvage(self, node: str, path: str) -> Any:
        """None if its host does not answer."""
        if not (ray.is_initialized() and cluster.is_alive(node)):
            return None
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        task = ray.remote(logbook.salvage).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        # Even if it is not waited for, it removes the file.
        salvaged = task.remote(path, self._heard_bytes)
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(salvaged, timeout=0 if self._was_killed else _SALVAGE_SECONDS)
        return None

    def _hold_inquest(self, error: Exception, node: str, path: str) -> str | None:
        """Takes what the actor left on its host, and gives its obituary."""
        # It may only be out of reach, and must not go on beside its successor.
        ray.kill(self._actor)
        with self._inbox:
            self._id, self._early = 0, {}
        salvaged = self._salvage(node, path)
        records, traceback = salvaged or (None, "")
        self._suspect = None if salvaged else node
        if records is None:
            lib.dfrt_executor_lose_track(self._handle)
        else:
            lib.dfrt_executor_deliver(self._handle, records, len(records))
        if self._was_killed:
            return None
        first_line = traceback.partition("\n")[0]
        signal = next((name for words, name in _SIGNALS.items() if words in first_line), None)
        cause = f"was killed by {signal}" if signal else "died" if salvaged else "was lost with its host"
        lines = [*self._streams["stderr"].tail, *traceback.splitlines()]
        ending = ["the end of its stderr:", *lines] if lines else []
        return "\n".join(
            [
                f"its Ray actor (pid {self.pid} on {self.host}) {cause}",
                *ending,
                *([] if signal else [f"Ray says: {error}"]),
            ]
        )

    def _outlast_its_messages(self) -> None:
        """Once it has been replaced. They would be lost with it."""
        while self._registry.stored[self._id] and not (
            self._was_killed or self._machine.run_stats().is_stopping
        ):
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _hang_up(self) -> None:
        with self._inbox:
            for lines in self._streams.values():
                lines.finish()
            self._id, self._early, self._mailbox = 0, {}, None
        for each in [key for key, executor in list(self._registry.by_mailbox.items()) if executor is self]:
            del self._registry.by_mailbox[each]
            self._registry.stored.pop(each, None)
            self._registry.heard.pop(each, None)
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
            # Until Ray has done it, so that a closed run has no actor and holds no resource.
            with contextlib.suppress(ray.exceptions.RayError):
                deadline = time.monotonic() + _DYING_SECONDS
                while time.monotonic() < deadline:
                    ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        self._actor = None
