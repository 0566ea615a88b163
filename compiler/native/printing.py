"""A kernel's IR as text."""

from collections.abc import Iterable

import numpy as np

from dflowc.compiler.native.expr import Expr, postorder, terms
from dflowc.compiler.native.scalars import COMPARISONS
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import Check, Kernel, Tensor

# The operations that Python and C++ write with the same operator.
INFIX = {
    **dict(zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True)),
    **{"bitwise_and": "&", "bitwise_or": "|", "multiply": "*", "divide": "/"},
}
_OPERATORS = {**INFIX, "div": "//"}
# An expression shares its parts, so written out it could be of any length.
_MAX_LETTERS = 44
_MAX_ELEMENTS = 12


def polynomial_text(node: Expr, texts: dict[Expr, str]) -> str:
    """The polynomial as text. `texts` has the text of each of its atoms, in parentheses where a product needs them."""
    signed = [
        ("- " if factor < 0 else "+ ")
        + " * ".join([str(abs(factor))] * (abs(factor) != 1 or not atoms) + [texts[atom] for atom in atoms])
        for atoms, factor in terms(node).items()
    ]
    text = " ".join(signed)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def expr_text(root: Expr, definitions: dict[Expr, str] | None = None) -> str:
    """A long part is added to `definitions`, and stands as a name. Without those, it stands as "?"."""
    bare: dict[Expr, str] = {}
    factors: dict[Expr, str] = {}
    for node in postorder([root]):
        if node.op == "poly":
            text = polynomial_text(node, factors)
        elif node.op in _OPERATORS:
            text = f" {_OPERATORS[node.op]} ".join(factors[arg] for arg in node.args)
        elif node.args:
            text = (
                f"{node.dtype if node.op == 'cast' else node.op}({', '.join(bare[arg] for arg in node.args)})"
            )
        else:
            text = str(np.array(node.attr, node.dtype)[()] if node.op == "const" else node.attr or node.op)
        is_factor = node.op != "poly" and node.op not in _OPERATORS
        if definitions is None and ((node.args and len(text) > _MAX_LETTERS) or "?" in text):
            text, is_factor = "?", True
        elif definitions is not None and node.args and (node in definitions or len(text) > _MAX_LETTERS):
            text, is_factor = _define(node, text, definitions), True
        bare[node], factors[node] = text, text if is_factor else f"({text})"
    return bare[root]


def _define(node: Expr, text: str, definitions: dict[Expr, str]) -> str:
    return definitions.setdefault(node, f"${len(definitions)} = {text}").partition(" ")[0]


def type_text(dtype: str, shape: Shape, definitions: dict[Expr, str] | None = None) -> str:
    texts = []
    for extent in shape:
        text = expr_text(extent, definitions)
        texts.append(_define(extent, text, definitions) if definitions is not None and extent.args else text)
    return f"{dtype}[{(', ' if any(' ' in text for text in texts) else ' ').join(texts)}]"


def signature_text(kernel: Kernel) -> str:
    inputs = ", ".join(f"{each.attr}: {type_text(each.dtype, each.shape)}" for each in kernel.inputs)
    return f"{kernel.name}({inputs}) -> ({', '.join(type_text(each.dtype, each.shape) for each in kernel.outputs)})"


class _Listing:
    def __init__(self, kernel: Kernel) -> None:
        self.names = {tensor: str(tensor.attr) for tensor in kernel.inputs}
        self.lines = [f"kernel {signature_text(kernel)}"]
        self._definitions: dict[Expr, str] = {}
        self._shown = self._count = 0

    def _text(self, node: Expr) -> str:
        return expr_text(node, self._definitions)

    def add(self, line: str) -> None:
        self.lines += [f"  {each}" for each in (*list(self._definitions.values())[self._shown :], line)]
        self._shown = len(self._definitions)

    def add_checks(self, checks: Iterable[Check]) -> None:
        for check in checks:
            message = "".join(
                part if isinstance(part, str) else f"{{{self._text(part)}}}" for part in check.message
            )
            found = f", found = {self.names[check.witness]}" if check.witness else ""
            self.add(f"check {self._text(check.holds)}{found}, else {message!r}")

    def add_tensor(self, tensor: Tensor, note: str | None) -> None:
        if tensor.op == "formula" and tensor.attr.op == "const" and note is None:
            self.names[tensor] = expr_text(tensor.attr)
        elif tensor.op != "input":
            self.names[tensor], self._count = f"%{self._count}", self._count + 1
            kind = type_text(tensor.dtype, tensor.shape, self._definitions)
            self.add(
                f"{self.names[tensor]}: {kind} = {self._operation(tensor)}" + (f"   # {note}" if note else "")
            )

    def _operation(self, tensor: Tensor) -> str:
        operands = [self.names[each] for each in tensor.operands]
        match tensor.op:
            case "constant":
                shown = ", ".join(map(str, tensor.attr.ravel()[:_MAX_ELEMENTS]))
                return f"constant({shown}{', ...' * (tensor.attr.size > _MAX_ELEMENTS)})"
            case "formula":
                return self._text(tensor.attr)
            case "view":
                lookups = "".join(f", at{number} = {name}" for number, name in enumerate(operands[1:], 1))
                return f"{operands[0]}[{', '.join(map(self._text, tensor.attr))}]{lookups}"
            case "reduce":
                return f"{tensor.attr[0]}({operands[0]}, axis={tensor.attr[1]})"
            case "concatenate":
                operands.append(f"axis={tensor.attr}")
        return f"{tensor.attr if tensor.op == 'map' else tensor.op}({', '.join(operands)})"


def kernel_text(kernel: Kernel, notes: dict[Tensor, str]) -> str:
    """`notes` go beside tensors. A constant that is the same everywhere stands where it is used."""
    listing = _Listing(kernel)
    listing.add_checks(check for check in kernel.checks if check.witness is None)
    for tensor in kernel.tensors():
        listing.add_tensor(tensor, notes.get(tensor))
        listing.add_checks(check for check in kernel.checks if check.witness is tensor)
    listing.add(f"return {', '.join(listing.names[each] for each in kernel.outputs)}")
    return "\n".join(listing.lines)
