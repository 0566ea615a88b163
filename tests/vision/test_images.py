"""`df.vision.read_image` against known pixels: each file is read right, or refused with its cause."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.helpers import raises

from dflowc import DflowError
from dflowc._cli import inputs
from dflowc.vision import read_image

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

ROWS, COLUMNS = np.mgrid[:35, :51]
# Smooth, so that lossy formats stay near it, and different under each turn and mirror.
PICTURE = np.dstack([ROWS * 7, COLUMNS * 5, 250 - ROWS * 2 - COLUMNS * 3]).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, PICTURE.shape, np.uint8)
FORMATS = ["jpeg", "png", "tiff", "bmp", "gif", "webp", "avif", "ppm"]
# The first row and column of each pass of an interlaced PNG, and its steps.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
# What makes the stored pixels upright, from the EXIF standard.
TURNS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x, -1),
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: np.rot90,
}


def saved(image, kind, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file := io.BytesIO(), kind, **options
    )
    return file.getvalue()


def tiff(samples, photometric="minisblack", **options):
    tifffile.imwrite(file := io.BytesIO(), samples, photometric=photometric, **options)
    return file.getvalue()


def packed(samples, bits):
    """Each row's samples, most significant bit first, padded to whole bytes."""
    digits = (samples[..., None] >> np.arange(bits)[::-1]) & 1
    return np.packbits(digits.reshape(len(samples), -1).astype(np.uint8), axis=1)


def retagged(content, **tags):
    with tifffile.TiffFile(file := io.BytesIO(content)) as opened:
        for name, value in tags.items():
            opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


def png(rows, width, bits, colour_type, height=None, interlace=0):
    header = struct.pack(">IIBBBBB", width, height or len(rows), bits, colour_type, 0, 0, interlace)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )


def exif(*entries, order="<"):
    start = b"Exif\0\0" + (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return start + b"".join(struct.pack(f"{order}HHI4s", *entry) for entry in entries) + bytes(4)


def ramp(white, channels):
    """Samples from 0 to `white`, and their colours."""
    samples = np.linspace(0, white, 35 * 51 * channels).round().astype(int).reshape(35, 51, channels)
    return samples, samples[..., : 3 if channels > 2 else 1] * 255 / white


def check(content, expected, within=0):
    got, expected = read_image(content), np.atleast_3d(expected)
    assert got.dtype == np.uint8 and got.shape == (*expected.shape[:2], 3) and got.flags.c_contiguous
    assert np.abs(got - expected.astype(float)).max() <= within


@pytest.mark.parametrize("bits", range(1, 17))
def test_tiff_of_each_depth(bits):
    samples, grey = ramp(2**bits - 1, 1)
    rows = samples.astype("<u2").view("u1").reshape(35, -1) if bits == 16 else packed(samples, bits)
    content = retagged(tiff(rows, metadata=None), ImageWidth=51, BitsPerSample=bits)
    check(content, grey, 1)
    check(retagged(content, PhotometricInterpretation=0), 255 - grey, 1)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd"])
@pytest.mark.parametrize(
    ("dtype", "white"), [("u1", 255), ("<u2", 65535), (">u2", 65535), ("f2", 1), (">f4", 1)]
)
def test_tiff_of_each_layout(dtype, white, compression):
    samples = (NOISE * (white / 255)).round(6).astype(dtype)
    for layout in ({}, {"rowsperstrip": 4}, {"tile": (16, 32)}, {"bigtiff": True}):
        options = {"compression": compression, "predictor": compression == "lzw", **layout}
        check(tiff(samples, "rgb", **options), NOISE)
        check(tiff(np.moveaxis(samples, 2, 0), "rgb", planarconfig="separate", **options), NOISE)
        check(tiff(samples[..., 0], "miniswhite", **options), 255 - NOISE[..., 0])


def test_tiff_colour_models():
    palette, indices = NOISE.reshape(-1, 3)[:256].astype(np.uint16), NOISE[..., 0]
    for scale in (257, 256, 1):
        check(tiff(indices, "palette", colormap=palette.T * scale), palette[indices])
    inks = np.dstack([255 - NOISE, indices])
    for samples in (inks, inks * np.uint16(257)):
        check(tiff(samples, "separated"), NOISE * (1 - inks[..., 3:] / 255), 1)
    for compression in (None, "tiff_lzw", "jpeg"):
        check(saved(Image.fromarray(PICTURE).convert("YCbCr"), "tiff", compression=compression), PICTURE, 12)
        check(saved(PICTURE, "tiff", compression=compression), PICTURE, 12)
        check(saved(Image.fromarray(PICTURE).convert("CMYK"), "tiff", compression=compression), PICTURE, 12)
    check(tiff(PICTURE, "rgb", compression="jpeg", tile=(16, 16), subsampling=(1, 1)), PICTURE, 12)
    lab = Image.fromarray(PICTURE).convert("LAB")
    check(saved(lab, "tiff"), np.asarray(lab.convert("RGB")))
    for compression in ("group3", "group4", "tiff_ccitt"):
        check(saved(indices > 99, "tiff", compression=compression), (indices > 99) * 255)


def test_alpha_is_dropped():
    alpha = np.full((35, 51), 51, np.uint8)
    for kind in ("png", "tiff", "webp", "bmp"):
        check(saved(np.dstack([NOISE, alpha]), kind, lossless=True), NOISE)
    for kind in ("png", "tiff"):
        check(saved(np.dstack([NOISE[..., 0], alpha]), kind), NOISE[..., 0])
    premultiplied = np.dstack([NOISE / 5, alpha]) * 257
    check(tiff(premultiplied.astype(np.uint16), "rgb", extrasamples=["assocalpha"]), NOISE)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (np.zeros((4, 5), "i1"), {}, "signed"),
        (np.zeros((4, 5), "i2"), {}, "signed"),
        (np.zeros((4, 5), "u4"), {}, "32-bit"),
        (np.zeros((4, 5), "c8"), {}, "COMPLEX"),
        (np.array([[-2, 0.5]], "f4"), {}, "from -2 to 0.5"),
        (np.array([[0, 255]], "f8"), {}, "from 0 to 255"),
        (np.array([[0, np.nan]], "f4"), {}, "nan"),
        (np.zeros((4, 5, 6), "u1"), {"planarconfig": "contig"}, "6 bands"),
        (np.zeros((4, 5, 2), "u1"), {"planarconfig": "contig", "extrasamples": [0]}, "2 bands"),
    ],
)
def test_samples_that_are_no_colours_are_refused(samples, options, cause):
    with raises("codec.failed", cause):
        read_image(tiff(samples, **options))


