"""Takes a transaction's result apart, and gives its values in forms that a file or a reply can hold."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dflowc.compiler.specs import layout_of


def values_of(result: Any, returns: str) -> Sequence[Any]:
    """One value for each output of a graph that `returns` this shape."""
    if returns == "stream":
        return [result]
    return list(result.values()) if returns == "dict" else result or ()


def jsonable(value: Any) -> Any:
    """What a JSON encoder writes in place of a value that it does not know. Raises TypeError if there is nothing."""
    # A long double's tolist() is itself.
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray) or layout_of(value) is not None:
        if not isinstance(plain := value.tolist(), np.generic):
            return plain
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} is neither an array, bytes nor JSON")


def strict_json(value: Any, default: Callable[[Any], Any] = jsonable) -> str:
    """Writes NaN and infinity, which JSON lacks, as null. `json` has a hook for them only when reading."""
    text = json.dumps(value, default=default)
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def as_numpy(value: Any) -> Any:
    """A torch tensor as an array, if NumPy has its dtype. Anything else as it is."""
    if type(value).__module__ == "torch" and (layout := layout_of(value)) and not isinstance(layout[0], str):
        return value.numpy(force=True)
    return value
