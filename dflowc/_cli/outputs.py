"""Writes the results of `dflowc run -o`."""

import dataclasses
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._errors import DflowError, from_os_error
from dflowc._spec import layout_of
from dflowc._values import SKIP
from dflowc.compiler import ir
from dflowc.compiler.emit.standalone import output_infixes

_RESULT_NAME = re.compile(r"\d{6,}(\..+)?\.(npy|json|bin)")


def earlier_results(directory: Path) -> set[Path]:
    try:
        return {path for path in directory.glob("*") if _RESULT_NAME.fullmatch(path.name)}
    except OSError as error:
        raise from_os_error(error, f"write to {directory}") from None


def make_folder(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise from_os_error(error, f"write to {directory}") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.generic) or layout_of(value) is not None:
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"a {type(value).__name__} is neither an array, bytes nor JSON")


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, bytes):
        return "bin", value
    if type(value).__module__ == "torch" and (layout := layout_of(value)) and not isinstance(layout[0], str):
        value = value.numpy(force=True)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return "npy", file.getvalue()
    return "json", f"{json.dumps(value, default=_jsonable)}\n".encode()


def _parts(graph: ir.Graph, result: Any) -> dict[str, Any]:
    """By what follows the number in a file's name."""
    values = (
        [result]
        if graph.returns == "stream"
        else result.values()
        if graph.returns == "dict"
        else result or ()
    )
    return dict(zip(output_infixes(graph), values, strict=True))


def write_result(directory: Path, number: int, graph: ir.Graph, result: Any) -> list[Path]:
    written = []
    for infix, value in _parts(graph, result).items():
        if value is SKIP:
            continue
        try:
            suffix, content = _encode(value)
            written.append(directory / f"{number:06}{infix}.{suffix}")
            written[-1].write_bytes(content)
        except (TypeError, ValueError) as error:
            hint = "return arrays, bytes, or values that JSON can hold"
            raise DflowError("misconfig.type", f"cannot write result {number}: {error}", hint=hint) from None
        except OSError as error:
            raise from_os_error(error, f"write {written[-1]}") from None
    return written
