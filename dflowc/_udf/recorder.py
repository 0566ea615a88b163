"""Records the nodes and calls that a graph's function makes."""

import contextvars
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from dflowc._binding.contexts import private_variable
from dflowc._udf.code import Code
from dflowc._udf.options import Options
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError, is_our_file
from dflowc.compiler.options import MAX_PORTS

MAX_CALLS = 10_000

# The recorder of the graph that is being recorded. UDFs see None, even in a run that a graph's function starts.
active: contextvars.ContextVar["Recorder | None"] = private_variable("dflowc.recorder")
# By id, every stream that still exists.
live_streams: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()


def user_frame() -> types.FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_our_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_location() -> ir.Location:
    frame = user_frame()
    return ir.Location(frame.f_code.co_filename, frame.f_lineno)


def find_file(path: Path) -> Path:
    """Looks for a relative path beside the user's calling file, and then in the working folder."""
    path = path.expanduser()
    beside = Path(user_location().file).parent / path
    return path if path.exists() and not beside.exists() else beside


def wiring_error(message: str, hint: str | None = None, node: str | None = None) -> DflowError:
    return DflowError("misconfig.graph_shape", f"{message}, at {user_location()}", node=node, hint=hint)


def check_port_counts(name: str, inputs: int, outputs: int, node: str | None = None) -> None:
    for count, kind in ((inputs, "inputs"), (outputs, "outputs")):
        if count > MAX_PORTS:
            message = f"{name} has {count:,} {kind}; the limit is {MAX_PORTS:,}"
            raise wiring_error(message, "send several values as one, such as a tuple", node)


