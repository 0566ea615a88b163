"""JSON files with a version and a checksum. The checksum covers the parsed content, so whitespace may change."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflowc.compiler.bundle.codec import Json, expect
from dflowc.compiler.bundle.json_file import read_json
from dflowc.compiler.errors import DflowError, from_os_error, summarize

MAX_BYTES = 256 * 2**20


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def seal(content: Json, version: int) -> bytes:
    versioned = {"format_version": version, **content}
    text = json.dumps({**versioned, "sha256": digest(versioned)}, indent=1, allow_nan=False)
    return f"{text}\n".encode()


@contextlib.contextmanager
def reading(path: Path, hint: str) -> Iterator[None]:
    """Turns any failure to read or understand the file into a coded error."""
    try:
        yield
    except (FileNotFoundError, LookupError, TypeError, ValueError, RecursionError) as error:
        problem = summarize(error).partition(": ")[2]
        raise DflowError("io.parse", f"{path} is damaged: {problem}", hint=hint) from None
    except OSError as error:
        raise from_os_error(error, f"read {path}") from None


def unseal(path: Path, newest: int, hint: str) -> Json:
    with reading(path, hint):
        content = expect(read_json(path, MAX_BYTES), dict)
        if (version := expect(content.get("format_version"), int, "format_version")) > newest:
            message = f"{path} has format_version {version}; the newest that this dflowc knows is {newest}"
            raise DflowError("misconfig.version", message, hint="upgrade dflowc")
        if content.pop("sha256", None) != digest(content):
            raise ValueError("its checksum is not that of its content")
    return content
