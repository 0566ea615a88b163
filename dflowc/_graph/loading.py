"""`df.load`. A bundle's graph becomes a function that makes the stored calls again, so it is a graph like any other."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflowc._errors import DflowError, summarize, user_traceback
from dflowc._graph import pickling
from dflowc._graph.arguments import input_names
from dflowc._graph.builtins import BuiltinCode
from dflowc._graph.code import Code, Stored
from dflowc._graph.configured import parts_of
from dflowc._graph.cpp import CppCode
from dflowc._graph.graphs import Definition, Graph
from dflowc._graph.native import NativeCode
from dflowc._graph.python import as_configured
from dflowc._graph.python_code import PythonCode
from dflowc._graph.recorder import LiveArgument, active, wiring_error
from dflowc._signatures import signature_of
from dflowc.compiler import ir
from dflowc.compiler.bundle import codec, layout
from dflowc.compiler.bundle.read import Bundle, read_bundle
from dflowc.compiler.options import from_fields

_Parameter = inspect.Parameter


def _unpickle(bundle: Bundle) -> dict[str, Any]:
    if bundle.objects is None:
        return {"udfs": {}, "graphs": {}}
    try:
        objects: dict[str, Any] = pickling.loads(bundle.objects, bundle.directory)
    except Exception as error:
        if isinstance(error, DflowError):
            raise
        hint = "install the packages that its UDFs import, in the versions that it was built with"
        message = f"the Python UDFs of {bundle.directory} cannot be loaded: {summarize(error)}"
        raise DflowError("build.load", message, detail=user_traceback(error), hint=hint) from error
    return objects


def _code(bundle: Bundle, udf: ir.Udf, objects: dict[str, Any]) -> Code:
    if isinstance(udf, ir.BuiltinUdf):
        return BuiltinCode(udf.name)
    stored = Stored(udf, bundle.libraries[udf.id])
    if isinstance(udf, ir.CppUdf):
        return CppCode(stored.library, udf.name, (), stored)
    if isinstance(udf, ir.NativeUdf):
        return NativeCode(udf, stored)
    public = objects["udfs"][udf.id]
    configured = as_configured(public)
    loaded = parts_of(configured)[0] if configured else None
    code = (loaded if isinstance(loaded, PythonCode) else PythonCode(public, {})).stored_as(stored)
    code.public = public
    return code


def positional_inputs(count: int) -> list[inspect.Parameter]:
    return [_Parameter(f"input_{index}", _Parameter.POSITIONAL_ONLY) for index in range(count)]


def _replay(graph: ir.Graph, codes: dict[str, Code], objects: dict[str, Any]) -> Callable[..., Any]:
    blank = {"constructors": {}, "constants": [(None,) * len(call.arguments) for call in graph.calls]}
    values: dict[str, Any] = objects["graphs"][graph.name] if objects["graphs"] else blank
    calls = [
        (call, list(zip(call.arguments, constants, strict=True)))
        for call, constants in zip(graph.calls, values["constants"], strict=True)
    ]

    def replay(*inputs: Any) -> Any:
        if len(inputs) != len(graph.inputs):
            raise wiring_error(f"{graph.name} takes {len(graph.inputs)} input(s), but is given {len(inputs)}")
        recorder = active.get()
        assert recorder is not None
        nodes = {}
        for node in graph.nodes:
            models = values.get("models", {}).get(node.name)
            options = {**from_fields(node), "name": node.name, "models": models}
            live = nodes[node.name] = recorder.add_node(codes[node.udf], options)
            live.attributes = node.attributes
            live.args, live.kwargs = values["constructors"].get(node.name, ((), {}))
        streams = list(inputs)
        for call, pairs in calls:
            live = nodes[call.node]
            procs = live.code.stored.udf.procs if live.code.stored else live.code.default_procs({})
            arguments = [
                LiveArgument(
                    constant if each.stream is None else streams[each.stream], each.parameter, each.keyword
                )
                for each, constant in pairs
            ]
            streams += recorder.add_call(
                live, next(proc for proc in procs if proc.name == call.proc), arguments
            )
        outputs = tuple(streams[index] for index in graph.outputs)
        if graph.returns == "dict":
            return dict(zip(graph.output_keys, outputs, strict=True))
        return outputs if graph.returns == "tuple" else next(iter(outputs), None)

    return replay


def one_node(code: Code, procs: list[ir.Proc], options: dict[str, Any], recipe: Any) -> Graph:
    """A graph of one call. What the UDF is constructed with, or its further parameters, are the graph's settings."""
    names = [proc.name for proc in procs]
    if ir.CALL not in names and len(names) != 1:
        message = f"{code.name} has the procs {', '.join(names)}, so it is no graph by itself"
        raise DflowError("misconfig.graph_shape", message, hint="write a @df.graph function that calls them")
    proc = ir.CALL if ir.CALL in names else names[0]
    is_function = isinstance(code, PythonCode) and not code.is_class
    inputs, others = ["input"], [_Parameter("attributes", _Parameter.VAR_KEYWORD)]
    if (fixed := code.fixed_inputs()) is not None:
        is_function, inputs, others = True, fixed, []
    elif isinstance(code, PythonCode) and not procs[names.index(proc)].is_low_level:
        parameters = list(signature_of(code.function(proc)).parameters.values())
        inputs = input_names(parameters)
        others = (
            parameters[len(inputs) :]
            if is_function
            else list(code.constructor_signature().parameters.values())
        )
    settings = [
        each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY)
        for each in others
        if each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
    ]

    def call(*streams: Any, **values: Any) -> Any:
        if is_function:
            return code.use(options, streams, values)
        return getattr(code.use(options, (), values), proc)(*streams)

    signature = inspect.Signature([*positional_inputs(len(inputs)), *settings])
    return Graph(Definition(call, code.name, signature, recipe, ports=tuple(map(ir.Port, inputs))), {})


