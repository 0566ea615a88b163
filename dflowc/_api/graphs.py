"""`df.graph` and `df.Graph`.

An executor imports this with any module that defines a graph. The compiler and the driver's half of the runtime
would double its start, so there they are imported only by the methods that need them.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import itertools
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflowc._base.signatures import signature_of
from dflowc._graph.recording import Recording, record
from dflowc._udf import recorder as recording
from dflowc._udf.annotations import Annotations, Scope, local_aliases, location_of
from dflowc._udf.python import decorate_loaded_classes
from dflowc._udf.recorder import Recorder
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP, Sample
from dflowc.compiler.wiring import resolve

if TYPE_CHECKING:
    from dflowc._graph.program import Program
    from dflowc._run.run import Run
    from dflowc.compiler.build.libraries import Progress

# Outside an executor they are imported now, since a program may drop its privileges before it starts a graph.
if "dflowc._remote.hosting" not in sys.modules:
    importlib.import_module("dflowc._api.starting")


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


@dataclass(frozen=True)
class Definition:
    """What a graph is before its settings are bound."""

    function: Callable[..., Any]
    name: str
    signature: inspect.Signature
    # How to pickle it.
    recipe: tuple[Callable[..., Any], tuple[Any, ...]]
    location: ir.Location | None = None
    scope: Scope = field(default_factory=dict)
    # Its inputs, where there are no annotations to read them from.
    ports: tuple[ir.Port, ...] | None = None

    @property
    def settings(self) -> dict[str, inspect.Parameter]:
        return {
            name: each for name, each in self.signature.parameters.items() if each.kind is each.KEYWORD_ONLY
        }

    def takes(self, setting: str) -> bool:
        parameters = self.signature.parameters.values()
        return setting in self.settings or any(each.kind is each.VAR_KEYWORD for each in parameters)


class Graph:
    """A pipeline. Made by `@df.graph` or `df.load`."""

    def __init__(self, definition: Definition, settings: Mapping[str, Any], *, is_held: bool = False) -> None:
        self.name = definition.name
        self.__doc__ = definition.function.__doc__
        self._definition = definition
        self._settings = settings
        # See `hold`.
        self._is_held = is_held
        self._recording: Recording | None = None

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._settings.items())
        return f"<df.Graph {self.name}{settings}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._settings:
            return self._definition.recipe
        return operator.methodcaller("bind", **self._settings), (Graph(self._definition, {}),)

    def __call__(self, /, *args: Any, **settings: Any) -> Any:
        """Inside another graph, inlines this one."""
        if (recorder := recording.active.get()) is None:
            hint = f"use {self.name}.run(...) for one result, or {self.name}.start() for many"
            raise recording.wiring_error(f"the graph {self.name} is called outside a graph", hint)
        recorder.inlined.add(self._definition.function)
        return self._definition.function(*args, **{**self._settings, **settings})

    def bind(self, /, **values: Any) -> Graph:
        """A new graph, with these settings fixed."""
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
        """What a notebook shows: the picture, or else as much as there is and the reason."""
        from dflowc.compiler.graphviz import to_svg

        text = repr(self)
        try:
            text = self.describe()
            return {"text/plain": text, "image/svg+xml": to_svg(self.to_dot())}
        except DflowError as error:
            return {"text/plain": f"{text}\n\nThere is no picture. {error}"}

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Builds a bundle that `df.load` opens, wherever it is moved."""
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
    ) -> Run:
        """Runs the graph's function, validates, builds what is not cached, loads and initialises the nodes.

        Args:
            queue_depth: How many messages each queue holds, unless its node says otherwise.
            overflow: What happens to a transaction that finds no room: "block", "drop_newest", "drop_oldest" or "latest".
            memory_limit: The bytes that the run may hold. By default, half of what the process may use.
            deploy: A deploy file, which overrides the options of nodes by name.
            trace: A file to write a trace to.
            dump: A folder to record every message in.
            errors: What becomes of a failed transaction that no caller received. With "raise", leaving the `with`
                block raises the first. With "log" it is only logged, for jobs that skip bad records on purpose.
        """
        from dflowc._api.starting import start
        from dflowc._run import limits

        settings = limits.check_settings(queue_depth, overflow, memory_limit, trace, errors)
        return start(self._record_for_start(), settings, deploy, dump)

    def run(self, *values: Any, **meta: Any) -> Any:
        """Starts the graph, runs one transaction and closes it.

        A graph without inputs runs until its sources end, and its results come as a list.
        """
        from dflowc._graph.program import lower
        from dflowc._run.run import is_answering, pull_by_transaction
        from dflowc.compiler.passes.find_items import find_items

        held = hold(self)
        recorded = held._record()
        with held.start() as run:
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
        module = lower(self.name, [recorded], self.name).module
        items = find_items(resolve(module, module.graphs[0]))
        return [_shape(recorded, items, samples) for samples in transactions]

    def _program(self) -> Program:
        from dflowc._graph.program import lower

        return lower(self.name, [self._record()], self.name)

    def _wired_program(self) -> Program:
        """Its specs and options may still be wrong, which a look at it helps to find."""
        program = self._program()
        if issues := program.recordings[0].issues:
            raise issues[0]
        return program

    def _record(self) -> Recording:
        recorded = self._recording or _record_anew(self._definition, self._settings)
        self._recording = recorded if self._is_held else None
        return recorded

    def _record_for_start(self) -> Recording:
        """A run has its constants and constructor arguments to itself."""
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


