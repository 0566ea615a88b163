"""Which parameter each argument of a call feeds, and whether its constants meet their specs."""

import inspect
from typing import Any

from dflowc._udf import recorder as recording
from dflowc._udf.recorder import LiveArgument, LiveNode, Stream
from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError
from dflowc.compiler.passes.check_specs import spec_of


def input_names(parameters: list[inspect.Parameter]) -> list[str]:
    """The parameters that streams feed, where no graph says which."""
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    return [each.name for each in positional if each.default is each.empty] or [
        each.name for each in positional[:1]
    ]


def match_parameters(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[LiveArgument]:
    parameters = list(signature.parameters.values())
    rest = next((at for at, each in enumerate(parameters) if each.kind is each.VAR_POSITIONAL), len(args))
    named = {
        each.name: at
        for at, each in enumerate(parameters)
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    return [
        *(LiveArgument(value, min(at, rest)) for at, value in enumerate(args)),
        *(LiveArgument(value, named.get(key, len(parameters) - 1), key) for key, value in kwargs.items()),
    ]


def check_constants(node: LiveNode, proc: ir.Proc, arguments: list[LiveArgument]) -> list[DflowError]:
    errors = []
    named_sizes: dict[str, int] = {}
    for argument in arguments:
        port, value = proc.parameters[argument.parameter], argument.value
        if (spec := spec_of(port)) is None or isinstance(value, Stream):
            continue
        if found := spec.find_mismatch(value, named_sizes):
            detail = specs.compare(
                (str(spec), f"{node.name}({port.name}), {proc.location}"),
                (found.received, f"a constant, {recording.user_location()}"),
            )
            message = f"{node.name} cannot take the constant for {port.name}"
            errors.append(DflowError("misconfig.type", message, node=node.name, detail=detail))
    return errors
