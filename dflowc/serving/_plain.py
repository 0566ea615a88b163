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


async def run(model: Model, exchange: Exchange) -> Reply | None:
    signature, max_body = model.signature, exchange.limits.max_body
    values = await model.read(exchange, lambda body: _bodies.read(body, signature, max_body), _is_quick)
    if b"text/event-stream" in exchange.headers.get(b"accept", b""):

        def content_of(sample: Sample) -> Any:
            return (
                sample.value if signature.returns == "stream" else {model.output_name(sample): sample.value}
            )

        await model.stream(exchange, values, None, content_of)
        return None
    result = await model.call(exchange, values)
    if signature.returns != "stream" or result is SKIP:
        result = _with_nulls(result, signature.returns)
    return Reply(_json.encode(result), [JSON])
