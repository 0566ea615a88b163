"""Takes a folder of mixed clips through one graph, and writes an annotated copy of each with its original timing.

Usage: python annotate_clips.py CLIPS COPIES
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import dflowc as df

SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".ts",
    ".mts",
    ".mpg",
    ".flv",
    ".ogv",
    ".wmv",
    ".gif",
)


@df.pyflow
def annotate(frame: np.ndarray) -> np.ndarray:
    """Adds a banner with the clip's name, the frame's time and its brightness."""
    context = df.context()
    name = Path(context.attributes["source"]).name
    caption = f"{context.start_time:.3f} s   brightness {frame[::4, ::4].mean():.0f}   {name!a}"
    image = Image.fromarray(frame)
    height = max(image.height // 16, 14)
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, image.width, height), fill="black")
    pen.text((height // 4, 0), caption, fill="white", font_size=height * 3 // 4)
    return np.asarray(image)


@df.graph
def annotate_clips(path: df.Stream, *, copies: Path) -> None:
    df.video.file_sink(annotate(df.video.frames(path)), copies / "{stem}.mp4")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clips", type=Path, help="a folder of videos")
    parser.add_argument("copies", type=Path, help="the folder to write to")
    arguments = parser.parse_args()
    if not arguments.clips.is_dir():
        parser.error(f"{arguments.clips} is not a folder")
    paths = sorted(path for path in arguments.clips.iterdir() if path.suffix.lower() in SUFFIXES)

    with annotate_clips.bind(copies=arguments.copies).start() as run:
        outcomes = list(run.map(paths, return_exceptions=True))
    failures = [each for each in outcomes if isinstance(each, df.DflowError)]
    for failure in failures:
        print(failure.report["message"], file=sys.stderr)
    print(f"annotated {len(paths) - len(failures)} of {len(paths)} clips, into {arguments.copies}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
