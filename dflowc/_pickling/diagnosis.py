"""After pickling has failed, finds the smallest part of the user's code that cannot be pickled."""

from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from dflowc._base.introspection import closure_by_name
from dflowc._graph.program import Program
from dflowc._pickling import pickling
from dflowc._udf.annotations import innermost
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError, summarize


def _references(target: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables of a function, or of a class's methods."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        plain = innermost(function) if callable(function) else None
        if (code := getattr(plain, "__code__", None)) is not None:
            yield from (each for each in closure_by_name(plain).items() if each[0] != "__class__")
            names = getattr(plain, "__globals__", {})
            yield from ((name, names[name]) for name in code.co_names if name in names)


def _candidates(
    program: Program, nodes: Collection[str] | None
) -> Iterator[tuple[str, str, ir.Location | None, Any]]:
    """Each part that could be at fault, the smallest first: node, description, place and value."""
    used = {
        node.udf for graph in program.module.graphs for node in graph.nodes if nodes and node.name in nodes
    }
    for udf in program.module.udfs:
        if (code := program.codes[udf.id]).target is not None and (nodes is None or udf.id in used):
            for name, value in _references(code.target):
                if value is not code.public:
                    yield udf.id, f"{name}, which {udf.id} uses,", udf.location, value
            yield udf.id, udf.id, udf.location, code.public
    for recorder in (recording.recorder for recording in program.recordings):
        for name, node in recorder.nodes.items():
            if nodes is None or name in nodes:
                what = f"an argument of the constructor of {name}"
                yield name, what, node.location, (node.args, node.kwargs)
        for call in recorder.calls:
            name = call.node.name
            if nodes is None or name in nodes:
                yield name, f"a constant given to {name}", call.call.location, call.constants


def raise_unpicklable(program: Program, whole: Exception, nodes: Collection[str] | None) -> NoReturn:
    """Names the smallest part of these nodes, or of any, that cannot be pickled."""
    for node, what, location, part in _candidates(program, nodes):
        try:
            pickling.for_executor(part)
        except Exception as error:
            message = f"{what} cannot be pickled, at {location}: {summarize(error)}"
            hint = "make it in a class's constructor, or as a global of a module that your script imports"
            raise DflowError("build.pickle", message, node=node, hint=hint) from error
    raise DflowError("build.pickle", f"the UDFs cannot be pickled: {summarize(whole)}") from whole
