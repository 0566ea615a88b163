"""The options that code gives a UDF. `compiler/options.py` declares what each may be."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from dflowc.compiler import options as schema
from dflowc.compiler.errors import DflowError

Options = Mapping[str, Any]


@contextlib.contextmanager
def given_to(udf: str) -> Iterator[None]:
    """Turns the schema's refusal into a coded error that names the UDF."""
    try:
        yield
    except schema.OptionError as error:
        raise DflowError("misconfig.option", f"{udf}: {error}", node=udf, hint=error.hint) from None


def node_fields(options: Options) -> dict[str, Any]:
    """The options that are fields of an `ir.Node`, in the form that they have there."""
    return {**schema.to_fields(options), "models": tuple(sorted(options.get("models") or ()))}


def output_count(options: Options, proc: str) -> int | None:
    outputs = options.get("outputs")
    return outputs.get(proc) if isinstance(outputs, Mapping) else outputs
