"""Checks that the parts of a decoded bundle agree with each other, as the front end would have made them.

The runtime trusts the indices and counts that it is given, so each is checked here. Every function raises ValueError.
"""

import collections
import re
from collections.abc import Hashable, Iterable

from dflowc.compiler import ir, options, specs
from dflowc.compiler.emit.wrapper import wrapper_source
from dflowc.compiler.passes.check_options import check_options
from dflowc.compiler.passes.check_specs import check_specs
from dflowc.compiler.wiring import Step, resolve

_WINDOW_KINDS = {registered: kind for kind, registered in ir.WINDOWS.items()}
_BUILTIN_PROC = ir.Proc(ir.CALL, (), (ir.Port(),))

# The lines of a generated wrapper that declare its procs: signatures, ports that take None, and the tables.
_WRAPPER_DECLARATION = re.compile(
    r'^(?:// (?!Generated)|    /\*allows_none|    \{"|constexpr dflow_factory).*', re.M
)
# The signature above each kernel of a generated source: its name, inputs and outputs.
_KERNEL_SIGNATURE = re.compile(r"^// (.*?)\((.*)\) -> \((.*)\)\nnamespace (?:own|fused) ", re.M)
_DTYPE = re.compile(rf"\b({'|'.join(specs.DTYPES)})\[")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def require_unique(names: Iterable[Hashable], noun: str) -> None:
    for name, count in collections.Counter(names).items():
        require(count == 1, f"the {noun} {name!r} is there {count} times")


def _is_builtin(udf: ir.Udf) -> bool:
    return isinstance(udf, ir.BuiltinUdf) or (isinstance(udf, ir.CppUdf) and udf.name in _WINDOW_KINDS)


def _has_one_call(udf: ir.Udf) -> bool:
    """Only an instance of a class has several procs, or can be called twice."""
    return not (udf.is_class if isinstance(udf, ir.PythonUdf) else ir.is_users_cpp(udf))


def verify_udf(udf: ir.Udf) -> None:
    names = [proc.name for proc in udf.procs]
    require_unique(names, "proc")
    require(not _has_one_call(udf) or names == [ir.CALL], f"its one proc must be {ir.CALL}")
    require(not _is_builtin(udf) or udf.procs == (_BUILTIN_PROC,), "a built-in node has one plain output")
    for proc in udf.procs:
        is_marked = (
            (proc.is_generator and not ir.is_video(udf))
            or proc.takes_queues
            or proc.is_low_level
            or proc.is_async
        )
        require(isinstance(udf, ir.PythonUdf) or not is_marked, f"{proc.name} has a flag of Python procs")
        require(not (proc.is_low_level and proc.is_generator), f"{proc.name} is low-level and a generator")
        if proc.is_low_level or ir.is_users_cpp(udf):
            require(not proc.parameters, f"{proc.name} takes only streams, so it can have no parameters")
    if isinstance(udf, ir.NativeUdf):
        [proc] = udf.procs
        require(proc.outputs and all(port.spec for port in proc.outputs), "an output has no spec")
        require(not any(port.optional for port in proc.parameters), "a kernel cannot take None")
        for link in udf.fused[:1]:
            require(set(link.feeds) == set(range(len(proc.outputs))), "fused does not take its outputs")


def verify_source(udf: ir.PythonUdf | ir.NativeUdf, source: str) -> None:
    """Compares a UDF with the generated C++ that its library was compiled from."""
    if isinstance(udf, ir.PythonUdf):
        expected = _WRAPPER_DECLARATION.findall(wrapper_source(udf).decode())
        require(_WRAPPER_DECLARATION.findall(source) == expected, "its procs are not those of its wrapper")
        return
    kernels = _KERNEL_SIGNATURE.findall(source)
    require(len(kernels) == 1 + bool(udf.fused), "it does not have the kernels of its source")
    name, *compiled = kernels[0]
    for ports, text in zip((udf.procs[0].parameters, udf.procs[0].outputs), compiled, strict=True):
        dtypes = [specs.dtype_name(port.spec) for port in ports if port.spec]
        require(dtypes == _DTYPE.findall(text), "its ports are not those of its kernel")
    require(name == udf.name, f"its kernel is called {name}")
    require(kernels[-1][0].count(" + ") == len(udf.fused), "fused is not the chain that was compiled")


