"""Finds streams that a graph's function has put inside a constant, where no message would ever replace them."""

import gc
import logging
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dflowc._base.bytecode import names_of
from dflowc._base.introspection import walk
from dflowc._udf.recorder import Recorder, Stream, live_streams
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError

# These lead to most of the program, and to streams that were merely passed or logged there.
_OPAQUE = (types.ModuleType, types.FrameType, types.TracebackType, logging.Logger)


def _contents(value: Any) -> Iterable[Any]:
    # Not isinstance(), which would run a proxy's own `__class__`.
    kind = type(value)
    if kind is types.FunctionType:
        # Every UDF leads to dflowc's own functions, whose globals lead to its caches and to every open run.
        is_own = str(value.__globals__.get("__name__")).startswith("dflowc.")
        used = () if is_own else map(value.__globals__.get, names_of(value.__code__))
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *used
    # The garbage collector sees neither the elements of an array nor the str keys of a dict.
    if issubclass(kind, np.ndarray) and value.dtype.kind in "OU":
        return value.ravel().tolist()  # type: ignore[no-any-return]
    keys = dict.keys(value) if issubclass(kind, dict) else ()
    return () if issubclass(kind, _OPAQUE) else (*keys, *gc.get_referents(value))


class _Search:
    def __init__(self, texts: set[str]) -> None:
        # The repr() texts of streams, which must not end up in a constant. repr() cannot refuse, as debuggers need it.
        self._texts = texts
        # By id, what is known to hold no stream. Each is kept alive, so that its id is not used again.
        self._clean: dict[int, Any] = {}

    def _is_stream(self, value: Any) -> bool:
        if type(value) is bytes:
            return any(text.encode() in value for text in self._texts)
        if issubclass(type(value), str):
            return any(text in value for text in self._texts)
        return type(value) is Stream

    def finds_stream(self, root: Any) -> bool:
        seen = {}
        for value in walk([root], lambda each: () if id(each) in self._clean else _contents(each)):
            if id(value) not in self._clean and self._is_stream(value):
                return True
            seen[id(value)] = value
        self._clean |= seen
        return False


def _issue(node: str, problem: str, location: ir.Location | None, hint: str) -> DflowError:
    return DflowError("misconfig.graph_shape", f"{problem}, at {location}", node=node, hint=hint)


def find_stray_streams(recorder: Recorder) -> Iterator[DflowError]:
    """Call it once the graph's function has returned, and its result has been dropped.

    By then only a stream that was stored somewhere is still alive, so most graphs need no search of their constants.
    """
    if not live_streams and not recorder.stream_texts:
        return
    search = _Search(recorder.stream_texts)
    for node in recorder.nodes.values():
        if search.finds_stream(node.code.target):
            hint = "pass the stream as an argument: a function that closes over one gets no values from it"
            yield _issue(node.name, f"{node.name} holds a stream", node.location, hint)
        if search.finds_stream((node.args, node.kwargs, node.attributes, node.options)):
            hint = f"construct it with its settings, then call it with streams: {node.code.name}(...)(stream)"
            yield _issue(node.name, f"the constructor of {node.name} is given a stream", node.location, hint)
    for call in recorder.calls:
        for constant in filter(search.finds_stream, call.constants):
            problem = f"{call.node.name} is given streams inside a {type(constant).__name__}"
            hint = "pass each stream as an argument of its own, e.g. f(*streams)"
            yield _issue(call.node.name, problem, call.call.location, hint)
