"""Makes sure that a file which is opened again is the one that was first read."""

from collections.abc import Iterable
from pathlib import Path

from dflowc.compiler.errors import DflowError, from_os_error

# Each a path, its size and the time of its last change.
Stamps = tuple[tuple[str, int, int], ...]


def stamps_of(paths: Iterable[Path]) -> Stamps:
    try:
        return tuple((str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths)
    except OSError as error:
        raise from_os_error(error, f"read {error.filename}") from None


def require_unchanged(stamps: Stamps) -> None:
    for then, now in zip(stamps, stamps_of(Path(each[0]) for each in stamps), strict=True):
        if then != now:
            hint = "call df.onnx_model or df.load again"
            raise DflowError("io.parse", f"{then[0]} has changed since it was first read", hint=hint)
