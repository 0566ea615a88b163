"""`dflowc run`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from dflowc._cli import outputs, terminal
from dflowc._cli.arguments import module_of
from dflowc._cli.feeding import open_inputs, outcomes
from dflowc._errors import DflowError
from dflowc._graph.graphs import Graph, prepare
from dflowc._insight.bottleneck import find_bottleneck
from dflowc._insight.tables import figures
from dflowc._run.reporter import ends_the_run
from dflowc._run.run import explainer_of, is_answering

_MOST_ROWS = 100


def run_graph(graph: Graph, paths: Sequence[Path], directory: Path | None, deploy: Path | None) -> bool:
    """True if every transaction succeeded."""
    with terminal.build_progress() as progress:
        shape = prepare(graph, progress)
    stale = outputs.earlier_results(directory) if directory else set()
    items, total = open_inputs(module_of(graph), paths, stale)
    if directory:
        outputs.make_folder(directory)

    done = failed = 0
    with graph.start(deploy=deploy) as run:
        answers, explainer = is_answering(run), explainer_of(run)
        start = time.perf_counter()
        with terminal.run_progress(
            graph.name, total if answers else None, lambda rows: figures(explainer.snapshot(), rows)
        ) as advance:
            for done, (label, take) in enumerate(outcomes(run, items, shape), 1):
                try:
                    result = take()
                    if directory:
                        stale.difference_update(outputs.write_result(directory, done, shape, result))
                    print(f"{label}: {'done' if shape.returns == 'nothing' else terminal.brief(result)}")
                except DflowError as error:
                    if ends_the_run(error):
                        raise
                    failed += 1
                    terminal.print_error(error, f"{label}: ")
                except KeyboardInterrupt:
                    busy = [
                        name for name, node in run.stats()["nodes"].items() if node["state"] == "CallFlowFunc"
                    ]
                    print(f"interrupted while waiting for {', '.join(busy) or label}", file=sys.stderr)
                    raise
                advance()
        elapsed, snapshot = time.perf_counter() - start, explainer.snapshot()

    print(f"\n{figures(snapshot, _MOST_ROWS)}\n")
    # One transaction shows nothing of how they overlap.
    if done > 1:
        print(*find_bottleneck(snapshot), sep="\n")
    print(
        f"{terminal.count(done, 'transaction' if answers else 'result')} in {elapsed:.2f} s, {failed} failed"
    )
    if stale:
        print(
            f"{directory} also holds {terminal.count(len(stale), 'result')} of an earlier run",
            file=sys.stderr,
        )
    return failed == 0
