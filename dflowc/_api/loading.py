"""`df.load`. A bundle's graph becomes a function that makes the stored calls again, so it is a graph like any other."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflowc._api.graphs import Graph, definition_of
from dflowc._base.signatures import signature_of
from dflowc._bundle.stored_objects import StoredObjects, load_objects
from dflowc._graph.definition import Definition
from dflowc._udf.arguments import input_names
from dflowc._udf.code import Code
from dflowc._udf.configured import parts_of
from dflowc._udf.python import as_configured
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import active, live_arguments, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.bundle.read import read_bundle
from dflowc.compiler.errors import DflowError
from dflowc.compiler.options import from_fields

_Parameter = inspect.Parameter


def positional_inputs(count: int) -> list[inspect.Parameter]:
    return [_Parameter(f"input_{index}", _Parameter.POSITIONAL_ONLY) for index in range(count)]


def _replay(graph: ir.Graph, take_objects: Callable[[], StoredObjects]) -> Callable[..., Any]:
    def replay(*inputs: Any) -> Any:
        if len(inputs) != len(graph.inputs):
            raise wiring_error(f"{graph.name} takes {len(graph.inputs)} input(s), but is given {len(inputs)}")
        recorder = active.get()
        assert recorder is not None
        objects, nodes = take_objects(), {}
        values = objects.values[graph.name]
        for node in graph.nodes:
            stored = {"name": node.name, "placement": node.placement, "models": values.models.get(node.name)}
            options = from_fields(node) | stored
            live = nodes[node.name] = recorder.add_node(objects.codes[node.udf], options)
            live.attributes = node.attributes
            live.args, live.kwargs = values.constructors[node.name]
        streams = list(inputs)
        for call, constants in zip(graph.calls, values.constants, strict=True):
            live = nodes[call.node]
            procs = live.code.stored.udf.procs if live.code.stored else live.code.default_procs({})
            proc = next(proc for proc in procs if proc.name == call.proc)
            streams += recorder.add_call(live, proc, live_arguments(call, constants, streams))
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
    """The options that a UDF was declared with and cannot work without."""
    options = parts_of(configured)[1] if (configured := as_configured(code.public)) else {}
    return {name: options[name] for name in ("device", "models") if name in options}


def choose(name: str | None, main: str | None, graphs: list[str], udfs: list[str], where: object) -> str:
    """The name of the graph or UDF to use: `name` if given, or else the main graph or the only UDF."""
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
    """Opens a bundle as a graph. A bundle is code: loading one runs it.

    Args:
        directory: The bundle, from `Graph.save` or `dflowc build`.
        name: One of its graphs, or a UDF to make a one-node graph of. By default, its main graph or its only UDF.
    """
    bundle = read_bundle(Path(directory))
    module = bundle.module
    graphs, udfs = {graph.name: graph for graph in module.graphs}, {udf.id: udf for udf in module.udfs}
    name = choose(name, module.main, list(graphs), list(udfs), directory)
    recipe = (load, (str(bundle.directory), name))
    # Unpickled now, so that a bundle that cannot load fails here. The first recording then uses these.
    unused = [load_objects(bundle)]

    def take_objects() -> StoredObjects:
        bundle.require_unchanged()
        try:
            return unused.pop()
        except IndexError:
            return load_objects(bundle)

    if name in graphs:
        inputs = graphs[name].inputs
        signature = inspect.Signature(positional_inputs(len(inputs)))
        return Graph(
            Definition(
                _replay(graphs[name], take_objects),
                name,
                signature,
                recipe,
                ports=inputs,
                order=graphs[name].order,
            ),
            {},
        )

    def define(objects: StoredObjects) -> Definition:
        code = objects.codes[name]
        return definition_of(one_node(code, list(udfs[name].procs), _needed_options(code), recipe))

    def call(*streams: Any, **settings: Any) -> Any:
        return define(take_objects()).function(*streams, **settings)

    return Graph(dataclasses.replace(define(unused[0]), function=call), {})


load.__module__ = "dflowc"
