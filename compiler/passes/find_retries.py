"""Finds the batched nodes whose members are tried again alone after their batch has failed."""

from collections.abc import Collection

from dflowc.compiler import ir
from dflowc.compiler.wiring import Wiring


def find_retries(wiring: Wiring, models: Collection[str] = ()) -> set[str]:
    """Unless `df.Batch(retry=)` says otherwise, those where a second call is unlikely to repeat an effect.

    They are the `models`, and functions with outputs. A sink is there for its effect,
    and a class, as every C++ UDF is, may have changed its state.
    """
    found = set()
    for step in wiring.steps:
        node, udf = step.node, step.udf
        is_function = isinstance(udf, ir.NativeUdf) or (isinstance(udf, ir.PythonUdf) and not udf.is_class)
        is_safe = node.name in models or (is_function and len(step.outputs) > 0)
        if node.batch and (is_safe if node.batch.retry is None else node.batch.retry):
            found.add(node.name)
    return found
