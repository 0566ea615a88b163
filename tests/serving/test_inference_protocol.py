"""The Open Inference Protocol, through tritonclient and by hand."""

import json
import struct
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from support.servers import events, refusal, serving
from support.udfs import emit, pair, relay
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import dflowc as df

Rows = Annotated[np.ndarray, df.Spec(np.float32, "n 3")]
NUMBERS = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]


@df.pyflow
def scale(rows: Rows) -> tuple[Rows, Annotated[np.ndarray, df.Spec(np.int64, "")]]:
    return rows * 2, np.int64(len(rows))


@df.graph
def scaled(rows):
    doubled, count = scale(rows)
    return {"doubled": doubled, "count": count}


@df.pyflow
def words(text, shout=False):
    for word in text.split():
        if word == "fail":
            raise ValueError(word)
        yield word.upper() if shout else word + df.context().attributes.get("end", "")


@df.pyflow(per="stream")
class Count:
    count = 0

    def __call__(self, _):
        self.count += 1
        return self.count


@pytest.fixture(scope="module")
def client():
    models = {
        "echo": df.graph(lambda x: relay(x)),
        "scaled": scaled,
        "pair": df.graph(lambda a, b: (relay(b), pair(a, b))),
        "words": df.graph(lambda text: words(text)),
        "shout": df.graph(lambda text, loud: words(text, loud)),
        "count": df.graph(lambda x: Count()(x)),
        "show": df.graph(lambda x: df.pyflow(lambda x: repr(x))(x)),
        "eval": df.graph(lambda x: df.pyflow(lambda x: VALUES[x][0])(x)),
        "items": df.graph(lambda x: emit(x)),
    }
    with serving(models, max_body=2**20) as client:
        yield client


@pytest.fixture
def tritonclient(client):
    with triton.InferenceServerClient(client.base_url.netloc.decode()) as connected:
        yield connected


def given(name, array, is_binary=True):
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=is_binary)
    return tensor


