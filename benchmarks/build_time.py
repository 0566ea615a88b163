"""A cold start of three Python UDFs against configuring and building a CMake project of one small file."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import cmake
import ninja
import numpy as np
from _measure import at_most, medians, show, timed
from _rows import Row, report

import dflowc as df

ONE_FILE = "a CMake project of one line"
Image = Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]
Planes = Annotated[np.ndarray, df.Spec(np.float32, "3 h w")]


@df.pyflow
def to_planes(image: Image) -> Planes:
    return image.astype(np.float32).transpose(2, 0, 1)


@df.pyflow
def centre(planes: Planes) -> Planes:
    return planes - planes.mean()


@df.pyflow
def peak(planes: Planes) -> float:
    return float(planes.max())


@df.graph
def pipeline(image: df.Stream) -> df.Stream:
    return peak(centre(to_planes(image)))


def build_one_file() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.cpp").write_text("int One() { return 1; }\n")
        lists = "cmake_minimum_required(VERSION 3.24)\nproject(one CXX)\nadd_library(one MODULE one.cpp)\n"
        Path(folder, "CMakeLists.txt").write_text(lists)
        make = Path(ninja.BIN_DIR, "ninja")
        configure = [Path(cmake.CMAKE_BIN_DIR, "cmake"), ".", "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={make}"]
        for command in (configure, [make]):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as caches:

        def start_cold() -> None:
            os.environ["DFLOWC_CACHE_DIR"] = tempfile.mkdtemp(dir=caches)
            pipeline.start().close()

        at_most("cold start of three Python UDFs", ONE_FILE, 3, timed(build_one_file), timed(start_cold))
        report(
            Row("warm start and close of the same", show(*medians(timed(lambda: pipeline.start().close()))))
        )


if __name__ == "__main__":
    main()
