"""What the runtime needs to start a graph: built libraries, live Python objects and the wiring.

Streams are numbered: the graph's inputs first, then the outputs of each call in order.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from dflowc._values import Align, Batch


class Driver(Protocol):
    """Calls the methods of a low-level class."""

    def init(self, method: Callable[..., Any]) -> int: ...
    def adapt(self, method: Callable[..., Any]) -> Callable[[], None]: ...


@dataclass(frozen=True)
class PythonTarget:
    """A function, or a class with the arguments of its constructor."""

    target: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Of a low-level class. The driver is made on the node's thread.
    init_method: str | None = None
    make_driver: Callable[[], Driver] | None = None


@dataclass(frozen=True)
class NodePlan:
    name: str
    # None for a gather or a merge.
    library: Path | None
    factory: str
    python: PythonTarget | None = None
    # bool, int, float, str, np.dtype, or lists and tuples of them.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    catch_exceptions: bool = False
    replicas: int = 1
    batch: Batch | None = None
    align: Align | None = None
    balance: str | None = None


@dataclass(frozen=True)
class ArgumentPlan:
    """A stream or a constant. Positional arguments come first. Those of C++ nodes are all streams."""

    stream: int | None
    constant: Any = None
    keyword: str | None = None
    # The index of the parameter that it feeds, in the signature that the wrapper was generated from.
    parameter: int = 0
    # Gets None when the stream has no message, instead of the call being skipped.
    optional: bool = False
    # What sends the stream, for messages.
    sender: str = ""
    # A batch is a list, and not stacked.
    is_list: bool = False


@dataclass(frozen=True)
class CallPlan:
    node: int
    # A method or registered proc; "__call__" for a function or a single func.
    proc: str
    arguments: tuple[ArgumentPlan, ...]
    output_count: int
    # None leaves it to the run.
    queue_depth: int | None = None
    # Where the proc is defined, such as "pipeline.py:31", for messages.
    location: str = ""
    # plain, source, queue, window, gather or merge.
    kind: str = "plain"
    is_generator: bool = False
    is_low_level: bool = False


@dataclass(frozen=True)
class Plan:
    name: str
    inputs: tuple[str, ...]
    nodes: tuple[NodePlan, ...]
    # Each reads only streams that come before it.
    calls: tuple[CallPlan, ...]
    outputs: tuple[int, ...]
    returns: Literal["nothing", "stream", "tuple", "dict"]
    output_keys: tuple[str, ...] = ()
    # Raises DflowError for values that the graph's own annotations refuse. The int is an input that is fed alone.
    check_inputs: Callable[[tuple[Any, ...], int | None], None] | None = None
    # For each output, whether its result is a list.
    list_outputs: tuple[bool, ...] = ()
    # What sends each stream, for messages.
    stream_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    queue_depth: int
    overflow: str
    memory_limit: int