def _verify_python_arguments(step: Step) -> None:
    """Positional arguments count up from the first parameter, and then stay at `*args`."""
    arguments, parameters = step.call.arguments, step.proc.parameters
    positional = [each.parameter for each in arguments if each.keyword is None]
    last = max(positional, default=0)
    require(
        positional == [min(at, last) for at in range(len(positional))], "feeds its parameters out of order"
    )
    keywords = [each.keyword for each in arguments[len(positional) :]]
    require(None not in keywords, "has a positional argument after a keyword")
    require_unique(keywords, "keyword")
    for each in arguments[len(positional) :]:
        # The last parameter may be `**kwargs`.
        is_named = parameters[each.parameter].name == each.keyword or each.parameter == len(parameters) - 1
        require(is_named and each.parameter not in positional, f"feeds {each.keyword} to another parameter")


def _verify_call(step: Step) -> None:
    arguments, parameters = step.call.arguments, step.proc.parameters
    require(len(step.streams) <= options.MAX_PORTS, f"has more than {options.MAX_PORTS:,} inputs")
    require(step.streams or not step.proc.takes_queues, "takes queues, but has no stream")
    if isinstance(step.udf, ir.NativeUdf):
        # Its constants are compiled in, and their parameters have no spec.
        fed = [each.parameter for each in arguments if each.stream is not None]
        require(fed == [at for at, port in enumerate(parameters) if port.spec], "does not fit its kernel")
    elif isinstance(step.udf, ir.PythonUdf) and not step.proc.is_low_level:
        require(parameters or not arguments, "has no parameters, but is given arguments")
        _verify_python_arguments(step)
    else:
        is_plain = all(each.stream is not None and each == ir.Argument(each.stream) for each in arguments)
        require(is_plain, "takes only streams, by position")
    if ir.is_video(step.udf):
        require(len(arguments) == len(parameters), f"has {len(arguments)} inputs")
    if _is_builtin(step.udf):
        require(len(arguments) == 1 or (arguments and step.kind == "merge"), f"has {len(arguments)} inputs")


def _verify_node(step: Step, call_count: int) -> None:
    node = step.node
    require(call_count == 1 or not _has_one_call(step.udf), f"is called {call_count} times")
    if step.kind == "select":
        kinds = [(name, type(value)) for name, value in node.attributes]
        require(kinds in ([("stream_id", int)], [("stream_id", str)]), "does not name one stream_id")
    else:
        require(isinstance(step.udf, ir.CppUdf) or not node.attributes, "is not C++, but has attributes")
    require_unique(node.models, "model")
    if step.kind == "window":
        options.check_window_attributes(_WINDOW_KINDS[step.udf.name], dict(node.attributes))


def _verify_graph(module: ir.Module, graph: ir.Graph) -> None:
    counts = {"nothing": 0, "stream": 1, "tuple": len(graph.outputs), "dict": len(graph.output_keys)}
    require(
        counts[graph.returns] == len(graph.outputs) and (graph.returns == "dict" or not graph.output_keys),
        f"its outputs and output_keys cannot be returned as {graph.returns}",
    )
    require_unique(graph.output_keys, "output key")
    require_unique((node.name for node in graph.nodes), "node")
    try:
        wiring = resolve(module, graph)
    except KeyError as error:
        raise ValueError(f"there is no node, UDF or proc {error}") from None
    except IndexError:
        raise ValueError("a stream or a parameter is out of range") from None
    call_counts = collections.Counter(call.node for call in graph.calls)
    require(len(call_counts) == len(graph.nodes), "a node is never called")
    for step in wiring.steps:
        try:
            _verify_node(step, call_counts[step.node.name])
            _verify_call(step)
        except ValueError as error:
            raise ValueError(f"{step.label}: {error}") from None
    try:
        issues = [*check_options(wiring), *check_specs(wiring)]
    except TypeError as error:
        # NumPy does not know the dtype of a spec.
        raise ValueError(error) from None
    if issues:
        raise ValueError(issues[0].report["message"])


def verify_module(module: ir.Module) -> None:
    names = [graph.name for graph in module.graphs]
    require_unique(names, "graph")
    for name in (module.main, *module.called):
        require(name in (None, *names), f"there is no graph {name!r}")
    for graph in module.graphs:
        try:
            _verify_graph(module, graph)
        except ValueError as error:
            raise ValueError(f"in the graph {graph.name}, {error}") from None
