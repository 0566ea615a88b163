"""Checks the values that a caller feeds against the annotations of the graph's inputs."""

from collections.abc import Callable
from typing import Any

from dflowc._binding.plan import Plan
from dflowc.compiler.errors import DflowError
from dflowc.compiler.specs import compare
from dflowc.compiler.values import SKIP


def input_checker(plan: Plan) -> Callable[[tuple[Any, ...], int | None], None] | None:
    """None if no input has a spec. The check takes the values, and the index of an input that is fed alone."""
    graph, inputs, place = plan.name, plan.inputs, plan.location and f", {plan.location}"
    checked = [(index, inputs[index], spec) for index, spec in enumerate(plan.input_specs) if spec]

    def check(values: tuple[Any, ...], alone: int | None) -> None:
        if len(values) != (len(inputs) if alone is None else 1):
            # The runtime refuses the wrong number of values.
            return
        named_sizes: dict[str, int] = {}
        for index, name, spec in checked:
            value = values[index] if alone is None else values[0] if index == alone else SKIP
            if value is not SKIP and (found := spec.find_mismatch(value, named_sizes)):
                expected, received = str(spec), found.received
                raise DflowError(
                    "misconfig.type",
                    f"{graph} cannot take this value for {name}",
                    detail=compare((expected, f"{graph}({name}){place}"), (received, "")),
                    facts={"expected": expected, "received": received},
                )

    return check if checked else None
