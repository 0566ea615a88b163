"""`dflowc run`."""

import collections
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import typer

from dflowc._cli import inputs, outputs, terminal
from dflowc._errors import DflowError
from dflowc._graph.graphs import Graph, prepare
from dflowc._run import Run

# Enough to keep a pipeline busy, and few enough for large images.
_IN_FLIGHT = 16


def _submit(run: Run, number: int, item: inputs.Item) -> Future[Any]:
    try:
        if isinstance(item.values, DflowError):
            raise item.values
        return run.submit(*item.values, trans_id=number, attributes={"source": item.label})
    except DflowError as error:
        refused: Future[Any] = Future()
        refused.set_exception(error)
        return refused


def _in_order(run: Run, items: Iterator[inputs.Item]) -> Iterator[tuple[int, str, Future[Any]]]:
    window: collections.deque[tuple[int, str, Future[Any]]] = collections.deque()
    try:
        for number, item in enumerate(items, 1):
            window.append((number, item.label, _submit(run, number, item)))
            while window and (len(window) >= _IN_FLIGHT or window[0][2].done()):
                yield window.popleft()
        while window:
            yield window.popleft()
    finally:
        for _, _, future in window:
            if not future.cancel():
                future.exception()


def run_graph(graph: Graph, paths: Sequence[Path], directory: Path | None) -> bool:
    """True if every transaction succeeded."""
    files, skipped = inputs.expand(paths)
    with terminal.build_progress() as progress:
        shape = prepare(graph, progress)
    names = [port.name for port in shape.inputs]
    if bool(names) != bool(files):
        raise typer.BadParameter(f"{graph.name} takes {', '.join(names) or 'no input'}", param_hint="-i")
    if skipped:
        print(f"skipping {terminal.count(len(skipped), 'other file')}, such as {skipped[0]}", file=sys.stderr)
    stale = set(outputs.prepare_folder(directory)) if directory else set()
    items = inputs.read_items(files, names) if names else iter([inputs.Item(graph.name, ())])
    total = len(files) if all(map(inputs.is_one_item, files)) else None

    done = failed = 0
    with graph.start() as run, terminal.run_progress(graph.name, total) as advance:
        start = time.perf_counter()
        for done, label, future in _in_order(run, items):
            try:
                result = future.result()
                if directory:
                    stale.difference_update(outputs.write_result(directory, done, shape, result))
                print(f"{label}: {'done' if shape.returns == 'nothing' else terminal.brief(result)}")
            except DflowError as error:
                if error.code == "runtime.node_failed":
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
        elapsed, stats = time.perf_counter() - start, run.stats()

    print()
    terminal.print_nodes(stats)
    print(f"{terminal.count(done, 'transaction')} in {elapsed:.2f} s, {failed} failed")
    if stale:
        print(
            f"{directory} also holds {terminal.count(len(stale), 'result')} of an earlier run",
            file=sys.stderr,
        )
    return failed == 0
