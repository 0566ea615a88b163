"""A kernel's IR as text."""

from collections.abc import Iterator

import numpy as np

from dflowc.compiler.native.expr import Expr, postorder, terms
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import Check, Kernel, Tensor

_OPERATORS = {
    **{"div": "//", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "=="},
    **{"not_equal": "!=", "bitwise_and": "&", "bitwise_or": "|", "multiply": "*", "divide": "/"},
}
# An expression shares its parts, so written out it could be of any length.
_MAX_LETTERS = 100
_MAX_ELEMENTS = 12


def polynomial_text(node: Expr, texts: dict[Expr, str]) -> str:
    """`texts` has its atoms, each safe as a factor."""
    signed = [
        ("- " if factor < 0 else "+ ")
        + " * ".join([str(abs(factor))] * (abs(factor) != 1 or not atoms) + [texts[atom] for atom in atoms])
        for atoms, factor in terms(node).items()
    ]
    text = " ".join(signed)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def expr_text(root: Expr) -> str:
    bare: dict[Expr, str] = {}
    factors: dict[Expr, str] = {}
    for node in postorder([root]):
        if node.op == "poly":
            text = polynomial_text(node, factors)
        elif node.op in _OPERATORS:
            text = f" {_OPERATORS[node.op]} ".join(factors[arg] for arg in node.args)
        elif node.args:
            text = f"{node.dtype if node.op == 'cast' else node.op}({', '.join(bare[arg] for arg in node.args)})"
        else:
            text = str(np.array(node.attr, node.dtype)[()] if node.op == "const" else node.attr or node.op)
        bare[node] = text if len(text) <= _MAX_LETTERS else f"${node.key.hex()[:6]}"
        is_bare = len(text) > _MAX_LETTERS or (node.op != "poly" and node.op not in _OPERATORS)
        factors[node] = bare[node] if is_bare else f"({text})"
    return bare[root]


def type_text(dtype: str, shape: Shape) -> str:
    texts = [expr_text(extent) for extent in shape]
    return f"{dtype}[{(', ' if any(' ' in text for text in texts) else ' ').join(texts)}]"


def signature_text(kernel: Kernel) -> str:
    inputs = ", ".join(f"{each.attr}: {type_text(each.dtype, each.shape)}" for each in kernel.inputs)
    return f"{kernel.name}({inputs}) -> ({', '.join(type_text(each.dtype, each.shape) for each in kernel.outputs)})"


def _operation(tensor: Tensor, names: dict[Tensor, str]) -> str:
    operands = [names[each] for each in tensor.operands]
    match tensor.op:
        case "constant":
            shown = ", ".join(map(str, tensor.attr.ravel()[:_MAX_ELEMENTS]))
            return f"constant({shown}{', ...' * (tensor.attr.size > _MAX_ELEMENTS)})"
        case "formula":
            return expr_text(tensor.attr)
        case "view":
            lookups = "".join(f", at{number} = {name}" for number, name in enumerate(operands[1:], 1))
            return f"{operands[0]}[{', '.join(map(expr_text, tensor.attr))}]{lookups}"
        case "reduce":
            return f"{tensor.attr[0]}({operands[0]}, axis={tensor.attr[1]})"
        case "concatenate":
            operands.append(f"axis={tensor.attr}")
    return f"{tensor.attr if tensor.op == 'map' else tensor.op}({', '.join(operands)})"


def _check_text(check: Check, names: dict[Tensor, str]) -> str:
    message = "".join(part if isinstance(part, str) else f"{{{expr_text(part)}}}" for part in check.message)
    found = f", found = {names[check.witness]}" if check.witness else ""
    return f"check {expr_text(check.holds)}{found}, else {message!r}"


def kernel_lines(kernel: Kernel, notes: dict[Tensor, str]) -> Iterator[str]:
    """`notes` go beside tensors. A constant that is the same everywhere stands where it is used."""
    names = {tensor: str(tensor.attr) for tensor in kernel.inputs}
    yield f"kernel {signature_text(kernel)}"
    yield from (f"  {_check_text(check, names)}" for check in kernel.checks if check.witness is None)
    count = 0
    for tensor in kernel.tensors():
        if tensor.op == "formula" and tensor.attr.op == "const" and tensor not in notes:
            names[tensor] = expr_text(tensor.attr)
        elif tensor.op != "input":
            names[tensor], count = f"%{count}", count + 1
            line = f"  {names[tensor]}: {type_text(tensor.dtype, tensor.shape)} = {_operation(tensor, names)}"
            yield line + (f"   # {notes[tensor]}" if tensor in notes else "")
        yield from (f"  {_check_text(check, names)}" for check in kernel.checks if check.witness is tensor)
    yield f"  return {', '.join(names[each] for each in kernel.outputs)}"
