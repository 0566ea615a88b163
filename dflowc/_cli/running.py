"""`dflowc run`."""

import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from dflowc._api.graphs import Graph
from dflowc._cli import inputs, terminal
from dflowc._cli.arguments import build_graph
from dflowc._cli.feeding import find_inputs, items_for, outcomes
from dflowc._cli.result_folder import ResultFolder
from dflowc._cli.result_writer import OutputOptions, ResultWriter
from dflowc._observe.bottleneck import find_bottleneck
from dflowc._observe.tables import figures
from dflowc._run.reporter import ends_the_run
from dflowc._run.run import explainer_of, is_answering
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Order

_MOST_ROWS = 100


def run_graph(
    graph: Graph,
    paths: Sequence[Path],
    output: OutputOptions | None,
    deploy: Path | None,
    order: Order | None,
) -> bool:
    """True if every transaction succeeded."""
    module = build_graph(graph)
    [shape] = module.graphs
    files = find_inputs(module, paths)
    if output is None:
        return _run(graph, shape, files, None, deploy, order)
    with contextlib.closing(ResultFolder(output.directory)) as folder:
        return _run(graph, shape, files, ResultWriter(output, folder, module, files), deploy, order)


def _run(
    graph: Graph,
    shape: ir.Graph,
    files: Sequence[Path],
    writer: ResultWriter | None,
    deploy: Path | None,
    order: Order | None,
) -> bool:
    items = items_for(shape, files, writer.numbering if writer else None)
    total = (
        len(files) - (writer.numbering.complete if writer else 0)
        if all(map(inputs.is_one_item, files))
        else None
    )
    done = failed = 0
    with graph.start(deploy=deploy, order=order) as run:
        answers, explainer = is_answering(run), explainer_of(run)
        if writer:
            writer.begin(answers)
        start = time.perf_counter()
        with terminal.run_progress(
            graph.name, total if answers else None, lambda rows: figures(explainer.snapshot(), rows)
        ) as advance:
            for outcome in outcomes(run, items, shape):
                label = outcome.origin.label
                done += 1
                try:
                    result = outcome.take()
                    if writer:
                        writer.write(outcome, result)
                    print(f"{label}: {'done' if shape.returns == 'nothing' else terminal.brief(result)}")
                except DflowError as error:
                    if ends_the_run(error):
                        raise
                    failed += 1
                    terminal.print_error(error, f"{label}: ")
                    if writer:
                        writer.write_failure(outcome, error)
                except KeyboardInterrupt:
                    busy = [
                        name for name, node in run.stats()["nodes"].items() if node["state"] == "CallFlowFunc"
                    ]
                    print(f"interrupted while waiting for {', '.join(busy) or label}", file=sys.stderr)
                    raise
                advance()
        elapsed, snapshot = time.perf_counter() - start, explainer.snapshot()

    print(f"\n{figures(snapshot, _MOST_ROWS)}\n")
    # A single transaction says nothing about the bottleneck.
    if done > 1:
        print(*find_bottleneck(snapshot), sep="\n")
    print(
        f"{terminal.count(done, 'transaction' if answers else 'result')} in {elapsed:.2f} s, {failed} failed"
    )
    if writer:
        writer.print_summary()
    return failed == 0
