"""The environment that an executor starts in."""

import itertools
import os
from collections.abc import Sequence

from dflowc._binding.plan import NodePlan
from dflowc._binding.resources import cpu_count
from dflowc.compiler.errors import DflowError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


def cpus_of(nodes: Sequence[NodePlan]) -> tuple[int, ...]:
    """The cores that the nodes' executor is pinned to; empty if it may use all of the driver's."""
    return next((node.placement.cpus for node in nodes if node.placement.cpus), ())


def _device(node: str, number: int, variable: str) -> str:
    """The name of device `number`, counted among those that `variable` lets this process use."""
    if (visible := os.environ.get(variable)) is None:
        return str(number)
    # A negative number hides the devices from there on, as an empty value hides them all.
    listed = (name.strip() for name in visible.split(","))
    names = list(itertools.takewhile(lambda name: name and name[0] != "-" and name != "NoDevFiles", listed))
    if number >= len(names):
        message = f"{node} is given device {number}, but {variable} is {visible!r}"
        hint = "count those devices from 0" if names else f"that hides every device; unset {variable}"
        raise DflowError("misconfig.option", message, node=node, hint=hint)
    return names[number]


def device_variables(node: str, number: int) -> dict[str, str]:
    return {variable: _device(node, number, variable) for variable in _DEVICE_VARIABLES}


def device_of(nodes: Sequence[NodePlan], replica: int) -> tuple[str, int] | None:
    """The first node that assigns this replica a device, and that device's number."""
    return next(
        (
            (node.name, node.placement.devices[replica])
            for node in nodes
            if replica < len(node.placement.devices)
        ),
        None,
    )


def own_variables(nodes: Sequence[NodePlan]) -> dict[str, str]:
    return {name: value for node in nodes for name, value in node.placement.env}


def environment(nodes: Sequence[NodePlan], replica: int) -> dict[str, str]:
    """The variables of the local executor that runs this replica of the nodes."""
    device = device_of(nodes, replica)
    own = own_variables(nodes) | (device_variables(*device) if device else {})
    variables = {**os.environ, **own}
    if any(name in variables for name in _THREAD_VARIABLES):
        return variables
    # Each library would otherwise start a thread for every core in every replica.
    share = cpu_count(cpus_of(nodes)) // max(node.replicas for node in nodes)
    return variables | dict.fromkeys(_THREAD_VARIABLES, str(max(share, 1)))