def test_metadata_and_health(tritonclient):
    assert tritonclient.is_server_live() and tritonclient.is_server_ready()
    assert tritonclient.is_model_ready("scaled", "1") and not tritonclient.is_model_ready("other")
    assert "binary_tensor_data" in tritonclient.get_server_metadata()["extensions"]
    assert tritonclient.get_model_metadata("scaled") == {
        "name": "scaled",
        "versions": ["1"],
        "platform": "dflowc",
        "inputs": [{"name": "rows", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [
            {"name": "doubled", "datatype": "FP32", "shape": [-1, 3]},
            {"name": "count", "datatype": "INT64", "shape": []},
        ],
    }
    assert tritonclient.get_model_config("echo")["input"] == [
        {"name": "x", "data_type": "TYPE_STRING", "dims": [-1]}
    ]
    assert {"name": "echo", "version": "1", "state": "READY"} in tritonclient.get_model_repository_index()


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_each_datatype_comes_back_as_it_went(tritonclient, dtype, is_binary):
    kind = np.dtype(dtype).kind
    limits = np.iinfo(dtype) if kind in "iu" else np.finfo(dtype) if kind == "f" else np.iinfo(np.uint8)
    array = np.array(
        [[limits.min, limits.max, 0], [1, *([np.nan, -np.inf] if kind == "f" else [0, 1])]], dtype
    )
    wanted = [triton.InferRequestedOutput("output0", binary_data=is_binary)]
    for each in (array, array[:0], array[0, 1, ...]):
        result = tritonclient.infer("echo", [given("x", each, is_binary)], outputs=wanted).as_numpy("output0")
        np.testing.assert_array_equal(result, each, strict=True)


@pytest.mark.parametrize("is_binary", [True, False])
def test_texts_arrive_as_str_or_as_lists(tritonclient, is_binary):
    def shown(texts):
        tensor = given("x", np.array(texts, object), is_binary)
        return tritonclient.infer("show", [tensor]).as_numpy("output0")[0].decode()

    assert shown(["é".encode()]) == "'é'"
    assert shown([[b"a", b""], [b"b", b"c"]]) == "[['a', ''], ['b', 'c']]"
    if is_binary:
        assert shown([b"\xff\x00"]) == r"b'\xff\x00'"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_named_outputs_of_both_kinds_and_an_id(tritonclient, compression):
    rows = np.arange(90_000, dtype=np.float32).reshape(-1, 3)
    outputs = [
        triton.InferRequestedOutput("count", binary_data=False),
        triton.InferRequestedOutput("doubled"),
    ]
    result = tritonclient.infer(
        "scaled", [given("rows", rows)], "1", outputs, "r-7", request_compression_algorithm=compression
    )
    assert (result.get_response()["id"], result.as_numpy("count")) == ("r-7", len(rows))
    np.testing.assert_array_equal(result.as_numpy("doubled"), rows * 2)


def test_tensors_that_follow_each_other_are_unaligned(tritonclient):
    a, b = np.array([True, False, True]), np.array([1.5, -2])
    result = tritonclient.infer("pair", [given("a", a), given("b", b)])
    np.testing.assert_array_equal(result.as_numpy("output0"), b)
    assert json.loads(result.as_numpy("output1")[0]) == [a.tolist(), b.tolist()]


def test_a_sequence_keeps_its_state_until_it_ends(tritonclient, client):
    def count(**parameters):
        return tritonclient.infer("count", [given("x", np.zeros(1))], **parameters).as_numpy("output0")

    assert [count(), count()] == [1, 1]
    assert [count(sequence_id=7, sequence_start=True), count(sequence_id="ann"), count(sequence_id=7)] == [
        1,
        1,
        2,
    ]
    assert client.post("/run/count?sequence_id=7", json=0).json() == 3
    assert [count(sequence_id=7, sequence_end=True), count(sequence_id=7), count(sequence_id="ann")] == [
        4,
        1,
        2,
    ]


def test_the_client_raises_the_server_s_message(tritonclient):
    with pytest.raises(InferenceServerException, match=r"rows must be float32\[n 3\], and is float64\[1 3\]"):
        tritonclient.infer("scaled", [given("rows", np.zeros((1, 3)))])


VALUES = {
    "float": (0.5, "FP64", [], [0.5]),
    "ints": ([[1, 2], [3, 4]], "INT64", [2, 2], [1, 2, 3, 4]),
    "mixed numbers": ((1, 2.5), "FP64", [2], [1, 2.5]),
    "arrays": ([np.ones(2, np.int8)] * 2, "INT8", [2, 2], [1] * 4),
    "large": (np.arange(70_000).reshape(2, -1), "INT64", [2, 35_000], list(range(70_000))),
    "large in a dict": ({"a": np.ones(70_000, int)}, "BYTES", [1], ['{"a":[' + "1," * 69_999 + "1]}"]),
    "big-endian": (np.ones(1, ">i2"), "INT16", [1], [1]),
    "bfloat16": (np.array([1.5], ml_dtypes.bfloat16), "BF16", [1], [1.5]),
    "texts": (np.array([["a"], ["é"]]), "BYTES", [2, 1], ["a", "é"]),
    "dict": ({"a": np.ones(1)}, "BYTES", [1], ['{"a":[1.0]}']),
    "ragged": ([[1], [2, 3]], "BYTES", [1], ["[[1],[2,3]]"]),
    "number and text": ([1, "a"], "BYTES", [1], ['[1,"a"]']),
    "int that a float would round": ([2**53 + 1, 0.5], "BYTES", [1], ["[9007199254740993,0.5]"]),
}


def request_for(datatype="FP32", shape=(1, 3), name="rows", **fields):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, **fields}]}


@pytest.mark.parametrize("name", VALUES)
def test_a_result_becomes_a_tensor(client, name):
    request = request_for("BYTES", [1], "x", data=[name])
    [output] = client.post("/v2/models/eval/infer", json=request).json()["outputs"]
    assert (output["datatype"], output["shape"], output["data"]) == VALUES[name][1:]


def post(client, model, request, binary=None, length=None):
    header = json.dumps(request).encode() if request else b""
    headers = {} if binary is None else {"inference-header-content-length": length or str(len(header))}
    return client.post(f"/v2/models/{model}/infer", content=header + (binary or b""), headers=headers)


def sized(size, **fields):
    return request_for(parameters={"binary_data_size": size}, **fields)


