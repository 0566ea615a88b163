"""Reads the JSON files of bundles, dumps and goldens, deploy files and contracts, each with a limit on its size."""

import json
import os
from pathlib import Path
from typing import Any


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is larger than {limit >> 20} MiB")


def read_at_most(path: Path, limit: int) -> bytes:
    """Raises OSError, or ValueError for a larger file."""
    with path.open("rb") as file:
        check_size(os.fstat(file.fileno()).st_size, limit)
        # A pipe has no size until it is read.
        content = file.read(limit + 1)
    check_size(len(content), limit)
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} is given twice")
        content[key] = value
    return content


def read_json(path: Path, limit: int) -> Any:
    """Raises OSError, or ValueError with the cause."""
    try:
        return json.loads(read_at_most(path, limit), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
