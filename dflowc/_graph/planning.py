"""From a program of one graph, and its libraries, to what the runtime is given."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dflowc import _spec
from dflowc._binding.plan import ArgumentPlan, CallPlan, NodePlan, Plan, PythonTarget
from dflowc._errors import DflowError
from dflowc._graph.program import Program
from dflowc._graph.recorder import LiveNode
from dflowc._values import SKIP
from dflowc.compiler import ir
from dflowc.compiler.wiring import Step, Wiring, resolve


def _attribute(value: ir.AttributeValue) -> Any:
    if isinstance(value, ir.Dtype):
        return np.dtype(value.name)
    return tuple(map(_attribute, value)) if isinstance(value, tuple) else value


def _node(node: ir.Node, live: LiveNode, library: Path) -> NodePlan:
    python = None if live.code.target is None else PythonTarget(live.code.target, live.args, live.kwargs)
    attributes = {name: _attribute(value) for name, value in node.attributes}
    return NodePlan(node.name, library, live.code.name, python, attributes, node.catch_exceptions)


def _call(step: Step, node: int, constants: tuple[Any, ...], wiring: Wiring) -> CallPlan:
    arguments = tuple(
        ArgumentPlan(
            each.stream,
            constant,
            each.keyword,
            each.parameter,
            step.parameter(each).optional,
            "" if each.stream is None else wiring.sources[each.stream].label,
        )
        for each, constant in zip(step.call.arguments, constants, strict=True)
    )
    location = str(step.proc.location or "")
    return CallPlan(node, step.proc.name, arguments, len(step.outputs), step.node.queue_depth, location)


def _input_checker(graph: ir.Graph) -> Callable[[tuple[Any, ...]], None] | None:
    checked = [(index, port, port.spec) for index, port in enumerate(graph.inputs) if port.spec is not None]

    def check(values: tuple[Any, ...]) -> None:
        named_sizes: dict[str, int] = {}
        for index, port, spec in checked if len(values) == len(graph.inputs) else ():
            value = values[index]
            if not (
                _spec.accepts(spec, value, named_sizes) or value is SKIP or (value is None and port.optional)
            ):
                place = f", {graph.location}" if graph.location else ""
                expected, received = str(spec), _spec.describe_value(value)
                raise DflowError(
                    "misconfig.type",
                    f"{graph.name} cannot take this value for {port.name}",
                    detail=_spec.compare((expected, f"{graph.name}({port.name}){place}"), (received, "")),
                    facts={"expected": expected, "received": received},
                )

    return check if checked else None


def make_plan(program: Program, libraries: Mapping[str, Path]) -> Plan:
    [graph], [recording] = program.module.graphs, program.recordings
    wiring = resolve(program.module, graph)
    indices = {node.name: index for index, node in enumerate(graph.nodes)}
    return Plan(
        graph.name,
        tuple(port.name for port in graph.inputs),
        tuple(_node(node, recording.recorder.nodes[node.name], libraries[node.udf]) for node in graph.nodes),
        tuple(
            _call(step, indices[step.node.name], live.constants, wiring)
            for step, live in zip(wiring.steps, recording.recorder.calls, strict=True)
        ),
        graph.outputs,
        graph.returns,
        graph.output_keys,
        _input_checker(graph),
    )
