"""Feeds a run from the files of `-i`, and gives what becomes of each."""

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import typer

from dflowc._binding import resources
from dflowc._cli import inputs, terminal
from dflowc._run.future import hurry
from dflowc._run.reporter import ends_the_run
from dflowc._run.run import Run, is_answering
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP
from dflowc.video._sinks import files_written

# The most transactions in flight: enough to keep a pipeline busy.
_IN_FLIGHT = 64
# The share of the memory limit that inputs in flight may take. `submit` fails at the limit, and nodes need room too.
_SHARE_IN_FLIGHT = 1 / 8


class Outcome(NamedTuple):
    origin: inputs.Origin
    number: int
    # Gives the result, or raises.
    take: Callable[[], Any]


def _values(item: inputs.Item) -> tuple[Any, ...]:
    if isinstance(item.values, DflowError):
        raise item.values
    return item.values


def _meta(item: inputs.Item) -> dict[str, Any]:
    return {"trans_id": item.number, "attributes": {"source": item.origin.label}, **item.meta}


def _failed(error: DflowError) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _submit(run: Run, item: inputs.Item) -> Future[Any]:
    try:
        return run.submit(*_values(item), **_meta(item))
    except DflowError as error:
        return _failed(error)


def _answers(run: Run, items: Iterator[inputs.Item]) -> Iterator[Outcome]:
    window: collections.deque[tuple[Outcome, Future[Any], int]] = collections.deque()
    room = resources.default_memory_limit() * _SHARE_IN_FLIGHT

    def take_oldest() -> Outcome:
        outcome, future, _ = window.popleft()
        hurry(future)
        return outcome

    try:
        for item in items:
            size = item.array_bytes
            while window and sum(taken for _, _, taken in window) + size > room:
                yield take_oldest()
            future = _submit(run, item)
            window.append((Outcome(item.origin, item.number, future.result), future, size))
            while window and (len(window) >= _IN_FLIGHT or window[0][1].done()):
                yield take_oldest()
        while window:
            yield take_oldest()
    finally:
        for _, future, _ in window:
            if not future.cancel():
                future.exception()


def _samples(
    run: Run, items: Iterator[inputs.Item], shape: ir.Graph
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """For a graph with no single result per transaction: gives each sample as a result whose other outputs are SKIP."""
    refused: collections.deque[tuple[str, Callable[[], Any]]] = collections.deque()

    def feed() -> None:
        try:
            for item in items:
                try:
                    run.push(*_values(item), **_meta(item))
                except DflowError as error:
                    if ends_the_run(error):
                        return
                    refused.append((item.origin.label, _failed(error).result))
        finally:
            run.close_input()

    if shape.inputs:
        threading.Thread(target=feed, daemon=True).start()
    keys = shape.output_keys or range(len(shape.outputs))
    while True:
        try:
            sample = run.pull()
        except DflowError as error:
            yield f"transaction {error.trans_id}", _failed(error).result
            continue
        while refused:
            yield refused.popleft()
        if sample is None:
            return
        parts = {key: sample.value if key == sample.output else SKIP for key in keys}
        result = {"stream": sample.value, "dict": parts}.get(shape.returns, tuple(parts.values()))
        label = sample.attributes.get("source", f"transaction {sample.trans_id}")
        if shape.inputs and "frame" in sample.attributes:
            label += f":{sample.attributes['frame']}"
        yield label, functools.partial(_same, result)


def _same(value: Any) -> Any:
    return value


def outcomes(run: Run, items: Iterator[inputs.Item], shape: ir.Graph) -> Iterator[Outcome]:
    """Feeds the run, whatever the kind of its graph."""
    if is_answering(run):
        return _answers(run, items)
    samples = enumerate(_samples(run, items, shape), 1)
    return (Outcome(inputs.Origin(label), number, take) for number, (label, take) in samples)


def refuse_to_overwrite(files: Sequence[Path], written: Mapping[Path, str]) -> None:
    writers = {_identity(path): writer for path, writer in written.items() if path.exists()}
    for path in files if writers else ():
        if path.exists() and (writer := writers.get(_identity(path))):
            hint = "write the results somewhere else"
            raise DflowError("misconfig.option", f"{writer} would overwrite the input {path}", hint=hint)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def find_inputs(module: ir.Module, paths: Sequence[Path]) -> list[Path]:
    """The files to feed to the module's one graph."""
    [shape], (files, skipped) = module.graphs, inputs.expand(paths)
    refuse_to_overwrite(files, files_written(module))
    names = [port.name for port in shape.inputs]
    if bool(names) != bool(files):
        raise typer.BadParameter(f"{shape.name} takes {', '.join(names) or 'no input'}", param_hint="-i")
    if skipped:
        print(f"skipping {terminal.count(len(skipped), 'other file')}, such as {skipped[0]}", file=sys.stderr)
    return files


def items_for(
    shape: ir.Graph, files: Sequence[Path], numbering: inputs.Numbering | None = None
) -> Iterator[inputs.Item]:
    """A graph that takes no input has one transaction."""
    if shape.inputs:
        return inputs.read_items(files, [port.name for port in shape.inputs], numbering)
    origin = inputs.NO_INPUT._replace(label=shape.name)
    number = numbering(origin) if numbering else 1
    return iter([inputs.Item(origin, number, ())] if number else [])
