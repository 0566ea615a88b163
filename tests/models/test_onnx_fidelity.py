"""An ONNX node gives what ONNX Runtime alone gives, or is refused at the start."""

import types

import numpy as np
import onnx
import onnxruntime
import pytest
from support.helpers import deploy_file, raises
from support.models import from_text, save_model, write_archive
from support.udfs import one_node

import dflowc as df

ROWS = np.float32([[0.9, 0.8, 0], [0, 0, 0], [0, 0.7, 0]])
BATCH = df.Batch(3, timeout=10)


@pytest.fixture
def model(tmp_path):
    return lambda text, **metadata: from_text(tmp_path / "m.onnx", text, metadata)


def bare(path, **feed):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


def graph_of(path, **options):
    return one_node(df.onnx_model(path, **options))


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        ("float[1,3]", "y = Relu(x)"),
        ("float[n]", "y = Relu(x)"),
        ("float", "y = Relu(x)"),
        ("float[n,7]", "y = com.microsoft.Gelu(x)"),
        ("float[n,3]", "y = Squeeze(x)"),
    ],
)
def test_a_declared_output_shape_is_only_a_hint(model, declared, body):
    path = model(f"(float[n,3] x) => ({declared} y) {{ {body} }}")
    with graph_of(path).start() as run:
        for x in (ROWS, ROWS[:1]):
            np.testing.assert_array_equal(run(x), bare(path, x=x)[0], strict=True)


def test_an_output_shape_that_the_operators_confirm_is_validated(tmp_path):
    ports = [("x", "float32", ["n", 3])], [("y", "float32", ["n", 2000])]
    weights = {"w": np.ones((3, 2000), np.float32)}
    wide = df.onnx_model(save_model(tmp_path / "m.onnx", [("MatMul", ["x", "w"], "y")], *ports, weights))
    [issue] = df.graph(lambda x: wide(wide(x))).validate().issues
    assert issue.code == "misconfig.type" and "2000]" in issue.detail


@pytest.mark.any_placement
def test_strings_arrive_whole_in_every_form(model):
    path, texts = model("(string[n] x) => (string[n] y) { y = Identity(x) }"), ["ann", "b\0b", "cé"]
    encoded = [each.encode() for each in texts]
    with graph_of(path).start() as run:
        for x in (
            texts,
            encoded,
            np.array(texts),
            np.array(texts, ">U3"),
            np.array(encoded),
            np.array(encoded, object),
        ):
            assert run(x).tolist() == df.onnx_model(path)(x).tolist() == texts
        with raises("runtime.udf_failed", "UTF-8"):
            run([b"\xff"])
        with raises("runtime.udf_failed", "tensor(double)"):
            run(np.ones(2))


@pytest.mark.any_placement
def test_strings_are_batched(model):
    with graph_of(model("(string[n] x) => (string[n] y) { y = Identity(x) }"), batch=BATCH).start() as run:
        assert list(run.map(["ann", np.array(b"bob"), b"cy"])) == ["ann", "bob", "cy"]
        assert run.stats()["nodes"]["m"]["calls"] == 1
    with graph_of(
        model("(string[n,k] x) => (string[n,k] y) { y = Identity(x) }"), batch=BATCH
    ).start() as run:
        rows = [np.array([b"ann"]), np.array(["bob"], object), ["c"], ["d"], np.array(["e", "f"]), ["g"]]
        found = [each.tolist() for each in run.map(rows)]
        assert found == [["ann"], ["bob"], ["c"], ["d"], ["e", "f"], ["g"]]


@pytest.mark.any_placement
def test_sequences(model):
    path = model("(seq(float[n]) x) => (seq(float[n]) y) { y = SequenceErase(x) }")
    with graph_of(path).start() as run:
        for call in (run, df.onnx_model(path)):
            for x in (list(ROWS), tuple(ROWS)):
                np.testing.assert_array_equal(call(x), bare(path, x=list(ROWS))[0])
            with raises("misconfig.type", ">f4"):
                call(list(ROWS.astype(">f4")))