@pytest.mark.parametrize("white", [1, 7, 100, 255, 256, 1000, 1023, 4095, 65534, 65535])
def test_pnm_of_any_maxval(white):
    for channels, plain, raw in [(1, 2, 5), (3, 3, 6)]:
        samples, expected = ramp(white, channels)
        header = b"\n# a comment\n51 35\n%d\n" % white
        check(b"P%d" % raw + header + samples.astype(">u2" if white > 255 else "u1").tobytes(), expected, 1)
        check(b"P%d" % plain + header + " ".join(map(str, samples.flat)).encode(), expected, 1)


def test_pbm_and_pfm():
    for content in (b"P1 2 1 0 1", b"P4 2 1 \x40", b"Pf 2 1 -1 " + struct.pack("<2f", 1, 0)):
        check(content, [[255, 0]])


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_png_of_each_depth(bits):
    for colour_type, channels in [(0, 1), (4, 2), (2, 3), (6, 4)] if bits >= 8 else [(0, 1)]:
        samples, expected = ramp(2**bits - 1, channels)
        check(png(packed(samples, bits), 51, bits, colour_type), expected, 1)
        rows = [row for y, x, down, across in ADAM7 for row in packed(samples[y::down, x::across], bits)]
        check(png(rows, 51, bits, colour_type, height=35, interlace=1), expected, 1)
        with raises("codec.failed", "Not enough image data"):
            read_image(png(rows[:-1], 51, bits, colour_type, height=35, interlace=1))


def test_a_png_may_end_in_any_value():
    for level in range(256):
        check(saved(Image.new("L", (1, 1), level), "png"), [[level]])


