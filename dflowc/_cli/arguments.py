"""The arguments that several commands share."""

import ast
import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from dflowc._api.graphs import Graph, recording_of, with_cached_recording
from dflowc._api.loading import choose, load
from dflowc._cli import terminal
from dflowc._cli.source_file import SourceFile
from dflowc._graph.program import Program, lower, lower_one
from dflowc._models import archive
from dflowc._models.model import Model
from dflowc.compiler import ir
from dflowc.compiler.bundle.read import read_module

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A Python file with UDFs and graphs.", readable=False)
]
Source = Annotated[Path, typer.Argument(metavar="FILE-or-BUNDLE", readable=False)]
GraphName = Annotated[str | None, typer.Option("--graph", metavar="NAME", help="Which graph or UDF.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="PATH ...",
        help=".npy, .npz, .jsonl, images, videos, or folders of them.",
        readable=False,
    ),
]
Deploy = Annotated[Path | None, typer.Option(metavar="FILE", help="A deploy file, which places the nodes.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Bind a setting: a Python or JSON literal, or else text."
    ),
]


def _check_tolerance(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number from 0")
    return value


Rtol = Annotated[
    float,
    typer.Option(
        "--rtol", callback=_check_tolerance, help="A float may be off by this share of the expected one."
    ),
]
Atol = Annotated[float, typer.Option("--atol", callback=_check_tolerance, help="And by this much more.")]


def _value(text: str) -> Any:
    if text in ("true", "false", "null"):
        return json.loads(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    settings = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise typer.BadParameter(f"{pair!r} is not NAME=VALUE", param_hint="--set")
        settings[name] = _value(text)
    return settings


def _part_of(model: Model, name: str | None) -> Graph:
    parts = {"preprocess": model.preprocess, "inference": model.inference, "postprocess": model.postprocess}
    return model.graph if name is None else parts[choose(name, None, list(parts), [], model)]


def open_graph(source: Path, name: str | None, settings: list[str] | None) -> Graph:
    """Opens the graph `name` of a Python file, a bundle or a model archive, with the `--set` values bound."""
    values = parse_settings(settings)
    if source.is_dir():
        return with_cached_recording(load(source, name).bind(**values))
    if archive.is_archive(source):
        return with_cached_recording(_part_of(Model(source.absolute()), name).bind(**values))
    return with_cached_recording(SourceFile(source, values).graph(name))


def graph_identity(source: Path, graph: Graph, settings: list[str] | None) -> str:
    """Names a graph for `--resume`, as in `pipeline.py:detect --set size=640`. Its code may change between runs."""
    values = dict(pair.split("=", 1) for pair in settings or ())
    words = [f"--set {name}={text}" for name, text in sorted(values.items())]
    return " ".join([f"{source.resolve().name}:{graph.name}", *words])


def build_graph(graph: Graph) -> ir.Module:
    """Builds what `start` would, with a progress bar, and gives the graph's IR."""
    program = lower_one(recording_of(graph))
    program.require_valid()
    with terminal.build_progress() as progress:
        program.libraries(progress, is_portable=False)
    return program.module


def open_program(source: Path, name: str | None, settings: list[str] | None) -> Program:
    """The named graph; or every graph of a Python file or a bundle; or what `open_graph` would choose."""
    names = [name]
    if name is None and source.is_dir():
        names = [graph.name for graph in read_module(source).graphs] or names
    elif name is None and not archive.is_archive(source):
        return SourceFile(source, parse_settings(settings)).program()
    graphs = {each: open_graph(source, each, settings) for each in names}
    recordings = [
        dataclasses.replace(recording_of(graph), name=each or graph.name) for each, graph in graphs.items()
    ]
    return lower(source.stem, recordings, None)
