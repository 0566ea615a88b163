"""Chooses the tensors that get memory. Every other one is computed where it is read.

Each that is stored is a stage: a set of loops of its own. The choice is made from the outputs back, since what a
tensor costs depends on how often its readers would compute each element.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from dflowc.compiler.native.accesses import Index, accesses, is_small, needs_loops
from dflowc.compiler.native.expr import INDEX, Expr, postorder
from dflowc.compiler.native.scalars import cost_of
from dflowc.compiler.native.tensors import Tensor, axes, needed

# Costs, counted in additions: of storing an element and loading it again, and of loading one by an index.
_STORE_COST = 12
_LOOKUP_COST = 4
# Lookups tend to want a part of their source, as when an image is made smaller, so more may be repeated for them.
_SAMPLING_COST = 160
# A longer chain of tensors is cut by storing one, since lowering recurses through it.
_MAX_DEPTH = 100


@dataclass(frozen=True)
class _Read:
    stage: Tensor
    index: Index


def loop_shape(stage: Tensor) -> tuple[Expr, ...]:
    return stage.operands[0].shape if needs_loops(stage) else stage.shape


def choose_stages(required: Collection[Tensor]) -> list[Tensor]:
    """The `required` tensors and the others that are worth storing, in order."""
    tensors = needed(required)
    costs = _costs(tensors, required)
    reads: dict[Tensor, dict[_Read, None]] = defaultdict(dict)
    depths: dict[Tensor, int] = defaultdict(int)
    stages = []
    for tensor in reversed(tensors):
        own = list(reads.pop(tensor, ()))
        if (
            tensor in required
            or needs_loops(tensor)
            or (tensor.operands and depths[tensor] > _MAX_DEPTH)
            or (not _only_moves(tensor) and _is_worth_storing(tensor, own, costs[tensor]))
        ):
            stages.append(tensor)
            own, depths[tensor] = [_Read(tensor, tuple(axes(len(loop_shape(tensor)))))], 0
        for read in own:
            below = (
                [(tensor.operands[0], read.index)]
                if needs_loops(tensor)
                else accesses(tensor, read.index, _opaque)
            )
            for operand, index in below:
                reads[operand][_Read(read.stage, index)] = None
                depths[operand] = max(depths[operand], depths[tensor] + 1)
    return stages[::-1]


def _opaque(tensor: Tensor, index: Index) -> Expr:
    return Expr("element", INDEX, index, tensor.number)


def _only_moves(tensor: Tensor) -> bool:
    return tensor.op in ("view", "reshape", "input", "constant", "formula") and len(tensor.operands) < 2


def _costs(tensors: list[Tensor], required: Collection[Tensor]) -> dict[Tensor, int]:
    """The cost of computing one element of each tensor from the tensors that are sure to be stored."""
    costs: dict[Tensor, int] = {}
    work: dict[Tensor, dict[Tensor, int]] = {}
    for tensor in tensors:
        own = {tensor: cost_of(tensor.attr) if tensor.op == "map" else _LOOKUP_COST}
        steps = {} if _only_moves(tensor) else own
        for operand in tensor.operands if tensor not in required and not needs_loops(tensor) else ():
            # Counting stops at this limit, since above it the tensor is too costly to recompute in any case.
            steps |= work[operand] if sum(steps.values()) <= _SAMPLING_COST else {}
        work[tensor] = {} if tensor in required or needs_loops(tensor) else steps
        costs[tensor] = sum(steps.values())
    return costs


def _is_worth_storing(tensor: Tensor, reads: list[_Read], cost: int) -> bool:
    # Reads that differ only along small axes become one, or are of different elements, once those are unrolled.
    distinct = {
        (read.stage, *(place for place, n in zip(read.index, tensor.shape, strict=True) if not is_small(n)))
        for read in reads
    }
    if cost > 1 and any(map(_is_repeated_by_an_outer_loop, reads)):
        return True
    is_sampled = all(any(node.op == "element" for node in postorder(read.index)) for read in reads)
    return (len(distinct) - 1) * cost > (_SAMPLING_COST if is_sampled else _STORE_COST)


def _is_repeated_by_an_outer_loop(read: _Read) -> bool:
    """Whether an outer loop would compute the same elements again. Repeats in inner loops are hoisted, and so free."""
    used = frozenset[Expr]().union(*(place.variables for place in read.index))
    shape = loop_shape(read.stage)
    moves = [each in used for each, n in zip(axes(len(shape)), shape, strict=True) if not is_small(n)]
    return moves != sorted(moves, reverse=True)
