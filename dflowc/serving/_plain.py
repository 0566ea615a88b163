"""`POST /run/NAME`: a file's content in, and JSON out."""

from typing import Any

from dflowc._formats.writing import values_of
from dflowc.compiler.values import SKIP, Sample
from dflowc.serving import _bodies, _json
from dflowc.serving._exchange import JSON, Exchange, Reply
from dflowc.serving._model import Model


def _is_quick(body: bytes) -> bool:
    return len(body) <= _json.SMALL_BODY and _bodies.is_json(body)


def _with_nulls(result: Any, returns: str) -> Any:
    """An output that gave nothing is null."""
    values = [None if value is SKIP else value for value in values_of(result, returns)]
    return (
        dict(zip(result, values, strict=True))
        if returns == "dict"
        else values
        if returns == "tuple"
        else None
    )


class PlainRoute:
    def __init__(self, model: Model) -> None:
        self._model, self._signature = model, model.signature
        specs = model.signature.input_specs
        self._read_array = _json.array_reader(specs[0]) if len(specs) == 1 else None

    async def answer(self, exchange: Exchange) -> Reply | None:
        values, returns = await self._model.read(exchange, self._parse, _is_quick), self._signature.returns
        if (accepted := exchange.headers.get(b"accept")) and b"text/event-stream" in accepted:
            await self._model.stream(exchange, values, None, self._content_of)
            return None
        result = await self._model.call(exchange, values)
        if returns != "stream" or result is SKIP:
            result = _with_nulls(result, returns)
        # A quick request is spared the cost of a coroutine.
        try:
            return Reply(_json.encode(result), [JSON])
        except _json.IsLarge:
            return Reply(await _json.encode_any(result), [JSON])

    def _parse(self, body: bytes) -> tuple[Any, ...]:
        if self._read_array is not None:
            try:
                return (self._read_array(body),)
            except ValueError:
                pass
        return _bodies.read(body, self._signature, self._model.limits.max_body)

    def _content_of(self, sample: Sample) -> Any:
        return (
            sample.value
            if self._signature.returns == "stream"
            else {self._model.output_name(sample): sample.value}
        )
