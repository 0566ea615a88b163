"""`df.graph` and `df.Graph`.

An executor imports this with any module that defines a graph. The compiler and the driver's half of the runtime
would double its start, so there they are imported only by the methods that need them.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

from dflowc._base.signatures import signature_of
from dflowc._graph.definition import Definition, Subgraph, checked_order
from dflowc._graph.recording import Recording
from dflowc._remote import reentry
from dflowc._udf import recorder as recording
from dflowc._udf.annotations import local_aliases, location_of
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP, Order, Sample
from dflowc.compiler.wiring import resolve

if TYPE_CHECKING:
    from dflowc._graph.program import Program
    from dflowc._run.run import Run

# Outside an executor, import them now: a program may drop its privileges, and so lose access, before it starts a graph.
if not reentry.is_executor:
    import dflowc._api.starting  # noqa: F401

_NOT_GIVEN: Any = object()


@dataclass(frozen=True)
class Issue:
    code: str
    node: str | None
    message: str
    hint: str
    # Expected beside received, or a traceback.
    detail: str

    def __str__(self) -> str:
        return str(DflowError(self.code, self.message, detail=self.detail, hint=self.hint))


@dataclass(frozen=True)
class Report:
    """What `Graph.validate` found."""

    issues: list[Issue]

    @classmethod
    def of(cls, errors: list[DflowError]) -> Report:
        keys = ("code", "node", "message", "hint", "detail")
        return cls([Issue(*(error.report[key] for key in keys)) for error in errors])

    @property
    def ok(self) -> bool:
        return not self.issues

    def __str__(self) -> str:
        return "\n".join(map(str, self.issues)) or "no issues"


class Graph(Subgraph):
    """A pipeline, made by `@df.graph` or `df.load`. Calling it inside another graph inlines it there."""

    def __init__(
        self, definition: Definition, settings: Mapping[str, Any], *, caches_recording: bool = False
    ) -> None:
        super().__init__(definition, settings)
        self.__doc__ = definition.function.__doc__
        # See `with_cached_recording`.
        self._caches_recording = caches_recording
        self._recording: Recording | None = None

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._settings.items())
        return f"<df.Graph {self.name}{settings}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._settings:
            return self._definition.recipe
        return operator.methodcaller("bind", **self._settings), (Graph(self._definition, {}),)

    def bind(self, /, **values: Any) -> Graph:
        """A new graph in which each setting named in `values` is fixed. Settings are keyword-only parameters."""
        known = list(self._definition.settings)
        for name in values:
            if not self._definition.takes(name):
                close = difflib.get_close_matches(name, known, n=1) or known
                hint = f"it has {', '.join(close)}"
                if not known:
                    hint = "settings are keyword-only parameters; a bundle's were fixed when it was built"
                raise DflowError("misconfig.option", f"{self.name} has no setting {name!r}", hint=hint)
        return Graph(self._definition, {**self._settings, **values})

    def validate(self) -> Report:
        """Every issue that can be found without building or running. It does not raise."""
        return Report.of(self._program().issues())

    def describe(self) -> str:
        """The nodes and their wiring, as text."""
        from dflowc.compiler.describe import describe

        module = self._wired_program().module
        return describe(module, module.graphs[0])

    def to_dot(self) -> str:
        """The nodes, their wiring and their executors, in Graphviz's DOT."""
        return self._wired_program().to_dot()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """What a notebook shows: the picture, or else the text and why there is no picture."""
        from dflowc.compiler.graphviz import to_svg

        text = repr(self)
        try:
            text = self.describe()
            return {"text/plain": text, "image/svg+xml": to_svg(self.to_dot())}
        except DflowError as error:
            return {"text/plain": f"{text}\n\nThere is no picture. {error}"}

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Builds the graph into a bundle in `directory`. `df.load` opens it, wherever it is moved."""
        from dflowc._bundle.saving import save
        from dflowc.compiler.build.libraries import no_progress

        save(self._program(), Path(directory), no_progress)

    def start(
        self,
        queue_depth: int = 16,
        overflow: str = "block",
        memory_limit: int | None = None,
        deploy: str | os.PathLike[str] | None = None,
        trace: str | os.PathLike[str] | None = None,
        dump: str | os.PathLike[str] | None = None,
        *,
        errors: str = "raise",
        order: Order | None = None,
        max_in_flight: int | None = None,
        max_waiting: int | None = None,
    ) -> Run:
        """Runs the graph's function, validates, builds what is not cached, loads and initialises the nodes.

        In `async with graph.start()`, all that happens on another thread, and the loop goes on meanwhile.

        Args:
            queue_depth: How many messages each queue holds, unless its node says otherwise.
            overflow: What happens to a transaction that finds no room: "block", "drop_newest", "drop_oldest" or "latest".
            memory_limit: The bytes that the run may hold. By default, half of what the process may use.
            deploy: A deploy file, which overrides the options of nodes by name.
            trace: A file to write a trace to.
            dump: A folder to record every message in.
            errors: What becomes of a failed transaction that no caller received. With "raise", leaving the `with`
                block raises the first. With "log" it is only logged, for jobs that skip bad records on purpose.
            order: Which earlier transactions one waits its turn behind: all of the "run", those of its "stream", or
                "none". By default, the graph's own.
            max_in_flight: The most transactions that are admitted at once. By default, enough for one stream to fill
                every replica, batch and queue.
            max_waiting: The most calls that may wait for admission. Any further one fails with `runtime.overloaded`.
        """
        from dflowc._api.starting import start
        from dflowc._run import entering, limits

        settings = limits.check_settings(
            queue_depth, overflow, memory_limit, trace, errors, max_in_flight, max_waiting
        )
        order = self._definition.order if order is None else checked_order(order)

        def start_now(on_open: Callable[[Any], None] | None = None) -> Run:
            recorded = dataclasses.replace(self._record_for_start(), order=order)
            return start(recorded, settings, deploy, dump, on_open)

        if entering.may_start_later(sys._getframe(1)):
            return cast("Run", entering.PendingStart(start_now))
        return start_now()

    def run(self, *values: Any, **meta: Any) -> Any:
        """Starts the graph, runs one transaction and closes the run.

        A graph without inputs runs until its sources end, and its results come as a list.

        Args:
            values: One for each input of the graph.
            meta: The transaction's metadata, such as `stream_id`, and `timeout`, as for calling a `df.Run`.
        """
        from dflowc._graph.program import lower_one
        from dflowc._run.run import is_answering, pull_by_transaction
        from dflowc.compiler.passes.find_items import find_items

        cached = with_cached_recording(self)
        recorded = cached._record()
        with cached.start() as run:
            if values or recorded.inputs:
                return run(*values, **meta)
            if is_answering(run):
                return [run(**meta)]
            if meta:
                message = f"{self.name} is fed by its sources, so run() takes no {next(iter(meta))}="
                hint = "to stop it early, use start(), and pull(timeout=...) or close_input()"
                raise DflowError("misconfig.option", message, hint=hint)
            transactions = pull_by_transaction(run)
        if recorded.returns == "stream":
            return [sample.value for samples in transactions for sample in samples]
        module = lower_one(recorded).module
        items = find_items(resolve(module, module.graphs[0]))
        return [_shape(recorded, items, samples) for samples in transactions]

    def _program(self) -> Program:
        from dflowc._graph.program import lower_one

        return lower_one(self._record())

    def _wired_program(self) -> Program:
        """The program for a description or a picture, which may show wrong specs and options but not wrong wiring."""
        program = self._program()
        if issues := program.recordings[0].issues:
            raise issues[0]
        return program

    def _record(self) -> Recording:
        recorded = self._recording or self._definition.record(self._settings)
        self._recording = recorded if self._caches_recording else None
        return recorded

    def _record_for_start(self) -> Recording:
        """Gives up the cached recording, so that no two runs share constants or constructor arguments."""
        recorded, self._recording = self._record(), None
        return recorded


Graph.__module__ = "dflowc"


def _shape(recorded: Recording, items: set[int], samples: list[Sample]) -> Any:
    """One transaction's samples as the tuple or dict that the graph returns. `items` are the streams that give lists."""
    result = {}
    for key, stream in zip(recorded.output_keys or itertools.count(), recorded.outputs, strict=False):
        values = [sample.value for sample in samples if sample.output == key]
        result[key] = values if stream in items or len(values) > 1 else next(iter(values), SKIP)
    return result if recorded.returns == "dict" else tuple(result.values())


