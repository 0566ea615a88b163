"""Decodes a folder of images on several processes, skips the bad files, and outlives a killed executor.

Usage: python decode_folder.py [FOLDER] [--kill-one]    (by default, the photographs that come with scikit-image)
"""

import argparse
import importlib.resources
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.progress import track

import dflowc as df

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
REPLICAS = max(2, min(len(os.sched_getaffinity(0)), 8))


@df.pyflow(placement="process", replicas=REPLICAS, restarts=3)
def decode(path: Path) -> np.ndarray:
    return df.vision.read_image(path)


@df.pyflow(placement="process", restarts=3)
def measure(pixels: np.ndarray) -> tuple[int, float]:
    return pixels.size // 3, float(pixels[::4, ::4].mean())


@df.graph
def pipeline(path: df.Stream) -> object:
    return measure(decode(path))


def sample_photos() -> list[Path]:
    folder = Path(str(importlib.resources.files("skimage") / "data"))
    return [
        folder / name
        for name in ("astronaut.png", "coffee.png", "chelsea.png", "hubble_deep_field.jpg", "rocket.jpg")
    ]


def measured(run: df.Run, paths: list[Path]) -> Iterator[tuple[int, float] | df.DflowError]:
    for path, result in zip(paths, run.map(paths, return_exceptions=True), strict=True):
        # What a dead executor had begun is not retried for us, since it may be what killed it.
        if isinstance(result, df.DflowError) and result.code == "runtime.executor_died":
            [result] = run.map([path], return_exceptions=True)
        yield result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--kill-one", action="store_true", help="kill an executor a third of the way through")
    arguments = parser.parse_args()
    if arguments.folder is None:
        paths = sample_photos() * 40
    else:
        paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in SUFFIXES)

    decoded = []
    with pipeline.start() as run:
        for index, result in enumerate(track(measured(run, paths), "decoding", len(paths))):
            if isinstance(result, df.DflowError):
                print(f"skipped {paths[index].name}: {result.report['message']}")
            else:
                decoded.append(result)
            if arguments.kill_one and index == len(paths) // 3:
                os.kill(run.stats()["nodes"]["decode"]["pids"][0], signal.SIGKILL)
    restarts = sum(node["restarts"] for node in run.stats()["nodes"].values())
    print(f"decoded {len(decoded)} of {len(paths)} files; {restarts} executor(s) restarted")
    if decoded:
        sizes, levels = zip(*decoded, strict=True)
        print(
            f"{sum(sizes) / 1e6:.1f} megapixels, of mean brightness {np.average(levels, weights=sizes):.1f}"
        )


if __name__ == "__main__":
    main()
