import io
import json
import re
import tarfile

import numpy as np
import onnx
from onnx import helper, numpy_helper


def save_model(path, nodes, inputs, outputs, weights=None, **options):
    """A port is a name, a dtype and a shape."""

    def ports(entries):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, dtype, shape in entries
        ]

    constants = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    made = [
        helper.make_node(op, names, [output], **dict(attributes)) for op, names, output, *attributes in nodes
    ]
    graph = helper.make_graph(made, "test", ports(inputs), ports(outputs), constants)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path, **options
    )
    return path


def scaling(path, factor, **options):
    row = ("float32", ["batch size", 4])
    return save_model(
        path,
        [("Mul", ["x", "k"], "y")],
        [("x", *row)],
        [("y", *row)],
        {"k": np.full(4, factor, np.float32)},
        **options,
    )


def write_archive(path, members):
    """A member is bytes, JSON, or a TarInfo without content."""
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                tar.addfile(content)
                continue
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def names_a_private_module(bundle):
    """Whether the bundle's pickle imports a private module of dflowc. A mention in bundled source does not count."""
    return (
        re.search(rb"\x8c.dflowc\._", (bundle / "build/objects.pickle").read_bytes(), re.DOTALL) is not None
    )


def from_text(path, text, metadata=None):
    """Saves a graph that is written in ONNX's text syntax."""
    opsets = '"" : 19, "ai.onnx.ml" : 3, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> model {text}")
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path