def _record_anew(definition: Definition, settings: Mapping[str, Any]) -> Recording:
    decorate_loaded_classes()
    recorded = Recording(definition.name, definition.location, Recorder())
    try:
        recorded.inputs = _inputs(definition, recorded) if definition.ports is None else definition.ports
    except DflowError as error:
        recorded.issues.append(error)
    for name in _unbound(definition, settings):
        hint = f"call {definition.name}.bind({name}=...), or pass --set {name}=..."
        recorded.issues.append(
            recorded.refuse("misconfig.option", f"has no value for its setting {name}", hint)
        )
    if not recorded.issues:
        record(recorded, definition.function, settings)
    return recorded


def _inputs(definition: Definition, recorded: Recording) -> tuple[ir.Port, ...]:
    parameters = definition.signature.parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        hint = "name each input; a graph with *args can only be called inside another"
        raise recorded.refuse("misconfig.graph_shape", "takes any number of inputs", hint)
    annotations = Annotations(definition.function, definition.scope)
    return tuple(annotations.parameter(each) for each in parameters if each.kind < each.VAR_POSITIONAL)


def _unbound(definition: Definition, settings: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, each in definition.settings.items()
        if each.default is each.empty and name not in settings
    ]


def graph(function: Callable[..., Any], /) -> Graph:
    """Makes a function that wires UDFs a graph. Its positional parameters are inputs; keyword-only ones, settings."""
    if not callable(function) or isinstance(function, type | Graph):
        raise DflowError("misconfig.option", f"df.graph takes a function, not {function!r:.60}")
    plain = function.func if isinstance(function, functools.partial) else function
    name = getattr(plain, "__name__", "graph").strip("<>")
    scope = local_aliases(recording.user_frame())
    signature = signature_of(function)
    return Graph(
        Definition(function, name, signature, (graph, (function,)), location_of(function), scope), {}
    )


graph.__module__ = "dflowc"


def hold(graph: Graph) -> Graph:
    """The same graph, for a caller that looks at it before starting it.

    It keeps its recording until a start takes that, so that its function still runs only once for that start.
    """
    return graph if graph._is_held else Graph(graph._definition, graph._settings, is_held=True)


# For the command line.


def definition_of(graph: Graph) -> Definition:
    return graph._definition


def is_template(graph: Graph) -> bool:
    """Whether it can only be used inside another graph, or once it is bound."""
    parameters = graph._definition.signature.parameters.values()
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return takes_any or bool(_unbound(graph._definition, graph._settings))


def recording_of(graph: Graph) -> Recording:
    return graph._record()


def prepare(graph: Graph, progress: Progress) -> ir.Graph:
    """Builds what `start` would, and gives the graph's IR."""
    program = graph._program()
    program.require_valid()
    program.libraries(progress, is_portable=False)
    return program.module.graphs[0]
