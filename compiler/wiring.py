"""A graph's calls and streams, with what their names and numbers refer to."""

from collections import defaultdict
from dataclasses import dataclass

from dflowc.compiler import ir


@dataclass(frozen=True)
class Source:
    """Where a stream comes from."""

    # The name of an input or of a node; with `.proc` and `[output]` where it takes those to tell.
    label: str
    port: ir.Port
    location: ir.Location | None


@dataclass(frozen=True)
class Step:
    call: ir.Call
    node: ir.Node
    udf: ir.Udf
    proc: ir.Proc
    outputs: range

    @property
    def label(self) -> str:
        return self.node.name if self.proc.name == ir.CALL else f"{self.node.name}.{self.proc.name}"

    @property
    def streams(self) -> list[int]:
        return [argument.stream for argument in self.call.arguments if argument.stream is not None]

    @property
    def kind(self) -> str:
        """One of plain, source, queue, window, gather, merge and select."""
        if isinstance(self.udf, ir.BuiltinUdf):
            return self.udf.name
        is_cpp = isinstance(self.udf, ir.CppUdf)
        if is_cpp and self.udf.name in ir.WINDOWS.values():
            return "window"
        if self.proc.takes_queues:
            return "queue"
        return (
            "source"
            if not self.streams and (is_cpp or self.proc.is_generator or self.proc.is_low_level)
            else "plain"
        )

    def parameter(self, argument: ir.Argument) -> ir.Port:
        return self.proc.parameters[argument.parameter] if self.proc.parameters else ir.Port()


@dataclass(frozen=True)
class Wiring:
    steps: tuple[Step, ...]
    # The source of each stream.
    sources: tuple[Source, ...]

    def readers(
        self, outputs: tuple[int, ...], through: tuple[str, ...] = ()
    ) -> dict[int, list[Step | None]]:
        """By stream, the calls that read it, with None for the caller. It looks past calls of the kinds in `through`."""
        found: dict[int, list[Step | None]] = defaultdict(list, {stream: [None] for stream in outputs})
        for step in reversed(self.steps):
            for stream in step.streams:
                found[stream] += found[step.outputs[0]] if step.kind in through else [step]
        return found


def resolve(module: ir.Module, graph: ir.Graph) -> Wiring:
    """Raises LookupError if the graph refers to something that is not there."""
    udfs = {udf.id: udf for udf in module.udfs}
    nodes = {node.name: node for node in graph.nodes}
    sources = [Source(port.name, port, graph.location) for port in graph.inputs]
    steps = []
    for call in graph.calls:
        node = nodes[call.node]
        proc = ir.find_proc(udfs[node.udf], call.proc)
        step = Step(call, node, udfs[node.udf], proc, range(len(sources), len(sources) + len(proc.outputs)))
        for argument in call.arguments:
            step.parameter(argument)
            _check_stream(argument.stream, len(sources))
        for index, port in enumerate(proc.outputs):
            label = f"{step.label}[{index}]" if len(proc.outputs) > 1 else step.label
            sources.append(Source(label, port, proc.location or call.location))
        steps.append(step)
    for stream in graph.outputs:
        _check_stream(stream, len(sources))
    return Wiring(tuple(steps), tuple(sources))


def _check_stream(stream: int | None, count: int) -> None:
    if stream is not None and stream not in range(count):
        raise IndexError(f"there is no stream {stream}")
