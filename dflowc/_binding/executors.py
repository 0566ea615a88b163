"""The runtime's executor interface: the driver's calls, and then those made inside an executor.

Python starts and watches the processes. The runtime sends them calls, and knows what each had begun when it died.
"""

from typing import Any

from dflowc._binding.description import Description
from dflowc._binding.machine import Machine
from dflowc._binding.native import ffi, lib
from dflowc.compiler.errors import DflowError


class MailboxHandle:
    """Where records collect for a process on another host. The bridge takes it by its `address`."""

    def __init__(self, handle: Any, kept_alive: object = None) -> None:
        self._handle, self._kept_alive = handle, kept_alive
        self.id: int = lib.dfrt_mailbox_id(handle)
        self.address = int(ffi.cast("uintptr_t", handle))

    def flush_within(self, seconds: float) -> None:
        lib.dfrt_mailbox_flush_within(self._handle, seconds)


class ExecutorHandle:
    """The runtime's state for one executor, which lasts across restarts of its process."""

    def __init__(self, machine: Machine, label: str) -> None:
        self._machine = machine
        self._handle = lib.dfrt_executor_create(machine.handle)
        if self._handle == ffi.NULL:
            raise DflowError("resource.memory", f"there is no shared memory for the executor of {label}")

    def offset(self) -> int:
        return int(lib.dfrt_executor_offset(self._handle))

    def host(self, description: Description, node: int, replica: int) -> tuple[int, int]:
        """Assigns it a replica. Gives the offset and channel of its calls; offset 0 if it is no longer needed."""
        address = lib.dfrt_executor_host(self._handle, description.graph.nodes + node, replica)
        return address.offset, address.channel

    def is_in_use(self, description: Description, node: int) -> bool:
        return bool(lib.dfrt_is_in_use(self._machine.handle, description.graph.nodes + node))

    def has_completed_calls(self) -> bool:
        return bool(lib.dfrt_executor_completed_calls(self._handle))

    def is_frozen(self) -> bool:
        """Whether its process must be killed, since it is too far gone to enforce a `call_timeout` itself."""
        return bool(lib.dfrt_executor_is_frozen(self._handle))

    def has_timed_out(self) -> bool:
        """Whether its process was frozen, or has ended itself since a call outlived its `call_timeout`."""
        return bool(lib.dfrt_executor_has_timed_out(self._handle))

    def reap(self, reason: str | None, may_restart: bool) -> bool:
        """Fails the calls that the dead process had begun. Says whether a node needs a new process."""
        text = ffi.NULL if reason is None else reason.replace("\0", "").encode(errors="replace")
        return bool(lib.dfrt_executor_reap(self._handle, text, may_restart))

    def release(self) -> None:
        lib.dfrt_executor_release(self._handle)

    def open_mailbox(self) -> MailboxHandle:
        return MailboxHandle(lib.dfrt_executor_use_mailbox(self._handle))

    def set_clock(self, lead_ns: int) -> None:
        lib.dfrt_executor_set_clock(self._handle, lead_ns)

    def deliver(self, records: bytes) -> None:
        lib.dfrt_executor_deliver(self._handle, records, len(records))

    def lose_track(self) -> None:
        """Its last records are lost, so any call that it was sent may have begun."""
        lib.dfrt_executor_lose_track(self._handle)

    def fail_start(self, code: str, message: str) -> None:
        lib.dfrt_executor_refuse(self._handle, code.encode(), message.encode(errors="replace"))


def arena_descriptor(machine: Machine) -> int:
    return int(lib.dfrt_arena_descriptor(machine.handle))


def connect_local(arena: int, offset: int, control_socket: int, driver_pid: int) -> bool:
    return bool(lib.dfrt_local_executor_connect(arena, offset, control_socket, driver_pid))


def connect_remote(mailbox: int, journal: Any) -> MailboxHandle:
    memory = ffi.from_buffer(journal)
    return MailboxHandle(lib.dfrt_remote_executor_connect(mailbox, memory, len(memory)), memory)


def deliver_from_driver(records: bytes) -> None:
    lib.dfrt_remote_executor_deliver(records, len(records))


def deliver_forwarded(records: bytes) -> None:
    lib.dfrt_remote_executor_deliver_forwarded(records, len(records))


def channel_offset(channel: int) -> int:
    return int(lib.dfrt_remote_executor_address(channel))


def fail_channel(channel: int, is_late: bool, code: str, message: bytes, cause: bytes) -> None:
    """Reports that a node failed to start or, if `is_late`, to close. `cause` is a packed exception, or empty."""
    lib.dfrt_hosted_fail(channel, is_late, code.encode(), message, cause, len(cause))


def close_channel(channel: int) -> None:
    lib.dfrt_hosted_close(channel)
