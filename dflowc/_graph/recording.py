"""Runs a graph's function, to see what it wires."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dflowc._base.stacks import last_user_line, with_user_line
from dflowc._graph.stray_streams import find_stray_streams
from dflowc._udf.recorder import Recorder, Stream, active, check_port_counts
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError, summarize, user_traceback
from dflowc.compiler.values import Order


@dataclass
class Recording:
    name: str
    location: ir.Location | None
    recorder: Recorder
    inputs: tuple[ir.Port, ...] = ()
    outputs: tuple[int, ...] = ()
    returns: Literal["nothing", "stream", "tuple", "dict"] = "nothing"
    output_keys: tuple[str, ...] = ()
    order: Order = "run"

    @property
    def issues(self) -> list[DflowError]:
        return self.recorder.issues

    def refuse(self, code: str, problem: str, hint: str) -> DflowError:
        place = f", at {self.location}" if self.location else ""
        return DflowError(code, f"{self.name} {problem}{place}", hint=hint)


def record(recording: Recording, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    """Fills in the recording. Whatever goes wrong becomes one of its issues."""
    recorder = recording.recorder
    token = active.set(recorder)
    try:
        inputs = (recorder.new_stream(port.name) for port in recording.inputs)
        # No variable here may keep a stream alive: see find_stray_streams.
        _take_outputs(recording, function(*inputs, **settings))
        check_port_counts(recording.name, len(recording.inputs), len(recording.outputs))
    except DflowError as error:
        recorder.issues.append(with_user_line(error))
    except Exception as error:
        recorder.issues.append(_from_exception(recording, error))
    else:
        recorder.issues += find_stray_streams(recorder)
        called = {call.node for call in recorder.calls}
        for node in recorder.nodes.values():
            if node not in called:
                message = f"{node.name} is constructed and never called, at {node.location}"
                hint = f"call it with streams: {node.code.name}(...)(stream)"
                recorder.issues.append(
                    DflowError("misconfig.graph_shape", message, node=node.name, hint=hint)
                )
    finally:
        active.reset(token)


def _from_exception(recording: Recording, error: Exception) -> DflowError:
    hint = None
    if isinstance(error, RecursionError):
        hint = "a graph has no cycles, and cannot contain itself"
    elif "Stream" in summarize(error):
        hint = "a stream has no value while the graph is wired: compute inside a @df.pyflow function"
    issue = DflowError(
        "misconfig.graph_shape",
        f"{recording.name} raised {summarize(error)}, at {last_user_line(error) or recording.location}",
        detail=user_traceback(error),
        hint=hint,
    )
    issue.__cause__ = error
    return issue


def _take_outputs(recording: Recording, result: Any) -> None:
    streams = [result]
    if result is None:
        streams = []
    elif isinstance(result, tuple | list):
        recording.returns, streams = "tuple", list(result)
    elif isinstance(result, dict) and all(isinstance(key, str) for key in result):
        recording.returns, recording.output_keys, streams = "dict", tuple(result), list(result.values())
    else:
        recording.returns = "stream"
    for stream in streams:
        if not isinstance(stream, Stream):
            hint = "return a stream, a tuple of streams, a dict of streams with str keys, or nothing"
            raise recording.refuse(
                "misconfig.graph_shape", f"returns {stream!r:.60}, which is no stream", hint
            )
    recording.outputs = tuple(map(recording.recorder.index_of, streams))
