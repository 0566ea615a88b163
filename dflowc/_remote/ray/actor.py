"""Supervises a remote executor, which is a Ray actor: places it, notices its death and restarts it."""

import contextlib
import functools
import threading
import time
from typing import Any

import ray

from dflowc._binding.machine import Machine
from dflowc._remote import control
from dflowc._remote.artifacts import ArtifactReply, ArtifactRequest
from dflowc._remote.executor import Code, Executor, Launch
from dflowc._remote.ray import cluster, placement, post_mortem
from dflowc._remote.ray.actor_class import actor_class, check_host
from dflowc._remote.ray.connection import Connection, ConnectionRegistry
from dflowc.compiler.errors import DflowError, summarize

_SECONDS_BETWEEN_POLLS = 0.05
_DYING_SECONDS = 1.0


def _repeated(method: Any, *arguments: Any) -> Any:
    """Calls an actor's method, and has Ray call it again if the connection drops."""
    return method.options(max_task_retries=-1).remote(*arguments)


class RayExecutor(Executor):
    def __init__(self, machine: Machine, launch: Launch, code: Code, registry: ConnectionRegistry) -> None:
        super().__init__(machine, launch, code)
        self._registry = registry
        self._timeout = cluster.placement_seconds()
        self._actor: Any = None
        self._connection: Connection | None = None
        # The host of the previous actor, if that host stopped answering. The next actor avoids it.
        self._suspect: str | None = None

    def kill(self) -> None:
        super().kill()
        if (actor := self._actor) is not None and ray.is_initialized():
            ray.kill(actor)

    def request_exit(self) -> None:
        super().request_exit()
        with self._lock:
            self._send(control.Shutdown())

    def _send(self, *messages: Any) -> None:
        if self._connection is not None:
            self._connection.mailbox.post(*messages)

    def _spawn(self) -> None:
        self._connection = Connection(
            self._handle, self._launch.label, self._registry, self._on_control_message
        )
        self._send(*map(self._assign, self._codes))
        if self._is_exit_requested:
            self.request_exit()

    def _is_unwanted(self) -> bool:
        return self._was_killed or self._machine.run_stats().is_stopping

    def _await(self, reference: Any, deadline: float) -> bool:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_POLLS)[0]:
            if self._is_unwanted() or time.monotonic() > deadline:
                return False
        return True

    def _place(self) -> Any:
        """Creates the actor, and gives its `describe_host()`; or None if the run has stopped meanwhile."""
        launch, deadline = self._launch, time.monotonic() + self._timeout
        if not ray.is_initialized():
            raise DflowError("io.connection_failed", "Ray has been shut down")
        while True:
            assert self._connection is not None
            name = placement.actor_name(launch.handshake.run, self._connection.id)
            options = placement.actor_options(name, launch.resources, launch.environment, self._suspect)
            self._actor = actor_class().options(**options).remote()
            if not self._await(description := _repeated(self._actor.describe_host), deadline):
                if self._is_unwanted():
                    return None
                raise placement.no_room(launch.resources, self._timeout)
            try:
                return ray.get(description)
            except ray.exceptions.ActorDiedError as error:
                if "its node has died" not in str(error):
                    raise
            # Ray chose a host that was already dead. The next actor needs a new name, and so a new mailbox.
            with self._lock:
                self._clean_up()
                if not self._handle.reap(None, may_restart=True):
                    return None
                self._spawn()

    def _set_up(self) -> tuple[str, str] | None:
        """Starts the executor. Gives its Ray node id and its journal's path; or None if the run has stopped."""
        if (description := self._place()) is None:
            return None
        assert self._connection is not None
        launch, actor = self._launch, self._actor
        facts, self.host, node, self.pid = description
        check_host(facts, self.host)
        path = ray.get(
            _repeated(actor.set_up, launch.handshake, self._connection.id, launch.device, launch.cpus)
        )
        before, theirs, after = time.monotonic_ns(), ray.get(_repeated(actor.clock)), time.monotonic_ns()
        # A reading that falls within the round trip is taken to come from the same clock.
        self._handle.set_clock(0 if before <= theirs <= after else theirs - (before + after) // 2)
        return node, path

    def _listen(self) -> str | None:
        try:
            place = self._set_up()
        except ValueError as error:
            return self._refuse(DflowError("misconfig.option", f"Ray refuses its options: {error}"))
        except (DflowError, ray.exceptions.RayError) as error:
            return self._refuse(getattr(error, "cause", error))
        if place is None:
            return None
        connection = self._connection
        assert connection is not None
        with connection.sending(self._actor):
            try:
                connection.listen(self._actor, functools.partial(self._reconnect, place[0]))
            except Exception as error:
                return self._post_mortem(connection, error, *place)
        # Waits until the actor has handled the last batch. Ray would log an error for a call that was cut off.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        # Stored payloads die with their owner, so a replaced actor lives until its last one has been read.
        while connection.has_stored_messages and not self._is_unwanted():
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return None

    def _reconnect(self, node: str, epoch: int) -> bool:
        """Reaches the actor after a dropped connection. False if its host is gone or unreachable. Raises if it died."""
        deadline = time.monotonic() + self._timeout
        attempt = None
        while not self._was_killed and time.monotonic() < deadline:
            attempt = attempt or self._actor.reconnect.remote(epoch)
            try:
                ray.get(attempt, timeout=_DYING_SECONDS)
                return True
            except ray.exceptions.ActorUnavailableError:
                attempt = None
                time.sleep(_SECONDS_BETWEEN_POLLS)
            except ray.exceptions.GetTimeoutError:
                pass
            if placement.has_stopped(node):
                break
        return False

    def _refuse(self, error: BaseException) -> str | None:
        if self._was_killed:
            return None
        if not isinstance(error, DflowError):
            return f"its Ray actor could not be started\nRay says: {error}"
        # A restart would fail in the same way.
        self._is_exit_requested, report = True, error.report
        text = report["message"] + (f"\nhint: {report['hint']}" if report.get("hint") else "")
        self._handle.fail_start(error.code, text)
        return f"its executor could not be started again: {report['message']}"

    def _on_control_message(self, connection: Connection, message: Any) -> None:
        if isinstance(message, ArtifactRequest):
            threading.Thread(
                target=self._upload, args=(connection, message), name="dflowc-artifacts", daemon=True
            ).start()
        else:
            self._on_message(message)

    def _upload(self, connection: Connection, request: ArtifactRequest) -> None:
        try:
            artifact_sets = (code.pickled.artifacts for code in self._codes)
            [artifacts, *_] = (each for each in artifact_sets if each and request.digest in each.by_digest)
            reply = artifacts.upload(request.digest)
        except Exception as error:
            reply = ArtifactReply(f"the driver cannot send its files: {summarize(error)}")
        with self._lock:
            if connection is self._connection:
                self._send(reply)

    def _post_mortem(self, connection: Connection, error: Exception, node: str, path: str) -> str | None:
        """Delivers the last records from the dead actor's journal, and gives the exit reason."""
        # The actor may only be unreachable, and must not keep running beside its replacement.
        ray.kill(self._actor)
        connection.seal()
        exit_record = post_mortem.recover(
            node, path, connection.received_bytes, may_wait=not self._was_killed
        )
        self._suspect = None if exit_record else node
        if exit_record is None or exit_record.records is None:
            self._handle.lose_track()
        else:
            self._handle.deliver(exit_record.records)
        if self._was_killed:
            return None
        actor = f"its Ray actor (pid {self.pid} on {self.host})"
        return post_mortem.exit_reason(actor, exit_record, connection.streams["stderr"].tail, error)

    def _clean_up(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
            # ray.kill is asynchronous. Wait for it, so that a closed run has no actor and holds no resource.
            with contextlib.suppress(ray.exceptions.RayError):
                deadline = time.monotonic() + _DYING_SECONDS
                while time.monotonic() < deadline:
                    ray.get(self._actor.clock.remote(), timeout=_DYING_SECONDS)
        self._actor = None
