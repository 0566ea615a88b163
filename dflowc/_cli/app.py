"""The commands and their arguments. Exit status: 0; 1 for a failure; 2 for wrong usage."""

import contextlib
import dataclasses
import enum
import importlib.metadata
import io
import json
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from dflowc._api.graphs import Report
from dflowc._bundle.saving import save
from dflowc._cli import terminal
from dflowc._cli.arguments import (
    Deploy,
    File,
    GraphName,
    Inputs,
    Settings,
    Source,
    graph_identity,
    open_graph,
    open_program,
    parse_settings,
)
from dflowc._cli.doctor import examine
from dflowc._cli.replaying import replay
from dflowc._cli.result_writer import OutputOptions
from dflowc._cli.running import run_graph
from dflowc._cli.serving import serve
from dflowc._cli.source_file import SourceFile
from dflowc._cli.starter import CPP_SOURCE, create_starter
from dflowc._cli.testing import test
from dflowc._graph.definition import checked_order
from dflowc._models import archive
from dflowc.compiler import graphviz, ir
from dflowc.compiler.build import cache, sanitizer
from dflowc.compiler.build.compile_commands import write_compile_commands
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.bundle.write import diff_sources
from dflowc.compiler.describe import describe, describe_kernels
from dflowc.compiler.emit.project import is_prebuilt
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import ORDERS

app = typer.Typer(
    help="Compile and run streaming pipelines of Python and C++ functions.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"dflowc {importlib.metadata.version('dflowc')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _tell_clangd(udfs: Iterable[ir.Udf], folder: Path) -> None:
    """Writes compile_commands.json. A failure is only printed, since nothing but an editor needs the file."""
    try:
        write_compile_commands(udfs, folder)
    except DflowError as error:
        print(f"clangd gets no compile commands: {error.report['message']}", file=sys.stderr)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="NAME", help="A new or empty folder.", readable=False)],
    cpp: Annotated[bool, typer.Option("--cpp", help="With a C++ UDF.")] = False,
) -> None:
    """Start a project: a pipeline, its test and a sample input."""
    create_starter(folder, is_cpp=cpp)
    if cpp:
        _tell_clangd([ir.CppUdf("", "", (), folder.resolve() / CPP_SOURCE)], folder)
    # With "./", cd does not take a name that starts with a dash for an option.
    place = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
    print(f"created {folder}; try it with\n  cd {place} && dflowc run pipeline.py -i sample.npy")


@app.command()
def build(
    file: File,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="By default generated/<stem of FILE>."),
    ] = None,
    emit_only: Annotated[
        bool, typer.Option("--emit-only", help="Write the sources; compile nothing.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; fail if DIR's sources are stale.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Build your C++ for gdb.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="The same, and with ASan and UBSan.")] = False,
    settings: Settings = None,
) -> None:
    """Build every UDF and graph in FILE into a bundle."""
    variant = Variant.SANITIZE if sanitize else Variant.DEBUG if debug else Variant.RELEASE
    if variant is not Variant.RELEASE and (emit_only or check):
        raise typer.BadParameter("--emit-only and --check compile nothing", param_hint=f"--{variant}")
    directory = output or Path("generated", file.stem)
    program = SourceFile(file, parse_settings(settings)).program()
    program.require_valid()
    if check:
        if diff := diff_sources(program.module, directory):
            print(diff, end="")
            print(f"{directory} is stale: run the same command without --check", file=sys.stderr)
            raise typer.Exit(1)
        print(f"{directory} is up to date")
        return
    udfs = program.module.udfs
    if not emit_only:
        # Before the build, since an editor helps most with a file that does not compile.
        _tell_clangd(udfs, Path())
    if variant is not Variant.RELEASE and all(map(is_prebuilt, filter(ir.is_users_cpp, udfs))):
        print(f"--{variant} changes nothing: {file} has no UDF with a C++ source", file=sys.stderr)
    with terminal.build_progress() as progress:
        save(program, directory, progress, emit_only=emit_only, variant=variant)
    parts = f"{terminal.count(len(udfs), 'UDF')} and {terminal.count(len(program.recordings), 'graph')}"
    print(f"{'wrote the sources of' if emit_only else 'built'} {parts} in {directory}")


@app.command()
def pack(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", readable=False)],
    contract: Annotated[Path, typer.Argument(metavar="CONTRACT.json", readable=False)],
    labels: Annotated[
        Path | None,
        typer.Option(
            "--labels", metavar="FILE", help="A label to a line, if the contract has none.", readable=False
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default <stem of MODEL>.tar.gz.")
    ] = None,
) -> None:
    """Check an ONNX model against its contract, and pack the two into an archive."""
    target = output or Path(f"{model.stem}.tar.gz")
    archive.pack(model, contract, labels, target)
    print(f"packed {target}, {target.stat().st_size / 2**20:.1f} MiB")


@app.command()
def run(
    source: Source,
    graph: GraphName = None,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write each result there.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Remove the earlier results in DIR.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip the inputs whose results in DIR are complete.")
    ] = False,
    settings: Settings = None,
    deploy: Deploy = None,
    order: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(ORDERS),
            help="Which transactions keep their order. By default, as the graph says.",
        ),
    ] = None,
) -> None:
    """Run a graph, or a model archive, on files, one transaction each."""
    if overwrite and resume:
        raise typer.BadParameter("choose one of them", param_hint="--overwrite, --resume")
    if (overwrite or resume) and output is None:
        raise typer.BadParameter("it needs -o DIR", param_hint="--resume" if resume else "--overwrite")
    chosen = None if order is None else checked_order(order)
    opened = open_graph(source, graph, settings)
    identity = graph_identity(source, opened, settings)
    options = OutputOptions(output, overwrite, resume, identity) if output else None
    if not run_graph(opened, inputs or [], options, deploy, chosen):
        raise typer.Exit(1)


