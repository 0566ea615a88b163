"""A graph as text."""

from dflowc.compiler import ir
from dflowc.compiler.wiring import Step, resolve


def describe(module: ir.Module, graph: ir.Graph) -> str:
    wiring = resolve(module, graph)
    labels = [source.label for source in wiring.sources]
    inputs = ", ".join(f"{port.name}: {port.spec}" if port.spec else port.name for port in graph.inputs)
    rows = [(_call(step, labels), _kind(step)) for step in wiring.steps]
    width = max((len(call) for call, _ in rows), default=0)
    outputs = [labels[stream] for stream in graph.outputs]
    if graph.output_keys:
        outputs = [f"{key!r}: {label}" for key, label in zip(graph.output_keys, outputs, strict=True)]
    return "\n".join(
        [
            f"graph {graph.name}({inputs})",
            *(f"  {call:{width}}   {kind}" for call, kind in rows),
            f"  returns {', '.join(outputs) or 'nothing'}",
        ]
    )


def _call(step: Step, labels: list[str]) -> str:
    arguments = ", ".join(
        (f"{argument.keyword}=" if argument.keyword else "")
        + ("<constant>" if argument.stream is None else labels[argument.stream])
        for argument in step.call.arguments
    )
    outputs = ", ".join(str(port.spec or "any") for port in step.proc.outputs)
    return f"{step.label}({arguments}) -> {outputs or 'nothing'}"


def _kind(step: Step) -> str:
    if isinstance(step.udf, ir.PythonUdf):
        kind = "class" if step.udf.is_class else "generator" if step.proc.is_generator else "function"
        words = [f"Python {kind}", step.node.placement]
    else:
        words = (
            [f"C++ {step.udf.name}", step.node.placement] if isinstance(step.udf, ir.CppUdf) else ["built in"]
        )
    words += [step.kind] if step.kind in ("source", "queue") else []
    default = ir.Node("", "")
    options = {name: getattr(step.node, name) for name in ir.NODE_OPTIONS if name not in ("placement", "env")}
    # Its values may be secrets.
    words += [f"env={' '.join(dict(step.node.env))}"] if step.node.env else []
    return ", ".join(
        words + [f"{name}={value!r}" for name, value in options.items() if value != getattr(default, name)]
    )