class Stream:
    """The messages that will flow from one output. It exists only while a graph is recorded.

    It has no value, so it refuses each conversion that Python would otherwise answer with a meaningless constant.
    """

    __slots__ = ("__weakref__", "_index", "_label", "_recorder")

    def __init__(self, recorder: "Recorder", index: int, label: str) -> None:
        self._recorder = recorder
        self._index = index
        self._label = label
        live_streams[id(self)] = self

    def _refuse(self, use: str) -> NoReturn:
        hint = "a stream has no value while the graph is wired: do this in a @df.pyflow function; repr() shows a stream"
        raise wiring_error(f"the stream from {self._label} cannot be {use}", hint)

    def __repr__(self) -> str:
        text = f"<df.Stream from {self._label}>"
        self._recorder.stream_texts.add(text)
        return text

    def __str__(self) -> NoReturn:
        self._refuse("made text")

    def __format__(self, format_spec: str) -> NoReturn:
        self._refuse("made text")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._refuse("pickled")

    def __copy__(self) -> "Stream":
        return self

    def __deepcopy__(self, memo: object) -> "Stream":
        return self

    def __bool__(self) -> NoReturn:
        raise wiring_error(
            f"the stream from {self._label} is neither true nor false",
            "a graph is wired before any value flows: decide inside a UDF, and return df.SKIP to emit nothing",
        )

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self)

    def __hash__(self) -> NoReturn:
        self._refuse("a key of a dict or a member of a set")

    def __iter__(self) -> Iterator["Stream"]:
        raise wiring_error(
            f"{self._label} gives one stream, which cannot be unpacked",
            "for several outputs, annotate the UDF with `-> tuple[A, B]` or give it outputs=2",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise wiring_error(
            f"the stream from {self._label} is not an array", "compute inside a @df.pyflow function"
        )


Stream.__module__ = "dflowc"


@dataclass(eq=False)
class LiveNode:
    name: str
    code: Code
    options: Options
    location: ir.Location
    # The arguments of a Python class's constructor.
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    attributes: tuple[tuple[str, ir.AttributeValue], ...] = ()
    # More attributes, which go only to the running node: they are in no IR, and so in no file.
    secrets: Mapping[str, ir.AttributeValue] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class LiveArgument:
    # A Stream, or a constant.
    value: Any
    parameter: int = 0
    keyword: str | None = None


def live_arguments(call: ir.Call, constants: Sequence[Any], streams: Sequence[Stream]) -> list[LiveArgument]:
    """The arguments with which to record an earlier call again."""
    return [
        LiveArgument(constant if each.stream is None else streams[each.stream], each.parameter, each.keyword)
        for each, constant in zip(call.arguments, constants, strict=True)
    ]


@dataclass(frozen=True)
class LiveCall:
    node: LiveNode
    proc: ir.Proc
    call: ir.Call
    # One for each argument; None where that is a stream.
    constants: tuple[Any, ...]


class Recorder:
    """Collects one graph's nodes and calls. A mistake that lets recording go on joins `issues`, so all are reported."""

    def __init__(self) -> None:
        self.nodes: dict[str, LiveNode] = {}
        self.calls: list[LiveCall] = []
        self.issues: list[DflowError] = []
        # The functions of the graphs that were inlined.
        self.inlined: set[Callable[..., Any]] = set()
        # What repr() has given for its streams.
        self.stream_texts: set[str] = set()
        self._stream_numbers = itertools.count()
        self._repeats: dict[str, int] = {}

    def new_stream(self, label: str) -> Stream:
        return Stream(self, next(self._stream_numbers), label)

    def index_of(self, stream: Stream) -> int:
        if stream._recorder is not self:
            raise wiring_error(
                f"the stream from {stream._label} belongs to another graph", "pass it in as a parameter"
            )
        return stream._index

    def add_node(self, code: Code, options: Options) -> LiveNode:
        name = stem = options.get("name") or code.name
        while name in self.nodes:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self._check_size(len(self.nodes))
        node = self.nodes[name] = LiveNode(name, code, options, user_location())
        return node

    def add_call(self, node: LiveNode, proc: ir.Proc, arguments: Sequence[LiveArgument]) -> list[Stream]:
        if self.nodes.get(node.name) is not node:
            raise wiring_error(f"{node.name} was constructed in another graph", node=node.name)
        self._check_size(len(self.calls))
        streams = sum(isinstance(each.value, Stream) for each in arguments)
        check_port_counts(node.name, streams, len(proc.outputs), node.name)
        wired, constants = [], []
        for each in arguments:
            is_stream = isinstance(each.value, Stream)
            wired.append(
                ir.Argument(self.index_of(each.value) if is_stream else None, each.parameter, each.keyword)
            )
            constants.append(None if is_stream else each.value)
        call = ir.Call(node.name, proc.name, tuple(wired), user_location())
        self.calls.append(LiveCall(node, proc, call, tuple(constants)))
        return [self.new_stream(node.name) for _ in proc.outputs]

    @staticmethod
    def _check_size(count: int) -> None:
        if count >= MAX_CALLS:
            raise wiring_error(f"a graph may have {MAX_CALLS:,} nodes and calls", "do more in each UDF")


def as_result(streams: list[Stream]) -> Stream | tuple[Stream, ...] | None:
    return tuple(streams) if len(streams) > 1 else next(iter(streams), None)


def call_with_streams(
    recorder: Recorder, node: LiveNode, proc: ir.Proc, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Records a call of a C++ or low-level proc, which has no parameters of its own."""
    if kwargs or not all(isinstance(value, Stream) for value in args):
        hint = f"pass streams by position, and constants as attributes: {node.code.name}(factor=2.0)(stream)"
        recorder.issues.append(wiring_error(f"{node.name} takes only streams", hint, node.name))
    return as_result(recorder.add_call(node, proc, [LiveArgument(value) for value in args]))


class Instance:
    """What constructing a class gives inside a graph. Calling it, or a method of it, records a call."""

    def __init__(self, node: LiveNode, call: Callable[[Recorder, LiveNode, str, Any, Any], Any]) -> None:
        self.__node = node
        self.__call = call

    def __repr__(self) -> str:
        return f"<the node {self.__node.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__record(ir.CALL, args, kwargs)

    def __getattr__(self, proc: str) -> Callable[..., Any]:
        if proc.startswith(("__", "_Instance")):
            raise AttributeError(proc)
        return lambda *args, **kwargs: self.__record(proc, args, kwargs)

    def __record(self, proc: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (recorder := active.get()) is None:
            raise wiring_error(f"{self.__node.name} was constructed in a graph, and is used outside it")
        return self.__call(recorder, self.__node, proc, args, kwargs)
