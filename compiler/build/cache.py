"""Built libraries, by the content that they were built from.

An entry is a folder named by the key of a project and a compiler. Headers from outside the project are known only
after compiling, so the folder holds one library for each state of them, beside a list of their hashes. Every file
appears by rename, and the list comes last, so neither a crash nor a concurrent build shows half an entry.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from dflowc._errors import from_os_error

# What drivers on other hosts have sent, in folders that are named as entries are.
SHIPPED = "shipped"
_FORMAT_VERSION = 1
_KEY = re.compile(r"[0-9a-f]{32}")


def cache_dir() -> Path:
    return (
        Path(os.environ.get("DFLOWC_CACHE_DIR") or platformdirs.user_cache_dir("dflowc"))
        .expanduser()
        .absolute()
    )


def _entries() -> Path:
    return cache_dir() / "libraries"


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8, "little") + part)
    return total.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def look_up(key: str) -> Path | None:
    for record in (_entries() / key).glob("*.json"):
        library = record.with_suffix(".so")
        try:
            facts = json.loads(record.read_bytes())
            expected = {
                library: facts["library"],
                **{Path(path): sha for path, sha in facts["inputs"].items()},
            }
            if all(file_digest(path) == sha for path, sha in expected.items()):
                return library
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            # A header that is gone, or a damaged entry: a miss, and building replaces it.
            continue
    return None


def publish(key: str, library: Path, inputs: Iterable[Path]) -> Path:
    """`inputs` are the files from outside the project that the library was built from."""
    try:
        hashes = {str(path): file_digest(path) for path in sorted(inputs)}
        sha = file_digest(library)
        record = {"format_version": _FORMAT_VERSION, "library": sha, "inputs": hashes}
        text = json.dumps(record).encode()
        target = _entries() / key / f"{digest([key.encode(), text])}.so"
        write_whole(target, library.read_bytes())
        write_whole(target.with_suffix(".json"), text)
    except OSError as error:
        raise from_os_error(error, f"write to the cache {cache_dir()} (set DFLOWC_CACHE_DIR)") from None
    return target


def write_whole(target: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, and never a part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.write_bytes(content)
        draft.replace(target)


def clean() -> tuple[int, int]:
    """Removes every entry, and nothing else that the folder may hold. Gives their number and their bytes."""
    count = size = 0
    try:
        for entry in [*_entries().glob("*"), *(cache_dir() / SHIPPED).glob("*")]:
            if _KEY.fullmatch(entry.name):
                count += 1
                size += sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
                shutil.rmtree(entry)
    except OSError as error:
        raise from_os_error(error, f"empty the cache {cache_dir()}") from None
    return count, size
