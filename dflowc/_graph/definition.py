"""A graph's function with its settings: how it is recorded, alone or inside another graph."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dflowc._graph.recording import Recording, record
from dflowc._udf.annotations import Annotations, Scope
from dflowc._udf.python import decorate_loaded_classes
from dflowc._udf.recorder import Recorder, active, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import ORDERS, Order


def checked_order(order: Any) -> Order:
    for choice in ORDERS:
        if isinstance(order, str) and order == choice:
            return choice
    raise DflowError("misconfig.option", f"order must be one of {', '.join(ORDERS)}, not {order!r:.80}")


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
    # The order of a run that does not choose one. Inside another graph, it has no effect.
    order: Order = "run"

    @property
    def settings(self) -> dict[str, inspect.Parameter]:
        return {
            name: each for name, each in self.signature.parameters.items() if each.kind is each.KEYWORD_ONLY
        }

    def takes(self, setting: str) -> bool:
        parameters = self.signature.parameters.values()
        return setting in self.settings or any(each.kind is each.VAR_KEYWORD for each in parameters)

    def unbound(self, given: Mapping[str, Any]) -> list[str]:
        """The settings that have neither a default nor a value in `given`."""
        return [
            name for name, each in self.settings.items() if each.default is each.empty and name not in given
        ]

    @property
    def takes_any_inputs(self) -> bool:
        return any(each.kind is each.VAR_POSITIONAL for each in self.signature.parameters.values())

    def record(self, settings: Mapping[str, Any]) -> Recording:
        """Runs the function on streams. Whatever goes wrong becomes an issue of the recording."""
        decorate_loaded_classes()
        recorded = Recording(self.name, self.location, Recorder(), order=self.order)
        try:
            recorded.inputs = self._inputs(recorded) if self.ports is None else self.ports
        except DflowError as error:
            recorded.issues.append(error)
        for name in self.unbound(settings):
            hint = f"call {self.name}.bind({name}=...), or pass --set {name}=..."
            recorded.issues.append(
                recorded.refuse("misconfig.option", f"has no value for its setting {name}", hint)
            )
        if not recorded.issues:
            record(recorded, self.function, settings)
        return recorded

    def _inputs(self, recorded: Recording) -> tuple[ir.Port, ...]:
        if self.takes_any_inputs:
            hint = "name each input; a graph with *args can only be called inside another"
            raise recorded.refuse("misconfig.graph_shape", "takes any number of inputs", hint)
        annotations, parameters = Annotations(self.function, self.scope), self.signature.parameters.values()
        return tuple(annotations.parameter(each) for each in parameters if each.kind < each.VAR_POSITIONAL)


class Subgraph:
    """The part of `df.Graph` that needs no compiler or runtime: another graph can call it."""

    def __init__(self, definition: Definition, settings: Mapping[str, Any]) -> None:
        self.name = definition.name
        self._definition = definition
        self._settings = settings

    def __call__(self, /, *args: Any, **settings: Any) -> Any:
        """Inside another graph, inlines this one."""
        if (recorder := active.get()) is None:
            hint = f"use {self.name}.run(...) for one result, or {self.name}.start() for many"
            raise wiring_error(f"the graph {self.name} is called outside a graph", hint)
        recorder.inlined.add(self._definition.function)
        return self._definition.function(*args, **{**self._settings, **settings})
