"""One kernel that does the work of several in a row."""

import dataclasses

from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import Expr
from dflowc.compiler.native.tensors import Builder, Check, Kernel, Tensor


def compose(first: Kernel, second: Kernel, feeds: tuple[int, ...]) -> Kernel:
    """`feeds` has, for each input of the second, the output of the first that it takes.

    The dtypes and ranks must agree. The result fails wherever either would.
    """
    builder = Builder()
    inputs = tuple(builder.make("input", each.dtype, each.shape, (), each.attr) for each in first.inputs)
    middle = _replay(builder, first, dict(zip(first.inputs, inputs, strict=True)), {})
    given = {port: middle[feed] for port, feed in zip(second.inputs, feeds, strict=True)}
    named: dict[Expr, Expr] = {}
    for port, tensor in given.items():
        for wanted, found in zip(port.shape, tensor.shape, strict=True):
            wanted = named.setdefault(wanted, found) if wanted.op == "size" else wanted
            holds = scalars.apply("equal", wanted, found)
            builder.require(
                Check(holds, (f"{second.name} cannot take this size for {port.attr}",), is_spec=True)
            )
    outputs = _replay(builder, second, given, named)
    return Kernel(
        f"{first.name} + {second.name}", inputs, outputs, second.gives_scalar, tuple(builder.checks)
    )


def _replay(
    builder: Builder, kernel: Kernel, given: dict[Tensor, Tensor], named: dict[Expr, Expr]
) -> tuple[Tensor, ...]:
    def renamed(*values: Expr) -> tuple[Expr, ...]:
        return tuple(scalars.substitute(values, named))

    made: dict[Tensor, Tensor] = {}
    for tensor in kernel.tensors():
        shape, attr = renamed(*tensor.shape), tensor.attr
        if tensor.op == "input":
            made[tensor] = builder.reshape(given[tensor], shape)
            continue
        if tensor.op in ("formula", "view"):
            attr = renamed(*attr) if tensor.op == "view" else renamed(attr)[0]
        operands = [made[each] for each in tensor.operands]
        made[tensor] = builder.make(tensor.op, tensor.dtype, shape, operands, attr)
    for check in kernel.checks:
        message = tuple(part if isinstance(part, str) else renamed(part)[0] for part in check.message)
        witness = check.witness and made[check.witness]
        builder.require(
            dataclasses.replace(check, holds=renamed(check.holds)[0], message=message, witness=witness)
        )
    return tuple(made[each] for each in kernel.outputs)
