"""Model archives: their contracts, their heads, and what is refused."""

import copy
import gc
import json
import tarfile
import tempfile

import numpy as np
import pytest
from PIL import Image
from support.cli import dflowc_here, fails
from support.commands import dflowc
from support.helpers import FIXTURES, raises, versions_of, write
from support.models import names_a_private_module, save_model, write_archive
from support.native import assert_identical, graph_of, numbers, spec

import dflowc as df

COLOURS = {
    "format_version": 1,
    "name": "colours",
    "inputs": [{"name": "image", "dtype": "float32", "shape": [None, 3, 8, 8], "layout": "NCHW"}],
    "preprocessing": {"resize": "center_crop", "divisor": 255},
    "postprocessing": {"kind": "classification", "activation": "softmax", "top_k": 2},
    "labels": ["red", "green", "blü"],
}
BLUE = np.broadcast_to(np.uint8([0, 51, 255]), (20, 30, 3))


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The folder in which archives are unpacked, so that a test can see that nothing is left."""
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    return scratch


@pytest.fixture(scope="module")
def mean_colour(tmp_path_factory):
    nodes = [("ReduceMean", ["image"], "scores", ("axes", [2, 3]), ("keepdims", 0))]
    path = tmp_path_factory.mktemp("models") / "colours.onnx"
    return save_model(path, nodes, [("image", "float32", ["n", 3, 8, 8])], [("scores", "float32", ["n", 3])])


def archive_of(model, contract, folder):
    return write_archive(
        folder / "model.tar.gz", {"contract.json": contract, "model.onnx": model.read_bytes()}
    )


def assert_blue(found):
    assert [(each["label"], each["index"]) for each in found] == [("blü", 2), ("green", 1)]
    assert found[0]["score"] == pytest.approx(np.e / (1 + np.exp(0.2) + np.e))


def test_a_classifier_whole_and_in_parts(mean_colour, tmp_path, scratch):
    def use(model):
        assert_blue(model.run(BLUE))
        assert_blue(model.postprocess.run(model.inference.run(model.preprocess.run(BLUE))))
        assert "native" in model.graph.describe().splitlines()[1]
        model.graph.save(tmp_path / "bundle")

    use(df.Model(archive_of(mean_colour, COLOURS, tmp_path)))
    gc.collect()
    assert list(scratch.iterdir()) == []
    assert not names_a_private_module(tmp_path / "bundle")
    assert_blue(df.load(tmp_path / "bundle").run(BLUE))


def test_a_model_in_batches_on_executors(mean_colour, tmp_path):
    graph = df.Model(archive_of(mean_colour, COLOURS, tmp_path), batch=df.Batch(4), placement="process").graph
    gc.collect()
    with graph.start() as run:
        for found in run.map([BLUE] * 10):
            assert_blue(found)
        with raises("misconfig.type", "uint8[h w 3]"):
            run(BLUE.astype(np.float32))


def test_pack_and_run(mean_colour, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contract = write(
        tmp_path / "c.json", "\ufeff" + json.dumps({k: v for k, v in COLOURS.items() if k != "labels"})
    )
    (tmp_path / "labels.txt").write_bytes("\ufeffred\r\ngreen\r\nblü\r\n\r\n".encode())
    Image.fromarray(BLUE.copy()).save(tmp_path / "blue.png")
    for name in ("a", "b"):
        packed = dflowc_here("pack", mean_colour, contract, "--labels", "labels.txt", "-o", f"{name}.tar.gz")
        assert packed.returncode == 0
    assert (tmp_path / "a.tar.gz").read_bytes() == (tmp_path / "b.tar.gz").read_bytes()
    assert dflowc("run", "a.tar.gz", "-i", "blue.png", "-o", "out", cwd=tmp_path).returncode == 0
    assert_blue(json.loads((tmp_path / "out/000001.json").read_bytes()))
    fails(dflowc_here("pack", mean_colour, contract), "no labels")
    assert not (tmp_path / "colours.tar.gz").exists()


@pytest.mark.parametrize("fixture", versions_of("model"))
def test_an_archive_of_each_format_version_still_runs(fixture):
    """The fixtures stand for what users have stored, so they are never made again."""
    assert_blue(df.Model(FIXTURES / f"{fixture}.tar.gz").run(BLUE))


def test_preprocessing_does_what_the_contract_says(tmp_path):
    port = ("int8", [1, 4, 6, 3])
    model = save_model(tmp_path / "m.onnx", [("Identity", ["x"], "y")], [("x", *port)], [("y", *port)])
    levels = {"scale": 0.02, "zero_point": -5}
    contract = {
        "format_version": 1,
        "inputs": [
            {"name": "x", "dtype": "int8", "shape": port[1], "layout": "NHWC", "quantization": levels}
        ],
        "preprocessing": {
            "resize": "letterbox",
            "color": "BGR",
            "fill": 0,
            "mean": [10, 20, 30],
            "std": [50, 60, 70],
        },
    }
    image = numbers("uint8", 4, 4, 3)
    normal = (np.pad(image, ((0, 0), (1, 1), (0, 0)))[..., ::-1] - np.float32([10, 20, 30])) / np.float32(
        [50, 60, 70]
    )
    expected = np.clip(np.rint(normal / 0.02) - 5, -128, 127).astype(np.int8)[None]
    assert_identical(df.Model(archive_of(model, contract, tmp_path)).run(image), expected)


def detector(folder, outputs, head):
    """A model that gives the same outputs for any image. Its input is 100 high and 200 wide."""
    values = {
        name: np.asarray(value, getattr(value, "dtype", np.float32))[None] for name, value in outputs.items()
    }
    nodes = [("Identity", [f"{name}_"], name) for name in values]
    ports = [(name, value.dtype, value.shape) for name, value in values.items()]
    weights = {f"{name}_": value for name, value in values.items()}
    model = save_model(folder / "m.onnx", nodes, [("image", "uint8", [1, 100, 200, 3])], ports, weights)
    inputs = [{"name": "image", "dtype": "uint8", "shape": [1, 100, 200, 3], "layout": "NHWC"}]
    contract = {
        **COLOURS,
        "inputs": inputs,
        "preprocessing": {"resize": "letterbox"},
        "postprocessing": head,
        "labels": ["cat", "dog"],
    }
    return df.Model(archive_of(model, contract, folder))


# A cat, the same again, a dog in the same place, and nothing.
BOXES = np.float32([[100, 50, 40, 20], [101, 50, 40, 20], [100, 50, 40, 20], [10, 10, 5, 5]])
SCORES = np.float32([[0.9, 0.05], [0.8, 0.1], [0.2, 0.7], [0.1, 0.1]])
FRACTIONS, REST = BOXES / np.float32([200, 100, 200, 100]), 1 - SCORES.sum(1, keepdims=True)
ANCHOR = np.float32([0.4, 0.6, 0.1, 0.3])
OFFSETS = np.hstack(
    [(FRACTIONS[:, :2] - ANCHOR[:2]) / ANCHOR[2:] * 10, np.log(FRACTIONS[:, 2:] / ANCHOR[2:]) * 5]
)
NAMES = {"scores": "s", "boxes": "b"}


@pytest.mark.parametrize(
    ("outputs", "head"),
    [
        ({"o": np.hstack([BOXES, SCORES]).T}, {"kind": "yolo", "layout": "features_first"}),
        (
            {"o": np.hstack([BOXES, np.full((4, 1), 0.5, np.float32), SCORES * 2])},
            {"kind": "yolo", "layout": "boxes_first", "objectness": True},
        ),
        (
            {"b": OFFSETS, "s": np.rint(np.hstack([REST, SCORES]) * 100 + 3).astype(np.uint8)},
            {
                "kind": "ssd",
                **NAMES,
                "activation": "none",
                "anchors": [ANCHOR.tolist()] * 4,
                "quantization": {"s": {"scale": 0.01, "zero_point": 3}},
            },
        ),
        (
            {"s": np.log(np.hstack([SCORES, REST]))[[0, 2, 3]], "b": FRACTIONS[[0, 2, 3]]},
            {"kind": "detr", **NAMES},
        ),
    ],
)
def test_boxes_are_mapped_back_through_the_letterbox(tmp_path, outputs, head):
    # At a quarter of its size, it fills columns 50 to 150.
    found = detector(tmp_path, outputs, head).run(np.zeros((400, 400, 3), np.uint8))
    assert [(each["label"], round(each["score"], 3)) for each in found] == [("cat", 0.9), ("dog", 0.7)]
    np.testing.assert_allclose([each["box"] for each in found], [[120, 160, 280, 240]] * 2, atol=0.01)


def test_a_detector_may_find_nothing(tmp_path):
    head = {"kind": "yolo", "layout": "boxes_first", "score_threshold": 0.95}
    assert detector(tmp_path, {"o": np.hstack([BOXES, SCORES])}, head).run(BLUE) == []


def test_a_box_in_the_padding_is_dropped(tmp_path):
    outputs = {"o": np.float32([[20, 50, 10, 10, 0.9, 0]] * 2)}
    assert detector(tmp_path, outputs, {"kind": "yolo", "layout": "boxes_first"}).run(BLUE[:, :20]) == []


def test_decode_boxes_compiles():
    def decode(raw):
        return df.vision.decode_boxes(raw, "yolo", (100, 200), (50, 400), letterboxed=False)

    assert_identical(found := graph_of(decode, spec("float32", "n 4")).run(BOXES), decode(BOXES))
    assert found[0].tolist() == [160, 20, 240, 30]


def test_nms_agrees_with_opencv():
    import cv2

    random = np.random.default_rng(0)
    corners, extents, scores = random.random((500, 2)) * 100, random.random((500, 2)) * 40, random.random(500)
    expected = cv2.dnn.NMSBoxes(np.hstack([corners, extents]).tolist(), scores.tolist(), 0, 0.3)
    assert df.vision.nms(np.hstack([corners, corners + extents]), scores, 0.3).tolist() == list(expected)


@pytest.mark.parametrize(
    ("place", "value", "problem"),
    [
        (["labels"], ["red", "green"], "2 labels"),
        (["labels"], None, "no labels"),
        (["inputs", 0, "dtype"], "float64", "the model takes float32[n 3 8 8]"),
        (["inputs", 0, "shape"], [1, 3, 9, 8], "float32[1 3 9 8]"),
        (["inputs", 0, "name"], "x", "inputs in their order: image"),
        (["inputs", 0, "layout"], "NHWC", "3 channels"),
        (["inputs", 0, "quantization"], {"scale": 1}, "must not have a quantization"),
        (["preprocessing", "means"], [0, 0, 0], "unknown key preprocessing.means; it may have mean"),
        (["preprocessing", "std"], [1, 0, 1], "above 0"),
        (["preprocessing", "divisor"], "255", "preprocessing.divisor"),
        (["postprocessing", "kind"], ["x"], '"classification" or'),
        (["postprocessing", "scores"], "logits", "which are scores"),
        (["postprocessing", "activation"], None, "lacks postprocessing.activation"),
        (["format_version"], None, "lacks format_version"),
    ],
)
def test_a_contract_that_is_wrong_is_refused(mean_colour, tmp_path, scratch, place, value, problem):
    part = contract = copy.deepcopy(COLOURS)
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value
    with raises("io.parse", problem):
        df.Model(archive_of(mean_colour, contract, tmp_path))
    assert list(scratch.iterdir()) == []


def member(**fields):
    info = tarfile.TarInfo()
    for name, value in fields.items():
        setattr(info, name, value)
    return info


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"../out": b""}, "leads out"),
        ({"/out": b""}, "leads out"),
        ({"link": member(type=tarfile.SYMTYPE, linkname="model.onnx")}, "is a link"),
        ({"link": member(type=tarfile.LNKTYPE, linkname="model.onnx")}, "is a link"),
        ({"pipe": member(type=tarfile.FIFOTYPE)}, "not a plain file"),
        ({"./model.onnx": b""}, "one name twice"),
        ({str(number): b"" for number in range(4096)}, "4,096 files"),
        ({"x" * 2**21: b""}, "1 MiB"),
        ({"model.onnx": b"text"}, "not an ONNX model"),
        ({"contract.json": b'{"name": "a", "name": "b"}'}, "'name' is given twice"),
        ({"contract.json": b"{,}"}, "as JSON: Expecting"),
    ],
)
def test_an_archive_that_is_unsafe_or_damaged_is_refused(mean_colour, tmp_path, scratch, more, problem):
    path = write_archive(
        tmp_path / "a.tar.gz", {"contract.json": COLOURS, "model.onnx": mean_colour.read_bytes(), **more}
    )
    with raises("io.parse", problem):
        df.Model(path)
    assert list(scratch.iterdir()) == []


def test_a_file_that_is_cut_short_too_large_or_newer(mean_colour, tmp_path):
    import gzip

    whole = archive_of(mean_colour, COLOURS, tmp_path).read_bytes()
    huge = gzip.compress(member(name="model.onnx", size=9 * 2**30).tobuf())
    for content, problem in (
        (whole[:-6], "not a model archive"),
        (b"", "not a model archive"),
        (huge, "8 GiB"),
    ):
        (tmp_path / "bad.tar.gz").write_bytes(content)
        with raises("io.parse", problem):
            df.Model(tmp_path / "bad.tar.gz")
    with raises("misconfig.version", "format_version 2"):
        df.Model(archive_of(mean_colour, {**COLOURS, "format_version": 2}, tmp_path))


def test_a_folder_that_was_packed_by_hand(mean_colour, tmp_path):
    members = {"._m": b"", "./m/contract.json": COLOURS, "./m/model.onnx": mean_colour.read_bytes()}
    assert df.Model(write_archive(tmp_path / "a.tar.gz", members)).contract["name"] == "colours"
