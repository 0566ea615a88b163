"""What follows from an ONNX model's operators, as opposed to what its exporter declared.

ONNX Runtime takes the declared shape of an output as a hint only, so nothing may be decided from that alone.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# A number, the name of an open size, or "" for an open size that has no name.
Size = int | str
Shape = tuple[Size, ...]

# Shape inference reads the values of small constants, such as a Reshape's target. Larger ones are weights.
_MAX_CONSTANT_BYTES = 2**12
# Enough for any list of sizes, axes or pads.
_MAX_FOLDED_ITEMS = 64

_READS_ONLY_SHAPE = {"Shape", "Size"}
# Operators whose outputs have sizes that depend on the values of some inputs, with the positions of those.
_SIZED_BY_VALUES = {
    **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(("If", "Loop", "StringNormalizer", "StringSplit", "Tokenizer"), slice(None)),
    **dict.fromkeys(("Compress", "Reshape", "Slice", "Tile", "Expand", "TopK", "Pad"), slice(1, None)),
    **dict.fromkeys(("Split", "SplitToSequence", "Resize", "Upsample"), slice(1, None)),
}
# Operators that give the values of their first input, selected, rearranged or in another dtype.
_KEEPS_VALUES = {
    *("Identity", "Cast", "Slice", "Expand", "Pad"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Gather", "GatherElements", "GatherND", "QuantizeLinear", "DequantizeLinear"),
}
# The outputs of operators that hold indices, and not values.
INDICES = {("TopK", 1), ("ArgMax", 0), ("NonMaxSuppression", 0)}


def without_optional(value_type: Any) -> Any:
    return value_type.optional_type.elem_type if value_type.HasField("optional_type") else value_type


def tensor_type(value_type: Any) -> Any:
    """The type of a tensor or of an optional tensor. For any other value, an empty one."""
    return without_optional(value_type).tensor_type


def shape_of(value_type: Any) -> Shape | None:
    """None if the value is no tensor, or its rank is not known."""
    tensor = tensor_type(value_type)
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim)


def subgraphs(node: Any) -> Iterator[Any]:
    for each in node.attribute:
        yield from (*each.graphs, *([each.g] if each.HasField("g") else []))


def _names_read(node: Any) -> Iterator[str]:
    """Its inputs, and what its subgraphs read, which may be any value around them."""
    yield from node.input
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _names_read(inner)


def _forget_declared_shapes(graph: Any) -> None:
    del graph.value_info[:]
    for output in graph.output:
        if (tensor := tensor_type(output.type)).HasField("shape"):
            tensor.ClearField("shape")
    for node in graph.node:
        for inner in subgraphs(node):
            _forget_declared_shapes(inner)


def _replace_weights_by_inputs(graph: Any) -> None:
    from onnx import helper

    def is_weight(tensor: Any) -> bool:
        return bool(tensor.data_location == tensor.EXTERNAL or tensor.ByteSize() > _MAX_CONSTANT_BYTES)

    weights = {}
    for at in reversed(range(len(graph.initializer))):
        if is_weight(tensor := graph.initializer[at]):
            weights[tensor.name] = tensor.data_type, list(tensor.dims)
            del graph.initializer[at]
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        if node.op_type == "Constant" and node.attribute and node.output and is_weight(node.attribute[0].t):
            weights[node.output[0]] = node.attribute[0].t.data_type, list(node.attribute[0].t.dims)
            del graph.node[at]
    listed = {each.name for each in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(name, *weights[name]) for name in weights if name not in listed
    )


def _is_static(value_type: Any) -> bool:
    tensor = tensor_type(value_type)
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)


def _sizes(value_type: Any) -> list[int]:
    return [dim.dim_value for dim in tensor_type(value_type).shape.dim]


def _infer_through_constants(model: Any, types: dict[str, Any]) -> None:
    """Completes `types` by constant folding.

    Exporters compute a Reshape's target or a Pad's widths with operators, most of which ONNX's inference does not evaluate.
    """
    from onnx import defs, helper, numpy_helper, shape_inference
    from onnx.reference import ReferenceEvaluator

    opsets = {each.domain: each.version for each in model.opset_import}
    constants = {each.name: each for each in model.graph.initializer}
    types |= {
        name: helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in constants.items()
    }

    def is_known(name: str) -> bool:
        return name in types and _is_static(types[name])

    def evaluate(node: Any) -> Any:
        if node.op_type == "Shape":
            # A stand-in for each value that has the right shape, and takes no memory.
            feed = {name: np.broadcast_to(0, _sizes(types[name])) for name in node.input}
        else:
            feed = {name: numpy_helper.to_array(constants[name]) for name in node.input if name}
        return ReferenceEvaluator(node, opsets).run(None, feed)

    for node in model.graph.node:
        # Each operator raises errors of its own for what it cannot handle, and its outputs then stay unknown.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            if not all(map(is_known, node.output)):
                read = {name: types[name] for name in _names_read(node) if name in types}
                schema = defs.get_schema(node.op_type, opsets[node.domain], node.domain)
                found = shape_inference.infer_node_outputs(
                    schema, node, read, constants, opset_imports=list(model.opset_import)
                )
                types |= {name: each for name, each in found.items() if _is_static(each)}
            has_values = is_known if node.op_type == "Shape" else constants.__contains__
            if (
                all(map(has_values, filter(None, node.input)))
                and all(
                    is_known(name) and math.prod(_sizes(types[name])) <= _MAX_FOLDED_ITEMS
                    for name in node.output
                )
                and not any(subgraphs(node))
            ):
                for name, value in zip(node.output, evaluate(node), strict=True):
                    constants[name] = numpy_helper.from_array(np.asarray(value), name)


class OnnxGraph:
    """A model's operators, without its weights and its declared shapes."""

    def __init__(self, model: Any, inputs: Mapping[str, Shape | None]) -> None:
        """It strips `model` in place. `inputs` are those that a caller gives, with their declared shapes."""
        self.inputs = inputs
        _forget_declared_shapes(model.graph)
        _replace_weights_by_inputs(model.graph)
        # A parsed copy, since the original holds on to the memory of its weights.
        self._model = type(model).FromString(model.SerializeToString())
        self.nodes = self._model.graph.node
        self._producers = {name: node for node in self.nodes for name in node.output if name}

    def infer_shapes(self, first: int | None = None, others: int | None = None) -> dict[str, Shape]:
        """The shape of each value whose rank can be inferred.

        `first` and `others` are sizes to assume for the inputs' open first axes, and for their other open axes.
        An axis that stays open is named "input[axis]".
        """
        from onnx import checker, shape_inference

        model = type(self._model)()
        model.CopyFrom(self._model)
        for value in model.graph.input:
            for axis, size in enumerate(self.inputs.get(value.name) or ()):
                if isinstance(size, str):
                    dim = tensor_type(value.type).shape.dim[axis]
                    if assumed := others if axis else first:
                        dim.dim_value = assumed
                    else:
                        dim.dim_param = f"{value.name}[{axis}]"
        try:
            graph = shape_inference.infer_shapes(model, data_prop=True).graph
        except (shape_inference.InferenceError, checker.ValidationError, ValueError):
            # Nothing is known then. Whether the model is valid is for ONNX Runtime to say.
            return {}
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {each.name: each.type for each in values}
        if others and not all(_is_static(each) for each in types.values()):
            _infer_through_constants(model, types)
        return {name: shape for name, each in types.items() if (shape := shape_of(each)) is not None}

    def producer(self, name: str) -> Any:
        """The node that gives this value, or None for an input or a weight."""
        return self._producers.get(name)

    def origins(self, name: str) -> set[tuple[str, int]]:
        """The operators that compute the values in this tensor, each with the number of its output.

        It looks through operators that only move values, and through arithmetic on indices, such as `index % classes`.
        """
        found, seen, pending = set(), set(), [(name, False)]
        while pending:
            entry = name, wants_indices = pending.pop()
            if entry in seen or (node := self.producer(name)) is None:
                continue
            seen.add(entry)
            origin = node.op_type, list(node.output).index(name)
            if node.op_type in _KEEPS_VALUES or node.op_type == "Concat":
                moved = node.input if node.op_type == "Concat" else node.input[:1]
                pending += [(each, wants_indices) for each in moved]
            elif not wants_indices or origin in INDICES:
                found.add(origin)
            if node.op_type in ("Mod", "Sub"):
                pending += [(each, True) for each in node.input[:1]]
        return found

    def sized_by_values(self, shapes: Mapping[str, Shape]) -> dict[str, str]:
        """The values whose sizes depend on what the inputs hold, each with the operator that makes it so.

        `shapes` are those inferred for inputs of fixed sizes.
        """
        varying, causes = set(self.inputs), dict[str, str]()
        for node in self.nodes:
            read = list(_names_read(node))
            cause = next((causes[name] for name in read if name in causes), None)
            is_varying = not varying.isdisjoint(read)
            if cause or (is_varying and node.op_type not in _READS_ONLY_SHAPE):
                varying.update(filter(None, node.output))
            if not varying.isdisjoint(node.input[_SIZED_BY_VALUES.get(node.op_type, slice(0))]):
                cause = cause or node.op_type
            for name in filter(None, node.output):
                if cause and not all(isinstance(size, int) for size in shapes.get(name, ("",))):
                    causes[name] = cause
        return causes
