"""Sends remote executors the files that their nodes need: libraries, models and the project's extension modules.

An artifact is a set of files, named by the digest of their content. A host asks for those that its cache lacks.
"""

import fcntl
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import ray

from dflowc._base.attachments import Attachment
from dflowc.compiler.build import cache
from dflowc.compiler.stamps import Stamps, require_unchanged, stamps_of

_PIECE_BYTES = 32 << 20


class ArtifactRequest(NamedTuple):
    digest: str


class ArtifactReply(NamedTuple):
    # For each file name, references to its pieces in the object store; or why the files cannot be sent.
    files: dict[str, list[Any]] | str


@functools.lru_cache(1024)
def _digest(names: tuple[str, ...], stamps: Stamps) -> str:
    return cache.digest(
        f"{name}/{cache.file_digest(Path(path))}".encode(errors="surrogateescape")
        for name, (path, _, _) in zip(names, stamps, strict=True)
    )


class Artifacts:
    """In the driver: the artifacts that the nodes of one pickle need."""

    def __init__(self) -> None:
        self.by_digest: dict[str, tuple[tuple[str, ...], Stamps]] = {}

    def place(self, attachment: Attachment) -> PurePosixPath:
        """Registers an attachment, and gives the path that it will have on a host, relative to `folder()`."""
        files = attachment.files()
        top = os.path.commonpath([file.parent for file in files])
        named = {str(file.relative_to(top)): file for file in files}
        artifact = tuple(named), stamps_of(named.values())
        self.by_digest[digest := _digest(*artifact)] = artifact
        return PurePosixPath(digest, files[0].relative_to(top))

    def upload(self, digest: str) -> ArtifactReply:
        names, stamps = self.by_digest[digest]
        files = {}
        for name, (path, _, _) in zip(names, stamps, strict=True):
            with Path(path).open("rb") as file:
                files[name] = list(map(ray.put, iter(functools.partial(file.read, _PIECE_BYTES), b"")))
        require_unchanged(stamps)
        return ArtifactReply(files)


def folder() -> Path:
    return cache.cache_dir() / cache.SHIPPED


def obtain(digest: str, ask: Callable[[ArtifactRequest], ArtifactReply]) -> None:
    """Makes sure that this host's cache has the artifact. If several executors need it, one asks and the others wait."""
    artifact = folder() / digest
    if not artifact.is_dir():
        _fetch(artifact, ask)
    # Prevents eviction, since a model or a library may be opened at any time in the run.
    cache.hold(artifact)


def _fetch(artifact: Path, ask: Callable[[ArtifactRequest], ArtifactReply]) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    with artifact.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not artifact.is_dir():
            _unpack(ask(ArtifactRequest(artifact.name)), artifact)
        artifact.with_suffix(".lock").unlink(missing_ok=True)


def _unpack(reply: ArtifactReply, artifact: Path) -> None:
    if isinstance(reply.files, str):
        raise OSError(reply.files)
    with tempfile.TemporaryDirectory(dir=artifact.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch)
        for name, pieces in reply.files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("wb") as file:
                file.writelines(map(ray.get, pieces))
        draft.rename(artifact)
