"""Draws what a detector's archive finds in photographs.

python examples/models/draw_detections.py build/models/detr.tar.gz OUTPUT_FOLDER PHOTO ...
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import dflowc as df


@df.pyflow
def read(path: Path) -> np.ndarray:
    return df.vision.read_image(path)


@df.pyflow
def draw(path: Path, photo: np.ndarray, found: list[dict[str, Any]], folder: Path) -> str:
    picture = Image.fromarray(photo)
    pen = ImageDraw.Draw(picture)
    for each in found:
        left, top, _, _ = each["box"]
        pen.rectangle(each["box"], outline="lime", width=3)
        pen.text((left + 5, top + 3), f"{each['label']} {each['score']:.2f}", "lime", font_size=18)
    picture.save(folder / f"{path.stem}.png")
    return f"{path.name}: {', '.join(each['label'] for each in found) or 'nothing'}"


@df.graph
def detect(path: df.Stream, *, model: df.Model, folder: Path) -> df.Stream:
    photo = read(path)
    return draw(path, photo, model.graph(photo), folder)


if __name__ == "__main__":
    archive, folder, *photos = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    with detect.bind(model=df.Model(archive), folder=folder).start() as run:
        print(*run.map(photos), sep="\n")
