"""A model archive as a file: a gzipped tar of contract.json, model.onnx, and any weights that lie beside it."""

import contextlib
import gzip
import io
import json
import os
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from dflowc._base.attachments import Attachment
from dflowc._models import contract as contracts
from dflowc._models.heads import misreading
from dflowc._models.onnx_file import OnnxFile, read_onnx
from dflowc._models.session import CPU, Session
from dflowc.compiler.bundle.json_file import read_at_most
from dflowc.compiler.errors import DflowError, from_os_error, os_errors

CONTRACT, MODEL = "contract.json", "model.onnx"
MAX_BYTES, MAX_MEMBERS = 8 * 2**30, 4096
# tarfile reads these into memory, and a few bytes of gzip can claim any size.
_MAX_HEADER_BYTES = 2**20
_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)


@dataclass(frozen=True)
class Unpacked:
    file: Attachment
    ports: OnnxFile
    contract: contracts.Contract


class _Folder:
    """A temporary folder that is removed with the last reference to this object, but never by a forked child."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="dflowc-model-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> object:
        """tarfile's hook for subclasses. Its recent releases do not call `frombuf`."""
        if self.type in _HEADERS and self.size > _MAX_HEADER_BYTES:
            raise tarfile.TarError("a header is past 1 MiB")
        return super()._proc_member(tar)  # type: ignore[misc]


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except contracts.Disagreement as error:
        hint = "correct the contract, and pack the model again; docs/models.md has the format"
        raise DflowError("io.parse", f"the contract of {path} {error}", hint=hint) from None


def require_readable_head(path: Path, contract: contracts.Contract, model: OnnxFile) -> None:
    """Raises if the postprocessing would misread the model. The rest of such an archive can still be used."""
    post = contract["postprocessing"]
    with _blaming(path):
        if post and (problem := misreading(post, len(contract["labels"]), model)):
            raise contracts.Disagreement(problem)


def _members(tar: tarfile.TarFile) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo]]:
    total = 0
    for count, member in enumerate(tar, 1):
        place, total = PurePosixPath(member.name), total + member.size
        if total > MAX_BYTES or count > MAX_MEMBERS:
            raise tarfile.TarError(f"it unpacks past {MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files")
        if place.is_absolute() or ".." in place.parts:
            raise tarfile.TarError(f"the path {member.name!r} leads out of it")
        if member.isfile() and not member.issparse():
            yield place, member
        elif not member.isdir():
            raise tarfile.TarError(f"{member.name!r} is a link, or not a plain file")


def _extract(source: IO[bytes], folder: Path) -> None:
    with (
        gzip.GzipFile(fileobj=source) as stream,
        tarfile.open(fileobj=stream, mode="r:", tarinfo=_Member) as tar,
    ):
        for place, member in _members(tar):
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            with (folder / place).open("xb") as target:
                shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), target, 2**20)
        # gzip checks its sum only at its end.
        if stream.read(_MAX_HEADER_BYTES) and stream.read(1):
            raise tarfile.TarError("there is data after its end")


def _root_of(folder: Path) -> Path:
    """`tar czf` of a folder has one level more, and on macOS, hidden files beside it."""
    shown = [path for path in folder.iterdir() if not path.name.startswith(".")]
    root = shown[0] if len(shown) == 1 and shown[0].is_dir() else folder
    for name in (CONTRACT, MODEL):
        if not (root / name).is_file():
            raise tarfile.TarError(f"it has no {name}")
    return root


def _unpack_into(path: Path, folder: _Folder) -> Unpacked:
    try:
        with path.open("rb") as source:
            _extract(source, folder.path)
        root = _root_of(folder.path)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise DflowError(
            "io.parse", f"{path} is not a model archive: {error}", hint="make it with `dflowc pack`"
        ) from None
    except (FileExistsError, NotADirectoryError):
        raise DflowError("io.parse", f"{path} is not a model archive: it has one name twice") from None
    except OSError as error:
        raise from_os_error(error, f"unpack {path}") from None
    with _blaming(path):
        contract = contracts.parse(contracts.read(root / CONTRACT))
        try:
            ports = read_onnx(root / MODEL)
        except DflowError as error:
            if not error.code.startswith("io."):
                raise
            raise DflowError(
                "io.parse", f"in {path}: {error.report['message'].replace(f'{root}/', '')}"
            ) from None
        return Unpacked(
            Attachment(root / MODEL, keeper=folder), ports, contracts.hold_against(contract, ports)
        )


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".tar.gz", ".tgz", ".tar"))


