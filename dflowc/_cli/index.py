"""`index.jsonl`, which says what became of each transaction of `dflowc run -o`."""

import json
from pathlib import Path
from typing import Literal

import msgspec

from dflowc.compiler.errors import DflowError

NAME = "index.jsonl"
FORMAT_VERSION = 1
# Every line of every version begins so, which tells an index from a user's file of the same name.
_START = b'{"format_version":'
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class Entry(msgspec.Struct, omit_defaults=True):
    """One line. docs/cli.md describes the fields."""

    format_version: int
    number: int
    source: str
    outcome: Literal["done", "failed"]
    files: dict[str, int]
    graph: str
    path: str = ""
    part: int = 0
    digest: str = ""
    error: dict[str, str] | None = None


def encode(entry: Entry) -> bytes:
    # msgspec's own encoder refuses the surrogates that stand for a file name's bytes which are not UTF-8.
    return f"{_ENCODER.encode(msgspec.to_builtins(entry))}\n".encode()


def is_index(path: Path) -> bool:
    """Whether dflowc wrote this file. It may be empty, or end within its first line."""
    if path.name != NAME or not path.is_file():
        return False
    with path.open("rb") as file:
        return _START.startswith(file.read(len(_START)))


def read(path: Path) -> list[Entry]:
    """Leaves out lines that are torn or damaged: their transactions count as not run."""
    entries = {}
    with path.open("rb") as file:
        for line in file:
            try:
                fields = json.loads(line)
                if (version := fields["format_version"]) > FORMAT_VERSION:
                    newest = f"the newest that this dflowc knows is {FORMAT_VERSION}"
                    message = f"{path} has format_version {version}; {newest}"
                    raise DflowError("misconfig.version", message, hint="upgrade dflowc")
                entry = msgspec.convert(fields, Entry)
            except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
                continue
            entries[entry.number] = entry
    return list(entries.values())