def test_maps(model):
    body = 'y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)'
    path = model(f"(map(string, float) x) => (float[1,2] y) {{ {body} }}")
    assert graph_of(path).run({"b": 2.0}).tolist() == [[0, 2]]


@pytest.mark.any_placement
def test_a_classifier_s_dicts_are_dealt_out_with_its_labels(model):
    path = model("""(float[?,3] x) => (int64[?] y, seq(map(int64, float)) p) {
        y = ArgMax<axis = 1, keepdims = 0>(x)
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(x) }""")
    with graph_of(path, batch=BATCH).start() as run:
        assert [tuple(each) for each in run.map(ROWS)] == list(zip(*bare(path, x=ROWS), strict=True))


@pytest.mark.any_placement
def test_an_optional_may_be_none_or_left_out(model):
    udf = df.onnx_model(
        model("""(float[n,3] x, optional(float[n,3]) mask) => (bool has, optional(float[n,3]) same) {
        has = OptionalHasElement(mask)
        same = Identity(mask) }""")
    )
    with df.graph(lambda x, mask: udf(x, mask)).start() as run:
        assert tuple(run(ROWS, None)) == (False, None)
        has, same = run(ROWS, ROWS)
        assert has and same.tolist() == ROWS.tolist()
    assert not df.graph(lambda x: udf(x).has).run(ROWS) and not udf(ROWS).has


@pytest.mark.parametrize("dtype", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4"])
@pytest.mark.parametrize("ports", ["({}[n] x) => (float[n] y)", "(float[n] x) => (seq({}[n]) y)"])
def test_a_dtype_that_numpy_lacks_is_refused(model, dtype, ports):
    path = model(ports.format(dtype) + "{ y = Identity(x) }")
    for use in (graph_of(path).start, lambda: df.onnx_model(path)(ROWS)):
        with raises("misconfig.type", dtype):
            use()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_input_with_an_initializer_is_a_weight(model, is_sparse):
    path = model("(float[n,3] x, float[1] k) => (float[n,3] y) <float[1] k = {2}> { y = Mul(x, k) }")
    if is_sparse:
        whole = onnx.load(path)
        indices = onnx.numpy_helper.from_array(np.int64([0]))
        whole.graph.sparse_initializer.add(values=whole.graph.initializer.pop(), indices=indices, dims=[1])
        onnx.save(whole, path)
    np.testing.assert_array_equal(graph_of(path).run(ROWS), ROWS * 2)
    with raises("misconfig.graph_shape", "initializer"):
        df.graph(lambda x: df.onnx_model(path)(x, k=x)).start()


def test_a_provider_that_takes_no_operator(model):
    path = model("(float[n,3] x) => (float[n,3] y) { y = Relu(x) }")
    with raises("runtime.init_failed", "takes none"):
        graph_of(path, providers=["AzureExecutionProvider"]).start()
    with graph_of(path, providers=["AzureExecutionProvider", "CPUExecutionProvider"]).start() as run:
        assert run.stats()["nodes"]["m"]["device"] == "cpu"


def test_replicas_on_threads_get_their_own_devices(model, tmp_path, monkeypatch):
    asked = []

    class Recording(onnxruntime.InferenceSession):
        """Stands in for CUDA, and computes on the CPU."""

        def __init__(self, path, options, providers, **keywords):
            asked.extend(settings["device_id"] for _, settings in providers)
            super().__init__(path, options, ["CPUExecutionProvider"], **keywords)

        def get_providers(self):
            return [cuda]

        def get_provider_graph_assignment_info(self):
            return [types.SimpleNamespace(ep_name=cuda)]

    cuda = "CUDAExecutionProvider"
    monkeypatch.setattr(onnxruntime, "InferenceSession", Recording)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda])
    graph = graph_of(model("(float[n] x) => (float[n] y) { y = Relu(x) }"), providers=[cuda])
    with graph.start(deploy=deploy_file(tmp_path, m={"placement": "thread", "devices": "1,3"})):
        assert sorted(asked) == ["1", "3"]


