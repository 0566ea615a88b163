"""Writes a dump."""

import contextlib
import itertools
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from dflowc._bundle.saving import save
from dflowc._dump import records
from dflowc._dump.payloads import Encoder
from dflowc._dump.records import END, FAILED, FLUSH, ITEM, MESSAGE, NAMED, Bytes, Kind, write_record
from dflowc._dump.sealed import seal
from dflowc._graph.program import Program
from dflowc._run.tap import Tapped
from dflowc._udf.context import log
from dflowc.compiler.build.libraries import no_progress
from dflowc.compiler.errors import DflowError, from_os_error, summarize
from dflowc.compiler.wiring import Wiring, resolve

_BUFFER_BYTES = 256 * 1024


class DumpWriter:
    """Receives a tapped run's messages. Each batch is flushed at once, so it outlives a crash of this process."""

    def __init__(self, directory: Path, wiring: Wiring) -> None:
        self._directory = directory
        self._labels = [source.label for source in wiring.sources]
        self._sources = {
            step.node.name for step in wiring.steps if step.kind in ("source", "merge", "select")
        }
        self._file: BinaryIO | None = None
        self._is_whole = True
        self._encoder = Encoder(self._define)
        self._class_numbers = itertools.count()
        self._unwritten_classes: list[bytes] = []
        self._reported: set[int] = set()

    def command_for(self, node: str) -> str | None:
        if node in self._sources:
            return None
        return shlex.join(["dflowc", "replay", str(self._directory), "--node", node])

    def write(self, messages: Sequence[Tapped]) -> None:
        was_whole, self._is_whole = self._is_whole, False
        try:
            file = self._open()
            for message in messages:
                self._write_message(file, message)
            file.flush()
        except OSError as error:
            raise self._failure(error) from None
        self._is_whole = was_whole

    def close(self, has_stream_ended: bool) -> None:
        try:
            with self._file or self._open() as file:
                if self._is_whole:
                    write_record(file, bytes([Kind.CLOSE, has_stream_ended]))
        except OSError as error:
            # If the file is not whole, `write` has raised this error already.
            if self._is_whole:
                raise self._failure(error) from None

    def _open(self) -> BinaryIO:
        self._file = self._file or (self._directory / records.MESSAGES).open("ab", _BUFFER_BYTES)
        return self._file

    def _failure(self, error: OSError) -> DflowError:
        return from_os_error(error, f"write the dump {self._directory}")

    def _define(self, definition: bytes) -> int:
        self._unwritten_classes.append(definition)
        return next(self._class_numbers)

    def _encode(self, message: Tapped) -> tuple[Kind, Sequence[Bytes]]:
        if (problem := message.problem) is None:
            try:
                return self._encoder.encode(message.value)
            except Exception as error:
                problem = f"a {type(message.value).__name__} cannot be pickled: {summarize(error)}"
        if message.stream not in self._reported:
            self._reported.add(message.stream)
            text = f"the dump lacks values from {self._labels[message.stream]}: {problem}"
            log.warning("%s", DflowError("build.pickle", text, hint="all else is still recorded"))
        return Kind.UNRECORDED, (problem.encode(errors="backslashreplace"),)

    def _write_message(self, file: BinaryIO, message: Tapped) -> None:
        kind, payload = self._encode(message)
        while self._unwritten_classes:
            write_record(file, bytes([Kind.CLASS]), [self._unwritten_classes.pop(0)])
        trans_id, user_data, attributes, start_time, end_time, flags, stream_id, *labels = message.meta
        rest = (start_time, end_time, flags, 0 if isinstance(stream_id, str) else stream_id, *labels)
        marks = END * message.is_end | ITEM * message.is_item
        marks |= FAILED * message.has_failed | FLUSH * message.is_flush_marker
        name = b""
        if isinstance(stream_id, str):
            marks |= NAMED
            text = stream_id.encode(errors="surrogateescape")
            name = bytes([len(text)]) + text
        sizes = len(user_data), len(attributes)
        head = MESSAGE.pack(kind, marks, message.stream, message.sequence, trans_id, *rest, *sizes)
        write_record(file, head + user_data + attributes + name, payload)


def _claim(folder: Path) -> Path:
    """A new folder for this run. Of two that want one number, mkdir lets only one have it."""
    folder.mkdir(parents=True, exist_ok=True)
    number = max(records.runs_in(folder), default=0)
    while True:
        number += 1
        with contextlib.suppress(FileExistsError):
            (directory := folder / f"run-{number:04}").mkdir()
            return directory


def _save_code(program: Program, bundle: Path) -> dict[str, str]:
    try:
        save(program, bundle, no_progress)
    except DflowError as error:
        log.warning("%s\n  the dump has no code, so `dflowc replay` will need --code", error)
        return {"why_no_code": f"{error.code}: {error.report['message']}"}
    return {"code": records.code_digest(bundle)}


def begin_dump(folder: Path, program: Program) -> DumpWriter | None:
    """Saves the code before the run starts, so that the dump has it after any crash, and in its initial state.

    None, with a logged error, if the folder cannot be written.
    """
    [graph] = program.module.graphs
    wiring = resolve(program.module, graph)
    calls = [
        {
            "node": step.node.name,
            "label": step.label,
            "kind": step.kind,
            "inputs": step.streams,
            "outputs": list(step.outputs),
        }
        for step in wiring.steps
    ]
    directory = None
    try:
        directory = _claim(folder)
        index = {
            "graph": graph.name,
            "python": sys.implementation.cache_tag,
            "streams": [source.label for source in wiring.sources],
            "calls": calls,
            **_save_code(program, directory / records.CODE),
        }
        (directory / records.MESSAGES).touch()
        (directory / records.INDEX).write_bytes(seal(index, records.FORMAT_VERSION))
    except OSError as error:
        if directory is not None:
            # Otherwise a replay would take this empty folder for the latest run.
            shutil.rmtree(directory, ignore_errors=True)
        log.error("%s\n  the run goes on without a dump", from_os_error(error, f"write a dump in {folder}"))
        return None
    return DumpWriter(directory, wiring)