def _needed_options(code: Code) -> dict[str, Any]:
    """Those that a UDF was declared with, and would not work without."""
    options = parts_of(configured)[1] if (configured := as_configured(code.public)) else {}
    return {name: options[name] for name in ("device", "models") if name in options}


def choose(name: str | None, main: str | None, graphs: list[str], udfs: list[str], where: object) -> str:
    """The graph or UDF that is meant."""
    if name is None and (main or (not graphs and len(udfs) == 1)):
        return main or udfs[0]
    if name is not None and name in graphs + udfs:
        return name
    problem = (
        f"has nothing called {name!r}" if name is not None else "has no single graph, so one must be named"
    )
    hint = f"graphs: {', '.join(graphs) or 'none'}; UDFs: {', '.join(udfs) or 'none'}"
    raise DflowError("misconfig.option", f"{where} {problem}", hint=hint)


def load(directory: str | os.PathLike[str], name: str | None = None) -> Graph:
    """A bundle's graph, or a one-node graph of the named or only UDF. A bundle is code: loading one runs it."""
    bundle = read_bundle(Path(directory))
    module = bundle.module
    graphs, udfs = {graph.name: graph for graph in module.graphs}, {udf.id: udf for udf in module.udfs}
    name = choose(name, module.main, list(graphs), list(udfs), directory)
    recipe = (load, (str(bundle.directory), name))
    objects = _unpickle(bundle)
    try:
        codes = {udf.id: _code(bundle, udf, objects) for udf in module.udfs}
        if name not in graphs:
            return one_node(codes[name], list(udfs[name].procs), _needed_options(codes[name]), recipe)
        function = _replay(graphs[name], codes, objects)
    except (LookupError, ValueError) as error:
        raise codec.damaged(bundle.directory / layout.GRAPH, f"it disagrees with {layout.OBJECTS}") from error
    inputs = graphs[name].inputs
    return Graph(
        Definition(function, name, inspect.Signature(positional_inputs(len(inputs))), recipe, ports=inputs),
        {},
    )


load.__module__ = "dflowc"
