"""The deploy file, whose entries override the options of a graph's nodes."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dflowc.compiler import ir, options
from dflowc.compiler.bundle.json_file import read_json
from dflowc.compiler.errors import DflowError, from_os_error

FORMAT_VERSION = 2
MAX_BYTES = 2**20
_MAX_NUMBER = 2**16 - 1
_RANGES = ("devices", "cpus")

# By node, the fields of its IR to change.
Overrides = Mapping[str, Mapping[str, Any]]


class SharedFile(NamedTuple):
    """A deploy file for several graphs, so it may name any of their `nodes`."""

    path: Any
    nodes: Collection[str]


def parse_ranges(text: Any) -> tuple[int, ...]:
    """The numbers of "0-3,6", in its order. Raises ValueError."""
    if type(text) not in (str, int):
        raise ValueError(f'it must be text such as "0-3,6", not {text!r:.40}')
    numbers: dict[int, None] = {}
    for part in str(text).split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part, re.ASCII)):
            raise ValueError(f'{part.strip()!r:.40} is neither a number nor a range such as "0-3"')
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {part.strip()} is reversed")
        if last > _MAX_NUMBER:
            raise ValueError(f"{last} is beyond the limit of {_MAX_NUMBER:,}")
        if repeated := numbers.keys() & range(first, last + 1):
            raise ValueError(f"{min(repeated)} is named twice")
        numbers |= dict.fromkeys(range(first, last + 1))
    return tuple(numbers)


def _read(path: Path) -> Any:
    try:
        return read_json(path, MAX_BYTES)
    except OSError as error:
        raise from_os_error(error, f"read the deploy file {path}") from None
    except ValueError as error:
        hint = "it is plain JSON in UTF-8, with no comments and no comma before a closing brace"
        raise DflowError("io.parse", f"{path} is not a deploy file: {error}", hint=hint) from None


class _Checker:
    def __init__(self, path: Path) -> None:
        self._path = path

    def refuse(
        self, place: str, problem: object, hint: str | None = None, node: str | None = None
    ) -> DflowError:
        return DflowError("misconfig.option", f"{self._path}, at {place}: {problem}", hint=hint, node=node)

    @contextlib.contextmanager
    def _at(self, place: str, node: str | None = None) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.refuse(place, error, getattr(error, "hint", None), node) from None

    def keys(self, place: str, content: Any, known: Collection[str], noun: str) -> dict[str, Any]:
        if not isinstance(content, dict):
            raise self.refuse(place, f"expected an object, found {json.dumps(content):.40}")
        with self._at(place):
            options.require_known(content, known, noun)
        return content

    def entry(self, node: str, content: Any, placement: str) -> dict[str, Any]:
        place = f"nodes.{node}"
        fields: dict[str, Any] = {}
        for key, value in self.keys(place, content, (*options.DEPLOYABLE, *_RANGES), "key").items():
            with self._at(f"{place}.{key}", node):
                if key in _RANGES:
                    fields[key] = parse_ranges(value)
                else:
                    fields |= options.to_fields(options.check({key: value}, is_json=True))
        allowed = os.sched_getaffinity(0)
        if fields.get("placement", placement) != "ray" and (missing := set(fields.get("cpus", ())) - allowed):
            listed = ", ".join(map(str, sorted(allowed)))
            problem = f"CPU {min(missing)} is not among those that this process may use: {listed}"
            raise self.refuse(f"{place}.cpus", problem, node=node)
        count = len(fields.get("devices", ()))
        if count and (fields.setdefault("replicas", count) != count or count > options.MAX_REPLICAS):
            problem = f"{count} devices cannot have {min(fields['replicas'], options.MAX_REPLICAS)} replicas"
            raise self.refuse(place, problem, "each device gets one replica", node)
        if fields.get("placement") == "thread":
            fields.setdefault("env", ())
        if fields.get("placement", "ray") != "ray":
            fields.setdefault("resources", ())
        return fields


def read_deploy(file: Any, graph: ir.Graph) -> Overrides:
    file, other_nodes = file if isinstance(file, SharedFile) else (file, ())
    if not isinstance(file, str | os.PathLike):
        raise DflowError("misconfig.option", f"deploy must be the path of a JSON file, not {file!r:.60}")
    path = Path(file)
    content, checker = _read(path), _Checker(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int:
        hint = f'begin it with {{"format_version": {FORMAT_VERSION}, "nodes": {{'
        found = (
            "it has no format_version"
            if version is None
            else f"its format_version is {json.dumps(version):.40}"
        )
        raise DflowError("io.parse", f"{path} is not a deploy file: {found}", hint=hint)
    if not 1 <= version <= FORMAT_VERSION:
        message = f"{path} has format_version {version}, and this dflowc reads up to {FORMAT_VERSION}"
        raise DflowError("misconfig.version", message)
    checker.keys("the top", content, ("format_version", "nodes"), "key")
    placements = {node.name: node.placement for node in graph.nodes}
    entries = checker.keys("nodes", content.get("nodes", {}), placements | dict.fromkeys(other_nodes), "node")
    return {
        node: checker.entry(node, entry, placements[node])
        for node, entry in entries.items()
        if node in placements
    }


def apply(module: ir.Module, overrides: Overrides) -> ir.Module:
    [graph] = module.graphs
    nodes = tuple(dataclasses.replace(node, **overrides.get(node.name, {})) for node in graph.nodes)
    return dataclasses.replace(module, graphs=(dataclasses.replace(graph, nodes=nodes),))
