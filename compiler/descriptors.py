"""Lowers a graph to the runtime's descriptors: a dfrt_node_desc for each node, and a dfrt_call_desc for each call.

Python and dflow-exec both run what this gives. Each adds only what it alone knows, such as where a library is.
"""

from collections.abc import Collection

from dflowc.compiler import ir
from dflowc.compiler.c_data import Enumerator, Struct, array_or_null
from dflowc.compiler.options import DEFAULT_IDLE
from dflowc.compiler.passes.find_loops import find_loops
from dflowc.compiler.passes.find_references import find_driver_bypasses, find_references
from dflowc.compiler.passes.find_retries import find_retries
from dflowc.compiler.passes.fuse_kernels import fusion_roles
from dflowc.compiler.wiring import Step, resolve


def _attribute(value: ir.AttributeValue) -> Struct:
    fields: Struct
    match value:
        case bool():
            kind, fields = "bool", {"integer": int(value)}
        case int():
            kind, fields = "int", {"integer": int(value)}
        case float():
            kind, fields = "float", {"real": float(value)}
        case str():
            kind, fields = "string", {"text": value, "size": len(value.encode(errors="surrogateescape"))}
        case ir.Dtype(name):
            kind, fields = "dtype", {"integer": Enumerator("DFLOW", name)}
        case _:
            items = array_or_null("dflow_attr_value", list(map(_attribute, value)))
            kind, fields = "list", {"items": items, "size": len(value)}
    return {"kind": Enumerator("DFLOW_ATTR", kind), **fields}


def _node(node: ir.Node, udf: ir.Udf, is_retried: bool, calls_on_loop: int | None) -> Struct:
    attributes = [{"name": name, "value": _attribute(value)} for name, value in node.attributes]
    fields: Struct = {
        "name": node.name,
        "factory": udf.name,
        "attrs": array_or_null("dfrt_attr", attributes),
        "attr_count": len(attributes),
        "catches_exceptions": node.catch_exceptions,
        "replicas": node.replicas,
        "concurrency": calls_on_loop or node.concurrency,
        "has_loop": calls_on_loop is not None or None,
        "call_timeout": node.call_timeout,
        "balance": Enumerator("DFRT_BALANCE", node.balance) if node.balance else None,
    }
    if node.per:
        fields.update(is_per_stream=True, idle_time=node.idle or DEFAULT_IDLE)
    if batch := node.batch:
        fields.update(batch_size=batch.max_size, batch_timeout=batch.timeout, retries_batch=is_retried)
    if align := node.align:
        timeout = -1 if align.timeout is None else align.timeout
        fields.update(align_max_cache=align.max_cache, align_timeout=timeout, align_drops=align.drop)
    return fields


def _call(step: Step, node_index: int, fusion: str | None) -> Struct:
    ports = ((each.stream, step.parameter(each)) for each in step.call.arguments if each.stream is not None)
    inputs = [
        {"stream": stream, "is_optional": port.optional, "is_list": port.is_list} for stream, port in ports
    ]
    return {
        "node": node_index,
        "proc": step.proc.name,
        "inputs": array_or_null("dfrt_input_desc", inputs),
        "input_count": len(inputs),
        "output_count": len(step.outputs),
        "queue_depth": step.node.queue_depth,
        "kind": Enumerator("DFRT", step.kind),
        "is_generator": step.proc.is_generator,
        "fusion": Enumerator("DFRT_FUSION", fusion) if fusion else None,
    }


def lower_graph(
    module: ir.Module, graph: ir.Graph, *, has_executors: bool, models: Collection[str] = ()
) -> tuple[list[Struct], list[Struct]]:
    """The descriptors of the graph's nodes, and those of its calls.

    Without `has_executors`, every node runs on a thread, whatever its placement. `models` names the nodes that are models.
    """
    wiring = resolve(module, graph)
    udfs = {udf.id: udf for udf in module.udfs}
    indices = {node.name: index for index, node in enumerate(graph.nodes)}
    retried, fusion = find_retries(wiring, models), fusion_roles(wiring, graph.outputs)
    loops = find_loops(wiring)
    nodes = [_node(node, udfs[node.udf], node.name in retried, loops.get(node.name)) for node in graph.nodes]
    calls = [_call(step, indices[step.node.name], fusion.get(step.node.name)) for step in wiring.steps]
    if not has_executors:
        return nodes, calls
    by_reference, pinned = find_references(wiring, graph.outputs)
    bypasses = find_driver_bypasses(wiring, graph.outputs)
    for fields, node in zip(nodes, graph.nodes, strict=True):
        fields["is_remote"] = node.placement != "thread"
        fields["is_cross_host"] = node.placement == "ray"
        fields["is_pinned"] = node.name in pinned
    for fields, step in zip(calls, wiring.steps, strict=True):
        fields["keeps_objects"] = array_or_null("bool", [each in by_reference for each in step.outputs])
        fields["bypasses_driver"] = array_or_null("bool", [each in bypasses for each in step.outputs])
    return nodes, calls
