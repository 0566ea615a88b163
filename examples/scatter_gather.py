"""Sums an image by bands. C++ scatters its tiles over replicas, and a row affinity brings each band together again.

python examples/scatter_gather.py
"""

import numpy as np

import dflowc as df

GRID = 4

Tiles = df.cpp_udf("tiles.cpp", "Tiles")


@df.pyflow(replicas=2)
class BandTotal:
    """Right only because all the tiles of a row reach one replica, in order."""

    def __init__(self) -> None:
        self.total = 0

    def __call__(self, tile_sum: np.ndarray) -> int | df.Skip:
        column = df.context().data_label % GRID
        self.total = (self.total if column else 0) + int(tile_sum)
        return self.total if column == GRID - 1 else df.SKIP


@df.graph
def band_sums(image: df.Stream) -> df.Stream:
    tiles = Tiles.options(name="split", balance="scatter")(grid=GRID).Split(image)
    sums = Tiles.options(name="sum", balance="gather", replicas=3)(grid=GRID).Sum(tiles)
    return df.gather(BandTotal()(sums))


if __name__ == "__main__":
    image = np.random.default_rng(0).integers(0, 256, (480, 640), np.uint8)
    print(band_sums.run(image), "in NumPy:", image.reshape(GRID, -1).sum(axis=1).tolist())
