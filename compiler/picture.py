"""Graphs as Graphviz's DOT: a shape for each call, an arrow for each stream, and a box round what runs together."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from dflowc.compiler import ir
from dflowc.compiler.describe import describe_options, describe_order
from dflowc.compiler.emit.render import render
from dflowc.compiler.passes.check_specs import known_specs, of_member
from dflowc.compiler.passes.find_items import find_items
from dflowc.compiler.passes.fuse_kernels import find_fused
from dflowc.compiler.specs import Spec
from dflowc.compiler.wiring import Step, Wiring, resolve

# The names of a model's outputs, by its UDF's id.
ModelOutputs = Mapping[str, Sequence[str]]


class _Shape(Struct, frozen=True):
    # A generated id, so that no user's name can clash with a keyword of DOT or with another id.
    id: str
    kind: str
    name: str
    notes: list[str]


class _Box(Struct, frozen=True):
    kind: str
    title: str
    shapes: list[_Shape]


class _Arrow(Struct, frozen=True):
    tail: str
    head: str
    lines: list[str]
    has_items: bool


class _Picture(Struct, frozen=True):
    name: str
    shapes: list[_Shape]
    boxes: list[_Box]
    arrows: list[_Arrow]


def _kind(step: Step, is_model: bool) -> tuple[str, str]:
    """The kind of the call: the key of its colour, and its description."""
    udf = step.udf
    if isinstance(udf, ir.PythonUdf):
        return "python", "ONNX model" if is_model else "Python class" if udf.is_class else "Python"
    if isinstance(udf, ir.NativeUdf):
        return "native", "native"
    if ir.is_users_cpp(udf):
        return "cpp", "C++" if udf.name == step.node.name else f"C++ {udf.name}"
    return "builtin", "built-in window" if step.kind == "window" else "built-in"


def _call_shape(shape_id: str, step: Step, is_model: bool) -> _Shape:
    kind, words = _kind(step, is_model)
    role = {"source": "source", "queue": "reads queues"}.get(
        step.kind, "generator" if step.proc.is_generator else ""
    )
    role = f"async {role}".strip() if step.proc.is_async else role
    notes = [f"{words}, {role}" if role else words]
    if batch := step.node.batch:
        wait = f", waits {batch.timeout * 1000:g} ms" if batch.timeout else ""
        notes.append(f"batches of up to {batch.max_size}{wait}")
    # Only a built-in node's attributes are shown: those of a user's node may be long, or secret.
    if step.kind == "window":
        notes += [f"{name}={value}" for name, value in step.node.attributes if value and value != -1]
    if step.kind == "select":
        notes += [f"{name}={value!r}" for name, value in step.node.attributes]
    notes += describe_options(step.node, leaving_out=("placement", "group", "replicas", "batch"))
    return _Shape(shape_id, kind, step.label, notes)


def _box(members: list[Step], is_fused: bool) -> tuple[str, str] | None:
    """The kind and title of the box round these calls, if they need one."""
    node = members[0].node
    replicas = {step.node.name: step.node.replicas for step in members}
    count = max(replicas.values())
    words = ["fused into one kernel"] if is_fused else [] if node.group is None else [f"group {node.group}"]
    if len(replicas) == 1 and len(members) > 1:
        words.append("one object" if count == 1 else "one object in each")
    if node.placement == "process":
        words.append("process" if count == 1 else f"{count} processes")
    elif node.placement == "ray":
        words.append("Ray actor" if count == 1 else f"{count} Ray actors")
    elif count > 1:
        words.append(f"{count} replicas")
    return (
        ("fused" if is_fused else "thread" if node.placement == "thread" else "process", ", ".join(words))
        if words
        else None
    )


def _call_shapes(
    wiring: Wiring, outputs: tuple[int, ...], models: ModelOutputs
) -> tuple[list[_Shape], list[_Box]]:
    """The shapes of the calls that stand alone, and the boxes that hold the others."""
    chains = {step.node.name: chain[0].node.name for chain in find_fused(wiring, outputs) for step in chain}
    together: dict[tuple[str, str], dict[int, Step]] = {}
    for index, step in enumerate(wiring.steps):
        node = step.node
        key = ("node", node.name) if node.group is None else ("group", node.group)
        together.setdefault(("chain", chains[node.name]) if node.name in chains else key, {})[index] = step
    alone, boxes = [], []
    for (reason, _), members in together.items():
        shapes = [_call_shape(f"call{index}", step, step.udf.id in models) for index, step in members.items()]
        if len({step.node.replicas for step in members.values()}) > 1:
            for shape, step in zip(shapes, members.values(), strict=True):
                shape.notes.append(f"replicas={step.node.replicas}")
        if box := _box(list(members.values()), reason == "chain"):
            boxes.append(_Box(*box, shapes))
        else:
            alone += shapes
    return alone, boxes


def _tails(graph: ir.Graph, wiring: Wiring, models: ModelOutputs) -> Iterator[tuple[str, str]]:
    """By stream: the shape that it leaves, and its port if there are several."""
    yield from ((f"input{index}", "") for index in range(len(graph.inputs)))
    for index, step in enumerate(wiring.steps):
        names = models.get(step.udf.id) or [f"[{at}]" for at in range(len(step.outputs))]
        yield from ((f"call{index}", name if len(names) > 1 else "") for name in names[: len(step.outputs)])


def _heads(graph: ir.Graph, wiring: Wiring) -> Iterator[tuple[int, str, str, Spec | None]]:
    """For each reader: its stream, its shape, its port if there are several, and the spec that it asks for."""
    for index, step in enumerate(wiring.steps):
        for at, argument in enumerate(step.call.arguments):
            if argument.stream is not None:
                port = step.parameter(argument)
                has_names = len(step.streams) > 1 and step.kind != "merge"
                name = (argument.keyword or port.name or f"[{at}]") if has_names else ""
                yield argument.stream, f"call{index}", name, port.spec and of_member(step, port.spec)
    yield from ((stream, f"output{index}", "", None) for index, stream in enumerate(graph.outputs))


def _arrows(graph: ir.Graph, wiring: Wiring, models: ModelOutputs) -> Iterator[_Arrow]:
    tails, specs, items = list(_tails(graph, wiring, models)), known_specs(wiring), find_items(wiring)
    for stream, head, head_port, wanted in _heads(graph, wiring):
        tail, tail_port = tails[stream]
        ports = f"{tail_port} → {head_port}".strip() if head_port else tail_port
        lines = [ports, str(specs[stream] or wanted or ""), "items" if stream in items else ""]
        yield _Arrow(tail, head, list(filter(None, lines)), stream in items)


def _picture(module: ir.Module, graph: ir.Graph, models: ModelOutputs) -> _Picture:
    wiring = resolve(module, graph)
    numbered = ["output"] if graph.returns == "stream" else (f"output {index}" for index in itertools.count())
    names = graph.output_keys or itertools.islice(numbered, len(graph.outputs))
    inputs = [_Shape(f"input{index}", "input", port.name, []) for index, port in enumerate(graph.inputs)]
    outputs = [_Shape(f"output{index}", "output", name, []) for index, name in enumerate(names)]
    calls, boxes = _call_shapes(wiring, graph.outputs, models)
    return _Picture(
        graph.name + describe_order(graph),
        [*inputs, *calls, *outputs],
        boxes,
        list(_arrows(graph, wiring, models)),
    )


def to_dot(module: ir.Module, models: ModelOutputs) -> str:
    """One document, with a frame for each of the module's graphs."""
    return render(
        "picture.dot", pictures=[_picture(module, graph, models) for graph in module.graphs]
    ).decode()