@app.command()
def check(
    source: Source,
    graph: GraphName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    settings: Settings = None,
) -> None:
    """Validate every graph of a file, a bundle or a model archive, without building."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report = Report.of(open_program(source, graph, settings).issues())
    except DflowError as error:
        report = Report.of([error])
    if as_json:
        print(json.dumps({"format_version": 1, "ok": report.ok, **dataclasses.asdict(report)}, indent=2))
    else:
        print(f"{source}: {report}" if report.ok else report, file=sys.stdout if report.ok else sys.stderr)
    raise typer.Exit(0 if report.ok else 1)


class _Format(enum.StrEnum):
    TEXT = "text"
    DOT = "dot"
    SVG = "svg"
    IR = "ir"


@app.command()
def show(
    source: Source,
    graph: GraphName = None,
    form: Annotated[
        _Format,
        typer.Option(
            "--format",
            help="text: the wiring. dot, svg: a picture. ir: text, and what native functions compute.",
        ),
    ] = _Format.TEXT,
    settings: Settings = None,
) -> None:
    """Print or draw every graph of a file, a bundle or a model archive, without building."""
    with contextlib.redirect_stdout(sys.stderr):
        program = open_program(source, graph, settings)
    program.require_valid()
    module = program.module
    no_graph = f"{source} has no graph, only {', '.join(udf.id for udf in module.udfs)}"
    if form in (_Format.DOT, _Format.SVG):
        if not module.graphs:
            raise DflowError("misconfig.graph_shape", no_graph, hint="name one of them with --graph")
        dot = program.to_dot()
        # Both are UTF-8, whatever the terminal takes.
        sys.stdout.buffer.write((graphviz.to_svg(dot) if form is _Format.SVG else dot).encode())
        return
    texts = [describe(module, each) for each in module.graphs]
    if form is _Format.IR:
        texts += describe_kernels(module)
        if any(isinstance(udf, ir.NativeUdf) and not udf.kernels for udf in module.udfs):
            print("a bundle keeps no IR of its native functions: show their Python file", file=sys.stderr)
    print("\n\n".join(texts) or no_graph)


app.command()(serve)
app.command()(test)
app.command()(replay)


@app.command()
def doctor() -> None:
    """Check the toolchain, by building and running a UDF."""
    raise typer.Exit(0 if examine() else 1)


@app.command()
def clean() -> None:
    """Empty the cache of built libraries."""
    count, size = cache.clean()
    print(f"removed {terminal.count(count, 'build')}, {size / 2**20:.1f} MiB, from {cache.cache_dir()}")


def _expand_inputs(arguments: list[str]) -> list[str]:
    """Rewrites `-i a b` as `-i a -i b`, so that a shell's wildcard works after -i."""
    expanded: list[str] = []
    for argument in arguments:
        if (
            len(expanded) > 1
            and expanded[-2] in ("-i", "--input")
            and not argument.startswith("-")
            and not argument.lower().endswith(".py")
        ):
            expanded.append("-i")
        expanded.append(argument)
    return expanded


def _start_again(variables: dict[str, str]) -> None:
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    logger = logging.getLogger("dflowc")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # On `docker stop` or a closed terminal, exit by an exception, so that runs close and video files are finished.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        # nohup ignores SIGHUP.
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app(_expand_inputs(sys.argv[1:]), prog_name="dflowc")
    except DflowError as error:
        if variables := error.report.get(sanitizer.ENVIRONMENT):
            _start_again(variables)
        terminal.print_error(error)
        sys.exit(1)
