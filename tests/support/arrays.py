"""Arrays of every awkward layout and dtype, and where an array lies in memory."""

from pathlib import Path

import numpy as np

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "transposed": GRID.T,
    "reversed": GRID[::-1, :, ::-2],
    "broadcast": np.broadcast_to(GRID[0, 0], (5, 4)),
    "0-d": np.array(7),
    "empty": np.zeros((3, 0, 2)),
    "rank 32": np.ones((1,) * 31 + (2,)),
    "big-endian": GRID.astype(">f8").T,
    "datetime": np.array(["2020-01-01", "NaT"], "M8[D]"),
    "string": np.array(["größe", ""]),
    "structured": np.array([(1, 2.5, b"x")], [("a", "u1"), ("b", "f8"), ("c", "S3")]),
    "unaligned": np.frombuffer(bytes(range(33)), np.float32, offset=1),
    "long double": np.array([1.5], np.longdouble),
    "long long": np.array([1], np.longlong),
    "masked": np.ma.masked_array([1, 2, 3], mask=[False, True, False]),
    "object": np.array([{"a": 1}, None], object),
    "variable string": np.array(["a", "long" * 20], np.dtypes.StringDType()),
}


class Exported:
    """An array of another library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def address(array):
    return np.asarray(array).__array_interface__["data"][0]


def place_in_shared_memory(array):
    """Its offset in the run's memfd, which is the same in every process."""
    start = address(array)
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, *_ = line.split()
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= start < high and "memfd:dflowc" in line:
            return int(offset, 16) + start - low
    return None