def unpack(path: Path) -> Unpacked:
    with os_errors(f"unpack {path} into {tempfile.gettempdir()}"):
        folder = _Folder()
    try:
        return _unpack_into(path, folder)
    except BaseException:
        folder.remove()
        raise


def _labels(path: Path) -> list[str]:
    try:
        lines = read_at_most(path, contracts.MAX_BYTES).decode("utf-8-sig").rstrip().splitlines()
    except ValueError as error:
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        hint = "save it as UTF-8, a label to a line"
        raise DflowError("io.parse", f"{path} is not a file of labels: {problem}", hint=hint) from None
    labels = [line.strip() for line in lines]
    if "" in labels:
        hint = "remove the line, or name its class: each line is one class, in the model's order"
        raise DflowError("io.parse", f"{path}:{labels.index('') + 1} has no label", hint=hint)
    return labels


def pack(model: Path, contract_file: Path, labels_file: Path | None, target: Path) -> None:
    """Checks the model against its contract, and writes the archive. The same files always give the same bytes."""
    if not is_archive(target) or target.suffix.lower() == ".tar":
        raise DflowError("misconfig.option", f"the name of an archive ends in .tar.gz, and {target} does not")
    ports = read_onnx(model)
    for type_error in ports.type_errors():
        raise type_error
    try:
        with _blaming(contract_file):
            given = contracts.read(contract_file)
            if labels_file is not None and type(given) is dict:
                if "labels" in given:
                    raise contracts.Disagreement(f"has labels, and {labels_file} has too")
                given["labels"] = _labels(labels_file)
            require_readable_head(contract_file, contracts.hold_against(contracts.parse(given), ports), ports)
            if len(contract := f"{json.dumps(given, indent=2)}\n".encode()) > contracts.MAX_BYTES:
                raise contracts.Disagreement(
                    f"would be larger than {contracts.MAX_BYTES >> 20} MiB once packed"
                )
    except OSError as error:
        raise from_os_error(error, f"read {error.filename}") from None
    files = {MODEL: model, **{str(place): model.parent / place for place in ports.data_files}}
    is_too_large = sum(path.stat().st_size for path in files.values()) > MAX_BYTES - contracts.MAX_BYTES
    if is_too_large or len(files) >= MAX_MEMBERS or len(files) <= len(ports.data_files) or CONTRACT in files:
        limits = f"{MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files"
        raise DflowError(
            "misconfig.option", f"{model} is past {limits}, or keeps weights under a name of the archive's"
        )
    if any(
        target.exists() and target.samefile(each)
        for each in (*files.values(), contract_file, labels_file)
        if each
    ):
        raise DflowError(
            "misconfig.option", f"{target} is one of the files to pack", hint="choose another with -o"
        )
    Session(ports.stamps[0][0], ports.stamps, (), ((CPU, {}),), 1, 1)
    with os_errors(f"write {target}"):
        _write(target, contract, files)


def _write(target: Path, contract: bytes, files: dict[str, Path]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".dflowc-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        # Weights hardly compress, so more effort would only take longer.
        with (
            draft.open("wb") as file,
            gzip.GzipFile("", "wb", 1, file, mtime=0) as stream,
            tarfile.open(fileobj=stream, mode="w") as tar,
        ):

            def add(name: str, size: int, content: IO[bytes]) -> None:
                member = tarfile.TarInfo(name)
                member.size = size
                tar.addfile(member, content)

            add(CONTRACT, len(contract), io.BytesIO(contract))
            for name, path in files.items():
                with path.open("rb") as content:
                    add(name, path.stat().st_size, content)
        draft.replace(target)
