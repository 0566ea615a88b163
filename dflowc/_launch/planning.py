"""From a program of one graph, and its libraries, to what the runtime is given."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._binding.plan import ArgumentPlan, CallPlan, NodePlan, Placement, Plan
from dflowc._bundle.saving import blame
from dflowc._graph.program import Program
from dflowc._pickling.pickling import for_executor
from dflowc._udf.code import Code, ModelCode
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import LiveNode
from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError
from dflowc.compiler.passes.check_specs import spec_of
from dflowc.compiler.passes.find_items import find_items
from dflowc.compiler.passes.find_residents import find_distant, find_residents
from dflowc.compiler.passes.find_retries import find_retries
from dflowc.compiler.passes.fuse_kernels import fusion_roles
from dflowc.compiler.values import SKIP
from dflowc.compiler.wiring import Step, Wiring, resolve


def _attribute(value: ir.AttributeValue) -> Any:
    if isinstance(value, ir.Dtype):
        return np.dtype(value.name)
    return tuple(map(_attribute, value)) if isinstance(value, tuple) else value


def _opener(model: Configured, replicas: int) -> Callable[[], Any]:
    code, _ = parts_of(model)
    assert isinstance(code, ModelCode)
    return code.opener(replicas)


def _is_model(node: ir.Node, code: Code) -> bool:
    return isinstance(code, ModelCode) or node.device is not None


def _language(node: ir.Node, udf: ir.Udf, code: Code) -> str:
    if _is_model(node, code):
        return "model"
    if ir.is_video(udf):
        return "video"
    return ("class" if udf.is_class else "function") if isinstance(udf, ir.PythonUdf) else "compiled"


def _node(
    node: ir.Node, udf: ir.Udf, live: LiveNode, library: Path | None, is_pinned: bool, is_retried: bool
) -> NodePlan:
    attributes = {name: _attribute(value) for name, value in (*node.attributes, *live.secrets.items())}
    batch = node.batch and dataclasses.replace(node.batch, retry=is_retried)
    options = (node.catch_exceptions, node.replicas, batch, node.align, node.balance)
    code, device = live.code, live.code.device(node)
    placement = Placement(
        node.placement,
        node.group,
        node.restarts,
        node.env,
        node.devices,
        node.cpus,
        is_pinned,
        device,
        node.resources,
    )
    python = code.python_target(live, node, device) if isinstance(code, PythonCode) else None
    models = {name: _opener(live.options["models"][name], node.replicas) for name in node.models}
    language = _language(node, udf, code)
    return NodePlan(node.name, library, udf.name, python, attributes, *options, placement, models, language)


def _call(
    step: Step,
    node: int,
    constants: tuple[Any, ...],
    wiring: Wiring,
    residents: set[int],
    distant: set[int],
    fusion: str,
) -> CallPlan:
    arguments = tuple(
        ArgumentPlan(
            each.stream,
            constant,
            each.keyword,
            each.parameter,
            step.parameter(each).optional,
            "" if each.stream is None else wiring.sources[each.stream].label,
            step.parameter(each).is_list,
            step.parameter(each).name,
            spec_of(step.parameter(each)),
        )
        for each, constant in zip(step.call.arguments, constants, strict=True)
    )
    location = str(step.proc.location or "")
    return CallPlan(
        node,
        step.proc.name,
        arguments,
        len(step.outputs),
        step.node.queue_depth,
        location,
        step.kind,
        step.proc.is_generator,
        step.proc.is_low_level,
        tuple(stream in residents for stream in step.outputs),
        fusion,
        tuple(stream in distant for stream in step.outputs),
        tuple(map(spec_of, step.proc.outputs)),
    )


def _input_checker(graph: ir.Graph) -> Callable[[tuple[Any, ...], int | None], None] | None:
    checked = [(index, port, spec) for index, port in enumerate(graph.inputs) if (spec := spec_of(port))]

    def check(values: tuple[Any, ...], alone: int | None) -> None:
        named_sizes: dict[str, int] = {}
        given = dict(enumerate(values, alone or 0))
        for index, port, spec in (
            checked if len(values) == (len(graph.inputs) if alone is None else 1) else ()
        ):
            value = given.get(index, SKIP)
            if value is not SKIP and (found := spec.find_mismatch(value, named_sizes)):
                place = f", {graph.location}" if graph.location else ""
                expected, received = str(spec), found.received
                raise DflowError(
                    "misconfig.type",
                    f"{graph.name} cannot take this value for {port.name}",
                    detail=specs.compare((expected, f"{graph.name}({port.name}){place}"), (received, "")),
                    facts={"expected": expected, "received": received},
                )

    return check if checked else None


def make_plan(program: Program, libraries: Mapping[str, Path]) -> Plan:
    [graph], [recording] = program.module.graphs, program.recordings
    wiring = resolve(program.module, graph)
    udfs, items = {udf.id: udf for udf in program.module.udfs}, find_items(wiring)
    indices = {node.name: index for index, node in enumerate(graph.nodes)}
    residents, pinned = find_residents(wiring, graph.outputs)
    distant = find_distant(wiring, graph.outputs)
    fusion = fusion_roles(wiring, graph.outputs)
    models = {node.name for node in graph.nodes if _is_model(node, recording.recorder.nodes[node.name].code)}
    retried = find_retries(wiring, models)
    return Plan(
        graph.name,
        tuple(port.name for port in graph.inputs),
        tuple(
            _node(
                node,
                udfs[node.udf],
                recording.recorder.nodes[node.name],
                libraries.get(node.udf),
                node.name in pinned,
                node.name in retried,
            )
            for node in graph.nodes
        ),
        tuple(
            _call(
                step,
                indices[step.node.name],
                live.constants,
                wiring,
                residents,
                distant,
                fusion.get(step.node.name, "none"),
            )
            for step, live in zip(wiring.steps, recording.recorder.calls, strict=True)
        ),
        graph.outputs,
        graph.returns,
        graph.output_keys,
        _input_checker(graph),
        tuple(stream in items for stream in graph.outputs),
        tuple(source.label for source in wiring.sources),
        for_executor,
        functools.partial(blame, program),
    )
