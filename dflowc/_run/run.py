"""`df.Run`."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._binding.plan import Plan, Settings
from dflowc._errors import DflowError
from dflowc._insight.explainer import Explainer
from dflowc._insight.layout import Layout
from dflowc._insight.tracing import Tracer
from dflowc._process.fleet import Fleet
from dflowc._run import meta as metadata
from dflowc._run.context import log
from dflowc._run.courier import Courier
from dflowc._run.mapping import Target, map_in_order
from dflowc._run.replacing import Replacer
from dflowc._run.reporter import Reporter, ends_the_run
from dflowc._run.tap import Sink, Tap
from dflowc._values import Sample

if TYPE_CHECKING:
    from dflowc._binding._bridge import RawSample

# The runtime's dfrt_delivery.
_ANNOUNCED, _STREAMED = 1, 2
# Room for the largest batch.
_MAX_MAP_WINDOW = 2**21
# After Ctrl-C, and at exit, nobody wants to wait long for a node that is stuck.
_HURRIED_CLOSE_SECONDS = 1.0
_SECONDS_BETWEEN_SIGNALS = 0.05

_open_runs: set[Run] = set()


class Run:
    """A started graph; see `Graph.start`. Every method is safe from any thread."""

    def __init__(self, plan: Plan, settings: Settings, sink: Sink | None = None) -> None:
        settings = settings._replace(is_tapped=sink is not None)
        self._name = plan.name
        self._inputs = plan.inputs
        self._check_inputs = plan.check_inputs
        self._output_keys: tuple[int | str, ...] = plan.output_keys or tuple(range(len(plan.outputs)))
        self._devices = [node.placement.device_text for node in plan.nodes]
        self._fleet = Fleet(plan, settings)
        if self._fleet.spans_hosts:
            _end_before_ray()
        self._machine = Machine(plan, settings, self._fleet.packer)
        self._explainer = Explainer(self._machine, Layout(plan), self._fleet.locate, settings.stall_time)
        self._reporter = Reporter(self._machine, plan, self._explainer, sink.command_for if sink else None)
        self._replacer: Replacer | None = Replacer(plan, settings, self._reporter, self._fleet)
        keys = plan.output_keys if plan.returns == "dict" else None
        # Ctrl-C may come between any two of these lines.
        try:
            address = self._machine.start()
            self._port = bridge.Port(
                self._reporter, address, plan.returns == "tuple", keys, plan.list_outputs
            )
            self._courier = Courier(self._port, self._reporter)
            self._writers: list[Tap | Tracer] = [Tap(self._port, self._machine, sink)] if sink else []
            if settings.trace:
                self._writers.append(Tracer(self._machine, self._explainer.layout, settings.trace))
            _open_runs.add(self)
            self._courier.start()
            for writer in self._writers:
                writer.start()
            self._fleet.start(self._machine, plan)
            self._port.await_start()
        except BaseException as error:
            if self in _open_runs:
                self._close_after(error)
            elif self._machine.is_started:
                self._reporter.interrupted(error)
                self._machine.stop()
                self._end_threads(_HURRIED_CLOSE_SECONDS)
            self._fleet.close_files()
            raise

    def __repr__(self) -> str:
        return f"<df.Run of {self._name}, {'open' if self in _open_runs else 'closed'}>"

    def __call__(self, *values: Any, timeout: float | None = None, **meta: Any) -> Any:
        """Runs one transaction, and gives its result in the shape that the graph returns."""
        if self._check_inputs:
            self._check_inputs(values, None)
        return self._port.call(values, timeout, metadata.pack(meta) if meta else None)

    def submit(self, *values: Any, timeout: float | None = None, **meta: Any) -> Future[Any]:
        """The same as a future. It never blocks. Cancelling the future cancels the transaction."""
        return self._courier.announce(lambda token: self._submit(values, timeout, meta, _ANNOUNCED, token))

    def stream(
        self, *values: Any, timeout: float | None = None, **meta: Any
    ) -> Generator[Sample, None, None]:
        """The same as samples, each as it is produced. Closing the iterator cancels the transaction."""
        samples = self._stream(self._submit(values, timeout, meta, _STREAMED, 0))
        # Into its `try`, so that closing it cancels even before the first sample.
        next(samples)
        return samples

    def map(self, *iterables: Iterable[Any], return_exceptions: bool = False) -> Iterator[Any]:
        """Lazily, the result for each item in order. One iterable feeds each input."""
        self._check_open()
        if not self._machine.run_stats().is_answering:
            raise self._reporter.error("misconfig.graph_shape", None, None)
        size = min(self._machine.capacity(), _MAX_MAP_WINDOW)
        target = Target(self._port, self._check_inputs, self._check_open, size)
        return map_in_order(target, iterables, return_exceptions)

    def push(self, *values: Any, input: str | None = None, timeout: float | None = None, **meta: Any) -> int:
        """Starts a transaction, once there is room, and returns its id. `input` names one to feed alone."""
        trans_id = self._push(values, input, timeout, meta)
        if trans_id is None:
            raise self._reporter.timeout("the push")
        return trans_id

    def try_push(self, *values: Any, input: str | None = None, **meta: Any) -> bool:
        """`push`, but False where that would wait."""
        return self._push(values, input, 0, meta) is not None

    def pull(self, output: int | str | None = None, timeout: float | None = None) -> Sample | None:
        """The next sample of a pushed transaction, from one output or any. None once the stream has ended."""
        raw = self._port.pull(None if output is None else self._output_index(output), timeout)
        return None if raw is None else self._sample(raw)

    def __iter__(self) -> Iterator[Sample]:
        """Pulls until the stream ends or the run is closed. A failed transaction is logged."""
        while True:
            try:
                sample = self.pull()
            except DflowError as error:
                if error.code == "runtime.closed":
                    return
                if error.trans_id is None or ends_the_run(error):
                    raise
                log.error("%s", error)
                continue
            if sample is None:
                return
            yield sample

    def alloc(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """An uninitialised array that is sent without a copy, and is read-only from then on."""
        return self._port.alloc(shape, dtype)

    def suspend(self, node: str) -> None:
        """Makes the node discard its input: each transaction fails with `runtime.suspended`."""
        self._machine.suspend(self._node_index(node), True)

    def resume(self, node: str) -> None:
        self._machine.suspend(self._node_index(node), False)

    def replace(self, node: str, udf: Any, *args: Any, **kwargs: Any) -> None:
        """Swaps a node's code between two transactions. If the new code cannot start, the old goes on.

        The arguments are a class's constructor's, or a function's constants.
        """
        replacer, index = self._replacer, self._node_index(node)
        assert replacer is not None
        self._devices[index] = replacer.replace(self._port, index, udf, args, kwargs).placement.device_text

    def stats(self) -> dict[str, Any]:
        """Figures for the run, each node and each edge, as JSON-able data. What is under "debug" may change."""
        self._check_not_inherited()
        stats = self._explainer.snapshot().as_data()
        for index, node in enumerate(stats["nodes"].values()):
            node["restarts"] = self._fleet.restarts(index)
            node["pids"] = self._fleet.pids(index) or [self._machine.pid]
            node["hosts"] = self._fleet.hosts(index)
            node["device"] = self._devices[index]
        return stats

    def explain(self) -> str:
        """In words: first the bottleneck and what would help, or who waits for whom; then the figures."""
        self._check_not_inherited()
        return self._explainer.explain()

    def close_input(self) -> None:
        """Ends the stream. The outputs end once they are drained."""
        self._check_not_inherited()
        self._machine.close_input()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the stream has ended, and raises the first failure that no caller received."""
        self._port.await_end(timeout)
        self._courier.catch_up()
        self._collect_unread_failures()
        self._courier.unseen.raise_first()

    def close(self, timeout: float | None = 5.0) -> None:
        """Stops the run. A node that is still in its own code after `timeout` is killed, or on a thread left behind."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise self._reporter.bad_timeout(timeout)
        if self not in _open_runs:
            return
        self._machine.stop()
        if self._machine.is_own_thread():
            return
        try:
            self._end_threads(timeout)
        finally:
            _open_runs.discard(self)
            # It holds the UDFs.
            self._replacer = None
        patience = timeout if timeout is None else max(timeout, _HURRIED_CLOSE_SECONDS)
        self._courier.join(patience)
        for writer in self._writers:
            writer.join(patience)
        self._collect_unread_failures()
        if not self._reporter.has_told_run_failure and (failure := self._port.failure()):
            self._courier.unseen.add(self._reporter.from_failure(failure))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._machine.is_inherited:
            return
        if error is not None:
            self._close_after(error)
            return
        was_told = self._reporter.has_told_run_failure
        try:
            self._machine.close_input()
            self._port.await_wanted()
        except BaseException as late:
            is_known = isinstance(late, DflowError) and (was_told or late.code == "runtime.closed")
            if not is_known:
                self._close_after(late)
                raise
        self.close()
        self._courier.unseen.raise_first()

    def _submit(
        self, values: tuple[Any, ...], timeout: float | None, meta: dict[str, Any], delivery: int, token: int
    ) -> bridge.Ticket:
        if self._check_inputs:
            self._check_inputs(values, None)
        return self._port.submit(values, timeout, metadata.pack(meta) if meta else None, delivery, token)

    def _push(
        self, values: tuple[Any, ...], name: str | None, timeout: float | None, meta: dict[str, Any]
    ) -> int | None:
        alone = None if name is None else self._input_index(name, len(values))
        if self._check_inputs:
            self._check_inputs(values, alone)
        return self._port.push(values, timeout, metadata.pack(meta) if meta else None, alone)

    def _input_index(self, name: str, value_count: int) -> int:
        if name not in self._inputs:
            hint = f"its inputs are {', '.join(self._inputs) or 'none'}"
            raise DflowError("misconfig.option", f"{self._name} has no input {name!r}", hint=hint)
        if value_count != 1:
            raise DflowError(
                "misconfig.graph_shape", f"the input {name} takes one value, but was given {value_count}"
            )
        return self._inputs.index(name)

    def _stream(self, ticket: bridge.Ticket) -> Generator[Any, None, None]:
        try:
            yield None
            while (raw := ticket.next_sample()) is not None:
                yield self._sample(raw)
        finally:
            ticket.cancel(False)

    def _sample(self, raw: RawSample) -> Sample:
        return Sample(raw[0], self._output_keys[raw[1]], *metadata.unpack(raw[2]))

    def _output_index(self, output: int | str) -> int:
        if output in self._output_keys:
            return self._output_keys.index(output)
        if isinstance(output, int) and 0 <= output < len(self._output_keys):
            return output
        hint = f"its outputs are {', '.join(map(repr, self._output_keys)) or 'none'}"
        raise DflowError("misconfig.option", f"{self._name} has no output {output!r}", hint=hint)

    def _node_index(self, node: str) -> int:
        self._check_open()
        names = self._machine.node_names
        if node not in names:
            hint = f"its nodes are {', '.join(names) or 'none'}"
            raise DflowError("misconfig.option", f"{self._name} has no node {node!r}", hint=hint)
        return names.index(node)

    def _check_not_inherited(self) -> None:
        if self._machine.is_inherited:
            raise self._reporter.forked_error()

    def _check_open(self) -> None:
        self._check_not_inherited()
        if self._machine.run_stats().is_stopping:
            raise self._reporter.error("runtime.closed", self._port.failure(), None)

    def _collect_unread_failures(self) -> None:
        while (failure := self._port.take_unread_failure()) is not None:
            *_, was_noticed, is_excused = failure
            if is_excused:
                log.error("%s", self._reporter.from_failure(failure))
            else:
                self._courier.unseen.add(self._reporter.from_failure(failure), is_logged=was_noticed)

    def _join(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # Even a timeout of 0 gives idle threads one slice to end in.
        while not self._machine.join(_SECONDS_BETWEEN_SIGNALS):
            if time.monotonic() >= deadline:
                return False
        return True

    def _end_threads(self, timeout: float | None) -> None:
        is_joined = False
        try:
            is_joined = self._join(timeout)
        finally:
            if not is_joined:
                busy = ", ".join(self._machine.busy_nodes()) or "an Init or a destructor of another run"
                is_joined = self._fleet.kill() and self._join(_HURRIED_CLOSE_SECONDS)
                fate = "killed" if is_joined else "left running"
                log.warning("%s did not return, and was %s when %s closed", busy, fate, self._name)
                if not is_joined:
                    self._machine.abandon()
            self._fleet.close(timeout)

    def _close_after(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            # It may have come outside our own waits, such as in a future's.
            self._reporter.interrupted(error)
            self._courier.unseen.is_interrupted = True
            self._port.interrupt_udfs()
            self._fleet.interrupt()
        is_hurried = not isinstance(error, Exception) or getattr(error, "code", None) == "runtime.deadlock"
        if is_hurried:
            self.close(_HURRIED_CLOSE_SECONDS)
        else:
            self.close()


Run.__module__ = "dflowc"


def is_answering(run: Run) -> bool:
    """Whether `run(...)` works: the graph has no source, window or Queue function."""
    return bool(run._machine.run_stats().is_answering)


def explainer_of(run: Run) -> Explainer:
    return run._explainer


def pull_by_transaction(run: Run) -> list[list[Sample]]:
    """Every sample until the stream ends."""
    transactions: dict[int, list[Sample]] = {}
    while (raw := run._port.pull(None, None)) is not None:
        transactions.setdefault(raw[3], []).append(run._sample(raw))
    return list(transactions.values())


@atexit.register
def _close_open_runs() -> None:
    runs = list(_open_runs)
    for run in runs:
        run._machine.stop()
    deadline = time.monotonic() + _HURRIED_CLOSE_SECONDS
    try:
        for run in runs:
            run.close(max(0.0, deadline - time.monotonic()))
    finally:
        bridge.bar_workers()


def _close_runs_on_ray() -> None:
    for run in [each for each in list(_open_runs) if each._fleet.spans_hosts]:
        run.close()


def _end_before_ray() -> None:
    from dflowc._process.hosts.cluster import close_before_shutdown

    close_before_shutdown(_close_runs_on_ray)
    # The last to be registered is the first to run.
    atexit.unregister(_close_open_runs)
    atexit.register(_close_open_runs)


os.register_at_fork(after_in_child=_open_runs.clear)