# Shape inference does not know this operator.
OPAQUE = "com.microsoft.Gelu"
# As in PyTorch's exports, operators compute the widths.
PADDED = "<int64[4] w = {0, 1, 0, -1}> { widths = Abs(w)  padded = Pad(x, widths)"
FOUND = "m = Cast<to = 9>(x)  f = Flatten<axis = 0>(m)  s = Squeeze(f)"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"(float[b,3] x) => (float[found] y) {{ {FOUND} y = Compress(x, s) }}", "through Compress"),
        (
            f"(float[b,3] x) => (float[b] y) {{ {FOUND} c = Compress(x, s) y = {OPAQUE}(c) }}",
            "through Compress",
        ),
        ("(float[b,3] x) => (int64[b,2] y) { i = NonZero(x) y = Transpose(i) }", "through NonZero"),
        ("(float[b,3] x) => (float[b,3] y) { y = Transpose(x) }", "other than its first"),
        ("(float[b,3] x) => (float[b,b] y) { t = Transpose(x) y = MatMul(x, t) }", "other than its first"),
        ("(float[b,3] x) => (float[b] y) { y = ai.onnx.ml.Scaler<scale = [1.0], offset = [0.0]>(x) }", None),
        (
            "(float[b,b] x) => (float[b] y) <int64[1] a = {0}> { y = ReduceSum<keepdims = 0>(x, a) }",
            "no first axis",
        ),
        ("(float[b,3] x) => (float[b] y) <int64[1] a = {-1}> { y = Reshape(x, a) }", "no first axis"),
        (f"(float[b,k] x) => (float[k,b] y) {{ t = {OPAQUE}(x) y = Transpose(t) }}", "cannot be shown"),
        (f"(float[b,3] x) => (float[?,b] y) {{ t = {OPAQUE}(x) y = Transpose(t) }}", "cannot be shown"),
        ("(float[b,3] x) => (seq(float[]) y) { y = SplitToSequence<axis = 1>(x) }", "not a tensor"),
        ("(seq(float[3]) x) => (float[b] y) { y = ConcatFromSequence<axis = 0>(x) }", "not a tensor"),
        ("(float[time,batch] x) => (float[time,batch] y) { y = Relu(x) }", "float32[time batch]"),
        ("(float[b,3] x) => (float[b,3] y) { y = Softmax<axis = 0>(x) }", "Softmax works across"),
        ("(float[b,3] x) => (float[b,3] y) { m = ReduceMax(x) y = Div(x, m) }", "ReduceMax works across"),
        ("(float[b,3] x) => (float[b,3] y) <int64[1] a = {1}> { m = ReduceMean(x, a) y = Sub(x, m) }", None),
        ("(float[b,3] x) => (float[b,3] y) { y = Softmax(x) }", None),
        (
            "(float[b,1,1] x) => (float[b,1,1,1] y) <float[1,1,1] w = {1}> { y = RNN<hidden_size = 1>(x, w, w) }",
            "RNN works across",
        ),
        (f"(float[b,k] x) => (float[?,?] y) {PADDED} y = Relu(padded) }}", None),
        (
            f"(float[b,k] x) => (float[b,?] y) {PADDED} y = Softmax<axis = 0>(padded) }}",
            "Softmax works across",
        ),
        ("(float[b,3] x) => (float[other,3] y) { y = Relu(x) }", None),
        ("(float[b,3] x) => (float[1,3] y) { y = Relu(x) }", None),
        ("(float[b,k] x) => (float[?,?] y) { y = Flatten(x) }", None),
        (f"(float[b,k] x) => (float[b,k] y) {{ y = {OPAQUE}(x) }}", None),
        (f"(float[?,3] x) => (float[?,3] y) {{ y = {OPAQUE}(x) }}", None),
        (f"(float[b,k] x) => (float[b,k] y) {{ g = {OPAQUE}(x) s = Shape(g) y = Reshape(g, s) }}", None),
    ],
)
def test_a_batch_needs_one_row_for_each_member(model, text, reason):
    graph = graph_of(path := model(text), batch=BATCH)
    if reason:
        [issue] = graph.validate().issues
        assert issue.code == "misconfig.option" and reason in issue.message
        return
    with graph.start() as run:
        np.testing.assert_array_equal(list(run.map(ROWS)), bare(path, x=ROWS)[0])


