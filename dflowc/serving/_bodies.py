"""Reads the body of `POST /run/NAME`, as `dflowc run` reads a file, and undoes any body's compression."""

import functools
import gzip
import io
import math
import zlib
from collections.abc import Sequence
from typing import Any

from dflowc._formats.reading import array_bytes, read_arrays, spread
from dflowc.serving import _json
from dflowc.serving._refusals import Refusal, malformed, too_large
from dflowc.serving._signature import Signature
from dflowc.vision._decoding import reading as images

_NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04")
# No kind of file that is read begins with one of these.
_JSON_STARTS = frozenset(b'[{"-0123456789')


def decompress(body: bytes, encoding: bytes, max_body: int) -> bytes:
    name = encoding.decode("latin-1").lower()
    try:
        if name in ("gzip", "x-gzip"):
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_body + 1)
        elif name == "deflate":
            body = (stream := zlib.decompressobj()).decompress(body, max_body + 1)
            if len(body) <= max_body and (not stream.eof or stream.unused_data):
                raise EOFError("its data and the body do not end together")
        elif name != "identity":
            raise Refusal(415, "io.parse", f"the Content-Encoding is {name!r:.40}, and not gzip or deflate")
    except (OSError, EOFError, zlib.error) as error:
        raise malformed(f"cannot decompress the body as {name}: {error}") from None
    if len(body) > max_body:
        raise too_large("the body, once it is decompressed,", max_body)
    return body


def check_extent(shape: Sequence[int], item_bytes: int, name: str, max_body: int) -> None:
    """An array of no bytes can have any number of rows, each of which becomes a list in a reply."""
    if (item_bytes == 0 or 0 in shape) and math.prod(filter(None, shape)) * _json.CONTAINER_BYTES > max(
        max_body, _json.SMALL_BODY
    ):
        raise too_large(f"the shape of {name}", max_body)


def is_json(body: bytes) -> bool:
    if body and body[0] in _JSON_STARTS:
        return True
    return not (body.startswith(_NUMPY_SIGNATURES) or images.is_image(body))


def _require_room(max_body: int, size: int) -> None:
    if size > max_body:
        raise too_large("the body, once it is unpacked,", max_body)


def _read_file(body: bytes, names: list[str], max_body: int) -> Any:
    if not body:
        raise malformed("the body is empty; send JSON, a .npy file or an image")
    if not body.startswith(_NUMPY_SIGNATURES):
        return images.decode(io.BytesIO(body), "the body", max_body // 3)
    value = read_arrays(io.BytesIO(body), names, "the body", functools.partial(_require_room, max_body))
    for array in value.values() if type(value) is dict else value if type(value) is list else [value]:
        check_extent(array.shape, array.itemsize, "an array", max_body)
    return value


def read(body: bytes, signature: Signature, max_body: int) -> tuple[Any, ...]:
    """One value for each input."""
    names, specs = signature.input_names, signature.input_specs
    if not names and not body:
        return ()
    if not is_json(body):
        return spread(_read_file(body, names, max_body), names, "the body")
    value = _json.decode(body, max_body)
    if len(names) == 1:
        return (value if specs[0] is None else _json.fit(value, specs[0], names[0], max_body),)
    return fit_all(spread(value, names, "the body"), signature, max_body)


def decoded_bytes(body: bytes, values: Any) -> int:
    """About the memory of what was read from a body that is not compressed."""
    if is_json(body):
        return len(body) + _json.decoded_bytes(body)
    return max(len(body), array_bytes(values if type(values) is tuple else ()))


def fit_all(values: Sequence[Any], signature: Signature, max_body: int) -> tuple[Any, ...]:
    inputs = zip(values, signature.input_specs, signature.input_names, strict=True)
    return tuple(_json.fit(value, spec, name, max_body) if spec else value for value, spec, name in inputs)
