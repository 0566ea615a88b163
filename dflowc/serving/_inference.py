"""The routes of the Open Inference Protocol that run a model: `infer`, `generate` and `generate_stream`."""

import functools
import math
import sys
from typing import Annotated, Any, TypeVar

import msgspec

from dflowc._formats.writing import values_of
from dflowc.compiler.values import SKIP, Sample
from dflowc.serving import _bodies, _json, _tensors
from dflowc.serving._exchange import JSON, Exchange, Reply
from dflowc.serving._model import Model, flag
from dflowc.serving._refusals import Refusal, malformed
from dflowc.serving._signature import Signature

_T = TypeVar("_T")

VERSION = "1"
_HEADER_LENGTH = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")


class _Input(msgspec.Struct):
    name: str
    shape: list[Annotated[int, msgspec.Meta(le=sys.maxsize)]]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_Output] | None = None


class _Prompt(msgspec.Struct):
    id: str | None = None
    parameters: dict[str, Any] | None = None


class _Parsed(msgspec.Struct):
    values: tuple[Any, ...]
    id: str | None
    parameters: dict[str, Any]
    # By name, whether each output that is wanted goes as bytes.
    outputs: dict[str, bool]


def _convert(content: Any, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(content, kind)
    except ValueError as error:
        raise malformed(f"the request does not follow the protocol: {error}") from None


def _wrong_names(text: str, kind: str, names: list[str]) -> Refusal:
    return Refusal(
        400, "misconfig.graph_shape", f"{text}; the model's {kind} are {', '.join(names) or 'none'}"
    )


def _in_order(given: dict[str, Any], signature: Signature) -> tuple[Any, ...]:
    try:
        return tuple(map(given.__getitem__, signature.input_names))
    except KeyError as error:
        raise _wrong_names(f"the input {error.args[0]} is missing", "inputs", signature.input_names) from None


def _read_inputs(
    inputs: list[_Input], binary: memoryview, signature: Signature, max_body: int
) -> tuple[Any, ...]:
    ports, values = signature.inputs_by_name, {}
    for each in inputs:
        if each.name not in ports or each.name in values:
            problem = "is given twice" if each.name in values else "is unknown"
            raise _wrong_names(f"the input {each.name!r:.80} {problem}", "inputs", signature.input_names)
        _tensors.check_layout(each.name, each.datatype, each.shape, max_body)
        size = (each.parameters or {}).get("binary_data_size")
        if (size is None) == (each.data is None):
            raise malformed(f"{each.name} must have either data or the parameter binary_data_size")
        if size is None:
            values[each.name] = _tensors.from_json(
                ports[each.name], each.datatype, each.shape, each.data, max_body
            )
            continue
        if type(size) is not int or not 0 <= size <= len(binary):
            raise malformed(
                f"the binary_data_size of {each.name} is {size!r:.40}, and {len(binary):,} bytes are left"
            )
        data, binary = binary[:size], binary[size:]
        values[each.name] = _tensors.from_binary(ports[each.name], each.datatype, each.shape, data, max_body)
    if binary:
        raise malformed(f"the body has {len(binary):,} bytes after its last tensor")
    return _in_order(values, signature)


def _wanted_outputs(asked: list[_Output] | None, is_binary: bool, signature: Signature) -> dict[str, bool]:
    names = signature.output_names
    if not asked:
        return dict.fromkeys(names, is_binary)
    for each in asked:
        if each.name not in names:
            raise _wrong_names(f"the output {each.name!r:.80} is unknown", "outputs", names)
        if unknown := [
            name for name, value in (each.parameters or {}).items() if value and name != "binary_data"
        ]:
            raise malformed(f"the output parameter {unknown[0]!r:.80} is not supported")
    return {each.name: flag(each.parameters or {}, "binary_data", is_binary) for each in asked}


def _read_raw(body: bytes, signature: Signature, max_body: int) -> Any:
    """A body that is nothing but the one input's bytes."""
    if len(signature.inputs) != 1:
        raise _wrong_names("a raw body is for a model with one input", "inputs", signature.input_names)
    [port] = signature.inputs
    layout = _tensors.describe(port.name, port.spec and port.spec.parts, port.spec.depth if port.spec else 0)
    datatype, shape = layout["datatype"], layout["shape"]
    if datatype == _tensors.BYTES:
        return _tensors.texts_for(port, [body], [1], max_body)
    if shape.count(-1) > 1 or port.spec is None or port.spec.parts[0] != str(_tensors.DTYPES[datatype]):
        raise malformed(
            f"a raw body needs one dtype and at most one open size, and {port.name} is {port.spec}"
        )
    row_bytes = math.prod(size for size in shape if size > 0) * _tensors.DTYPES[datatype].itemsize
    shape = [len(body) // row_bytes if size < 0 else size for size in shape]
    return _tensors.from_binary(port, datatype, shape, memoryview(body), max_body)


def parse_request(body: bytes, header_length: bytes | None, signature: Signature, max_body: int) -> _Parsed:
    if header_length is not None and not (header_length.isdigit() and float(header_length) <= len(body)):
        raise malformed(
            f"Inference-Header-Content-Length must be a number up to the body's {len(body):,} bytes"
        )
    length = len(body) if header_length is None else int(float(header_length))
    if length == 0 and header_length is not None:
        return _Parsed(
            (_read_raw(body, signature, max_body),), None, {}, _wanted_outputs(None, True, signature)
        )
    request = _convert(_json.decode(body[:length], max_body), _Request)
    parameters = request.parameters or {}
    outputs = _wanted_outputs(request.outputs, flag(parameters, "binary_data_output"), signature)
    values = _read_inputs(request.inputs, memoryview(body)[length:], signature, max_body)
    return _Parsed(values, _checked_id(request.id), parameters, outputs)


def _checked_id(request_id: str | None) -> str | None:
    if request_id is not None and not request_id.isprintable():
        raise malformed("id must be printable text")
    return request_id


def _heading(model: Model, request: _Parsed) -> dict[str, Any]:
    echoed = {} if request.id is None else {"id": request.id}
    return {"model_name": model.name, "model_version": VERSION, **echoed}


def _by_name(model: Model, result: Any) -> dict[str, Any]:
    """Leaves out an output that gave nothing."""
    pairs = zip(model.signature.output_names, values_of(result, model.signature.returns), strict=True)
    return {name: value for name, value in pairs if value is not SKIP}


def _is_small(body: bytes) -> bool:
    return len(body) <= _json.SMALL_BODY


def _is_mostly_numbers(header_length: bytes | None, body: bytes) -> bool:
    """Binary tensors of numbers are only viewed, however large they are."""
    if _is_small(body) or header_length is None or not header_length.isdigit():
        return _is_small(body)
    return float(header_length) <= _json.SMALL_BODY and body.find(b"BYTES", 0, int(float(header_length))) < 0


async def infer(model: Model, exchange: Exchange) -> Reply:
    length, signature = exchange.headers.get(_HEADER_LENGTH), model.signature
    request = await model.read(
        exchange,
        lambda body: parse_request(body, length, signature, exchange.limits.max_body),
        functools.partial(_is_mostly_numbers, length),
    )
    results = _by_name(model, await model.call(exchange, request.values, request.parameters))
    outputs, blobs = [], []
    for name, is_binary in request.outputs.items():
        if name not in results:
            continue
        tensor = _tensors.to_tensor(results[name])
        parameters: dict[str, Any] = {"content_type": "application/json"} if tensor.is_json else {}
        output = {"name": name, "datatype": tensor.datatype, "shape": tensor.shape}
        if is_binary:
            blobs.append(tensor.binary())
            parameters["binary_data_size"] = len(blobs[-1])
        else:
            output["data"] = tensor.json_data(name)
        outputs.append(output | {"parameters": parameters} if parameters else output)
    content = _heading(model, request) | {"outputs": outputs}
    try:
        header = _json.encode(content)
    except _json.IsLarge:
        header = await _json.encode_any(content)
    if not blobs:
        return Reply(header, [JSON])
    return Reply(b"".join([header, *blobs]), [_BINARY, (_HEADER_LENGTH, b"%d" % len(header))])


def parse_prompt(body: bytes, signature: Signature, max_body: int) -> _Parsed:
    """`text_input` is the graph's input of that name, or else its first. Any other key is an input or a parameter."""
    prompt = _convert(content := _json.decode(body, max_body), _Prompt)
    names = signature.input_names
    given = {
        name: value for name, value in content.items() if name not in ("id", "parameters") or name in names
    }
    if names and "text_input" not in names and "text_input" in given:
        given[names[0]] = given.pop("text_input")
    if names and names[0] not in given and "text_input" not in names:
        raise malformed("the request has no text_input")
    values = _bodies.fit_all(_in_order(given, signature), signature, max_body)
    parameters = {name: value for name, value in given.items() if name not in names} | (
        prompt.parameters or {}
    )
    return _Parsed(values, _checked_id(prompt.id), parameters, {})


async def _read_prompt(model: Model, exchange: Exchange) -> _Parsed:
    parse = functools.partial(parse_prompt, signature=model.signature, max_body=exchange.limits.max_body)
    return await model.read(exchange, parse, _is_small)


def _field(model: Model, output: str) -> str:
    """`text_output` is the graph's output of that name, or else its first."""
    names = model.signature.output_names
    return "text_output" if output == names[0] and "text_output" not in names else output


async def generate(model: Model, exchange: Exchange) -> Reply:
    request = await _read_prompt(model, exchange)
    results = _by_name(model, await model.call(exchange, request.values, request.parameters))
    for output in model.signature.outputs:
        if output.has_items and all(isinstance(item, str) for item in results[output.name]):
            results[output.name] = "".join(results[output.name])
    fields = {_field(model, name): value for name, value in results.items()}
    return Reply(await _json.encode_any(_heading(model, request) | fields), [JSON])


async def generate_stream(model: Model, exchange: Exchange) -> None:
    request = await _read_prompt(model, exchange)

    def content_of(sample: Sample) -> Any:
        return _heading(model, request) | {_field(model, model.output_name(sample)): sample.value}

    await model.stream(exchange, request.values, request.parameters, content_of)
