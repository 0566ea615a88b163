"""`POST /run/NAME`: what it reads, what it gives, and what it says of bad input."""

import dataclasses
import gzip
import io
import json
import tracemalloc
import zipfile
import zlib
from typing import Annotated

import numpy as np
import numpy.typing as npt
import pytest
from PIL import Image
from support.servers import EVENTS, events, npy, refusal, serving
from support.udfs import emit, pair, relay

import dflowc as df

MAX_BODY = 2**20


def described(value):
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value]
    return list(map(described, value)) if isinstance(value, list) else value


def taking(annotation, **options):
    def describe(x):
        return described(x)

    describe.__annotations__["x"] = annotation
    return df.graph(lambda x: df.pyflow(describe, **options)(x))


def array(dtype, shape=None):
    return Annotated[np.ndarray, df.Spec(dtype, shape)]


@dataclasses.dataclass
class Box:
    corner: np.ndarray


class Label(str):
    pass


RESULTS = {
    "numbers": lambda: {"a": np.float32(0.5), np.int64(2): [np.bool_(True), np.float64("nan"), float("inf")]},
    "others": lambda: (Box(np.arange(2)), b"\xff\x00", Label("cat"), np.str_("é"), None),
    "keys": lambda: {None: b"\xff", True: np.array([np.nan])},
    "skip": lambda: df.SKIP,
    "lock": object,
    "secret": lambda: open("/no/such/secret"),  # noqa: SIM115, PTH123
}


@df.pyflow(batch=df.Batch(4))
def totals(rows: array(np.float32, "n 2")):
    return rows.sum(axis=1)


@df.pyflow(native=True)
def double(x: array(np.int32, "n")):
    return x * 2


@df.pyflow
def lying(x) -> array(np.int8):
    return x


@df.pyflow
def strict(x: array(np.int8)):
    return x


@df.graph
def same_size(a: array(np.int8, "n"), b: array(np.int8, "n")):
    return pair(a, b)


@pytest.fixture(scope="module")
def client():
    models = {
        "any": taking(object),
        "floats": taking(array(np.float32, "n 2")),
        "bytes": taking(npt.NDArray[np.uint8]),
        "scalar": taking(array(np.float64, "")),
        "shaped": taking(array(None, "n")),
        "floating": taking(array(np.floating)),
        "texts": taking(array(np.str_)),
        "lists": taking(list[array(np.int16, "n")]),
        "optional": taking(array(np.int8) | None),
        "batched": df.graph(lambda row: totals(row)),
        "native": df.graph(lambda x: double(x)),
        "native later": df.graph(lambda x: double(relay(x))),
        "two": df.graph(lambda a, b: {"first": relay(a), "both": pair(a, b)}),
        "tuple": df.graph(lambda x: (relay(x), emit(x))),
        "items": df.graph(lambda x: emit(x)),
        "result": df.graph(lambda name: df.pyflow(lambda name: RESULTS[name](), name="make")(name)),
        "lying": df.graph(lambda x: lying(x)),
        "later": df.graph(lambda x: strict(relay(x))),
        "same size": same_size,
        "octets": df.graph(lambda x: df.pyflow(lambda x: x.view(np.uint8))(x)),
        "far": df.graph(lambda x: relay.options(placement="process")(x)),
    }
    with serving(models, max_body=MAX_BODY) as client:
        yield client


