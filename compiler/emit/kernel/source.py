"""The C++ source of a native UDF: a function for each nest, and one that checks, allocates and calls them."""

import functools
import re
from collections.abc import Iterator

from msgspec import Struct

from dflowc.compiler import ir
from dflowc.compiler.emit.escape import cpp_string, slug
from dflowc.compiler.emit.kernel.nests import statements_of
from dflowc.compiler.emit.kernel.statements import Let, Statement
from dflowc.compiler.emit.kernel.tiles import TILE
from dflowc.compiler.emit.kernel.values import Scope, literal, memory_type, value_type
from dflowc.compiler.emit.kernel.writer import own_loops, shared_loop
from dflowc.compiler.emit.render import render
from dflowc.compiler.native import steps
from dflowc.compiler.native.expr import Expr, postorder, product
from dflowc.compiler.native.loops import Nest
from dflowc.compiler.native.printing import signature_text, type_text
from dflowc.compiler.native.ranges import limits
from dflowc.compiler.native.scalars import Buffer, cost_of
from dflowc.compiler.native.sizes import is_at_least
from dflowc.compiler.native.tensors import Check, Kernel

_TABLE_COLUMNS = 8


class _Table(Struct, frozen=True):
    type: str
    name: str
    rows: list[str]


class _Function(Struct, frozen=True):
    name: str
    comment: str
    parameters: list[str]
    body: list[Statement]


class _Input(Struct, frozen=True):
    index: int
    parameter: str
    expected: str
    dtype: str
    rank: int
    # The named sizes that this input defines, each with its axis.
    binds: list[tuple[str, int]]
    # Its other axes, each with the size that it must have.
    tests: list[tuple[int, str]]
    type: str
    pointer: str


class _Require(Struct, frozen=True):
    holds: str
    code: str
    parts: list[str]


class _Allocate(Struct, frozen=True):
    name: str
    dtype: str
    type: str
    shape: list[str]
    is_scalar: bool


class _Run(Struct, frozen=True):
    function: str
    arguments: list[str]
    # The length of the loop that threads split between them, or None if there is none.
    extent: str | None
    grain: int
    work: list[str]
    # Of a reduction that may have nothing to reduce: its count, and the buffer, type and value to fill with then.
    if_empty: tuple[str, str, str, str] | None


class _Release(Struct, frozen=True):
    name: str


