"""The inputs, outputs and nodes of a run, as its callers name them."""

from collections.abc import Iterable

from dflowc._binding.plan import Plan
from dflowc.compiler.errors import DflowError


class Names:
    def __init__(self, plan: Plan) -> None:
        self.graph = plan.name
        self.inputs = plan.inputs
        self.outputs: tuple[int | str, ...] = plan.output_keys or tuple(range(len(plan.outputs)))
        self._nodes = tuple(node.name for node in plan.nodes)

    def input_index(self, name: str, value_count: int) -> int:
        """The index of the input that `push(input=name)` feeds. It must be given exactly one value."""
        if name not in self.inputs:
            raise self._unknown("input", name, self.inputs)
        if value_count != 1:
            raise DflowError(
                "misconfig.graph_shape", f"the input {name} takes one value, but was given {value_count}"
            )
        return self.inputs.index(name)

    def output_index(self, output: int | str) -> int:
        if output in self.outputs:
            return self.outputs.index(output)
        if isinstance(output, int) and 0 <= output < len(self.outputs):
            return output
        raise self._unknown("output", output, map(repr, self.outputs))

    def node_index(self, name: str) -> int:
        if name not in self._nodes:
            raise self._unknown("node", name, self._nodes)
        return self._nodes.index(name)

    def _unknown(self, kind: str, name: object, known: Iterable[str]) -> DflowError:
        hint = f"its {kind}s are {', '.join(known) or 'none'}"
        return DflowError("misconfig.option", f"{self.graph} has no {kind} {name!r}", hint=hint)
