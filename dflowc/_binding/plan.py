"""What the runtime needs to start a graph: built libraries, live Python objects and the wiring.

Streams are numbered: the graph's inputs first, then the outputs of each call in order.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from dflowc.compiler.c_data import Struct
from dflowc.compiler.port_spec import PortSpec
from dflowc.compiler.values import Batch


class Driver(Protocol):
    """Calls the methods of a low-level class."""

    def init(self, method: Callable[..., Any]) -> int: ...
    def adapt(self, method: Callable[..., Any]) -> Callable[[], Any]: ...


class PythonTarget(NamedTuple):
    """A function, or a class with the arguments of its constructor."""

    target: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    # These two are for a flow_func class. Its driver is made on the node's thread.
    init_method: str | None = None
    make_driver: Callable[[], Driver] | None = None
    # Whether it takes arrays as torch tensors.
    wants_tensors: bool = False


class Placement(NamedTuple):
    """Where a node runs. A field that has the name of a node option is given that option's value."""

    kind: str = "thread"
    group: str | None = None
    restarts: int = 0
    env: tuple[tuple[str, str], ...] = ()
    # The number of each replica's device.
    devices: tuple[int, ...] = ()
    cpus: tuple[int, ...] = ()
    device_kind: str = "cpu"
    resources: tuple[tuple[str, float], ...] = ()

    @property
    def device_text(self) -> str:
        return ",".join(self.device_names(1))

    def device_names(self, replicas: int) -> list[str]:
        """The device of each replica, such as "cuda:1"."""
        prefix = "" if self.device_kind == "cpu" else f"{self.device_kind}:"
        return [f"{prefix}{number}" for number in self.devices] or [self.device_kind] * replicas


class NodePlan(NamedTuple):
    name: str
    # The fields of its dfrt_node_desc that the compiler knows.
    descriptor: Struct
    # None for a gather or a merge. On its way to another host it is an attachment, which arrives as a str.
    library: str | os.PathLike[str] | None
    python: PythonTarget | None = None
    replicas: int = 1
    batch: Batch | None = None
    balance: str | None = None
    placement: Placement = Placement()
    # By name, a function that loads each model that the node may run.
    models: Mapping[str, Callable[[], Any]] = {}
    # "function" or "class" for Python; otherwise "model", "video" or "compiled".
    language: str = "compiled"
    # How many transactions may be inside it, if its procs feed each other.
    concurrency: int | None = None
    # How many calls a replica has in flight, if it has an event loop.
    calls_on_loop: int | None = None

    @property
    def most_calls(self) -> int:
        """How many calls of one proc its replicas make at once."""
        return self.replicas * (self.calls_on_loop or 1)

    @property
    def is_per_stream(self) -> bool:
        return bool(self.descriptor.get("is_per_stream"))

    @property
    def is_remote(self) -> bool:
        return self.placement.kind != "thread"

    @property
    def is_cross_host(self) -> bool:
        return self.placement.kind == "ray"


class ArgumentPlan(NamedTuple):
    """A stream or a constant. Positional arguments come first. Those of C++ nodes are all streams."""

    stream: int | None
    constant: Any = None
    keyword: str | None = None
    # The index of the parameter that it feeds, in the signature that the wrapper was generated from.
    parameter: int = 0
    # What sends the stream, for messages.
    sender: str = ""
    # The parameter takes a batch as a list, and not as one stacked array.
    is_list: bool = False
    # The name and the spec of its parameter.
    port: str = ""
    spec: PortSpec | None = None


class CallPlan(NamedTuple):
    node: int
    # The fields of its dfrt_call_desc that the compiler knows.
    descriptor: Struct
    # A method or registered proc; "__call__" for a function or a single func.
    proc: str
    arguments: tuple[ArgumentPlan, ...]
    output_count: int
    # Where the proc is defined, such as "pipeline.py:31", for messages.
    location: str = ""
    # plain, source, queue, window, gather, merge or select.
    kind: str = "plain"
    is_generator: bool = False
    is_low_level: bool = False
    output_specs: tuple[PortSpec | None, ...] = ()
    is_async: bool = False

    @property
    def fusion(self) -> str:
        """Its place in a chain of fused kernels: none, first, middle or last."""
        return str(role.word) if (role := self.descriptor["fusion"]) else "none"


class Plan(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    nodes: tuple[NodePlan, ...]
    # Each reads only streams that come before it.
    calls: tuple[CallPlan, ...]
    outputs: tuple[int, ...]
    returns: Literal["nothing", "stream", "tuple", "dict"]
    output_keys: tuple[str, ...] = ()
    # By input: what the graph's own annotations accept. `location` is that of its function, for messages.
    input_specs: tuple[PortSpec | None, ...] = ()
    location: str = ""
    # For each output, whether its result is a list.
    list_outputs: tuple[bool, ...] = ()
    # What sends each stream, for messages.
    stream_labels: tuple[str, ...] = ()
    order: str = "run"


def plan_of_one_node(plan: Plan, index: int, is_tapped: bool) -> Plan:
    """What an executor runs: one node, with every input wired to stream 0, since the driver sends it whole calls."""
    calls = []
    for call in (each for each in plan.calls if each.node == index):
        old = call.descriptor["inputs"]
        inputs = old and old._replace(items=[{**each, "stream": 0} for each in old.items])
        descriptor = {**call.descriptor, "node": 0, "inputs": inputs}
        if is_tapped:
            # The driver records every payload.
            descriptor["bypasses_driver"] = None
        calls.append(call._replace(node=0, descriptor=descriptor))
    return Plan(plan.name, ("",), (plan.nodes[index],), tuple(calls), (), "nothing")


class Post(NamedTuple):
    """Tells an executor where in shared memory its one node's calls arrive, and which replica it is."""

    offset: int
    channel: int
    replica: int


class Settings(NamedTuple):
    queue_depth: int
    overflow: str
    memory_limit: int
    trace: Path | None = None
    # Whether every message is recorded, for a dump or a test. Kernels are then not fused.
    is_tapped: bool = False
    # The seconds after which a wait is reported as a stall; 0 for never.
    stall_time: float = 0.0
    # What becomes of a transaction's failure that no caller receives: "raise" at the run's end, or only "log".
    errors: str = "raise"
    # The most transactions that are admitted at once, or None for the runtime's default.
    max_in_flight: int | None = None
    # The most calls that wait for admission, or None for no limit.
    max_waiting: int | None = None