@overload
def graph(function: Callable[..., Any], /, *, order: Order = "run") -> Graph: ...
@overload
def graph(*, order: Order = "run") -> Callable[[Callable[..., Any]], Graph]: ...
def graph(function: Any = _NOT_GIVEN, /, *, order: Order = "run") -> Any:
    """Makes a `df.Graph`, as `@df.graph` or `@df.graph(order=...)`.

    Args:
        function: Wires UDFs by calling them on streams. Its positional parameters are the graph's inputs, and its
            keyword-only ones are settings for `Graph.bind`.
        order: The order of each run that does not choose its own; see `Graph.start`.
    """
    order = checked_order(order)
    decorate = functools.partial(graph, order=order)
    if function is _NOT_GIVEN:
        return decorate
    if not callable(function) or isinstance(function, type | Graph):
        raise DflowError("misconfig.option", f"df.graph takes a function, not {function!r:.60}")
    plain = function.func if isinstance(function, functools.partial) else function
    name = getattr(plain, "__name__", "graph").strip("<>")
    scope = local_aliases(recording.user_frame())
    signature = signature_of(function)
    return Graph(
        Definition(
            function, name, signature, (decorate, (function,)), location_of(function), scope, order=order
        ),
        {},
    )


graph.__module__ = "dflowc"


def with_cached_recording(graph: Graph) -> Graph:
    """The same graph, but caching its recording until the next start.

    A caller can then inspect the graph and start it, and the graph's function still runs only once.
    """
    return (
        graph if graph._caches_recording else Graph(graph._definition, graph._settings, caches_recording=True)
    )


# For the command line.


def definition_of(graph: Graph) -> Definition:
    return graph._definition


def is_template(graph: Graph) -> bool:
    """Whether it can only be used inside another graph, or once it is bound."""
    return graph._definition.takes_any_inputs or bool(graph._definition.unbound(graph._settings))


def recording_of(graph: Graph) -> Recording:
    return graph._record()
