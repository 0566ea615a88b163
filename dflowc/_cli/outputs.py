"""Turns a result of `dflowc run -o` into the names and contents of its files."""

import io
from typing import Any

import numpy as np

from dflowc._formats.writing import as_numpy, strict_json, values_of
from dflowc.compiler import ir
from dflowc.compiler.emit.standalone import output_infixes
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, bytes):
        return "bin", value
    value = as_numpy(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return "npy", file.getvalue()
    return "json", f"{strict_json(value)}\n".encode()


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
