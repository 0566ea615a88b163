"""Tells an image's format from its first bytes, and has it decoded or refused with the cause."""

import io
import os
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dflowc._base.extras import require_extra
from dflowc.compiler.errors import DflowError, os_errors
from dflowc.vision._decoding.pixels import MAX_PIXELS, TooLarge, Unsupported

SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
_SIGNATURE_BYTES = 32
_FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(....)*avi[fs]",
    "PNM": rb"P[1-6f]\s",
}
# What is often found under an image's name.
_OTHER_CONTENTS = {
    "empty": rb"\Z",
    "a HEIF image, which is not supported": rb"....ftyp(hei|hev|mif1|msf1)",
    "a JPEG XL image, which is not supported": rb"\xff\x0a|....JXL ",
    "a JPEG 2000 image, which is not supported": rb"\xff\x4f\xff\x51|....jP  ",
    "an MP4 or QuickTime file, not an image": rb"....ftyp",
    "a PDF or PostScript document, not an image": rb"%PDF|%!PS",
    "HTML, SVG or other XML text": rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]",
    "a Git LFS pointer, whose image has not been fetched": rb"version https://git-lfs",
}


def read_image(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> np.ndarray:
    """The first frame of an image file, upright, as read-only `uint8[h w 3]` RGB. Needs the `images` extra.

    `source` is the file's path, or its bytes. The format is told from the content, whatever the name.
    A file that is damaged or not supported raises `codec.failed`, with the cause.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return decode(io.BytesIO(source), "the image")
    path = Path(source)
    with os_errors(f"read {path}"), path.open("rb") as file:
        return decode(file if file.seekable() else io.BytesIO(file.read()), str(path))


def _match(signatures: dict[str, bytes], start: bytes) -> str | None:
    return next((name for name, pattern in signatures.items() if re.match(pattern, start, re.DOTALL)), None)


def is_image(content: bytes) -> bool:
    """Whether it begins as an image does, or as something else that `decode` can name."""
    return _match(_FORMATS | _OTHER_CONTENTS, content[:_SIGNATURE_BYTES]) is not None


def decode(file: BinaryIO, label: str, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """The error for an image of more than `max_pixels` has that limit in its report."""
    max_pixels = min(max_pixels, MAX_PIXELS)
    start = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    if (kind := _match(_FORMATS, start)) is None:
        content = _match(_OTHER_CONTENTS, start) or "not an image of a known format"
        hint = f"the formats that can be read are {', '.join(_FORMATS)}"
        raise DflowError("codec.failed", f"cannot decode {label}: it is {content}", hint=hint)
    for package in ("PIL", "imagecodecs", "tifffile" if kind == "TIFF" else "simplejpeg"):
        require_extra(package, "images", f"reading {label}")
    if kind == "TIFF":
        from dflowc.vision._decoding import tiff
    else:
        from dflowc.vision._decoding import pillow
    try:
        pixels = tiff.decode(file, max_pixels) if kind == "TIFF" else pillow.decode(file, kind, max_pixels)
    except Unsupported as error:
        facts = {"max_pixels": max_pixels} if isinstance(error, TooLarge) else None
        raise DflowError(
            "codec.failed", f"cannot decode {label}: {error}", hint=error.hint, facts=facts
        ) from None
    except MemoryError:
        raise DflowError("resource.memory", f"cannot decode {label}: out of memory") from None
    except Exception as error:
        # The libraries raise errors of every class for a damaged file: KeyError, struct.error and so on.
        cause = " ".join(str(error).split()) or type(error).__name__
        message = f"cannot decode {label}: damaged or unsupported {kind}: {cause}"
        raise DflowError("codec.failed", message) from None
    # Pillow's arrays are read-only unless they are copied, and every format should behave alike.
    pixels.flags.writeable = False
    return pixels
