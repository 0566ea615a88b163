"""Reads a dump. Its values are pickles, so loading them runs code."""

import functools
import struct
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from dflowc._api.graphs import Graph, with_cached_recording
from dflowc._api.loading import load
from dflowc._binding import meta as metadata
from dflowc._dump import payloads, records
from dflowc._dump.records import Kind
from dflowc._dump.sealed import reading, unseal
from dflowc._pickling import pickling
from dflowc.compiler.errors import DflowError, os_errors, summarize
from dflowc.compiler.values import Flag

_HINT = "copy the dump again, or record another"


class Call(NamedTuple):
    node: str
    label: str
    kind: str
    inputs: list[int]
    outputs: list[int]


class Message(NamedTuple):
    """A recorded message. Its value stays in the file until `Dump.value` reads it."""

    kind: Kind
    marks: int
    sequence: int
    # Where its value lies in the file. Offsets also give the order in which messages were sent.
    offset: int
    size: int
    trans_id: int
    user_data: bytes
    attributes: dict[str, str]
    start_time: float
    end_time: float
    flags: Flag
    stream_id: int | str
    data_label: int
    route_label: int

    @property
    def has_value(self) -> bool:
        return self.kind is not Kind.EMPTY


def _message(offset: int, body: bytes) -> Message:
    kind, marks, _, sequence, trans_id, *rest, user_size, attributes_size = records.MESSAGE.unpack_from(body)
    middle = records.MESSAGE.size + user_size
    start = middle + attributes_size
    start_time, end_time, flags, stream_id, *labels = rest
    user_data, attributes = body[records.MESSAGE.size : middle], body[middle:start]
    if marks & records.NAMED:
        end = start + 1 + body[start]
        stream_id, start = body[start + 1 : end].decode(errors="surrogateescape"), end
    meta: Any = (trans_id, user_data, attributes, start_time, end_time, flags, stream_id, *labels)
    return Message(Kind(kind), marks, sequence, offset + start, len(body) - start, *metadata.unpack(meta))


class Dump:
    """The recorded messages and code of one run."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / records.MESSAGES
        self._index = unseal(directory / records.INDEX, records.FORMAT_VERSION, _HINT)
        with reading(directory / records.INDEX, _HINT):
            self.labels: list[str] = self._index["streams"]
            self.calls = [Call(*(call[name] for name in Call._fields)) for call in self._index["calls"]]
        # Before format 3, `yield df.SKIP` used up no label.
        self.has_current_labels: bool = self._index["format_version"] >= 3
        # These two are known only after `read`.
        self.is_cut_short = True
        self.has_stream_ended = False
        # By name: where to look for a class before the dump's own copy is used.
        self.modules: Mapping[str, ModuleType] = {}
        self._definitions: list[bytes] = []
        self._classes: dict[int, Any] = {}

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(call.node for call in self.calls))

    def graph(self) -> Graph:
        bundle = self.directory / records.CODE
        if "code" not in self._index:
            message = f"{self.directory} has no code"
            hint = "give the file that defines the graph: --code FILE"
            raise DflowError("build.load", message, detail=self._index.get("why_no_code", ""), hint=hint)
        with reading(bundle, _HINT):
            if records.code_digest(bundle) != self._index["code"]:
                raise ValueError("it is not the code that was saved")
        return with_cached_recording(load(bundle))

    def read(self, streams: Collection[int]) -> dict[int, list[Message]]:
        """Checks every record, and gives the messages of these streams."""
        messages: dict[int, list[Message]] = {stream: [] for stream in streams}
        self._definitions.clear()
        with reading(self._path, _HINT), self._path.open("rb") as file:
            for offset, body in records.read_records(file):
                if body[0] == Kind.CLOSE:
                    self.is_cut_short, self.has_stream_ended = False, bool(body[1])
                elif body[0] == Kind.CLASS:
                    self._definitions.append(body[1:])
                elif len(body) < records.MESSAGE.size:
                    raise ValueError(f"the record at byte {offset} is too short")
                elif (stream := struct.unpack_from("<I", body, 2)[0]) in messages:
                    messages[stream].append(_message(offset, body))
        return messages

    def value(self, message: Message) -> Any:
        with reading(self._path, _HINT), self._path.open("rb") as file:
            file.seek(message.offset)
            payload = file.read(message.size)
        if message.kind is Kind.UNRECORDED:
            hint = "only what can be pickled, and leaves its executor, is in a dump"
            raise DflowError("build.pickle", f"a value was not recorded: {payload.decode()}", hint=hint)
        try:
            return payloads.decode(message.kind, payload, self._resolve)
        except DflowError:
            raise
        except Exception as error:
            hint = "install the packages that the run used"
            text = f"a recorded value cannot be loaded: {summarize(error)}"
            raise DflowError("build.load", text, hint=hint) from error

    def _resolve(self, reference: int | bytes) -> Any:
        if isinstance(reference, bytes):
            return self._load_code(reference)
        if reference not in self._classes:
            name, _, pickled = self._definitions[reference].partition(b"\n")
            module, _, path = name.decode().partition(":")
            found: Any = self.modules.get(module)
            found = functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found)
            self._classes[reference] = found if isinstance(found, type) else self._load_code(pickled)
        return self._classes[reference]

    def _load_code(self, pickled: bytes) -> Any:
        if (python := self._index["python"]) != sys.implementation.cache_tag:
            hint = "replay it with that Python, or take its classes from their file with --code"
            raise DflowError("misconfig.version", f"a recorded value holds code of {python}", hint=hint)
        return pickling.loads(pickled)


def find_dump(folder: Path, node: str) -> Dump:
    """The dump in `folder`. If `folder` is what `dump=` named, and so holds several, the latest that has the node."""
    with os_errors(f"read the dump {folder}"):
        is_one_run = any((folder / name).exists() for name in (records.INDEX, records.MESSAGES))
        runs = [folder] if is_one_run else list(records.runs_in(folder).values())
        runs = [run for run in runs if (run / records.MESSAGES).exists() or (run / records.INDEX).exists()]
    if not runs:
        hint = "give the folder that dump= or DFLOWC_DUMP named"
        raise DflowError("io.file_not_found", f"{folder} holds no dump", hint=hint)
    nodes: dict[str, None] = {}
    for dump in map(Dump, reversed(runs)):
        if node in dump.nodes:
            return dump
        nodes |= dict.fromkeys(dump.nodes)
    raise DflowError("misconfig.option", f"{folder} has no node {node!r}", hint=f"it has {', '.join(nodes)}")
