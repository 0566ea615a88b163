"""Turns a result of `dflowc run -o` into the names and contents of its files."""

import io
import json
from typing import Any

import numpy as np

from dflowc._formats.writing import as_numpy, jsonable, values_of
from dflowc.compiler import ir
from dflowc.compiler.emit.standalone import output_infixes
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP

_ENCODER = json.JSONEncoder(default=jsonable)


def _strict_json(value: Any) -> str:
    """Writes NaN and infinity, which JSON lacks, as null. `json` has a hook for them only when reading."""
    text = _ENCODER.encode(value)
    if "NaN" in text or "Infinity" in text:
        return _ENCODER.encode(json.loads(text, parse_constant=lambda _: None))
    return text


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, bytes):
        return "bin", value
    value = as_numpy(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return "npy", file.getvalue()
    return "json", f"{_strict_json(value)}\n".encode()


class ResultEncoder:
    def __init__(self, graph: ir.Graph) -> None:
        self._returns = graph.returns
        self._infixes = output_infixes(graph)

    def files(self, number: int, result: Any) -> dict[str, bytes]:
        """The content of each file, by its name."""
        files = {}
        for infix, value in zip(self._infixes, values_of(result, self._returns), strict=True):
            if value is SKIP:
                continue
            try:
                suffix, content = _encode(value)
            except (TypeError, ValueError, RecursionError) as error:
                hint = "return arrays, bytes, or values that JSON can hold"
                raise DflowError(
                    "misconfig.type", f"cannot write result {number}: {error}", hint=hint
                ) from None
            files[f"{number:06}{infix}.{suffix}"] = content
        return files
