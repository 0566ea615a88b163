"""What all formats share: the limit on size, the scaling of samples to 8 bits, and orientation."""

import numpy as np

# The size at which Pillow refuses a file as a decompression bomb.
MAX_PIXELS = 178_956_970
AS_ARRAY = "load it in a UDF, or save its values as a .npy file"


class Unsupported(Exception):
    """The file may be sound, but cannot be given as 8-bit RGB."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason)
        self.hint = hint


class TooLarge(Unsupported):
    """It has more pixels than its reader allows."""


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLarge(
            f"it has {width} x {height} pixels, and the limit is {max_pixels:,} pixels", "split it into tiles"
        )
    if width * height == 0:
        raise ValueError("it has no pixels")


def to_8_bits(samples: np.ndarray, white: int) -> np.ndarray:
    """Scales 0 to `white` to 0 to 255. Deeper integers keep their top 8 bits, as in libpng and OpenCV."""
    low, high = samples.min(), samples.max()
    if not 0 <= low <= high <= white:
        raise Unsupported(f"its samples run from {low:g} to {high:g}, outside 0 to {white}", AS_ARRAY)
    if samples.dtype.kind == "f":
        return np.asarray(np.rint(samples * np.float32(255)), np.uint8)
    if white == 255:
        return samples.astype(np.uint8, copy=False)
    levels = np.arange(white + 1)
    table = levels * 256 // (white + 1) if white > 255 else (levels * 255 + white // 2) // white
    return np.asarray(table.astype(np.uint8)[samples])


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """From `[h w]` or `[h w 1]` grey, or RGB."""
    pixels = np.atleast_3d(pixels)
    return np.concatenate([pixels] * 3, axis=2) if pixels.shape[2] == 1 else pixels


def orientation_from(tag: object) -> int:
    """EXIF's 1 to 8, whichever type the tag was written with. Any other value means "as stored"."""
    value = tag[0] if isinstance(tag, tuple | bytes | str) and tag else tag
    return next((each for each in range(1, 9) if value in (each, str(each), ord(str(each)))), 1)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns `uint8[h w 3]` as an EXIF orientation says, and makes it contiguous."""
    pixels = np.ascontiguousarray(pixels)
    if orientation == 1:
        return pixels
    # NumPy moves whole pixels several times as fast as it moves their samples one by one.
    whole = pixels.view("V3")
    whole = whole[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    return np.ascontiguousarray(whole.swapaxes(0, 1) if orientation > 4 else whole).view(np.uint8)
