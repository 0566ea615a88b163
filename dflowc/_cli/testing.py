"""`dflowc test`."""

import dataclasses
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dflowc._api.graphs import Graph, recording_of
from dflowc._cli import terminal
from dflowc._cli.arguments import Atol, GraphName, Inputs, Rtol, Settings, Source, build_graph, open_graph
from dflowc._cli.feeding import find_inputs, items_for, outcomes
from dflowc._dump.sealed import reading
from dflowc._launch.preparing import plan_for
from dflowc._run import limits
from dflowc._run.reporter import ends_the_run
from dflowc._run.run import Run
from dflowc._testing import goldens
from dflowc._testing.comparing import Comparer
from dflowc._testing.observing import Finding, Observer, findings
from dflowc._testing.snapshots import Arrays, find
from dflowc.compiler.bundle.codec import Json
from dflowc.compiler.errors import DflowError
from dflowc.compiler.wiring import resolve

_QUEUE_DEPTH = 16


def _observe(
    graph: Graph, paths: Sequence[Path], arrays: Arrays, counts_skips: bool
) -> tuple[Json, list[DflowError]]:
    """What every node gave, and the failures of transactions. Any other failure is raised."""
    module = build_graph(graph)
    [shape] = module.graphs
    items = items_for(shape, find_inputs(module, paths))
    observer = Observer(resolve(module, shape), len(shape.inputs), arrays)
    failures = []
    # Under another order, what an object gives could depend on timing.
    recording = dataclasses.replace(recording_of(graph), order="run")
    with Run(plan_for(recording, {}), limits.check_settings(_QUEUE_DEPTH), observer) as run:
        for origin, _, take in outcomes(run, items, shape):
            try:
                take()
            except DflowError as error:
                if error.node is not None and not ends_the_run(error):
                    failures.append(error)
                # Several messages on one output cannot be returned as a result, but can still be compared.
                elif error.code != "misconfig.graph_shape" or error.trans_id is None:
                    error.add_note(f"  the test stopped at {origin.label}")
                    raise
    return observer.content(failures, counts_skips), failures


def _summary(content: Json) -> str:
    streams = [stream for node in content["nodes"] for stream in node["outputs"]]
    messages = sum(len(each["messages"]) for stream in streams for each in stream["transactions"])
    failures = sum(len(node["failures"]) for node in content["nodes"])
    if not messages and not failures:
        hint = "give it inputs that lead to an output"
        raise DflowError(
            "misconfig.graph_shape", "no node gave anything, so nothing can be compared", hint=hint
        )
    text = f"{terminal.count(messages, 'message')} of {terminal.count(len(content['nodes']), 'node')}"
    text += f", and {terminal.count(failures, 'failed transaction')}" if failures else ""
    uncompared = [(stream["name"], why) for stream in streams for why in find(stream, "opaque")]
    for name, why in dict.fromkeys(uncompared):
        print(f"not compared, from {name}: {why}", file=sys.stderr)
    return f"{text} ({terminal.count(len(uncompared), 'value')} not compared)" if uncompared else text


def _print_findings(found: list[Finding], failures: list[DflowError]) -> None:
    first, *others = found
    print(first.text, flush=True)
    for error in failures:
        if (error.node, error.trans_id) == (first.subject, first.failed_id):
            terminal.print_error(error)
    if others:
        print(f"also different: {', '.join(each.subject for each in others)}")
    print("if the change is meant, run the same command with --update")


def test(
    source: Source,
    golden: Annotated[
        Path, typer.Option("--golden", metavar="DIR", help="The recorded outputs.", readable=False)
    ],
    paths: Inputs = None,
    update: Annotated[bool, typer.Option("--update", help="Record them, in place of the old ones.")] = False,
    graph: GraphName = None,
    settings: Settings = None,
    rtol: Rtol = 1e-5,
    atol: Atol = 1e-8,
) -> None:
    """Compare every node's output with the recorded one, and name the first that differs."""
    recorded = None if update else goldens.read_golden(golden)
    counts_skips = recorded is None or goldens.counts_skips(recorded[0])
    with tempfile.TemporaryDirectory(prefix="dflowc-") as scratch:
        arrays = goldens.ArrayFolder(Path(scratch))
        content, failures = _observe(open_graph(source, graph, settings), paths or [], arrays, counts_skips)
        if recorded is None:
            for error in failures:
                terminal.print_error(error, f"transaction {error.trans_id} is recorded as failing: ")
            summary = _summary(content)
            goldens.write_golden(golden, content, arrays)
            print(f"recorded {summary} in {golden}")
            return
        with reading(golden / goldens.INDEX, goldens.HINT):
            found = list(
                findings(Comparer(rtol, atol, recorded[1], arrays, counts_skips), recorded[0], content)
            )
    if found:
        _print_findings(found, failures)
        raise typer.Exit(1)
    print(f"ok: {_summary(content)} as in {golden}, with rtol {rtol:g} and atol {atol:g}")
