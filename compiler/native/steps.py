"""What one call of a kernel does, in order: checks, allocations, loops and releases."""

import dataclasses
from collections.abc import Iterator

from msgspec import Struct

from dflowc.compiler.native import rewrites, scalars, sizes
from dflowc.compiler.native.accesses import needs_loops
from dflowc.compiler.native.expr import ZERO, Expr
from dflowc.compiler.native.fusion import choose_stages, loop_shape
from dflowc.compiler.native.loops import Loop, Nest, arrange
from dflowc.compiler.native.lowering import Lowering, MustStore
from dflowc.compiler.native.scalars import Buffer
from dflowc.compiler.native.sizes import Shape
from dflowc.compiler.native.tensors import FOUND, Check, Kernel, Tensor, axes


class Allocate(Struct, frozen=True):
    buffer: Buffer
    shape: Shape
    # None for scratch.
    output: int | None


class Stage(Struct, frozen=True):
    tensor: Tensor
    buffer: Buffer
    nests: list[Nest]


class Release(Struct, frozen=True):
    buffer: Buffer


Step = Check | Allocate | Stage | Release


class Schedule(Struct, frozen=True):
    inputs: list[Buffer]
    steps: list[Step]
    # Scratch that lies in the memory of a later buffer, which overwrites it element by element.
    homes: dict[Buffer, Buffer]


def schedule(kernel: Kernel) -> Schedule:
    tensors = kernel.tensors()
    results = _results(kernel, tensors[-1].number + 1 if tensors else 0)
    witnesses = {each.witness for each in kernel.checks if each.witness and each.witness.operands}
    required = {*results, *witnesses}
    while True:
        stored = choose_stages(required)
        buffers = _buffers(kernel, tensors, stored, results)
        try:
            stages = [_stage(tensor, buffers) for tensor in stored]
            break
        except MustStore as more:
            assert not more.numbers <= {tensor.number for tensor in required}
            required |= {tensor for tensor in tensors if tensor.number in more.numbers}
    homes = _homes(stages, {*results, *witnesses})
    steps = _steps(kernel, stages, buffers, homes, results)
    return Schedule([buffers[each] for each in kernel.inputs], list(steps), homes)


def _results(kernel: Kernel, free_number: int) -> list[Tensor]:
    """The tensor to store in each output's buffer. A final reshape changes only the buffer's shape."""
    results: list[Tensor] = []
    for tensor in kernel.outputs:
        while tensor.op == "reshape":
            tensor = tensor.operands[0]
        if tensor.op in ("input", "constant") or tensor in results:
            tensor = dataclasses.replace(
                tensor, number=free_number + len(results), op="reshape", operands=(tensor,), attr=None
            )
        results.append(tensor)
    return results


def _buffers(
    kernel: Kernel, tensors: list[Tensor], stored: list[Tensor], results: list[Tensor]
) -> dict[Tensor, Buffer]:
    constants = [tensor for tensor in tensors if tensor.op == "constant"]
    scratch = [tensor for tensor in stored if tensor not in results]
    kinds = {"in": kernel.inputs, "kTable": constants, "tmp": scratch, "out": results}
    return {
        each: Buffer(f"{kind}{at}", each.dtype, each.range, each.attr.ravel() if kind == "kTable" else None)
        for kind, members in kinds.items()
        for at, each in enumerate(members)
    }


def _stage(tensor: Tensor, buffers: dict[Tensor, Buffer]) -> Stage:
    lowering, shape = Lowering(buffers), loop_shape(tensor)
    index = tuple(axes(len(shape)))
    reducer, reduced = tensor.attr if needs_loops(tensor) else (None, ())
    value = lowering.read(tensor.operands[0], index) if reducer else lowering.compute(tensor, index)
    loops = tuple(Loop(index[at], extent, at in reduced) for at, extent in enumerate(shape))
    offset = sizes.offset_of([loop.variable for loop in loops if not loop.is_reduced], tensor.shape)
    nests = arrange(Nest(buffers[tensor], loops, (offset,), (value,), reducer), tensor.number)
    nests = [rewrites.improve(nest) for nest in nests]
    return Stage(tensor, buffers[tensor], nests)


def _last_readers(stages: list[Stage]) -> dict[Buffer, Stage]:
    readers = {stage.buffer: stage for stage in stages}
    return readers | {node.attr: stage for stage in stages for nest in stage.nests for node in nest.loads()}


def _homes(stages: list[Stage], kept: set[Tensor]) -> dict[Buffer, Buffer]:
    homes: dict[Buffer, Buffer] = {}
    taken: set[Buffer] = set()
    readers = _last_readers(stages)
    for stage in reversed(stages):
        last = readers[stage.buffer]
        is_alike = (last.tensor.dtype, last.tensor.shape) == (stage.tensor.dtype, stage.tensor.shape)
        if stage.tensor in kept or last is stage or last.buffer in taken or not is_alike:
            continue
        if all(
            not nest.reducer and len(nest.offsets) == 1 and node.args == nest.offsets
            for nest in last.nests
            for node in nest.loads()
            if node.attr is stage.buffer
        ):
            taken.add(last.buffer)
            homes[stage.buffer] = homes.get(last.buffer, last.buffer)
    return homes


def _steps(
    kernel: Kernel,
    stages: list[Stage],
    buffers: dict[Tensor, Buffer],
    homes: dict[Buffer, Buffer],
    results: list[Tensor],
) -> Iterator[Step]:
    outputs = {buffers[tensor]: at for at, tensor in enumerate(results)}
    readers = _last_readers(stages)
    for check in kernel.checks:
        if check.witness not in buffers:
            yield _on(check, check.witness.attr) if check.witness else check
    live: dict[Buffer, None] = {}
    for stage in stages:
        home = homes.get(stage.buffer, stage.buffer)
        if home not in live:
            live[home], output = None, outputs.get(home)
            yield Allocate(
                home, stage.tensor.shape if output is None else kernel.outputs[output].shape, output
            )
        yield stage
        found = scalars.load(stage.buffer, ZERO)
        yield from (_on(check, found) for check in kernel.checks if check.witness is stage.tensor)
        # The pool gives the newest free buffer first, so the next scratch is this memory, still in the cache.
        yield from (Release(each) for each in live if readers[each] is stage and each not in outputs)


def _on(check: Check, found: Expr) -> Check:
    places = {FOUND: scalars.cast(found, FOUND.dtype)}
    message = tuple(places.get(part, part) if isinstance(part, Expr) else part for part in check.message)
    return dataclasses.replace(check, holds=scalars.substitute([check.holds], places)[0], message=message)