def test_a_bundle_opens_although_its_model_is_now_refused(model, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("dflowc._models.onnx.batch_problem", lambda _: None)
        earlier_release.setattr("dflowc._models.onnx_file._unsupported_type", lambda _: None)
        mixing = model("(float[b,3] x) => (float[b,3] y) { y = Softmax<axis = 0>(x) }")
        graph_of(mixing, batch=BATCH).save(tmp_path / "option")
        graph_of(model("(float[b,3] x) => (bfloat16[b,3] y) { y = Cast<to = 16>(x) }")).save(
            tmp_path / "type"
        )
    for code, reason in (("option", "Softmax works across"), ("type", "bfloat16")):
        graph = df.load(tmp_path / code)
        with raises(f"misconfig.{code}", reason):
            graph.start()


def archive(path, **head):
    contract = {
        "format_version": 1,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [1, 3, 2, 4], "layout": "NCHW"}],
        "preprocessing": {"resize": "stretch"},
        "postprocessing": head,
        "labels": ["cat", "dog"],
    }
    members = {"contract.json": contract, "model.onnx": path.read_bytes()}
    return write_archive(path.with_suffix(".tar.gz"), members)


HEAD = "(float[1,3,2,4] x) => (float[1,4,6] y) <int64[3] s = {1, 4, 6}> { y = Reshape(x, s) }"
# The best score of each box and its class, after its corners.
END_TO_END = """(float[1,3,2,4] x) => (float[1,4,6] y) <int64[3] s = {1, 4, 6}, int64[2] parts = {4, 2}, int64[1] k = {1}> {
    rows = Reshape(x, s)
    boxes, scores = Split<axis = 2>(rows, parts)
    best, at = TopK(scores, k)
    index = Mod(at, k)
    label = Cast<to = 1>(index)
    y = Concat<axis = 2>(boxes, best, label) }"""


@pytest.mark.parametrize(
    ("text", "metadata", "reason"),
    [
        (HEAD, {"end2end": "True"}, "end-to-end"),
        (HEAD, {"args": "{'batch': 1, 'nms': True}"}, "end-to-end"),
        (END_TO_END, {}, "end-to-end"),
        (HEAD, {"task": "obb"}, "task is obb"),
        (HEAD, {"description": "Ultralytics rtdetr-l model"}, "RT-DETR"),
        (HEAD, {"names": "{0: 'cat'}"}, "2 labels, but the model's metadata names 1"),
    ],
)
def test_a_yolo_head_that_would_be_misread_is_refused(model, text, metadata, reason):
    opened = df.Model(archive(model(text, **metadata), kind="yolo", layout="boxes_first"))
    assert opened.inference.validate().ok
    with raises("io.parse", reason):
        opened.graph.start()


def test_metadata_that_agrees_with_the_contract_is_accepted(model):
    path = model(HEAD, end2end="False", task="detect", names="{0: 'Katze', 1: 'Hund'}", args="{not Python")
    assert df.Model(archive(path, kind="yolo", layout="boxes_first")).contract["labels"] == ["cat", "dog"]


def test_an_activation_is_not_applied_twice(model):
    text = """(float[1,3,2,4] x) => (float[1,2] y) <int64[2] at = {0, 1}> {
        flat = Flatten(x)  two = Gather<axis = 1>(flat, at)  p = %s(two)  y = Identity(p) }"""
    with raises("io.parse", "through Softmax already"):
        df.Model(archive(model(text % "Softmax"), kind="classification", activation="softmax")).graph.start()
    for operator, activation in (("Softmax", "none"), ("LogSoftmax", "softmax")):
        path = archive(model(text % operator), kind="classification", activation=activation)
        assert df.Model(path).contract["postprocessing"]["activation"] == activation
