"""Built libraries, by the content that they were built from.

An entry is a folder named by the key of a project and a compiler. Headers and libraries from outside the project are
known only after building, so the entry holds one subfolder for each state of them, beside a record of that state. Every
file appears by rename, and the record comes last, so neither a crash nor a concurrent build shows half an entry.
"""

import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from dflowc.compiler.build.inputs import Inputs, present
from dflowc.compiler.build.vendoring import companions, is_shared_library
from dflowc.compiler.errors import DflowError, os_errors

# The folder for the files that drivers on other hosts have sent. Its subfolders are named as entries are.
SHIPPED = "shipped"
# Part of every key. Version 1 did not record all that a library depends on, so its entries are never used.
FORMAT_VERSION = 2
_LIBRARY = "library.so"
_KEY = re.compile(r"[0-9a-f]{32}")


def cache_dir() -> Path:
    try:
        chosen = os.environ.get("DFLOWC_CACHE_DIR") or platformdirs.user_cache_dir("dflowc")
        return Path(chosen).expanduser().absolute()
    except RuntimeError:
        message = "there is no home folder to keep the build cache in"
        hint = "set DFLOWC_CACHE_DIR to a folder that this user may write to"
        raise DflowError("io.file_not_found", message, hint=hint) from None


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


def _stamp(path: str) -> list[int]:
    # No program can set the change time, so it also shows an edit that kept the size and the modification time.
    status = os.stat(path)  # noqa: PTH116
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _fingerprint(path: Path) -> str:
    # A shared library's code is not copied into ours, so only a change of version matters, which its real name shows.
    return str(path.resolve()) if is_shared_library(path) else file_digest(path)


def _is_unchanged(path: str, fingerprint: str, stamp: list[int]) -> bool:
    return _stamp(path) == stamp or _fingerprint(Path(path)) == fingerprint


def look_up(key: str) -> Path | None:
    for record in _records(key):
        folder = record.with_suffix("")
        try:
            facts = json.loads(record.read_bytes())
            if (
                all(_is_unchanged(path, *then) for path, then in facts["inputs"].items())
                and not any(present(folder, names) for folder, names in facts["absent"].items())
                and all(file_digest(folder / name) == sha for name, sha in facts["files"].items())
                and _LIBRARY in facts["files"]
            ):
                return folder / _LIBRARY
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            # A header that is gone, or a damaged entry: a miss, and building replaces it.
            continue
    return None


def _records(key: str) -> list[Path]:
    try:
        return [path for path in (_entries() / key).iterdir() if path.suffix == ".json"]
    except OSError:
        # If the cache cannot be used at all, publish() says why.
        return []


def _states(inputs: Inputs) -> dict[str, tuple[str, list[int]]] | None:
    """None if a file has changed since the build began, so that it is unknown which content was compiled."""
    try:
        states = {str(path): (_fingerprint(path), _stamp(str(path))) for path in sorted(inputs.files)}
    except OSError:
        return None
    now = time.time_ns()
    return None if any(inputs.since_ns < stamp[-1] <= now for _, stamp in states.values()) else states


def publish(key: str, library: Path, inputs: Inputs | None) -> Path:
    """Stores the library with its companions. If `inputs` is None they are unknown, and look_up() will not find it."""
    states = _states(inputs) if inputs else None
    with os_errors(f"write to the cache {cache_dir()} (set DFLOWC_CACHE_DIR)"):
        files = {_LIBRARY: library, **{str(place): path for place, path in companions(library).items()}}
        hashes = {name: file_digest(path) for name, path in files.items()}
        identity = [hashes, {path: state[0] for path, state in (states or {}).items()}]
        folder = _entries() / key / digest([json.dumps(identity).encode()])
        for name, path in files.items():
            write_whole(folder / name, path.read_bytes())
        if inputs and states is not None:
            record = {
                "format_version": FORMAT_VERSION,
                "files": hashes,
                "inputs": states,
                "absent": inputs.absent,
            }
            write_whole(folder.with_suffix(".json"), json.dumps(record).encode())
    return folder / _LIBRARY


def write_whole(target: Path, content: bytes) -> None:
    """Writes the file atomically: a reader finds the old one or the new one, and never a part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.write_bytes(content)
        draft.replace(target)


@functools.cache
def hold(entry: Path) -> None:
    """Keeps `clean` from removing this entry until the process ends."""
    fcntl.flock(os.open(entry, os.O_RDONLY), fcntl.LOCK_SH)


def _remove_unless_held(entry: Path) -> bool:
    lock = os.open(entry, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # NFS cannot lock a folder exclusively.
            if isinstance(error, BlockingIOError):
                return False
        shutil.rmtree(entry)
        return True
    finally:
        os.close(lock)


def clean() -> tuple[int, int]:
    """Removes every entry that is not held, and nothing else in the folder. Gives their number and their bytes."""
    count = size = 0
    with os_errors(f"empty the cache {cache_dir()}"):
        for entry in [*_entries().glob("*"), *(cache_dir() / SHIPPED).glob("*")]:
            if _KEY.fullmatch(entry.name):
                own = sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
                if _remove_unless_held(entry):
                    count, size = count + 1, size + own
    return count, size
