"""The intermediate representation: plain data that says what UDFs look like and how a graph wires them.

It holds no live Python object. Functions, classes and constants stay with the front end, keyed by the UDF
ids and node names used here.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeGuard

from dflowc.compiler.options import NodeOptions
from dflowc.compiler.specs import Spec
from dflowc.compiler.values import Order

if TYPE_CHECKING:
    from dflowc.compiler.native.tensors import Kernel

# The one proc of a function or of a C++ single func.
CALL = "__call__"

# The names under which the built-in windows register.
WINDOWS = {"count_batch": "_BuiltIn_CountBatch", "time_batch": "_BuiltIn_TimeBatch"}
# The prefix of the names under which the video nodes register.
VIDEO_PREFIX = "_BuiltIn_Video"


@dataclass(frozen=True)
class Location:
    """A line of the user's code, for messages. Never stored, so that moving code changes no generated file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Port:
    """A parameter (without `self`) or an output of a proc. Outputs have no name."""

    name: str = ""
    spec: Spec | None = None
    # Annotated `X | None`.
    optional: bool = False
    # Annotated `list[...]`.
    is_list: bool = False
    # The X of `list[X]`, if it has a spec to check.
    item: "Port | None" = None


@dataclass(frozen=True)
class Proc:
    name: str
    # Empty for C++, whose procs take any number of streams.
    parameters: tuple[Port, ...]
    outputs: tuple[Port, ...]
    location: Location | None = field(default=None, compare=False)
    # These four describe Python procs. Only its library knows whether a C++ proc takes queues.
    is_generator: bool = False
    takes_queues: bool = False
    is_low_level: bool = False
    is_async: bool = False


@dataclass(frozen=True)
class PythonUdf:
    # Unique in its module. Any text: the back end derives folder names from it.
    id: str
    # The function's or class's name, under which its wrapper registers.
    name: str
    is_class: bool
    procs: tuple[Proc, ...]
    # The name of the file that defines it, without a folder.
    source_name: str
    location: Location | None = field(default=None, compare=False)

    @property
    def has_own_thread(self) -> bool:
        return self.is_class or any(
            proc.is_generator or proc.takes_queues or proc.is_async for proc in self.procs
        )


@dataclass(frozen=True)
class CppUdf:
    id: str
    # The name that the library registers.
    name: str
    procs: tuple[Proc, ...]
    # Absolute: a source file, a CMake project's folder or a built library.
    source: Path
    pkg_config: tuple[str, ...] = ()
    location: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Link:
    """A native UDF that follows in a fused chain."""

    digest: str
    # For each of its inputs, which output of the one before it takes.
    feeds: tuple[int, ...]


@dataclass(frozen=True)
class NativeUdf:
    id: str
    name: str
    procs: tuple[Proc, ...]
    source_name: str
    # The digest of its own kernel.
    digest: str
    # The UDFs that are fused into its second kernel, after its own work.
    fused: tuple[Link, ...] = ()
    # Its own kernel, and the fused one if there is one. A bundle keeps neither, only the library.
    kernels: tuple["Kernel", ...] = field(default=(), compare=False)
    location: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BuiltinUdf:
    """A gather or a merge, which the runtime does itself; or, until a pass has replaced it, a window."""

    id: str
    name: str
    procs: tuple[Proc, ...]
    location: None = None


Udf = PythonUdf | CppUdf | NativeUdf | BuiltinUdf


@dataclass(frozen=True)
class Dtype:
    """A dtype as an attribute, by NumPy's name."""

    name: str


AttributeValue = bool | int | float | str | Dtype | tuple["AttributeValue", ...]


@dataclass(frozen=True)
class Node(NodeOptions):
    name: str
    udf: str
    # The attributes of a C++ node, sorted by name.
    attributes: tuple[tuple[str, AttributeValue], ...] = ()
    # The names of the models that it may run.
    models: tuple[str, ...] = ()
    # Only a deploy file gives these two.
    devices: tuple[int, ...] = ()
    cpus: tuple[int, ...] = ()
    location: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Argument:
    # None for a constant.
    stream: int | None
    # An index into the proc's parameters; 0 for C++.
    parameter: int = 0
    keyword: str | None = None


@dataclass(frozen=True)
class Call:
    """One use of a node's proc. It has as many output streams as the proc has outputs."""

    node: str
    proc: str
    # Positional ones first.
    arguments: tuple[Argument, ...]
    location: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Graph:
    """Streams are numbered: the inputs first, then the outputs of each call in order."""

    name: str
    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    # Each reads only streams that come before it.
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]
    returns: Literal["nothing", "stream", "tuple", "dict"]
    output_keys: tuple[str, ...] = ()
    location: Location | None = field(default=None, compare=False)
    order: Order = "run"


@dataclass(frozen=True)
class Module:
    """What is built together: a graph with its UDFs, or all the graphs and UDFs of a file."""

    name: str
    udfs: tuple[Udf, ...]
    graphs: tuple[Graph, ...]
    # The graph that is meant when none is named, if one stands out.
    main: str | None = None
    # The graphs that others among them call.
    called: tuple[str, ...] = ()


def needs_python(module: Module) -> bool:
    has_models = any(node.models for graph in module.graphs for node in graph.nodes)
    return has_models or any(isinstance(udf, PythonUdf) for udf in module.udfs)


def is_users_cpp(udf: Udf) -> TypeGuard[CppUdf]:
    """Whether the user wrote it. The built-in windows and the video nodes are C++ UDFs too."""
    return isinstance(udf, CppUdf) and udf.name not in WINDOWS.values() and not is_video(udf)


def is_video(udf: Udf) -> bool:
    return isinstance(udf, CppUdf) and udf.name.startswith(VIDEO_PREFIX)


def is_video_sink(udf: Udf) -> bool:
    return is_video(udf) and udf.name.endswith("Sink")


def video_library(udf: Udf) -> str:
    """The library that a video node is built on."""
    return "FFmpeg" if isinstance(udf, CppUdf) and "libavformat" in udf.pkg_config else "GStreamer"


def find_proc(udf: Udf, name: str) -> Proc:
    return {proc.name: proc for proc in udf.procs}[name]