@pytest.mark.parametrize("kind", ["png", "gif", "bmp", "tiff"])
def test_palettes(kind):
    image = Image.fromarray(NOISE).quantize(13)
    expected = np.reshape(image.getpalette(), (-1, 3))[np.asarray(image)]
    check(saved(image, kind, transparency=3), expected)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_is_what_pillow_gives(mode):
    for options in ({}, {"progressive": True}, {"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}):
        content = saved(Image.fromarray(NOISE).convert(mode), "jpeg", **options)
        expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
        for harmless in (content, content + b"trailer", content[:-2] + bytes(30) + content[-2:]):
            check(harmless, expected)


@pytest.mark.parametrize("orientation", TURNS)
def test_each_orientation(orientation):
    expected, tag = TURNS[orientation](PICTURE), exif((274, 3, 1, bytes([orientation])))
    for kind in ("jpeg", "png", "webp", "avif", "tiff"):
        check(
            saved(PICTURE, kind, exif=tag, quality=95) if kind != "tiff" else saved(PICTURE, kind, exif=tag),
            expected,
            12,
        )
    check(saved(Image.fromarray(PICTURE).convert("YCbCr"), "tiff", exif=tag), expected, 3)
    check(saved(PICTURE[..., 0] > 99, "tiff", exif=tag, compression="group4"), (expected[..., 0] > 99) * 255)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_damaged_exif(kind):
    turn = (274, 3, 1, b"\6")
    turned = [
        exif((274, 3, 1, b"\0\6"), order=">"),
        exif(turn, (282, 2, 3, b"72"), (296, 3, 1, b"\2")),
        exif((271, 2, 40, b"\xff\xff"), turn),
        exif(turn, (34665, 4, 1, b"\xff\xff")),
        exif(turn, (305, 2, 2, b"a"))[:-12],
        *(exif((274, *rest)) for rest in [(4, 1, b"\6"), (1, 1, b"\6"), (2, 2, b"6"), (3, 2, b"\6\0\6")]),
    ]
    as_stored = [b"Exif\0\0", b"Exif\0\0no TIFF header", exif(turn)[:15], exif((274, 3, 1, b"\x09"))]
    for tags, expected in [(turned, TURNS[6](PICTURE)), (as_stored, PICTURE)]:
        for tag in tags:
            check(saved(PICTURE, kind, exif=tag, quality=95), expected, 12)


@pytest.mark.parametrize("kind", ["png", "gif", "tiff", "webp", "avif", "mpo"])
def test_the_first_of_several_frames_is_read(kind):
    first, second = (Image.new("RGB", (16, 8), colour) for colour in [(200, 100, 50), (0, 0, 255)])
    check(saved(first, kind, save_all=True, append_images=[second]), np.asarray(first), 4)


def test_a_thumbnail_is_not_taken_for_the_image():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(NOISE[:8, :8], subfiletype=1)
        writer.write(NOISE)
    check(file.getvalue(), NOISE)


def sound_files():
    yield from (saved(NOISE, kind) for kind in FORMATS)
    yield saved(NOISE, "jpeg", progressive=True)
    yield saved(Image.fromarray(NOISE).convert("YCbCr"), "tiff")
    yield b"P5 51 35 1000 " + NOISE[..., 0].astype(">u2").tobytes()
    yield from (tiff(NOISE, "rgb", compression=each, tile=(16, 16)) for each in (None, "lzw", "jpeg"))


def test_a_truncated_file_is_refused():
    for content in sound_files():
        for length in (3, 9, 30, 200, len(content) // 2, len(content) - 40):
            with raises("codec.failed"):
                read_image(content[:length])


def test_any_damage_gives_pixels_or_a_coded_error():
    chance, codes = random.Random(0), set()
    for content in sound_files():
        for _ in range(15):
            damaged = bytearray(content)
            damaged[chance.randrange(200)] ^= 1 << chance.randrange(8)
            try:
                assert read_image(damaged).shape[2] == 3
            except DflowError as error:
                codes.add(error.code)
    assert codes == {"codec.failed"}


def test_garbled_pixels_are_refused():
    content = saved(NOISE, "jpeg")
    with raises("codec.failed", "premature end"):
        read_image(content[:-600] + content[-300:])
    for channels, colour_type in [(1, 0), (2, 4), (3, 2)]:
        with raises("codec.failed", "Not enough image data"):
            read_image(png(NOISE[:10, :, :channels], 51, 8, colour_type, height=35))
    with raises("codec.failed", "never written"):
        read_image(retagged(tiff(NOISE, "rgb", compression="lzw"), StripByteCounts=0))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"some words", "not an image"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "PostScript"),
        (saved(NOISE, "jpeg").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit"),
        (png([], 20_000, 8, 0, height=9_000), "178,956,970 pixels"),
        (b"P5 20000 9000 1000 ", "178,956,970 pixels"),
        (retagged(tiff(NOISE, "rgb"), ImageWidth=20_000, ImageLength=9_000), "178,956,970 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(content, cause):
    with raises("codec.failed", cause):
        read_image(content)


def test_a_folder_is_read_by_content_and_past_its_bad_files(tmp_path):
    contents = {"1.JPG": saved(NOISE, "png"), "2.tif": b"II*\0", "3.png": b"", "4.Png": tiff(NOISE, "rgb")}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    first, *bad, last = (item.values for item in inputs.read_items(inputs.expand([tmp_path])[0], ["image"]))
    assert np.array_equal(first[0], NOISE) and np.array_equal(last[0], NOISE)
    assert [error.code for error in bad] == ["codec.failed"] * 2 and "2.tif" in str(bad[0])
    with raises("io.file_not_found", "5.png"):
        read_image(tmp_path / "5.png")


def test_a_damaged_comment_after_a_png_s_pixels_is_harmless():
    content = saved(NOISE, "png")
    comment = struct.pack(">I", 3) + b"tEXta\0b" + bytes(4)
    np.testing.assert_array_equal(read_image(content[:-12] + comment + content[-12:]), NOISE)
    with raises("codec.failed", "checksum"):
        read_image(content[:-16] + bytes(4) + content[-12:])
