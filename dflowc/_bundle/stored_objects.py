"""The Python objects of a bundle: unpickled, and checked against what its JSON says of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from dflowc._base.signatures import signature_of
from dflowc._binding.low_level.wrappers import proc_marks
from dflowc._pickling import pickling
from dflowc._udf.arguments import match_parameters
from dflowc._udf.builtins import BuiltinCode
from dflowc._udf.code import Code, ModelCode, Stored
from dflowc._udf.configured import parts_of
from dflowc._udf.cpp import CppCode
from dflowc._udf.native import NativeCode
from dflowc._udf.python import PyflowCode, as_configured
from dflowc._udf.python_code import PythonCode
from dflowc.compiler import ir
from dflowc.compiler.bundle import codec, layout
from dflowc.compiler.bundle.read import Bundle
from dflowc.compiler.bundle.verify import require
from dflowc.compiler.errors import DflowError, summarize, user_traceback
from dflowc.compiler.wiring import Step, resolve


class GraphValues(msgspec.Struct):
    """What the IR of one graph leaves out."""

    # By node: the arguments and keywords.
    constructors: dict[str, tuple[tuple[Any, ...], dict[str, Any]]]
    # By call and argument. None stands where a stream goes.
    constants: list[tuple[Any, ...]]
    # By node: its `models=`.
    models: dict[str, dict[str, Any] | None] = msgspec.field(default_factory=dict)


class _Pickled(msgspec.Struct):
    udfs: dict[str, Any]
    graphs: dict[str, GraphValues]


@dataclass(frozen=True)
class StoredObjects:
    # By UDF id.
    codes: dict[str, Code]
    # By graph.
    values: dict[str, GraphValues]


def _blank_values(graph: ir.Graph) -> GraphValues:
    constructors: dict[str, Any] = {node.name: ((), {}) for node in graph.nodes}
    return GraphValues(constructors, [(None,) * len(call.arguments) for call in graph.calls])


def _unpickle(bundle: Bundle) -> _Pickled:
    if bundle.objects is None:
        return _Pickled({}, {graph.name: _blank_values(graph) for graph in bundle.module.graphs})
    classes = {udf.name for udf in bundle.module.udfs if isinstance(udf, ir.PythonUdf) and udf.is_class}
    try:
        objects = pickling.loads(bundle.objects, bundle.directory, classes)
    except DflowError:
        raise
    except Exception as error:
        hint = "install the packages that its UDFs import, in the versions that it was built with"
        message = f"the Python UDFs of {bundle.directory} cannot be loaded: {summarize(error)}"
        raise DflowError("build.load", message, detail=user_traceback(error), hint=hint) from error
    return msgspec.convert(objects, _Pickled)


def _code(bundle: Bundle, udf: ir.Udf, pickled: _Pickled) -> Code:
    if isinstance(udf, ir.BuiltinUdf):
        return BuiltinCode(udf.name)
    stored = Stored(udf, bundle.libraries[udf.id])
    if isinstance(udf, ir.CppUdf):
        return CppCode(stored.library, udf.name, (), stored)
    if isinstance(udf, ir.NativeUdf):
        return NativeCode(udf, stored)
    public = pickled.udfs[udf.id]
    configured = as_configured(public)
    loaded = parts_of(configured)[0] if configured else None
    code = (loaded if isinstance(loaded, PythonCode) else PyflowCode(public, {})).stored_as(stored)
    code.public = public
    require(code.is_class == udf.is_class, f"{udf.id} is a {'class' if code.is_class else 'function'}")
    for proc in () if isinstance(code, ModelCode) else udf.procs:
        try:
            marks = proc_marks(code.function(proc.name))
        except DflowError:
            raise ValueError(f"{udf.id} has no proc {proc.name}") from None
        found, wanted = marks and marks[1], proc.takes_queues if proc.is_low_level else None
        require(found == wanted, f"{udf.id}.{proc.name} is another kind of proc")
    return code


def _call_problems(step: Step, code: Code, constants: tuple[Any, ...]) -> Iterator[str]:
    arguments = step.call.arguments
    if len(constants) != len(arguments):
        yield f"has {len(constants)} argument(s)"
    if any(
        each.stream is not None and value is not None
        for each, value in zip(arguments, constants, strict=False)
    ):
        yield "has a constant where a stream is given"
    if not isinstance(code, PythonCode) or isinstance(code, ModelCode) or step.proc.is_low_level:
        return
    for each, value in zip(arguments, constants, strict=True):
        port = step.parameter(each)
        if each.stream is None and value is None and port.spec and not port.optional:
            yield f"has no constant for {port.name}"
    signature = signature_of(code.function(step.proc.name))
    # A function of an installed package may have gained parameters since the bundle was built.
    if list(signature.parameters) == [port.name for port in step.proc.parameters]:
        args = tuple(each for each in arguments if each.keyword is None)
        kwargs = {each.keyword: each for each in arguments if each.keyword is not None}
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            yield f"cannot be called so: {error}"
        if any(each.parameter != each.value.parameter for each in match_parameters(signature, args, kwargs)):
            yield "feeds other parameters"


def _check_graph(module: ir.Module, graph: ir.Graph, objects: StoredObjects) -> None:
    values = objects.values[graph.name]
    require(
        values.constructors.keys() == {node.name for node in graph.nodes}, f"{graph.name} has other nodes"
    )
    require(len(values.constants) == len(graph.calls), f"{graph.name} has {len(values.constants)} call(s)")
    for step, constants in zip(resolve(module, graph).steps, values.constants, strict=True):
        node, code = step.node, objects.codes[step.udf.id]
        require(
            sorted(values.models.get(node.name) or ()) == sorted(node.models), f"{node.name} has other models"
        )
        is_constructed = isinstance(code, PythonCode) and code.is_class
        require(is_constructed or not any(values.constructors[node.name]), f"{node.name} is a Python class")
        # Whether a model suits its options is no sign of damage, and is checked when the graph starts.
        option_problems = () if isinstance(code, ModelCode) else code.option_problems(node)
        for problem in (*option_problems, *_call_problems(step, code, constants)):
            raise ValueError(f"{step.label}: {problem}")


def load_objects(bundle: Bundle) -> StoredObjects:
    """Each call gives new objects, so that no two runs share their state."""
    module = bundle.module
    try:
        pickled = _unpickle(bundle)
        python = {udf.id for udf in module.udfs if isinstance(udf, ir.PythonUdf)}
        require(pickled.udfs.keys() == python, f"its Python UDFs are {', '.join(pickled.udfs)}")
        names = {graph.name for graph in module.graphs}
        require(pickled.graphs.keys() == names, f"its graphs are {', '.join(pickled.graphs)}")
        objects = StoredObjects({udf.id: _code(bundle, udf, pickled) for udf in module.udfs}, pickled.graphs)
        for graph in module.graphs:
            _check_graph(module, graph, objects)
    except ValueError as error:
        problem = f"it disagrees with {layout.OBJECTS}, where {error}"
        raise codec.damaged(bundle.directory / layout.GRAPH, problem) from None
    return objects
