"""Seeded damage to good requests. The parsers may refuse any of it, and must raise nothing else."""

import contextlib
import gzip
import io
import json
import os
import random
import zlib
from typing import Annotated

import numpy as np
import pytest
from PIL import Image
from support.servers import npy
from support.udfs import relay

import dflowc as df
from dflowc.serving import _bodies, _inference, _json, _tensors
from dflowc.serving._refusals import Refusal
from dflowc.serving._signature import Signature

ROUNDS = int(os.environ.get("DFLOWC_TEST_FUZZ_ROUNDS", "1500"))
MAX_BODY = 2**16
ODD_VALUES = [
    *(
        None,
        True,
        0,
        -1,
        1,
        3,
        2**31,
        2**64,
        -(2**70),
        10**400,
        0.5,
        1e308,
        float("nan"),
        "",
        "x",
        "\ud800",
        "\0",
    ),
    *([], {}, [[]], [0], [0, 2**62], [[1], 2], [1] * 33, ["a", "b"], [[["a"]]], {"binary_data_size": 4}),
    *_tensors.DTYPES,
    "BYTES",
]
SPECS = [
    *((np.float32, "n 3"), (np.uint8, None), (None, "n"), (np.str_, None), (np.bytes_, "n"), (object, None)),
    *((np.integer, ""), ("<U2", None), ("bfloat16", None), (np.complex64, None), ("datetime64[s]", None)),
    (np.float16, "0 n"),
]


def signature_for(annotation):
    def graph(x):
        return relay(x)

    graph.__annotations__["x"] = annotation
    return Signature("m", df.graph(graph)._program().module)


@pytest.fixture(scope="module")
def signatures():
    arrays = [Annotated[np.ndarray, df.Spec(*parts)] for parts in SPECS]
    return list(map(signature_for, [object, list[str], list[arrays[0]], *arrays]))


def with_odd_values(rng, value, chance=0.06):
    if rng.random() < chance:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: with_odd_values(rng, each) for key, each in value.items() if rng.random() > 0.02}
    return [with_odd_values(rng, each) for each in value] if isinstance(value, list) else value


def damaged(rng, body):
    body = bytearray(body)
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randrange(len(body) + 1)
        body[at : at + rng.choice([0, 1, 1, 8, len(body)])] = rng.choice(
            [b"", rng.randbytes(1), b"\xff" * 4, b"9"]
        )
    return bytes(body)


def check(parse, signature, *arguments):
    """What is accepted must also be fit to send back. Gives whether it was accepted."""
    with contextlib.suppress(Refusal, df.DflowError):
        found = parse(*arguments, signature, MAX_BODY)
        values = getattr(found, "values", found)
        signature.check(values)
        for tensor in map(_tensors.to_tensor, values):
            tensor.binary()
            _json.encode(tensor.json_data("x"))
        return True
    return False


def test_infer(signatures):
    rng, accepted = random.Random(1), 0
    seeds = [
        ({"datatype": "FP32", "shape": [2, 3], "data": [[1, 2, 3], [4, 5, 6]]}, b""),
        ({"datatype": "BYTES", "shape": [2], "data": ["a", "bc"]}, b""),
        ({"datatype": "UINT8", "shape": [4], "parameters": {"binary_data_size": 4}}, bytes(4)),
        ({"datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 9}}, b"\1\0\0\0a\0\0\0\0"),
    ]
    for _ in range(ROUNDS):
        tensor, binary = rng.choice(seeds)
        request = {
            "id": "1",
            "inputs": [{"name": "x", **tensor}],
            "outputs": [{"name": "output0", "parameters": {}}],
        }
        header = json.dumps(with_odd_values(rng, request)).encode() if rng.random() < 0.9 else b""
        length = damaged(rng, b"%d" % len(header)) if rng.random() < 0.1 else b"%d" % len(header)
        accepted += check(
            _inference.parse_request, rng.choice(signatures), header + damaged(rng, binary), length
        )
    assert accepted > ROUNDS / 50


def test_generate(signatures):
    rng = random.Random(2)
    requests = (
        with_odd_values(rng, {"id": "1", "text_input": [1], "parameters": {"a": 1}}) for _ in range(ROUNDS)
    )
    bodies = (damaged(rng, json.dumps(each).encode()) for each in requests)
    assert sum(check(_inference.parse_prompt, rng.choice(signatures), body) for body in bodies) > ROUNDS / 50


@pytest.mark.filterwarnings("ignore")
def test_run(signatures):
    rng, accepted, files = random.Random(3), 0, [npy(np.ones((2, 3), np.float32)), npy(np.array(["a"]))]
    np.savez_compressed(file := io.BytesIO(), x=np.ones(3))
    files.append(file.getvalue())
    for kind in ("PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP", "PPM"):
        Image.new("RGB", (3, 2)).save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    for _ in range(ROUNDS):
        body = rng.choice([rng.choice(files), json.dumps(with_odd_values(rng, [[1, 2, 3]], 0.3)).encode()])
        encoding, compress = rng.choice(
            [(b"identity", bytes), (b"gzip", gzip.compress), (b"deflate", zlib.compress)]
        )

        def read(body, signature, max_body, encoding=encoding):
            return _bodies.read(_bodies.decompress(body, encoding, max_body), signature, max_body)

        accepted += check(read, rng.choice(signatures), damaged(rng, compress(damaged(rng, body))))
    assert accepted > ROUNDS / 50
