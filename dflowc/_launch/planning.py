"""From a program of one graph, and its libraries, to what the runtime is given."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dflowc._binding.plan import ArgumentPlan, CallPlan, NodePlan, Placement, Plan
from dflowc._graph.program import Program
from dflowc._udf.code import Code, ModelCode
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import LiveNode
from dflowc.compiler import ir
from dflowc.compiler.c_data import Struct
from dflowc.compiler.descriptors import lower_graph
from dflowc.compiler.passes.check_specs import spec_of
from dflowc.compiler.passes.find_items import find_items
from dflowc.compiler.passes.find_self_feeding import find_self_feeding
from dflowc.compiler.wiring import Step, Wiring, resolve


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


def _with_secrets(node: ir.Node, live: LiveNode) -> ir.Node:
    """Passwords are kept out of the IR, which bundles store, and become attributes only for a run."""
    attributes = tuple({**dict(node.attributes), **live.secrets}.items())
    return dataclasses.replace(node, attributes=attributes) if live.secrets else node


def _node(
    node: ir.Node, descriptor: Struct, udf: ir.Udf, live: LiveNode, library: Path | None, feeds_itself: bool
) -> NodePlan:
    code, device = live.code, live.code.device(node)
    options = {name: value for name, value in vars(node).items() if name in Placement._fields}
    placement = Placement(node.placement, device_kind=device, **options)
    python = code.python_target(live, node, device) if isinstance(code, PythonCode) else None
    models = {name: _opener(live.options["models"][name], node.replicas) for name in node.models}
    language = _language(node, udf, code)
    return NodePlan(
        node.name,
        descriptor,
        library,
        python,
        node.replicas,
        node.batch,
        node.balance,
        placement,
        models,
        language,
        (node.concurrency or 1) if feeds_itself else None,
        descriptor["concurrency"] if descriptor["has_loop"] else None,
    )


def _call(step: Step, descriptor: Struct, constants: tuple[Any, ...], wiring: Wiring) -> CallPlan:
    arguments = tuple(
        ArgumentPlan(
            each.stream,
            constant,
            each.keyword,
            each.parameter,
            "" if each.stream is None else wiring.sources[each.stream].label,
            step.parameter(each).is_list,
            step.parameter(each).name,
            spec_of(step.parameter(each)),
        )
        for each, constant in zip(step.call.arguments, constants, strict=True)
    )
    location = str(step.proc.location or "")
    return CallPlan(
        descriptor["node"],
        descriptor,
        step.proc.name,
        arguments,
        len(step.outputs),
        location,
        step.kind,
        step.proc.is_generator,
        step.proc.is_low_level,
        tuple(map(spec_of, step.proc.outputs)),
        step.proc.is_async,
    )


def make_plan(program: Program, libraries: Mapping[str, Path]) -> Plan:
    [graph], [recording] = program.module.graphs, program.recordings
    wiring = resolve(program.module, graph)
    udfs, items = {udf.id: udf for udf in program.module.udfs}, find_items(wiring)
    live, self_feeding = recording.recorder.nodes, find_self_feeding(wiring)
    graph = dataclasses.replace(
        graph, nodes=tuple(_with_secrets(node, live[node.name]) for node in graph.nodes)
    )
    models = {node.name for node in graph.nodes if _is_model(node, live[node.name].code)}
    nodes, calls = lower_graph(program.module, graph, has_executors=True, models=models)
    return Plan(
        graph.name,
        tuple(port.name for port in graph.inputs),
        tuple(
            _node(
                node,
                descriptor,
                udfs[node.udf],
                live[node.name],
                libraries.get(node.udf),
                node.name in self_feeding,
            )
            for node, descriptor in zip(graph.nodes, nodes, strict=True)
        ),
        tuple(
            _call(step, descriptor, call.constants, wiring)
            for step, descriptor, call in zip(wiring.steps, calls, recording.recorder.calls, strict=True)
        ),
        graph.outputs,
        graph.returns,
        graph.output_keys,
        tuple(map(spec_of, graph.inputs)),
        str(graph.location or ""),
        tuple(stream in items for stream in graph.outputs),
        tuple(source.label for source in wiring.sources),
        graph.order,
    )
