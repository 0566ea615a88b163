"""`df.Run`."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dflowc._binding import contexts
from dflowc._binding import meta as metadata
from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._binding.plan import Settings
from dflowc._binding.timeouts import check_timeout
from dflowc._graph.program import Program
from dflowc._launch.preparing import Prepared
from dflowc._observe.explainer import Explainer
from dflowc._observe.health import Health, node_problems
from dflowc._observe.layout import Layout
from dflowc._observe.tracing import Tracer
from dflowc._remote.pinning import Pins
from dflowc._remote.pool import ExecutorPool
from dflowc._run import open_runs
from dflowc._run.dispatcher import EventDispatcher
from dflowc._run.ending import Ending, State
from dflowc._run.failures import UnseenFailures
from dflowc._run.future import TransactionFuture
from dflowc._run.input_checks import input_checker
from dflowc._run.mapping import Mapper
from dflowc._run.names import Names
from dflowc._run.replacing import Replacer
from dflowc._run.reporter import Reporter, ends_the_run
from dflowc._run.samples import AsyncPuller, SampleStream
from dflowc._run.tap import Sink, Tap
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Sample

if TYPE_CHECKING:
    from dflowc._binding._bridge import PackedMeta

# Large enough for `map` to fill the largest batch.
_MAX_MAP_WINDOW = 2**21


class Run:
    """A started graph; see `Graph.start`. Every method is safe from any thread.

    Each set of inputs is one transaction. A `timeout` is in seconds, and None means no limit. `**meta` sets the
    transaction's `trans_id`, `stream_id`, `user_data`, `attributes`, `start_time`, `end_time` or `flags`; see `Sample`.
    """

    _has_started = _is_in_with_block = False

    def __init__(
        self,
        prepared: Prepared,
        settings: Settings,
        sink: Sink | None = None,
        on_open: Callable[[Ending], None] | None = None,
    ) -> None:
        """`on_open` is called before the wait for the nodes to start, with what another thread needs to cancel it."""
        plan = prepared.plan
        settings = settings._replace(is_tapped=sink is not None)
        self._names = Names(plan)
        self._check_inputs = input_checker(plan)
        self._devices = [node.placement.device_text for node in plan.nodes]
        pins = Pins()
        try:
            plan = pins.pin_libraries(plan)
            prepared = prepared._replace(plan=plan)
            self._pool = ExecutorPool(prepared, settings, pins)
            self._machine = Machine(plan, settings, self._pool.packer)
        except BaseException:
            pins.release()
            raise
        if self._pool.spans_hosts:
            open_runs.end_before_ray()
        self._explainer = Explainer(self._machine, Layout(plan), self._pool, settings.stall_time)
        self._reporter = Reporter(
            self._machine, self._names, self._explainer, sink.command_for if sink else None
        )
        self._unseen = UnseenFailures(skips_records=settings.errors == "log")
        self._ending = ending = Ending(plan, self._machine, self._pool, self._reporter)
        ending.replacer = Replacer(prepared, settings, self._reporter, self._pool)
        keys = plan.output_keys if plan.returns == "dict" else None
        # Ctrl-C may come between any two of these lines.
        try:
            open_runs.add(ending)
            address = self._machine.start()
            ending.port = self._port = bridge.Port(
                self._reporter, address, plan.returns == "tuple", keys, plan.list_outputs
            )
            self._mapper = Mapper(plan.name, self._port, self._check_inputs)
            ending.dispatcher = self._dispatcher = EventDispatcher(self._port, self._reporter, self._unseen)
            if sink:
                ending.writers.append(Tap(self._port, self._machine, sink))
            if settings.trace:
                ending.writers.append(Tracer(self._machine, self._explainer.layout, settings.trace))
            self._dispatcher.start()
            for writer in ending.writers:
                writer.start()
            self._pool.start(self._machine, plan)
            ending.start()
            if on_open:
                on_open(ending)
            self._port.await_start()
            self._has_started = True
        except BaseException as error:
            ending.undo_start(error)
            raise

    def __del__(self) -> None:
        if self._has_started and not self._ending.was_requested and not self._machine.is_inherited:
            self._ending.is_orphaned = True
            self._ending.finish()
            message = f"the run of {self._names.graph} was never closed; start it in a `with` block"
            warnings.warn(message, ResourceWarning, stacklevel=2)

    def __repr__(self) -> str:
        is_open = self._ending.state < State.DELIVERING and not self._machine.is_inherited
        return f"<df.Run of {self._names.graph}, {'open' if is_open else 'closed'}>"

    def __call__(self, *values: Any, timeout: float | None = None, **meta: Any) -> Any:
        """Runs one transaction, and gives its result in the shape that the graph returns.

        `values` has one value for each input, and `meta` is the metadata. After `timeout`, no further call starts for
        the transaction, and `runtime.timeout` is raised.
        """
        if self._check_inputs:
            self._check_inputs(values, None)
        return self._port.call(values, timeout, metadata.pack(meta) if meta else None)

    def submit(self, *values: Any, timeout: float | None = None, **meta: Any) -> TransactionFuture:
        """Like `run(*values, timeout=, **meta)`, but gives a `concurrent.futures.Future` at once, which may be awaited.

        Cancelling the future, or a task that awaits it, cancels the transaction.
        """
        if self._check_inputs:
            self._check_inputs(values, None)
        future: TransactionFuture = TransactionFuture()
        future._run, future._dispatcher = self, self._dispatcher
        self._port.submit_for(values, timeout, metadata.pack(meta) if meta else None, future)
        return future

    def stream(self, *values: Any, timeout: float | None = None, **meta: Any) -> SampleStream:
        """Like `run(*values, timeout=, **meta)`, but gives each sample as it is made, to `for` or `async for`.

        Closing it, or cancelling a task that waits for it, cancels the rest.
        """
        if self._check_inputs:
            self._check_inputs(values, None)
        ticket = self._port.stream(values, timeout, metadata.pack(meta) if meta else None)
        return SampleStream(self, ticket, self._ending, self._reporter, self._dispatcher.loops)

    def map(
        self,
        *iterables: Iterable[Any],
        return_exceptions: bool = False,
        ordered: bool = True,
        stream_id: int | str | None = None,
    ) -> Iterator[Any]:
        """Lazily gives the result for each item. `iterables` has one iterable for each input.

        Results come in the order of the items; or, if `ordered` is False, as `(index, result)` as each finishes.
        With `return_exceptions`, a failed transaction's DflowError is yielded in its place instead of raised.
        `stream_id` is that of every item.
        """
        self._check_open()
        if not self._machine.run_stats().is_answering:
            raise self._reporter.error("misconfig.graph_shape", None, None)
        size = min(self._machine.capacity(), _MAX_MAP_WINDOW)
        context = contexts.snapshot()
        meta = None if stream_id is None else metadata.pack({"stream_id": stream_id})
        return self._mapper.results(self, size, context, meta, iterables, return_exceptions, bool(ordered))

    def push(self, *values: Any, input: str | None = None, timeout: float | None = None, **meta: Any) -> int:
        """Starts a transaction and returns its id. Read its results with `pull`.

        `values` has one value for each input, or a single value for the input that `input` names. It waits up to
        `timeout` for room, and then raises `runtime.timeout`. `meta` is the metadata.
        """
        trans_id = self._push(values, input, timeout, meta)
        if trans_id is None:
            raise self._reporter.timeout("the push")
        return trans_id

    def try_push(self, *values: Any, input: str | None = None, **meta: Any) -> bool:
        """Like `push(*values, input=, **meta)`, but gives False instead of waiting for room."""
        return self._push(values, input, 0, meta) is not None

    def pull(self, output: int | str | None = None, timeout: float | None = None) -> Sample | None:
        """The next sample of a pushed transaction, or None once the stream has ended. A failure is raised in its place.

        `output` is an output's key or index, or None for any. After `timeout`, it raises `runtime.timeout`.
        """
        return self._port.pull(None if output is None else self._names.output_index(output), timeout)

    def __iter__(self) -> Iterator[Sample]:
        """Pulls until the stream ends or the run is closed.

        It goes on after a failed transaction, which is logged now, and raised by `wait()` or on leaving `with`.
        """
        for sample in self._pull_all(self.pull):
            if sample is not None:
                yield sample

    def __aiter__(self) -> AsyncIterator[Sample]:
        """As `for sample in run`, without blocking the loop."""
        return AsyncPuller(self._pull_all(self._port.try_pull), self._port, self._dispatcher.loops)

    def alloc(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """An uninitialised array of this `shape` and `dtype`. Sending it copies nothing, and makes it read-only."""
        return self._port.alloc(shape, dtype)

    def cancel(self, *, stream_id: int | str) -> int:
        """Cancels the waiting and admitted transactions that have this `stream_id`, and returns how many.

        Their callers get `runtime.cancelled`. What a call that is under way returns later is discarded.
        """
        self._check_not_inherited()
        return self._machine.cancel_stream(metadata.pack_stream_id(stream_id))

    def suspend(self, node: str) -> None:
        """Makes the node named `node` discard its input: each transaction fails with `runtime.suspended`."""
        self._machine.suspend(self._node_index(node), True)

    def resume(self, node: str) -> None:
        """Makes the node named `node` take its input again after `suspend`."""
        self._machine.suspend(self._node_index(node), False)

    def replace(self, node: str, udf: Any, *args: Any, **kwargs: Any) -> None:
        """Swaps the code of the node named `node` for `udf`, between two transactions.

        `args` and `kwargs` go to a class's constructor, or are a function's constants. If the new code cannot start,
        this raises and the old code goes on.
        """
        replacer, index = self._ending.replacer, self._node_index(node)
        assert replacer is not None
        self._devices[index] = replacer.replace(self._port, index, udf, args, kwargs).placement.device_text

    def stats(self) -> dict[str, Any]:
        """Figures for the run, each node and each edge, as JSON-able data. What is under "debug" may change."""
        self._check_not_inherited()
        stats = self._explainer.snapshot().as_data()
        lost_items = self._mapper.lost_items
        stats["pushed"] += lost_items
        stats["dropped"] += lost_items
        for index, node in enumerate(stats["nodes"].values()):
            node["restarts"] = self._pool.restarts(index)
            node["pids"] = self._pool.pids(index) or [self._machine.pid]
            node["hosts"] = self._pool.hosts(index)
            node["device"] = self._devices[index]
        return stats

    def explain(self) -> str:
        """In words: first the bottleneck and what would help, or who waits for whom; then the figures."""
        self._check_not_inherited()
        return self._explainer.explain()

    def health(self) -> Health:
        """Whether the run can do its work, as a readiness check would ask. It never waits.

        It is not `ok` if the run has failed or closed, a node has no live replica, or a call on a thread has outlived
        its `call_timeout` and is still running. `problems` says which.
        """
        self._check_not_inherited()
        if (failure := self._port.failure()) is not None:
            return Health([f"the run of {self._names.graph} has failed: {self._reporter.summary(failure)}"])
        if self._ending.was_requested or self._machine.run_stats().is_stopping:
            return Health([f"the run of {self._names.graph} is closed"])
        return Health(list(node_problems(self._machine)))

    def close_input(self) -> None:
        """Ends the stream. The outputs end once they are drained."""
        self._check_not_inherited()
        self._machine.close_input()

    def wait(self, timeout: float | None = None) -> None:
        """Waits up to `timeout` for the stream to end, and raises the first failure that no caller received."""
        self._port.await_end(timeout)
        self._dispatcher.catch_up()
        self._dispatcher.collect_unread_failures()
        self._unseen.raise_first()

    def close(self, timeout: float | None = 5.0) -> None:
        """Stops the run at once, giving up what is unfinished, and closes its nodes.

        A node that is still in its own code after `timeout` is killed; on a thread, it is left running.
        """
        timeout = check_timeout(timeout)
        if not self._machine.is_inherited:
            self._ending.stop(timeout)
            self._ending.wait()

    def __enter__(self) -> Self:
        self._is_in_with_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._machine.is_inherited:
            return
        is_cancelled = self._request_end(error)
        self._ending.wait()
        if is_cancelled:
            return
        if bridge.termination_signal():
            raise self._reporter.error("runtime.closed", None, None)
        self._unseen.raise_first()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._machine.is_inherited:
            self._request_end(error)
            await self._ending.wait_in_loop()
        self.__exit__(kind, error, traceback)

    def _request_end(self, error: BaseException | None) -> bool:
        """Begins the end of a `with` block that `error` leaves, and says whether its work is cancelled."""
        # A program that reports success must not have lost what it pushed.
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self._ending.finish()
            return False
        self._ending.cancel(error)
        return True

    def _push(
        self, values: tuple[Any, ...], name: str | None, timeout: float | None, meta: dict[str, Any]
    ) -> int | None:
        alone = None if name is None else self._names.input_index(name, len(values))
        if self._check_inputs:
            self._check_inputs(values, alone)
        return self._port.push(values, timeout, metadata.pack(meta) if meta else None, alone)

    def _pull_all(self, pull: Callable[[], Any]) -> Iterator[Any]:
        """Yields what `pull` gives until the end, and None in place of a failure that it passes over."""
        while True:
            try:
                sample = pull()
            except DflowError as error:
                # After a termination signal, the program must not take its data for complete.
                if error.code == "runtime.closed" and not bridge.termination_signal():
                    break
                if error.trans_id is None or ends_the_run(error):
                    raise
                self._unseen.add(error)
                sample = None
            else:
                if sample is None:
                    break
            yield sample
        if self._unseen.has_dead_source and not self._is_in_with_block:
            self._unseen.raise_first()

    def _node_index(self, node: str) -> int:
        self._check_open()
        return self._names.node_index(node)

    def _check_not_inherited(self) -> None:
        if self._machine.is_inherited:
            raise self._reporter.forked_error()

    def _check_open(self) -> None:
        self._check_not_inherited()
        if self._machine.run_stats().is_stopping:
            raise self._reporter.error("runtime.closed", self._port.failure(), None)


Run.__module__ = "dflowc"


def is_answering(run: Run) -> bool:
    """Whether `run(...)` works: the graph has no source, window or Queue function."""
    return bool(run._machine.run_stats().is_answering)


def submit_checked(run: Run, values: tuple[Any, ...], meta: PackedMeta) -> TransactionFuture:
    """`run.submit`, for a caller that has checked the values against the graph's specs, and packed the metadata."""
    future: TransactionFuture = TransactionFuture()
    future._run, future._dispatcher = run, run._dispatcher
    run._port.submit_for(values, None, meta, future)
    return future


def has_failed(run: Run) -> bool:
    return run._port.failure() is not None


def failure_of(run: Run) -> DflowError | None:
    """Why the run has failed for good, if it has. That failure then counts as received."""
    failure = run._port.failure()
    return None if failure is None else run._reporter.from_failure(failure)


def waiting_calls(run: Run) -> int:
    """`stats()["waiting"]`, without the cost of the other figures."""
    return int(run._machine.run_stats().waiting)


def program_of(run: Run) -> Program:
    """Its graph as it runs now, with the deploy file and any replacements. Raises if the run has closed."""
    replacer = run._ending.replacer
    run._check_open()
    assert replacer is not None
    return replacer.prepared.program


def explainer_of(run: Run) -> Explainer:
    return run._explainer


def pull_by_transaction(run: Run) -> list[list[Sample]]:
    """Pulls until the stream ends, and groups the samples by transaction."""
    transactions: dict[int, list[Sample]] = {}
    while (numbered := run._port.pull_numbered()) is not None:
        sequence, sample = numbered
        transactions.setdefault(sequence, []).append(sample)
    return list(transactions.values())
