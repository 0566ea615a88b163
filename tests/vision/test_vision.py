"""df.vision against OpenCV, and compiled against itself in NumPy."""

import cv2
import numpy as np
import pytest
import skimage
from support.helpers import raises
from support.native import assert_identical, graph_of, numbers, spec

import dflowc as df
from dflowc import vision

IMAGES = [
    skimage.data.chelsea(),
    numbers("uint8", 97, 31, 3),
    numbers("uint8", 1, 1, 3),
    numbers("uint8", 2, 900, 3),
]
SIZES = [(224, 224), (480, 640), (1, 1), (97, 31), (150, 7)]


def assert_within_one_level(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_resize_agrees_with_opencv():
    def both(image, like):
        return vision.resize(image, like.shape), vision.resize(image, like.shape, "nearest")

    with graph_of(both, spec("uint8", "h w 3"), spec("bool", "rows columns"), outputs=2).start() as run:
        for image in IMAGES:
            for size in SIZES:
                like = np.zeros(size, bool)
                bilinear, nearest = found = run(image, like)
                assert_identical(found, both(image, like))
                assert_within_one_level(bilinear, cv2.resize(image, size[::-1]))
                assert_identical(nearest, cv2.resize(image, size[::-1], interpolation=cv2.INTER_NEAREST))


@pytest.mark.parametrize(("dtype", "shape"), [("float32", "h w"), ("uint16", "h w c"), ("uint8", "h w 4")])
def test_resize_keeps_the_dtype_and_channels(dtype, shape):
    image = numbers(dtype, *(40, 50, 4)[: len(shape.split())])
    found = graph_of(lambda image: vision.resize(image, 33), spec(dtype, shape)).run(image)
    assert_identical(found, vision.resize(image, 33))
    np.testing.assert_allclose(found, cv2.resize(image, (33, 33)), atol=1e-4 if dtype == "float32" else 1)


def test_a_size_may_be_a_numpy_integer_from_the_shape():
    def halve(image):
        return vision.resize(image, (np.int64(len(image) // 2), 5), "nearest")

    with graph_of(halve, spec("uint8", "h w 3")).start() as run:
        assert_identical(run(IMAGES[1]), halve(IMAGES[1]))
        with raises("runtime.udf_failed", "at least 1"):
            run(IMAGES[2])


def test_letterbox_agrees_with_opencv():
    def frame(image):
        return vision.letterbox(image, (200, 321), fill=(1, 2, 3))

    with graph_of(frame, spec("uint8", "h w 3")).start() as run:
        for image in IMAGES:
            scale = min(200 / image.shape[0], 321 / image.shape[1])
            rows, columns = (max(1, round(n * scale)) for n in image.shape[:2])
            top, left = (200 - rows) // 2, (321 - columns) // 2
            widths = (top, 200 - rows - top, left, 321 - columns - left)
            expected = cv2.copyMakeBorder(
                cv2.resize(image, (columns, rows)), *widths, cv2.BORDER_CONSTANT, value=(1, 2, 3)
            )
            assert_identical(found := run(image), frame(image))
            assert_within_one_level(found, expected)
        with raises("runtime.udf_failed", "letterbox needs a height and a width"):
            run(numbers("uint8", 0, 5, 3))


def test_nv12_agrees_with_opencv_on_every_colour():
    u, v = np.meshgrid(np.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8))
    chroma = np.tile(np.stack([u, v], axis=-1).reshape(256, 512), (64, 1))
    luma = np.arange(256, dtype=np.uint8).reshape(64, 1, 2, 1, 2)
    frame = np.concatenate([np.broadcast_to(luma, (64, 256, 2, 256, 2)).reshape(-1, 512), chroma])
    with graph_of(lambda frame: vision.nv12_to_rgb(frame), spec("uint8", "rows w")).start() as run:
        assert_within_one_level(run(frame), cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12))
        for small in (numbers("uint8", 3, 2), numbers("uint8", 9, 262), numbers("uint8", 0, 4)):
            assert_identical(run(small), vision.nv12_to_rgb(small))
        for shape, problem in (((4, 4), "3 / 2 rows"), ((3, 5), "even width")):
            with raises("runtime.udf_failed", problem):
                run(numbers("uint8", *shape))


def test_a_whole_preprocessing_needs_no_full_size_image():
    def prepare(frame):
        return (df.vision.letterbox(df.vision.nv12_to_rgb(frame), 64) / np.float32(255)).transpose(2, 0, 1)

    frame = numbers("uint8", 1620, 1920)
    with graph_of(prepare, spec("uint8", "rows w")).start(memory_limit=frame.nbytes * 3 // 2) as run:
        assert_identical(run(frame), prepare(frame))


@pytest.mark.parametrize(
    ("call", "code", "problem"),
    [
        (lambda: vision.resize(IMAGES[0], 10, "cubic"), "misconfig.option", "'cubic'"),
        (lambda: vision.resize(IMAGES[0], (1.5, 2)), "misconfig.option", "(height, width)"),
        (lambda: vision.resize(IMAGES[0], 0), "misconfig.type", "at least 1"),
        (lambda: vision.letterbox(np.zeros(5), 4), "misconfig.type", "h w channels"),
        (lambda: vision.resize(np.zeros((2, 2), bool), 4), "misconfig.type", '"nearest"'),
        (lambda: vision.nv12_to_rgb(IMAGES[0]), "misconfig.type", "uint8 of shape"),
    ],
)
def test_bad_arguments(call, code, problem):
    with raises(code, problem):
        call()
