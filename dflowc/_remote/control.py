"""Control messages between the Python sides of the driver and an executor. Calls and results travel in C.

A local executor gets them as length-prefixed pickles on a socket, whose end tells each side that the other is gone.
"""

import os
import pickle
from typing import Any, NamedTuple

from dflowc._remote.seeding import Seeds

# An executor with several nodes starts each printed line with the node's name between two of these.
NAME_MARK = "\0"
_SIZE_BYTES = 8


class Handshake(NamedTuple):
    arena: int
    offset: int
    classes: int | None
    run: int
    driver_pid: int
    memory_limit: int
    is_shared: bool
    log_levels: dict[str, int]
    importing: frozenset[str]
    # The project's modules that are sent to every executor of the run.
    modules: frozenset[str]
    argv: list[str]


class Assignment(NamedTuple):
    # A pickle of one-node plans, and of the driver's settings.
    plans: bytes
    # A pickle of the project's modules that only other nodes use. Objects of their classes may still arrive here.
    other_modules: bytes
    seeds: Seeds
    replica: int
    # For each plan, the offset and channel at which its calls arrive. Offset 0 means that it is not to be started.
    addresses: list[tuple[int, int]]
    # For a remote executor: the digests of the artifacts that the nodes need.
    digests: tuple[str, ...] = ()


class Printed(NamedTuple):
    stream: str
    data: bytes


class Shutdown:
    """Asks a remote executor to exit. A local one learns that from the end of its socket."""


class StackQuery(NamedTuple):
    """Asks where a node is in its Python code. The executor sends it back with `place` filled in."""

    node: str
    place: str | None = None


def encode(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_SIZE_BYTES) + data


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._held = bytearray()

    def read(self) -> list[Any] | None:
        """Reads once, and gives the messages that are now complete, or None at the end of the stream."""
        try:
            chunk = os.read(self._descriptor, 1 << 20)
        except ConnectionResetError:
            chunk = b""
        self._held += chunk
        messages = []
        while len(self._held) >= (end := _SIZE_BYTES + int.from_bytes(self._held[:_SIZE_BYTES])):
            messages.append(pickle.loads(self._held[_SIZE_BYTES:end]))
            del self._held[:end]
        return messages if chunk else None
