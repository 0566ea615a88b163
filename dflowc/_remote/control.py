"""What the Python of the driver and of an executor say to each other: nodes one way, and log records the other.

On one host it goes through a socket, whose end is also how each learns that the other is done.
"""

import os
import pickle
from typing import Any, NamedTuple

from dflowc._remote.seeding import Seeds

# Around a node's name at the start of a line, in an executor that has several.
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
    # The project's modules that every executor of the run is sent.
    modules: frozenset[str]
    argv: list[str]


class Assignment(NamedTuple):
    # A pickle of plans, each of one node, and of the driver's settings.
    plans: bytes
    # A pickle of the project's modules that only the run's other nodes use, whose objects may come here too.
    other_modules: bytes
    seeds: Seeds
    replica: int
    # For each plan, the offset and the channel where its calls come; the offset is 0 if it is not wanted.
    addresses: list[tuple[int, int]]
    # On another host: the digests of the files that they need.
    digests: tuple[str, ...] = ()


class Printed(NamedTuple):
    stream: str
    data: bytes


class Shutdown:
    """Stands for the end of the socket."""


class StackQuery(NamedTuple):
    """Down without a place, and up with it: where this node's Python code is."""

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
        """The messages that one read completes. None at the end."""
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
