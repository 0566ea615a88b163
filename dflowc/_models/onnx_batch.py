"""Whether an ONNX model can be given a batch: each of its outputs must have one row for each member.

Counting rows at run time cannot tell, since two detections in a batch of two images may both be the first one's.
"""

import functools
import re

from dflowc._models.onnx_file import OnnxFile
from dflowc._models.onnx_graph import OnnxGraph, Shape

# The sizes that shape inference is given. The batch's is a prime that no layer is likely to have.
_BATCH, _OTHER = 10_007, 256
# No name, or one that ONNX or PyTorch made up.
_UNNAMED = re.compile(r"|unk__\d+|.*_dim_\d+")
# Operators that work along one axis: the attribute that gives it, and its default.
_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), ("axis", -1)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), ("layout", 0)),
}


def batch_problem(model: OnnxFile) -> str | None:
    """Why the model cannot be given a batch, or None if it can."""
    if problem := _input_problem(model):
        return f"a batch needs a model that is exported with an open first axis for it: {problem}"
    outputs = _Outputs(model)
    for port in model.outputs:
        if problem := outputs.problem(port.name):
            what = f"{port.name} is {port.spec}, and" if port.spec else port.name
            return f"a batch needs outputs with one row for each member: {what} {problem}"
    if operator := _mixing_operator(model.graph, outputs.inferred | outputs.inferred_for_fixed_sizes):
        return f"a batch needs a model that keeps its members apart, and its {operator} works across the first axis"
    return None


def _input_problem(model: OnnxFile) -> str | None:
    for each in model.feeds:
        shape = model.graph.inputs[each.name]
        if each.kind not in ("tensor", "strings"):
            return f"{each.name} is not a tensor"
        if shape is None:
            continue
        is_named_batch = ["batch" in str(size).lower() for size in shape]
        if not shape or isinstance(shape[0], int) or (any(is_named_batch) and not is_named_batch[0]):
            return f"{each.name} is {each.spec or list(shape)}"
    return None


def _is_batch_first(shape: Shape | None) -> bool:
    return shape is not None and shape[:1] == (_BATCH,)


def _grows_with_batch(shape: Shape) -> bool:
    return any(isinstance(size, int) and size % _BATCH == 0 for size in shape)


def _mixing_operator(graph: OnnxGraph, inferred: dict[str, Shape]) -> str | None:
    """An operator that would make one member's result depend on the other members."""
    normalizing = {name for node in graph.nodes if node.op_type in ("Sub", "Div") for name in node.input}
    for node in graph.nodes:
        shape = inferred.get(node.input[0], ()) if node.input and node.output else ()
        if _BATCH not in shape:
            continue
        if node.op_type in _AXES:
            attribute, default = _AXES[node.op_type]
            axis = next((each.i for each in node.attribute if each.name == attribute), default)
            if shape[axis % len(shape)] == _BATCH:
                return str(node.op_type)
        is_statistic = node.op_type.startswith("Reduce") and node.output[0] in normalizing
        if is_statistic and _BATCH not in inferred.get(node.output[0], shape):
            return str(node.op_type)
    return None


class _Outputs:
    """Finds which outputs have a row for each member: by shape inference, or else by the declared names of their sizes."""

    def __init__(self, model: OnnxFile) -> None:
        self._model = model
        self._inputs = list(model.graph.inputs.values())
        self.inferred = model.graph.infer_shapes(_BATCH)
        # Inference gets further with these. But the model may not take them, so they never count against an output.
        self.inferred_for_fixed_sizes = model.graph.infer_shapes(_BATCH, _OTHER)

    @functools.cached_property
    def _sized_by_values(self) -> dict[str, str]:
        return self._model.graph.sized_by_values(self.inferred_for_fixed_sizes)

    def problem(self, name: str) -> str | None:
        declared, node = self._model.declared[name], self._model.graph.producer(name)
        if node is not None and node.op_type == "ZipMap" and node.input:
            # A classifier's list of dicts, with one for each row of its scores.
            name, declared = node.input[0], ("",)
        elif not any(port.spec for port in self._model.outputs if port.name == name):
            return "is not a tensor"
        shape = self.inferred.get(name)
        if shape is not None and _grows_with_batch(shape[1:]):
            return "has the batch on an axis other than its first"
        if _is_batch_first(shape):
            return None
        open_axes = {
            f"{each}[{axis}]"
            for each, sizes in self._model.graph.inputs.items()
            for axis in range(len(sizes or ()))
        }
        if shape is not None and (not shape or isinstance(shape[0], int) or shape[0] in open_axes):
            return "has no first axis of the batch's size"
        shape = self.inferred_for_fixed_sizes.get(name)
        if shape and _is_batch_first(shape) and not _grows_with_batch(shape[1:]):
            return None
        if operator := self._sized_by_values.get(name):
            return f"has a size that depends on the data, through {operator}"
        if not self._is_declared_batch_first(declared):
            return "its first axis cannot be shown to be the batch; if it is, give it the name of the inputs' first axis"
        return None

    def _is_declared_batch_first(self, declared: Shape | None) -> bool:
        names = {shape[0] for shape in self._inputs if shape} - {""}
        if not declared or isinstance(declared[0], int):
            return False
        if declared[0] in names:
            return True
        # Where the inputs have no other open axis, an open size can come from nothing but the batch.
        return (
            _UNNAMED.fullmatch(declared[0]) is not None
            and names.isdisjoint(declared[1:])
            and all(shape and all(isinstance(size, int) for size in shape[1:]) for shape in self._inputs)
        )
