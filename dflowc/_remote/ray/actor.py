"""An executor that is a Ray actor, as the driver sees it: its life, from its placing to its end."""

import contextlib
import functools
import threading
import time
from typing import Any

import ray

from dflowc._binding.machine import Machine
from dflowc._binding.native import ffi, lib
from dflowc._remote import control
from dflowc._remote.artifacts import Shipment, Wanted
from dflowc._remote.executor import Code, Executor, Launch
from dflowc._remote.ray import cluster, post_mortem
from dflowc._remote.ray.connection import Line, Registry
from dflowc.compiler.errors import DflowError, summarize

_SECONDS_BETWEEN_LOOKS = 0.05
_DYING_SECONDS = 1.0


def _repeated(method: Any, *arguments: Any) -> Any:
    """Calls an actor's method, and has Ray call it again if the connection drops."""
    return method.options(max_task_retries=-1).remote(*arguments)


class RayExecutor(Executor):
    def __init__(self, machine: Machine, launch: Launch, code: Code, registry: Registry) -> None:
        super().__init__(machine, launch, code)
        self._registry = registry
        self._patience = cluster.placement_seconds()
        self._actor: Any = None
        self._line: Line | None = None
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
        if self._line is not None:
            self._line.mailbox.post(*messages)

    def _spawn(self) -> None:
        self._line = Line(self._handle, self._launch.label, self._registry, self._take_note)
        self._send(*map(self._assign, self._codes))
        if self._is_dismissed:
            self.dismiss()

    def _is_unwanted(self) -> bool:
        return self._was_killed or self._machine.run_stats().is_stopping

    def _await(self, reference: Any, deadline: float) -> bool:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_LOOKS)[0]:
            if self._is_unwanted() or time.monotonic() > deadline:
                return False
        return True

    def _place(self) -> Any:
        """Gives what the new actor says of itself; None if it is no longer wanted."""
        launch, deadline = self._launch, time.monotonic() + self._patience
        if not ray.is_initialized():
            raise DflowError("io.connection_failed", "Ray has been shut down")
        while True:
            assert self._line is not None
            name = cluster.actor_name(launch.greeting.run, self._line.id)
            self._actor = cluster.create_actor(name, launch.resources, launch.environment, self._suspect)
            if not self._await(introduction := _repeated(self._actor.introduce), deadline):
                if self._is_unwanted():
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
                if not lib.dfrt_executor_reap(self._handle, ffi.NULL, True):
                    return None
                self._spawn()

    def _settle(self) -> tuple[str, str] | None:
        """Gives its Ray node and its logbook, unless it is no longer wanted."""
        if (introduction := self._place()) is None:
            return None
        assert self._line is not None
        launch, actor = self._launch, self._actor
        facts, self.host, node, self.pid = introduction
        cluster.check_host(facts, self.host)
        path = ray.get(_repeated(actor.settle, launch.greeting, self._line.id, launch.device, launch.cpus))
        before, theirs, after = time.monotonic_ns(), ray.get(_repeated(actor.clock)), time.monotonic_ns()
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
        line = self._line
        assert line is not None
        with line.sending(self._actor):
            try:
                line.listen(self._actor, functools.partial(self._reconnect, place[0]))
            except Exception as error:
                return self._hold_inquest(line, error, *place)
        # Behind the last parcel. Ray would complain of one that was cut off.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        # One that has been replaced outlasts its messages.
        while line.has_stored_messages and not self._is_unwanted():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return None

    def _reconnect(self, node: str, connection: int) -> bool:
        """After a dropped connection. False if its host is gone or stays out of reach. Raises if the actor has died."""
        deadline = time.monotonic() + self._patience
        attempt = None
        while not self._was_killed and time.monotonic() < deadline:
            attempt = attempt or self._actor.reconnect.remote(connection)
            try:
                ray.get(attempt, timeout=_DYING_SECONDS)
                return True
            except ray.exceptions.ActorUnavailableError:
                attempt = None
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            except ray.exceptions.GetTimeoutError:
                pass
            if cluster.has_stopped(node):
                break
        return False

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

    def _take_note(self, line: Line, note: Any) -> None:
        if isinstance(note, Wanted):
            threading.Thread(target=self._ship, args=(line, note), name="dflowc-cargo", daemon=True).start()
        else:
            self._hear(note)

    def _ship(self, line: Line, wanted: Wanted) -> None:
        try:
            cargoes = (code.pickled.cargo for code in self._codes)
            [cargo, *_] = (each for each in cargoes if each and wanted.digest in each.crates)
            shipment = cargo.ship(wanted.digest)
        except Exception as error:
            shipment = Shipment(f"the driver cannot send its files: {summarize(error)}")
        with self._lock:
            if line is self._line:
                self._send(shipment)

    def _hold_inquest(self, line: Line, error: Exception, node: str, path: str) -> str | None:
        """Takes what the actor left on its host, and gives its obituary."""
        # It may only be out of reach, and must not go on beside its successor.
        ray.kill(self._actor)
        line.seal()
        remains = post_mortem.salvage(node, path, line.heard_bytes, may_wait=not self._was_killed)
        self._suspect = None if remains else node
        if remains is None or remains.records is None:
            lib.dfrt_executor_lose_track(self._handle)
        else:
            lib.dfrt_executor_deliver(self._handle, remains.records, len(remains.records))
        if self._was_killed:
            return None
        actor = f"its Ray actor (pid {self.pid} on {self.host})"
        return post_mortem.obituary(actor, remains, line.streams["stderr"].tail, error)

    def _hang_up(self) -> None:
        if self._line is not None:
            self._line.close()
        self._line = None
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
            # Until Ray has done it, so that a closed run has no actor and holds no resource.
            with contextlib.suppress(ray.exceptions.RayError):
                deadline = time.monotonic() + _DYING_SECONDS
                while time.monotonic() < deadline:
                    ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        self._actor = None
