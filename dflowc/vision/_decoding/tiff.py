"""Decodes TIFF with tifffile. Pillow misreads deep, signed and planar samples without a word."""

import math
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile

from dflowc.vision._decoding.pixels import (
    AS_ARRAY,
    Unsupported,
    check_size,
    orientation_from,
    to_8_bits,
    to_rgb,
    upright,
)

# How many of a pixel's samples make its colour.
_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
# The colour models that Pillow converts to RGB.
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.CIELAB: "LAB"}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# The three fax encodings, whose names differ between releases of tifffile, and old-style JPEG.
_LIBTIFF_COMPRESSIONS = (2, 3, 4, COMPRESSION.OJPEG)


def decode(file: BinaryIO, max_pixels: int) -> np.ndarray:
    with TiffFile(file) as tiff:
        page = _first_page(tiff)
        _check_supported(page, max_pixels)
        _check_whole(page, tiff.filehandle.size)
        orientation = orientation_from(page.tags.valueof(ExifTags.Base.Orientation))
        pixels = _libtiff_pixels(page, file, orientation) if _needs_libtiff(page) else _pixels(page)
    return upright(pixels, orientation)


def _first_page(tiff: Any) -> Any:
    """Thumbnails do not count."""
    if not tiff.pages:
        raise ValueError("it has no page, so it may be truncated")
    first = tiff.pages.first
    page = next((page for page in tiff.pages if not page.is_reduced), first)
    if page.is_reduced and page.subifds:
        raise Unsupported("its only page is a preview, as in a camera's raw file", "export the full image")
    return page


def _check_supported(page: Any, max_pixels: int) -> None:
    check_size(page.imagewidth, page.imagelength * page.imagedepth, max_pixels)
    if page.is_tiled:
        check_size(page.tilewidth, page.tilelength * page.tiledepth, max_pixels)
    name = getattr(page.photometric, "name", page.photometric)
    if (channels := _CHANNELS.get(page.photometric)) is None:
        raise Unsupported(f"its photometric interpretation, {name}, is not supported", AS_ARRAY)
    extras = page.samplesperpixel - channels
    # A grey image with more bands is multispectral, and its first band is not the picture.
    has_bands = channels == 1 and extras == 1 and not any(each in _ALPHAS for each in page.extrasamples)
    if extras not in (0, 1) or has_bands:
        raise Unsupported(
            f"it has {page.samplesperpixel} bands, and {name} accounts for {channels}", AS_ARRAY
        )
    if page.sampleformat == SAMPLEFORMAT.INT:
        raise Unsupported("its samples are signed integers, which have no agreed black and white", AS_ARRAY)
    if (
        page.dtype is None
        or page.dtype.kind not in "buf"
        or (page.dtype.kind == "u" and page.dtype.itemsize > 2)
    ):
        samples = f"{page.bitspersample}-bit {SAMPLEFORMAT(page.sampleformat).name}"
        raise Unsupported(f"its samples are {samples}, which have no agreed black and white", AS_ARRAY)


def _check_whole(page: Any, file_size: int) -> None:
    """The decoders would fill in the strips or tiles that are missing."""
    if page.is_contiguous and not _needs_libtiff(page):
        # Some writers overstate the length of uncompressed data.
        end = page.dataoffsets[0] + min(page.nbytes, sum(page.databytecounts))
    else:
        if not all(page.databytecounts):
            raise ValueError("some of its strips or tiles were never written")
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0)
    if end > file_size or len(page.dataoffsets) < math.prod(page.chunked):
        raise ValueError("the file is truncated")


def _is_rgb_once_decoded(page: Any) -> bool:
    """libjpeg converts YCbCr itself, if it is given the three channels together."""
    is_jpeg = page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3
    return bool(page.photometric == PHOTOMETRIC.YCBCR and is_jpeg)


def _needs_libtiff(page: Any) -> bool:
    needs_converting = page.photometric == PHOTOMETRIC.YCBCR
    return page.compression in _LIBTIFF_COMPRESSIONS or (needs_converting and not _is_rgb_once_decoded(page))


def _libtiff_pixels(page: Any, file: BinaryIO, orientation: int) -> np.ndarray:
    file.seek(0)
    rgba = imagecodecs.tiff_decode(file.read(), index=page.index, asrgb=True)
    # libtiff mirrors the image for its orientation but never transposes it, so mirror it back.
    return upright(rgba[..., :3], (orientation - 1) % 4 + 1)


def _pixels(page: Any) -> np.ndarray:
    # tifffile's axes are planes, depth, rows, columns and interleaved samples.
    stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = np.moveaxis(stored, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    if page.photometric == PHOTOMETRIC.PALETTE:
        # Some writers store 8-bit colours in the 16-bit table, and libtiff tells them apart in this way.
        palette = to_8_bits(page.colormap.T, 65535 if page.colormap.max() > 255 else 255)
        return np.asarray(palette[samples[..., 0]])
    # tifffile stretches samples of unequal depths, such as RGB565, to fill their type.
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * samples.itemsize
    white, channels = 1 if samples.dtype.kind == "f" else 2**bits - 1, _CHANNELS[page.photometric]
    colours, alpha = samples[..., :channels], samples[..., channels:].astype(np.float32)
    if alpha.size and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        # These colours are stored multiplied by alpha.
        straight = np.divide(colours, alpha, out=np.zeros(colours.shape, np.float32), where=alpha > 0)
        colours, white = np.minimum(straight, 1), 1
    pixels = to_8_bits(colours, white)
    if mode := _PILLOW_MODES.get(page.photometric):
        size = (page.imagewidth, page.imagelength)
        return np.asarray(Image.frombytes(mode, size, pixels.tobytes()).convert("RGB"))
    # tifffile takes a missing tag for white-is-zero, which libtiff does only for faxes.
    is_negative = page.tags.valueof(ExifTags.Base.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE
    return to_rgb(255 - pixels if is_negative else pixels)
