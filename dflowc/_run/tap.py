"""Hands every message of a run to a sink, on a thread of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dflowc._base.background import BackgroundThread
from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._udf.context import log
from dflowc.compiler.errors import DflowError, summarize

if TYPE_CHECKING:
    from dflowc._binding._bridge import Meta, RawTapped

# The runtime's DFRT_MARK_*.
_END, _FAILED, _ITEM, _FLUSH = 1, 4, 8, 128


class Tapped(NamedTuple):
    """A message as it was sent. On each stream, a transaction is any number of them, and the last is its end."""

    stream: int
    # Its transaction's place in the run's order of admission.
    sequence: int
    meta: Meta
    # df.SKIP for a bare end marker, and for a skipped item.
    value: Any
    # Why the value is not available in the driver, or None.
    problem: str | None
    is_end: bool
    # It is one of several items of its transaction, which have different data labels.
    is_item: bool
    # On an end: the sender, or a node upstream, failed or dropped the transaction.
    has_failed: bool
    # Its transaction is a flush marker: one that the runtime made, and does not count, for windows to be sent in.
    is_flush_marker: bool


class Sink(Protocol):
    """Receives the messages. If `write` raises a DflowError, the sink is closed and the run goes on."""

    def write(self, messages: Sequence[Tapped]) -> None: ...
    def close(self, has_stream_ended: bool) -> None:
        """`has_stream_ended` is False if the run was stopped while more could have come."""

    def command_for(self, node: str) -> str | None:
        """The command that reproduces a failure of this node."""


def _tapped(raw: RawTapped) -> Tapped:
    stream, sequence, marks, meta, value, problem = raw
    flags = (marks & _END != 0, marks & _ITEM != 0, marks & _FAILED != 0, marks & _FLUSH != 0)
    text = summarize(problem) if isinstance(problem, BaseException) else problem
    return Tapped(stream, sequence, meta, value, text, *flags)


class Tap(BackgroundThread):
    def __init__(self, port: bridge.Port, machine: Machine, sink: Sink) -> None:
        super().__init__("dump", "the dump to be written")
        self._port = port
        self._machine = machine
        self._sink = sink

    def _has_stream_ended(self) -> bool:
        # Awaiting a failed run would mark its failure as received by the caller.
        if not self._machine.run_stats().is_stopping or self._port.failure() is not None:
            return False
        try:
            self._port.await_end(0)
        except DflowError:
            return False
        return True

    def _serve(self) -> None:
        try:
            try:
                while (messages := self._port.take_tapped()) is not None:
                    if messages:
                        self._sink.write(list(map(_tapped, messages)))
                    # Dropped before the next wait, since they count against the memory limit.
                    del messages
            finally:
                self._machine.close_tap()
                self._sink.close(self._has_stream_ended())
        except DflowError as error:
            log.error("%s\n  the run goes on, and the dump ends here", error)
