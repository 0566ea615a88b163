"""Turns a result of `dflowc run -o` into the names and contents of its files."""

import dataclasses
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc.compiler import ir
from dflowc.compiler.emit.standalone import output_infixes
from dflowc.compiler.errors import DflowError
from dflowc.compiler.specs import layout_of
from dflowc.compiler.values import SKIP


def _jsonable(value: Any) -> Any:
    # A long double's tolist() is itself.
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray) or layout_of(value) is not None:
        if not isinstance(plain := value.tolist(), np.generic):
            return plain
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} is neither an array, bytes nor JSON")


_ENCODER = json.JSONEncoder(default=_jsonable)


def _strict_json(value: Any) -> str:
    """Writes NaN and infinity, which JSON lacks, as null. `json` has a hook for them only when reading."""
    text = _ENCODER.encode(value)
    if "NaN" in text or "Infinity" in text:
        return _ENCODER.encode(json.loads(text, parse_constant=lambda _: None))
    return text


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, bytes):
        return "bin", value
    if type(value).__module__ == "torch" and (layout := layout_of(value)) and not isinstance(layout[0], str):
        value = value.numpy(force=True)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return "npy", file.getvalue()
    return "json", f"{_strict_json(value)}\n".encode()


class ResultEncoder:
    def __init__(self, graph: ir.Graph) -> None:
        self._returns = graph.returns
        self._infixes = output_infixes(graph)

    def _values(self, result: Any) -> Sequence[Any]:
        if self._returns == "stream":
            return [result]
        return list(result.values()) if self._returns == "dict" else result or ()

    def files(self, number: int, result: Any) -> dict[str, bytes]:
        """The content of each file, by its name."""
        files = {}
        for infix, value in zip(self._infixes, self._values(result), strict=True):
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
