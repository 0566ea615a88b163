"""How a graph is wired, without its code, which the figures of a closed run must not keep alive."""

from dataclasses import dataclass, field

from dflowc._binding.plan import Plan


@dataclass(frozen=True)
class Call:
    label: str
    node: int
    kind: str
    is_generator: bool
    fusion: str
    # Indices of edges.
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Edge:
    # The name of the stream's sender.
    label: str
    # Indices of calls. The sender is None for an input of the graph, and the reader for an output.
    sender: int | None
    reader: int | None
    # Which of the reader's inputs, or of the graph's outputs.
    port: int | str


class Layout:
    """The edges are in the runtime's order: the inputs of each call, and then the outputs."""

    def __init__(self, plan: Plan) -> None:
        self.name = plan.name
        self.order = plan.order
        self.nodes = [
            node._replace(descriptor={}, library=None, python=None, models={}) for node in plan.nodes
        ]
        # By node, the indices of its calls.
        self.node_calls: list[list[int]] = [[] for _ in plan.nodes]
        self.calls: list[Call] = []
        self.edges: list[Edge] = []
        senders: list[int | None] = [None] * len(plan.inputs)

        def connect(stream: int, reader: int | None, port: int | str) -> None:
            if (sender := senders[stream]) is not None:
                self.calls[sender].outputs.append(len(self.edges))
            if reader is not None:
                self.calls[reader].inputs.append(len(self.edges))
            self.edges.append(Edge(plan.stream_labels[stream], sender, reader, port))

        for index, call in enumerate(plan.calls):
            node = self.nodes[call.node]
            self.node_calls[call.node].append(index)
            label = node.name if call.proc == "__call__" else f"{node.name}.{call.proc}"
            self.calls.append(Call(label, call.node, call.kind, call.is_generator, call.fusion))
            for port, stream in enumerate(each.stream for each in call.arguments if each.stream is not None):
                connect(stream, index, port)
            senders += [index] * call.output_count
        for index, stream in enumerate(plan.outputs):
            connect(stream, None, plan.output_keys[index] if plan.output_keys else index)

    def calls_of(self, node: int) -> list[Call]:
        return [self.calls[index] for index in self.node_calls[node]]

    def reader_of(self, edge: Edge) -> str:
        return f"output {edge.port!r}" if edge.reader is None else self.calls[edge.reader].label