def image(size, kind="PNG"):
    Image.new("RGB", size, (1, 2, 3)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(content, method=zipfile.ZIP_DEFLATED, claimed_size=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.npy", content)
        archive.filelist[0].file_size = claimed_size or len(content)
    return file.getvalue()


def npy_claiming(shape):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


GOOD = [
    ("any", b'{"a": [1, "\xc3\xa9"]}', {"a": [1, "é"]}),
    (
        "any",
        b"\xef\xbb\xbf [\r\n1, NaN, 123456789012345678901234567890]\r\n",
        [1, None, 123456789012345678901234567890],
    ),
    ("any", b"null", None),
    ("any", b'"abcftypavif"', "abcftypavif"),
    ("any", npy(np.eye(2, dtype=np.int8).T), ["int8", [2, 2], [[1, 0], [0, 1]]]),
    ("any", npz(only=np.ones(1, bool)), ["bool", [1], [True]]),
    ("any", npy(np.array(["é"], ">U2")), [">U2", [1], ["é"]]),
    ("octets", npy(np.array([0, 255], np.uint8).view(bool)), [0, 1]),
    ("any", image((2, 1)), ["uint8", [1, 2, 3], [[[1, 2, 3]] * 2]]),
    ("floats", b"[[1, 2.5]]", ["float32", [1, 2], [[1, 2.5]]]),
    ("floats", b"[]", ["float32", [0, 2], []]),
    ("bytes", b"[0, 255]", ["uint8", [2], [0, 255]]),
    ("scalar", b"3", ["float64", [], 3]),
    ("shaped", b"[1, 2]", ["int64", [2], [1, 2]]),
    ("shaped", b"[1, 2.5]", ["float64", [2], [1, 2.5]]),
    ("floating", b"[1]", ["float64", [1], [1]]),
    ("texts", b'["a", "bc"]', ["<U2", [2], ["a", "bc"]]),
    ("lists", b"[[1], [2, 3]]", [["int16", [1], [1]], ["int16", [2], [2, 3]]]),
    ("optional", b"null", None),
    ("batched", b"[1, 2]", 3),
    ("native", b"[1, 2]", [2, 4]),
    ("two", b'{"b": 2, "a": 1}', {"first": 1, "both": [1, 2]}),
    ("two", b"[1, 2]", {"first": 1, "both": [1, 2]}),
    ("two", npz(a=np.array(1), b=np.array(2)), {"first": 1, "both": [1, 2]}),
    ("tuple", b"[1, 2]", [[1, 2], [1, 2]]),
    ("items", b"[]", []),
    ("result", b'"numbers"', {"a": 0.5, "2": [True, None, None]}),
    ("result", b'"others"', [{"corner": [0, 1]}, "/wA=", "cat", "é", None]),
    ("result", b'"keys"', {"null": "/w==", "true": [None]}),
    ("any", b'"\\ud83d"', "\ud83d"),
    ("result", b'"skip"', None),
]

BAD = [
    ("any", b"", 400, "io.parse", "the body is empty"),
    ("any", b'{"a":\n 1,}', 400, "io.parse", "at line 2, column 4"),
    ("any", b"hello", 400, "io.parse", "Expecting value at column 1"),
    ("any", '"é"'.encode("utf-16"), 400, "io.parse", "not JSON in UTF-8"),
    ("any", b"[" * 10_000, 400, "io.parse", "nested too deeply"),
    ("far", b"[" * 800 + b"]" * 800, 400, "io.parse", "is nested too deeply"),
    ("any", b"1" * 5000, 400, "io.parse", "digits"),
    ("any", b"[" + b"[]," * 100_000 + b"0]", 413, "resource.memory", "once its JSON is decoded"),
    ("any", b" " * (MAX_BODY + 1), 413, "resource.memory", "over the limit of 1,048,576 bytes"),
    ("any", npy(np.array([{}])), 400, "io.parse", "pickled objects"),
    ("any", npy(np.array([2**31], np.uint32).view("U1")), 400, "io.parse", "its text is not Unicode"),
    ("any", npz(a=np.array([2**31], np.uint32).view([("b", "U1")])), 400, "io.parse", "not Unicode"),
    ("any", npy(np.zeros(100))[:-8], 400, "io.parse", "cannot read the body"),
    ("any", npy_claiming((10**6, 10**6)), 400, "io.parse", "cannot read the body"),
    ("any", npy_claiming((10**9, 0)), 413, "resource.memory", "the shape of an array"),
    ("any", npz(a=np.zeros(MAX_BODY)), 413, "resource.memory", "once it is unpacked"),
    ("any", zipped(b"hello"), 400, "io.parse", "something other than arrays"),
    ("any", zipped(npy(np.zeros(1)), zipfile.ZIP_BZIP2), 400, "io.parse", "that NumPy does not write"),
    ("any", b"--a\r\nContent-Disposition: form-data\r\n\r\n\xff", 400, "io.parse", "a multipart form"),
    ("any", image((1000, 1000)), 413, "resource.memory", "1000 x 1000 pixels"),
    ("any", image((64, 64), "JPEG")[:-100], 400, "codec.failed", "damaged"),
    ("any", b"%PDF-1.4", 400, "codec.failed", "a PDF"),
    ("floats", b"[1, 2]", 400, "misconfig.type", "x must be float32[n 2], and is float32[2]"),
    ("floats", b"[[1, 2], [3]]", 400, "misconfig.type", "differ in length"),
    ("floats", b'[[1, "2"]]', 400, "misconfig.type", "got `str` - at `$[0][1]`"),
    ("floats", b"[[1, null]]", 400, "misconfig.type", "got `null`"),
    ("floats", b"[[1, 1e39]]", 400, "misconfig.type", "out of the range of float32"),
    ("floats", b"[" * 100 + b"]" * 100, 400, "misconfig.type", "x must be float32[n 2]"),
    ("floats", b"{}", 400, "misconfig.type", "and is dict"),
    ("floats", npy(np.zeros((1, 2))), 400, "misconfig.type", "and is float64[1 2]"),
    ("bytes", b"[256]", 400, "misconfig.type", "out of the range of uint8"),
    ("bytes", b"[1.5]", 400, "misconfig.type", "got `float`"),
    ("texts", json.dumps(["a" * 9000, *[""] * 9000]).encode(), 413, "resource.memory", "as an array"),
    ("two", b'{"a": 1, "\\ud800": 2}', 400, "misconfig.graph_shape", "the graph takes a, b"),
    ("same size", b"[[1], [1, 2]]", 400, "misconfig.type", "b must be int8[n] with n = 1, and is int8[2]"),
    ("later", b"1", 400, "misconfig.type", "strict takes int8[...], and got int"),
    ("native later", b"1", 400, "misconfig.type", "double takes int32[n], and got"),
    ("lying", b"1", 500, "misconfig.type", "lying failed"),
    ("result", b'"lock"', 500, "misconfig.type", "the result is not JSON"),
    ("nothing", b"1", 404, "io.file_not_found", "are any, floats"),
]


@pytest.mark.parametrize(("model", "body", "result"), GOOD, ids=[case[0] for case in GOOD])
def test_a_body_gives(client, model, body, result):
    reply = client.post(f"/run/{model}", content=body)
    assert (reply.status_code, reply.headers["content-type"], reply.json()) == (
        200,
        "application/json",
        result,
    )


@pytest.mark.parametrize(("model", "body", "status", "code", "cause"), BAD, ids=[case[-1] for case in BAD])
def test_a_bad_body_is_refused_with_the_cause(client, model, body, status, code, cause):
    found = refusal(client.post(f"/run/{model}", content=body))
    assert found[:2] == (status, code) and cause in found[2] and ".py" not in found[2]


def test_a_zip_file_that_lies_about_its_size_is_not_unpacked_beyond_it(client):
    # The header of its array claims to be 4 GiB long.
    body = zipped(b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(50 * MAX_BODY), claimed_size=10**5)
    tracemalloc.start()
    try:
        assert refusal(client.post("/run/any", content=body))[:2] == (400, "io.parse")
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_BODY
    finally:
        tracemalloc.stop()


def test_a_large_body_gives_the_same_as_a_small_one(client):
    rows = np.arange(20_000, dtype=np.float32).reshape(-1, 2).tolist()
    assert client.post("/run/floats", json=rows).json() == ["float32", [10_000, 2], rows]


@pytest.mark.parametrize("shape", [(70_001,), (301, 101, 3), (2, 70_001)])
def test_a_large_array_in_a_result_is_written_whole(client, shape):
    large = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    expected = ["uint8", list(shape), large.tolist()]
    assert client.post("/run/any", content=npy(large)).json() == expected
    with client.stream("POST", "/run/any", content=npy(large), headers=EVENTS) as reply:
        assert events(reply) == [expected]


def test_a_body_of_unknown_length_is_refused_once_it_passes_the_limit(client):
    assert client.post("/run/any", content=iter([b"[1,", b"2]"])).json() == [1, 2]
    assert refusal(client.post("/run/any", content=iter([b" " * 4096] * 300)))[0] == 413


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body(client, encoding, compress):
    def post(body):
        return client.post("/run/any", content=body, headers={"content-encoding": encoding})

    assert post(compress(b"[1]")).json() == [1]
    assert refusal(post(compress(b" " * (50 * MAX_BODY))))[:2] == (413, "resource.memory")
    for damaged in (compress(b"[1]")[:-3], compress(b"[1]") + b"more", b"[1]"):
        assert refusal(post(damaged))[2].startswith(f"cannot decompress the body as {encoding}")


def test_an_unknown_encoding_and_a_wrong_method(client):
    assert refusal(client.post("/run/any", content=b"1", headers={"content-encoding": "br"}))[0] == 415
    assert (refusal(reply := client.get("/run/any"))[0], reply.headers["allow"]) == (405, "POST")


def test_the_text_of_an_exception_goes_to_the_log_alone(client, caplog):
    found = refusal(client.post("/run/result", json="secret"))
    assert found == (500, "runtime.udf_failed", "make failed; the server's log has the cause")
    assert "/no/such/secret" in caplog.text and "Traceback" in caplog.text


def test_items_come_as_events(client):
    def streamed(model, value):
        with client.stream("POST", f"/run/{model}", json=value, headers=EVENTS) as reply:
            return events(reply)

    assert streamed("items", ["a\n\ndata: b", 2]) == ["a\n\ndata: b", 2]
    assert streamed("items", []) == []
    assert sorted(streamed("tuple", [7]), key=str) == [{"output0": [7]}, {"output1": 7}]
    assert refusal(client.post("/run/items", json=3, headers=EVENTS))[:2] == (500, "runtime.udf_failed")
