"""What a served graph takes and gives."""

from typing import Any, NamedTuple

from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.passes.check_specs import known_specs, spec_of
from dflowc.compiler.passes.find_items import find_items
from dflowc.compiler.passes.find_loops import find_loops
from dflowc.compiler.port_spec import PortSpec
from dflowc.compiler.specs import Spec
from dflowc.compiler.wiring import Wiring, resolve
from dflowc.serving._refusals import mismatched

_WITHOUT_ANSWERS = {"source": "a source", "window": "a window", "queue": "a Queue function"}


class Input(NamedTuple):
    name: str
    # The graph's own spec for it, and those of the nodes that read it.
    specs: list[PortSpec]
    # Whether some node takes it as `list[...]`.
    is_list: bool

    @property
    def spec(self) -> PortSpec | None:
        """The one that a client's value is made to fit: the first that has a dtype."""
        return next((each for each in self.specs if each.parts[0]), next(iter(self.specs), None))


class Output(NamedTuple):
    name: str
    spec: Spec | None
    # Whether it is below a generator, so that its result is a list of messages.
    has_items: bool


def _input(wiring: Wiring, index: int, port: ir.Port) -> Input:
    specs, is_list = [spec_of(port)], port.is_list
    for step in wiring.steps:
        for parameter in (step.parameter(each) for each in step.call.arguments if each.stream == index):
            spec = spec_of(parameter)
            specs.append(spec.of_member() if spec and step.node.batch else spec)
            is_list |= parameter.is_list and not step.node.batch
    return Input(port.name, list(dict.fromkeys(filter(None, specs))), is_list)


class Signature:
    def __init__(self, name: str, module: ir.Module) -> None:
        """Refuses a graph in which a request has no one answer."""
        [graph] = module.graphs
        wiring = resolve(module, graph)
        if step := next((step for step in wiring.steps if step.kind in _WITHOUT_ANSWERS), None):
            raise DflowError(
                "misconfig.graph_shape",
                f"{name} cannot be served: {step.label} is {_WITHOUT_ANSWERS[step.kind]}, so a request has no one answer",
                node=step.node.name,
                hint='batch requests with df.Batch, and keep what a client has sent in a per="stream" class',
            )
        known, items = known_specs(wiring), find_items(wiring)
        self.returns = graph.returns
        # Whether it has a generator that no other call can pass on its replica.
        loops = find_loops(wiring)
        self.keeps_replicas = any(
            step.proc.is_generator and loops.get(step.node.name, 1) == 1 for step in wiring.steps
        )
        self.inputs = [_input(wiring, index, port) for index, port in enumerate(graph.inputs)]
        self.input_names = [each.name for each in self.inputs]
        self.inputs_by_name = dict(zip(self.input_names, self.inputs, strict=True))
        self.input_specs = [each.spec for each in self.inputs]
        self.output_names = names = [*graph.output_keys] or [
            f"output{at}" for at in range(len(graph.outputs))
        ]
        self.outputs = [
            Output(name, known[stream], stream in items)
            for name, stream in zip(names, graph.outputs, strict=True)
        ]
        # Each with whether it is the graph's own. A name is one size across those.
        self._checks = [
            (index, each.name, spec, spec == spec_of(graph.inputs[index]))
            for index, each in enumerate(self.inputs)
            for spec in each.specs
        ]

    def check(self, values: tuple[Any, ...]) -> None:
        """Refuses a bad value before it takes a place in the run."""
        sizes: dict[str, int] = {}
        for index, name, spec, is_own in self._checks:
            if found := spec.find_mismatch(values[index], sizes if is_own else {}):
                where = f" with {found.size_name} = {found.size}" if found.size_name else ""
                raise mismatched(f"{name} must be {spec}{where}, and is {found.received}")