def test_nested_data_and_a_raw_body(client):
    assert post(client, "scaled", request_for(data=[[1, 2, 3]])).json()["outputs"][0]["data"] == [2, 4, 6]
    reply = post(client, "scaled", None, np.ones((2, 3), np.float32).tobytes())
    binary = reply.content[int(reply.headers["inference-header-content-length"]) :]
    assert binary == np.full(6, 2, np.float32).tobytes() + struct.pack("<q", 2)


TEXT = {"datatype": "BYTES", "name": "x", "shape": [2]}
BAD = {
    "Expected `object`, got `array`": ("scaled", [1]),
    "missing required field `inputs`": ("scaled", {"id": "a"}),
    "the input rows is missing": ("scaled", {"inputs": []}),
    "'x' is unknown; the model's inputs are rows": ("scaled", request_for(name="x", data=[])),
    "is given twice": ("scaled", {"inputs": request_for(data=[1, 2, 3])["inputs"] * 2}),
    "the output 'y' is unknown": ("scaled", request_for(data=[1, 2, 3]) | {"outputs": [{"name": "y"}]}),
    "'classification' is not supported": (
        "scaled",
        request_for(data=[1, 2, 3]) | {"outputs": [{"name": "count", "parameters": {"classification": 2}}]},
    ),
    "which is none of BOOL": ("scaled", request_for("FLOAT", data=[])),
    "none of them negative": ("scaled", request_for(shape=[-1, 3], data=[1, 2, 3])),
    "at `$.inputs[0].shape[0]`": ("scaled", request_for(shape=[10**4000] * 2, data=[1])),
    "either data or": ("scaled", request_for()),
    "so 3 elements, but its data has 2": ("scaled", request_for(data=[1, 2])),
    "nested as [3, 1]": ("scaled", request_for(data=[[1], [2], [3]])),
    "is not INT8: a number is out of the range": ("echo", request_for("INT8", [1], "x", data=[200])),
    "3,000,000,000,000 elements, but its binary data has 12 bytes": (
        "scaled",
        sized(12, shape=[10**12, 3]),
        bytes(12),
    ),
    "is 13, and 12 bytes are left": ("scaled", sized(13), bytes(12)),
    "is -1": ("scaled", sized(-1), bytes(12)),
    "1 bytes after its last tensor": ("scaled", sized(12), bytes(13)),
    "must be a number up to": ("scaled", sized(12), bytes(12), "9" * 5000),
    "element 1 of x runs past": ("echo", sized(9, **TEXT), b"\1\0\0\0a\xff\xff\xff\xff"),
    "its binary data has 1": ("echo", sized(5, **TEXT), b"\1\0\0\0a"),
    "ask for it with binary_data": ("echo", sized(9, **TEXT), b"\1\0\0\0\xff\0\0\0\0"),
    "its binary data has 13 bytes": ("scaled", None, bytes(13)),
    "for a model with one input": ("pair", None, bytes(4)),
    "sequence_id must be": (
        "scaled",
        request_for(data=[1, 2, 3]) | {"parameters": {"sequence_id": "a" * 65}},
    ),
    "timeout must be": ("scaled", request_for(data=[1, 2, 3]) | {"parameters": {"timeout": -1}}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_gets_400_and_its_cause(client, cause):
    status, _, text = refusal(post(client, *BAD[cause]))
    assert status == 400 and cause in text


def test_an_empty_tensor_cannot_claim_endless_rows(client):
    assert refusal(post(client, "echo", request_for(name="x", shape=[10**12, 0], data=[])))[0] == 413


def test_generate_joins_the_items_and_passes_other_keys_on(client):
    def generate(model, **request):
        return client.post(f"/v2/models/{model}/generate", json=request)

    heading = {"model_name": "words", "model_version": "1", "id": "7"}
    assert generate("words", id="7", text_input="a b", end=5).json() == heading | {"text_output": "a5b5"}
    assert generate("words", text_input="a", parameters={"end": "!"}).json()["text_output"] == "a!"
    assert generate("shout", text_input="a", loud=True).json()["text_output"] == "A"
    assert refusal(generate("words", prompt="a")) == (400, "io.parse", "the request has no text_input")


def test_a_late_failure_is_an_error_event(client):
    with client.stream("POST", "/v2/models/words/generate_stream", json={"text_input": "a b fail"}) as reply:
        *items, error = events(reply)
    assert [item["text_output"] for item in items] == ["a", "b"] and error["code"] == "runtime.udf_failed"
