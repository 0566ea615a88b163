"""A graph as it is served: its run, and how a request becomes a transaction."""

import asyncio
import contextlib
import itertools
import re
import secrets
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from dflowc._api.graphs import Graph, recording_of, with_cached_recording
from dflowc._binding import meta as metadata
from dflowc._graph.program import lower_one
from dflowc._run.run import Run, program_of, submit_checked, waiting_calls
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Flag, Sample
from dflowc.serving import _bodies, _json
from dflowc.serving._events import Outbox
from dflowc.serving._exchange import Exchange, Limits
from dflowc.serving._metrics import Tally
from dflowc.serving._refusals import Refusal, malformed, of_a_transaction, overloaded
from dflowc.serving._signature import Signature

_T = TypeVar("_T")

# A client's sequence is a str or an int from 0, so it cannot name these. They begin at random, so that two apps
# on one run do not share them, and no client can choose a str that hashes to one.
_fresh_ids = itertools.count(-(2**62) - secrets.randbits(61), -1)
_NUMBER = re.compile("0|[1-9][0-9]{0,18}")
_PROTOCOL_PARAMETERS = (
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "timeout",
    "priority",
    "binary_data_output",
)
_TRUTHS = {"true": True, "1": True, "": True, "false": False, "0": False}


def _stream_id(sequence_id: Any) -> int | str:
    """7 and "7" are one sequence, since a query cannot tell them apart."""
    text = str(sequence_id)
    if type(sequence_id) not in (int, str) or not text or not metadata.is_stream_id(text):
        raise malformed(
            f"sequence_id must be a whole number, or 1 to {metadata.MAX_STREAM_NAME} bytes of text"
        )
    return int(text) if _NUMBER.fullmatch(text) and int(text) < 2**63 else text


def flag(parameters: dict[str, Any], name: str, default: bool = False) -> bool:
    if type(given := parameters.get(name, default)) is bool:
        return given
    if (truth := _TRUTHS.get(str(given).lower())) is None:
        raise malformed(f"{name} must be true or false")
    return truth


def _timeout(microseconds: Any) -> float:
    """0 for none."""
    if not re.fullmatch(r"[0-9]{1,20}(\.[0-9]+)?", str(microseconds)):
        raise malformed("timeout must be a number of microseconds")
    return float(microseconds) / 1e6


def _meta(exchange: Exchange, parameters: dict[str, Any] | None) -> tuple[dict[str, Any], float]:
    """The metadata of the request's transaction, and its timeout."""
    parameters = exchange.query() | (parameters or {})
    meta: dict[str, Any] = {"stream_id": next(_fresh_ids), "flags": Flag.EOS}
    if (sequence_id := parameters.get("sequence_id")) is not None:
        meta = {
            "stream_id": _stream_id(sequence_id),
            "flags": Flag.EOS if flag(parameters, "sequence_end") else None,
        }
    meta["attributes"] = {
        name: value if type(value) is str else _json.encode(value).decode()
        for name, value in parameters.items()
        if name not in _PROTOCOL_PARAMETERS
    }
    most = exchange.limits.timeout
    return meta, min(_timeout(parameters.get("timeout", 0)) or most, most)


class Model:
    run: Run

    def __init__(self, name: str, target: Graph | Run, limits: Limits, decoders: Executor) -> None:
        self.name = name
        self.tally = Tally()
        self.limits, self._decoders = limits, decoders
        self._in_run = self._decoding = 0
        if isinstance(target, Run):
            self._graph, self.run, program = None, target, program_of(target)
        else:
            self._graph = with_cached_recording(target)
            (program := lower_one(recording_of(self._graph))).require_valid()
        self.signature = Signature(name, program.module)
        self.node_names = [node.name for node in program.module.graphs[0].nodes]

    def start(self, runs: contextlib.ExitStack, deploy: Any) -> None:
        """A run that was given is its owner's to end."""
        if self._graph is not None:
            # A failure that its client did not wait for is logged, and must not fail the server's end.
            self.run = runs.enter_context(
                self._graph.start(
                    deploy=deploy, errors="log", order="stream", max_waiting=self.limits.max_waiting
                )
            )

    def require_room(self) -> None:
        """Refuses a request before it costs anything, if the run would. One that waits for a decoder counts too."""
        most = self.limits.max_waiting
        if self._in_run + self._decoding > most and waiting_calls(self.run) + self._decoding >= max(most, 1):
            raise overloaded()

    async def read(
        self, exchange: Exchange, parse: Callable[[bytes], _T], is_quick: Callable[[bytes], bool]
    ) -> _T:
        """Gives what `parse` makes of the body. Unless that is small and `is_quick`, the loop goes on meanwhile."""
        self.require_room()
        body, encoding = await exchange.read_body(), exchange.headers.get(b"content-encoding")
        if encoding is None and is_quick(body):
            return parse(body)

        def decode() -> tuple[_T, int]:
            content = _bodies.decompress(body, encoding, self.limits.max_body) if encoding else body
            return (parsed := parse(content)), _bodies.decoded_bytes(content, parsed)

        self.require_room()
        self._decoding += 1
        try:
            parsed, size = await asyncio.wrap_future(self._decoders.submit(decode))
        finally:
            self._decoding -= 1
        exchange.hold(size)
        return parsed

    async def call(
        self, exchange: Exchange, values: tuple[Any, ...], parameters: dict[str, Any] | None = None
    ) -> Any:
        self.signature.check(values)
        if exchange.scope["query_string"] or (parameters and parameters.keys() != {"binary_data_output"}):
            meta, timeout = _meta(exchange, parameters)
            if timeout < self.limits.timeout:
                exchange.allow(timeout)
            packed = metadata.pack(meta)
        else:
            packed = metadata.pack_lone(next(_fresh_ids))
        self._in_run += 1
        try:
            return await submit_checked(self.run, values, packed)
        except DflowError as error:
            raise of_a_transaction(self.name, error) from None
        finally:
            self._in_run -= 1

    async def stream(
        self,
        exchange: Exchange,
        values: tuple[Any, ...],
        parameters: dict[str, Any] | None,
        content_of: Callable[[Sample], Any],
    ) -> None:
        """Sends each sample as an event. The status waits for the first, so that an early failure has its own."""
        self.signature.check(values)
        meta, timeout = _meta(exchange, parameters)
        exchange.allow(timeout)
        with contextlib.closing(Outbox(exchange, timeout, self._is_contended)) as outbox:
            try:
                await self._fill(outbox, values, meta, content_of)
            except Refusal:
                # The items that came before a failure go out before it.
                await outbox.flush()
                raise
            await outbox.flush()
        await exchange.send_event(b"", is_last=True)

    async def _fill(
        self,
        outbox: Outbox,
        values: tuple[Any, ...],
        meta: dict[str, Any],
        content_of: Callable[[Sample], Any],
    ) -> None:
        self._in_run += 1
        try:
            with contextlib.closing(self.run.stream(*values, **meta)) as samples:
                async for sample in samples:
                    await outbox.put(b"data: %b\n\n" % await _json.encode_any(content_of(sample)))
        except DflowError as error:
            raise of_a_transaction(self.name, error) from None
        finally:
            self._in_run -= 1

    def _is_contended(self) -> bool:
        """Whether a generator that waits for its reader may be keeping another request from its replica."""
        return self.signature.keeps_replicas and self._in_run > 1

    def output_name(self, sample: Sample) -> str:
        return sample.output if isinstance(sample.output, str) else self.signature.output_names[sample.output]
