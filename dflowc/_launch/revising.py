"""Records and plans a graph again with other code for one node, for `run.replace`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from dflowc._graph.definition import Subgraph
from dflowc._graph.recording import Recording
from dflowc._launch.preparing import Prepared, plan_for
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import parts_of
from dflowc._udf.python import as_configured, pyflow
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import (
    LiveArgument,
    LiveCall,
    LiveNode,
    Recorder,
    Stream,
    active,
    live_arguments,
)
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError


def _refuse(node: str, problem: str) -> DflowError:
    hint = "new code takes the same streams and gives the same outputs; for other wiring, start another graph"
    return DflowError("misconfig.graph_shape", f"{node} cannot be replaced: {problem}", node=node, hint=hint)


class _Substitute:
    """Makes the calls of one node with other code."""

    def __init__(self, node: LiveNode, udf: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(udf, Subgraph):
            raise _refuse(node.name, f"{udf.name} is a graph, and not a UDF")
        configured = as_configured(udf) or as_configured(pyflow(udf))
        assert configured is not None
        self._code, own_options = parts_of(configured)
        for old, new in zip(node.code.port_names(), self._code.port_names(), strict=True):
            if moved := [name for at, name in enumerate(old) if name in new and new.index(name) != at]:
                raise _refuse(node.name, f"{self._code.name} has its port {moved[0]} in another place")
        if own_options.get("per") and not node.options.get("per"):
            raise _refuse(node.name, f'{self._code.name} has per="stream", and all streams share this node')
        self._name = node.name
        self._options = {**node.options, "name": node.name, "native": own_options.get("native")}
        device = own_options.get("device")
        self._options["device"] = (node.options.get("device") or device) if device == "auto" else device
        if isinstance(outputs := node.options.get("outputs"), Mapping) and self._code.target:
            # The new code need not have the procs that the graph does not call.
            kept = filter(functools.partial(hasattr, self._code.target), outputs)
            self._options["outputs"] = {proc: outputs[proc] for proc in kept}
        self._options |= {
            name: own_options[name] for name in ("outputs", "models") if own_options.get(name) is not None
        }
        self._args, self._kwargs = args, kwargs
        self._instance: Any = None

    def call(self, recorder: Recorder, old: LiveCall, arguments: list[LiveArgument]) -> list[Stream]:
        is_function = isinstance(self._code, ModelCode) or (
            isinstance(self._code, PythonCode) and not self._code.is_class
        )
        args, kwargs = (self._args, self._kwargs) if is_function else ((), {})
        kept = [each for each in arguments if isinstance(each.value, Stream) or not (args or kwargs)]
        args = (*(each.value for each in kept if each.keyword is None), *args)
        kwargs = {**{each.keyword: each.value for each in kept if each.keyword}, **kwargs}
        if is_function and (old.proc.name != ir.CALL or self._name in recorder.nodes):
            raise _refuse(self._name, f"the graph calls methods of it, and {self._code.name} is a function")
        if is_function:
            result = self._code.use(self._options, args, kwargs)
        else:
            self._instance = self._instance or self._code.use(self._options, self._args, self._kwargs)
            method = self._instance if old.proc.name == ir.CALL else getattr(self._instance, old.proc.name)
            result = method(*args, **kwargs)
        if recorder.issues:
            raise recorder.issues[0]
        self._check(old.proc, recorder.calls[-1].proc)
        return list(result) if isinstance(result, tuple) else [] if result is None else [result]

    def _check(self, old: ir.Proc, new: ir.Proc) -> None:
        name = self._code.name
        if len(new.outputs) != len(old.outputs):
            raise _refuse(
                self._name, f"it has {len(old.outputs)} output(s), and {name} has {len(new.outputs)}"
            )
        if new.takes_queues:
            raise _refuse(self._name, f"{name} is a Queue function")
        if new.is_generator != old.is_generator:
            raise _refuse(self._name, f"only one of it and {name} is a generator")
        if new.is_async != old.is_async:
            raise _refuse(self._name, f"only one of it and {name} is async")


def _record_again(old: Recording, name: str, substitute: _Substitute) -> Recording:
    recorder = Recorder()
    streams = [recorder.new_stream(port.name) for port in old.inputs]
    token = active.set(recorder)
    try:
        for call in old.recorder.calls:
            arguments = live_arguments(call.call, call.constants, streams)
            if call.node.name == name:
                streams += substitute.call(recorder, call, arguments)
            else:
                streams += recorder.add_call(
                    recorder.nodes.setdefault(call.node.name, call.node), call.proc, arguments
                )
    finally:
        active.reset(token)
    return dataclasses.replace(old, recorder=recorder)


def revise(old: Prepared, name: str, udf: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prepared:
    """The same graph, with `udf` as the code of the node `name`."""
    [recording] = old.program.recordings
    substitute = _Substitute(recording.recorder.nodes[name], udf, args, kwargs)
    return plan_for(_record_again(recording, name, substitute), old.overrides, only=name)