class _KernelCode:
    """One kernel as C++. templates/kernel.cpp.j2 prints its public attributes."""

    def __init__(self, kernel: Kernel, namespace: str) -> None:
        self.namespace = namespace
        self.signature = signature_text(kernel)
        self.functions: list[_Function] = []
        self.steps: list[_Input | Let | _Require | _Allocate | _Run | _Release] = []
        self._kernel = kernel
        self._schedule = steps.schedule(kernel)
        self._taken: set[str] = set()
        inputs = (self._identifier(each.attr) for each in kernel.inputs)
        self._names = _BufferNames(zip(self._schedule.inputs, inputs, strict=True))
        self._names.update({guest: home.name for guest, home in self._schedule.homes.items()})
        self._sizes: dict[Expr, str] = {}
        self._scope = Scope(self._names, {})
        self._tables: dict[Buffer, None] = {}
        self.outputs = self._write_steps()
        self.tables = list(map(_table, self._tables))

    def _identifier(self, name: str) -> str:
        """A unique C++ name for a user's name. The final underscore avoids keywords, macros and our own names."""
        stem = re.sub(r"^(?=\d)", "n", slug(name))
        while stem in self._taken:
            stem += "x"
        self._taken.add(stem)
        return f"{stem}_"

    def _write_steps(self) -> list[str]:
        """Fills `steps` and `functions`, and gives the names of the outputs' buffers."""
        self.steps += self._inputs()
        outputs: dict[int, str] = {}
        for step in self._schedule.steps:
            match step:
                case Check():
                    self._require(step)
                case steps.Allocate(buffer, shape, output):
                    is_scalar = output is not None and self._kernel.gives_scalar[output]
                    dtype, kind = f"DFLOW_{buffer.dtype.upper()}", memory_type(buffer.dtype)
                    self.steps.append(_Allocate(buffer.name, dtype, kind, self._texts(*shape), is_scalar))
                    outputs |= {} if output is None else {output: buffer.name}
                case steps.Stage():
                    for nest in step.nests:
                        self._run(step, nest)
                case steps.Release(buffer):
                    self.steps.append(_Release(buffer.name))
        return [name for _, name in sorted(outputs.items())]

    def _texts(self, *values: Expr) -> list[str]:
        self._note_tables(postorder(values))
        self.steps += self._scope.name(values, "n")
        return list(map(self._scope.index, values))

    def _note_tables(self, nodes: list[Expr]) -> None:
        self._tables |= {
            node.attr: None for node in nodes if isinstance(node.attr, Buffer) and node.attr.data is not None
        }

    def _inputs(self) -> Iterator[_Input]:
        for index, tensor in enumerate(self._kernel.inputs):
            binds, tests = [], []
            for at, extent in enumerate(tensor.shape):
                if extent.op == "size" and extent not in self._sizes:
                    self._sizes[extent] = self._scope.names[extent] = self._identifier(extent.attr)
                    binds.append((self._sizes[extent], at))
                else:
                    tests.append((at, self._sizes.get(extent, str(extent.fixed))))
            expected, dtype = type_text(tensor.dtype, tensor.shape), f"DFLOW_{tensor.dtype.upper()}"
            kind, pointer = memory_type(tensor.dtype), self._names[self._schedule.inputs[index]]
            yield _Input(index, tensor.attr, expected, dtype, tensor.rank, binds, tests, kind, pointer)

    def _require(self, check: Check) -> None:
        message = [*check.message, *([f"\n{check.place}"] if check.place else [])]
        self._note_tables(postorder([check.holds]))
        values = self._texts(*(part for part in message if isinstance(part, Expr) and part.op != "const"))
        lets, [holds] = self._scope.evaluate([check.holds], "n")
        self.steps += lets
        parts, text = [], ""
        for part in message:
            if isinstance(part, str) or part.op == "const":
                text += part if isinstance(part, str) else str(part.attr)
            else:
                parts += [*([cpp_string(text)] if text else []), values.pop(0)]
                text = ""
        parts += [cpp_string(text)] if text else []
        self.steps.append(_Require(holds, "DFLOW_E_TYPE" if check.is_spec else "DFLOW_E_UDF_FAILED", parts))

    def _run(self, stage: steps.Stage, nest: Nest) -> None:
        shared = shared_loop(nest)
        others = own_loops(nest)
        roots = (*nest.values, *nest.offsets, *(loop.extent for loop in others))
        given = _from_sizes(roots)
        sizes = dict(zip(given, self._texts(*given), strict=True))
        nodes = postorder(roots, sizes)
        self._note_tables(nodes)
        target = self._names[nest.target]
        read = {
            self._names[each.attr]: each.attr
            for each in nodes
            if isinstance(each.attr, Buffer) and each.attr.data is None
        }
        pointers = {
            name: f"const {memory_type(buffer.dtype)}" for name, buffer in read.items() if name != target
        }
        pointers[target] = memory_type(nest.target.dtype)
        parameters = [
            *(f"int64_t {name}" for name in (("begin", "end") if shared else ())),
            *(f"{value_type(size.dtype)} {name}" for size, name in sizes.items()),
            *(f"{kind}* __restrict {name}" for name, kind in pointers.items()),
        ]
        name = f"Loops{len(self.functions)}"
        what = type_text(stage.tensor.dtype, stage.tensor.shape)
        comment = f"{'a part of ' * (len(stage.nests) > 1)}{stage.buffer.name}: {what}"
        self.functions.append(
            _Function(name, comment, parameters, statements_of(nest, Scope(self._names, sizes)))
        )

        extent = self._texts(shared.extent)[0] if shared else None
        cost = len(nest.values) + sum(cost_of(node.op) for node in nodes if node.args and node.op != "poly")
        turns = self._texts(*(loop.extent for loop in others))
        grain = TILE if shared and shared is nest.loops[-1] else 1
        arguments, work = [*sizes.values(), *pointers], [f"{cost}.0", *turns]
        self.steps.append(_Run(name, arguments, extent, grain, work, self._if_empty(nest)))

    def _if_empty(self, nest: Nest) -> tuple[str, str, str, str] | None:
        """What a reduction of no elements gives. Its loops are skipped then: a hoisted load could be out of bounds."""
        count = product(loop.extent for loop in nest.loops if loop.is_reduced)
        dtype, span = nest.target.dtype, limits(nest.target.dtype)
        # The other reductions have no identity, and a check fails the call before they run.
        identities = {"sum": 0, "prod": 1, **({"min": span[1], "max": span[0]} if span else {})}
        if nest.reducer not in identities or is_at_least(count, 1):
            return None
        identity = literal(identities[nest.reducer], dtype)
        return self._texts(count)[0], self._names[nest.target], memory_type(dtype), identity


def _from_sizes(roots: tuple[Expr, ...]) -> list[Expr]:
    """The subexpressions that depend on sizes alone. They are computed once, and passed to the nests."""
    nodes = postorder(roots)
    settled: set[Expr] = set()
    for node in nodes:
        if node.op not in ("variable", "load", "word") and settled.issuperset(node.args):
            settled.add(node)
    read = [*(arg for node in nodes if node not in settled for arg in node.args), *roots]
    return [node for node in dict.fromkeys(read) if node in settled and node.op != "const"]


class _BufferNames(dict[Buffer, str]):
    def __missing__(self, buffer: Buffer) -> str:
        return buffer.name


def _table(buffer: Buffer) -> _Table:
    assert buffer.data is not None
    texts = [literal(value, buffer.dtype) for value in buffer.data.tolist()]
    rows = [", ".join(texts[at : at + _TABLE_COLUMNS]) for at in range(0, len(texts), _TABLE_COLUMNS)]
    return _Table(memory_type(buffer.dtype), buffer.name, rows)


_code_of = functools.lru_cache(maxsize=256)(_KernelCode)


def kernel_source(udf: ir.NativeUdf) -> bytes:
    return render("kernel.cpp", udf=udf, kernels=list(map(_code_of, udf.kernels, ("own", "fused"))))
