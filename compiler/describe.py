"""A graph, and the kernels of native functions, as text."""

from collections.abc import Collection

from dflowc.compiler import ir, options
from dflowc.compiler.native import printing, steps
from dflowc.compiler.passes.fuse_kernels import find_fused
from dflowc.compiler.wiring import Step, resolve


def describe(module: ir.Module, graph: ir.Graph) -> str:
    wiring = resolve(module, graph)
    labels = [source.label for source in wiring.sources]
    inputs = ", ".join(f"{port.name}: {port.spec}" if port.spec else port.name for port in graph.inputs)
    firsts = {
        step.node.name: chain[0].label for chain in find_fused(wiring, graph.outputs) for step in chain[1:]
    }
    rows = [(_call(step, labels), _kind(step, firsts.get(step.node.name))) for step in wiring.steps]
    width = max((len(call) for call, _ in rows), default=0)
    outputs = [labels[stream] for stream in graph.outputs]
    if graph.output_keys:
        outputs = [f"{key!r}: {label}" for key, label in zip(graph.output_keys, outputs, strict=True)]
    return "\n".join(
        [
            f"graph {graph.name}({inputs}){describe_order(graph)}",
            *(
                f"  {call:{width}}   {kind}{_launch(step)}"
                for step, (call, kind) in zip(wiring.steps, rows, strict=True)
            ),
            f"  returns {', '.join(outputs) or 'nothing'}",
        ]
    )


def describe_order(graph: ir.Graph) -> str:
    """What follows the graph's name, unless its order is the default."""
    return "" if graph.order == "run" else f", order={graph.order!r}"


def describe_kernels(module: ir.Module) -> list[str]:
    """The text of each kernel. A tensor that gets memory is marked; all others are computed where they are read."""
    texts = []
    for kernel in (each for udf in module.udfs if isinstance(udf, ir.NativeUdf) for each in udf.kernels):
        schedule = steps.schedule(kernel)
        notes = {
            step.tensor: f"stored in {schedule.homes.get(step.buffer, step.buffer).name}"
            for step in schedule.steps
            if isinstance(step, steps.Stage)
        }
        texts.append(printing.kernel_text(kernel, notes))
    return texts


def _call(step: Step, labels: list[str]) -> str:
    arguments = ", ".join(
        (f"{argument.keyword}=" if argument.keyword else "")
        + ("<constant>" if argument.stream is None else labels[argument.stream])
        for argument in step.call.arguments
    )
    outputs = ", ".join(str(port.spec or "any") for port in step.proc.outputs)
    return f"{step.label}({arguments}) -> {outputs or 'nothing'}"


def _launch(step: Step) -> str:
    """A video node's location and launch string, on lines of their own, with "***" for each password."""
    stored = dict(step.node.attributes) if ir.is_video(step.udf) else {}
    pieces = (stored.get(name) for name in ("location", "launch"))
    texts = ("***".join(map(str, each)) for each in pieces if isinstance(each, tuple))
    return "".join(f"\n      {text if text.isprintable() else repr(text)}" for text in texts if text)


def _kind(step: Step, fused_into: str | None) -> str:
    if isinstance(step.udf, ir.PythonUdf):
        kind = "class" if step.udf.is_class else "generator" if step.proc.is_generator else "function"
        words = [f"Python {'async ' if step.proc.is_async else ''}{kind}", step.node.placement]
    elif isinstance(step.udf, ir.NativeUdf):
        words = ["native", f"fused into {fused_into}" if fused_into else step.node.placement]
    elif ir.is_video(step.udf):
        words = [ir.video_library(step.udf), step.node.placement]
    else:
        words = (
            [f"C++ {step.udf.name}", step.node.placement] if isinstance(step.udf, ir.CppUdf) else ["built in"]
        )
    words += [step.kind] if step.kind in ("source", "queue") else []
    return ", ".join(words + describe_options(step.node, leaving_out=("placement",)))


def describe_options(node: ir.Node, leaving_out: Collection[str]) -> list[str]:
    """The node's options that are not at their defaults, as text."""
    hidden = (*leaving_out, "env", "resources")
    # Only the names of the variables are shown, since their values may be secrets.
    words = [f"env={' '.join(dict(node.env))}"] if node.env else []
    words += [f"{name}={amount:g}" for name, amount in node.resources]
    return words + [
        f"{name}={value!r}" for name, value in options.from_fields(node).items() if name not in hidden
    ]
