"""Measures photographs with native, Python and C++ UDFs, on two branches that meet again. `make demo` runs it.

dflowc run examples/photo_stats.py -i FOLDER_OF_IMAGES --set threshold=0.3
"""

from typing import Annotated, Any

import numpy as np

import dflowc as df

Image = Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]
Grey = Annotated[np.ndarray, df.Spec(np.float32, "h w")]

# ITU-R BT.709.
LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32) / 255

Sobel = df.cpp_udf("sobel.cpp", "Sobel", outputs=2)


@df.pyflow(native=True)
def to_grey(image: Image) -> Grey:
    return image @ LUMA


@df.pyflow
def mean_colour(image: Image) -> str:
    return "#" + np.round(image.mean(axis=(0, 1))).astype(np.uint8).tobytes().hex()


@df.pyflow
class Report:
    def __init__(self) -> None:
        self.sharpest = -1.0

    def __call__(self, colour: str, edges: Grey, edge_share: np.ndarray) -> dict[str, Any]:
        sharpness = float(edges.mean())
        is_record = sharpness > self.sharpest
        self.sharpest = max(self.sharpest, sharpness)
        return {
            "colour": colour,
            "sharpness": round(sharpness, 3),
            "edges": f"{edge_share:.1%}",
            "sharpest_yet": is_record,
        }


@df.graph
def photo_stats(image: df.Stream, *, threshold: float = 0.5) -> df.Stream:
    edges, edge_share = Sobel(threshold=threshold)(to_grey(image))
    return Report()(mean_colour(image), edges, edge_share)
