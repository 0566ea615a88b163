"""Images and boxes, in plain NumPy. All but `nms` and `read_image` also work inside a native function."""

from dflowc.vision._boxes import decode_boxes, nms
from dflowc.vision._decoding.reading import read_image
from dflowc.vision._images import letterbox, nv12_to_rgb, resize

__all__ = ["decode_boxes", "letterbox", "nms", "nv12_to_rgb", "read_image", "resize"]

# A pickle names them here.
for _function in (decode_boxes, letterbox, nms, nv12_to_rgb, read_image, resize):
    _function.__module__ = __name__
