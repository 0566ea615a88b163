"""Finds options that make no sense for what a node does."""

from collections.abc import Iterator

from dflowc._errors import DflowError
from dflowc.compiler import ir
from dflowc.compiler.wiring import Step, Wiring


def check_options(wiring: Wiring) -> list[DflowError]:
    joins = {step.node.name for step in wiring.steps if len(step.streams) > 1 and step.kind == "plain"}
    problems = {
        (step.node.name, problem): step.node.location
        for step in wiring.steps
        for problem in _problems(step, joins)
    }
    return [
        DflowError("misconfig.option", f"{node}: {problem}{f', at {place}' if place else ''}", node=node)
        for (node, problem), place in problems.items()
    ]


def _problems(step: Step, joins: set[str]) -> Iterator[str]:
    node = step.node
    is_low_level = isinstance(step.udf, ir.CppUdf) or step.proc.is_low_level
    if step.kind in ("source", "queue") and (node.replicas > 1 or node.batch):
        yield f"a {'source' if step.kind == 'source' else 'Queue function'} can have no replicas or batch"
    elif node.batch and (step.proc.is_generator or not step.streams):
        yield "only a call that takes streams and returns can have a batch"
    if node.align and node.name not in joins:
        yield "align is for a call with several streams"
    if node.balance in ("scatter", "gather") and not is_low_level:
        yield f"balance={node.balance!r} is for C++ and flow_func procs, which can give their outputs positions"
    if node.catch_exceptions and not is_low_level:
        yield "catch_exceptions is for C++ and flow_func procs, which can read the exception"
