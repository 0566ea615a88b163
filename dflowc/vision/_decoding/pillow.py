"""Decodes every format but TIFF, with Pillow, and JPEG's pixels with libjpeg-turbo."""

import contextlib
import importlib
import math
import re
import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import simplejpeg
from PIL import ExifTags, ImageFile

from dflowc.vision._decoding.pixels import check_size, orientation_from, to_8_bits, to_rgb, upright

# The names of Pillow's plugins. `Image.open` would hide why a plugin refuses a file, and try all the others.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "GIF": "Gif",
    "WebP": "WebP",
    "AVIF": "Avif",
    "PNM": "Ppm",
}
# The warnings after which libjpeg makes pixels up. Others, such as for padding before a marker, are harmless.
_JPEG_DAMAGE = re.compile("premature end of data segment|bad (Huffman|arithmetic) code|instead of RST")
# An arbitrary value, with which few images end.
_MARKER_PIXEL = 77
# EXIF's SHORT, LONG, SSHORT and SLONG, for `struct`.
_EXIF_INTEGERS = {3: "H", 4: "I", 8: "h", 9: "i"}


def decode(file: BinaryIO, kind: str, max_pixels: int) -> np.ndarray:
    plugin = _PLUGINS[kind]
    image_class = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    image = image_class(file)
    check_size(image.width, image.height, max_pixels)
    if kind == "JPEG":
        pixels = _jpeg_pixels(image, file)
    elif kind == "PNG":
        pixels = _png_pixels(image, file)
    elif kind == "PNM" and image.tile[0].codec_name == "ppm":
        pixels = _pnm_pixels(image, file)
    else:
        pixels = _pixels(image)
    return upright(pixels, _orientation(image))


def _pixels(image: ImageFile.ImageFile) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        # `convert` would clip these to white. Pillow stretches the integers of PNG and PNM to 16 bits.
        return to_rgb(to_8_bits(np.asarray(image), 1 if image.mode == "F" else 65535))
    image.load()
    # Alpha is dropped, which `convert` would warn of.
    image.info.pop("transparency", None)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _jpeg_pixels(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    """Pillow hides libjpeg's warnings, and so gives a damaged file's garbled pixels as if they were right."""
    file.seek(0)
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(file.read(), strict=True)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise
        # Pillow reads past harmless warnings and unusual subsampling, and refuses the rest.
        return _pixels(image)
    # Only Pillow converts CMYK as it does for the other formats.
    return _pixels(image) if image.mode == "CMYK" else pixels


def _png_pixels(image: Any, file: BinaryIO) -> np.ndarray:
    """Pillow skips the pixels' checksums, and leaves rows black if the data holds too few."""
    # Mark the pixel that is decoded last. Interlacing ends with the odd rows.
    ends_early = image.info.get("interlace") and image.height % 2 and image.height > 1
    corner = (image.width - 1, image.height - (2 if ends_early else 1))
    # This only allocates the pixels. The PNG plugin's override may not be called twice.
    ImageFile.ImageFile.load_prepare(image)
    image.im.putpixel(corner, _MARKER_PIXEL)
    marker = image.im.getpixel(corner)
    pixels = _pixels(image)
    file.seek(0)
    if image.getpixel(corner) == marker:
        # The last row was never decoded, or matches by chance. libpng raises if it is missing.
        imagecodecs.png_decode(file.read())
    else:
        try:
            type(image)(file).verify()
        except (OSError, SyntaxError) as error:
            # Other errors concern what follows the last pixel, such as a comment or the file's end.
            if "bad header checksum in b'IDAT'" in str(error):
                raise
    return pixels


def _pnm_pixels(image: Any, file: BinaryIO) -> np.ndarray:
    """For an unusual maxval, which Pillow scales in a Python loop that takes seconds for each megapixel."""
    [tile] = image.tile
    white, shape = tile.args[-1], (image.height, image.width, len(image.getbands()))
    dtype = np.dtype(">u2" if white > 255 else "u1")
    size = math.prod(shape) * dtype.itemsize
    file.seek(tile.offset)
    if len(content := file.read(size)) < size:
        raise ValueError("the file is truncated")
    return to_rgb(to_8_bits(np.frombuffer(content, dtype).reshape(shape), white))


def _orientation(image: ImageFile.ImageFile) -> int:
    """Metadata that is too damaged to give one leaves the image as it is stored, as viewers do."""
    with contextlib.suppress(Exception):
        tag = _orientation_tag(image.info.get("exif", b"")) or image.getexif().get(ExifTags.Base.Orientation)
        return orientation_from(tag)
    return 1


def _orientation_tag(exif: bytes) -> int | None:
    """Pillow gives up at the first damaged entry, so a bad camera name would leave a photograph on its side."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        [directory] = struct.unpack_from(f"{order}I", exif, 4)
        [count] = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == ExifTags.Base.Orientation and kind in _EXIF_INTEGERS:
                return int(struct.unpack_from(order + _EXIF_INTEGERS[kind], exif, entry + 8)[0])
    return None
