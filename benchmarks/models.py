"""Model nodes against the bare calls; and JPEG to label with ResNet-18 against a loop and a DataLoader."""

import functools
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import skimage
import torch
from _measure import at_least, at_most, timed
from PIL import Image

import dflowc as df

sys.path.append(str(Path(__file__).parent.parent / "examples/models"))

import make_archives
import networks

CORES = len(os.sched_getaffinity(0))
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def drained(results: Callable[[], Iterable[Any]], count: int) -> Callable[[], float]:
    return timed(lambda: list(results()), count)


def overhead(path: Path, side: int) -> None:
    """The side of the picture sets how long the model takes. One thread each."""
    image = np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)
    images, network = [image] * (200 if side < 100 else 20), networks.ResNet18().eval()
    networks.export(network, list(image.shape), ["logits"], path, is_batched=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    torch.set_num_threads(1)

    def forward(x: np.ndarray) -> torch.Tensor:
        with torch.inference_mode():
            return network(torch.from_numpy(x))

    rows = {
        "an ONNX": (
            lambda x: session.run(None, {"image": x}),
            lambda x: df.onnx_model(path, threads=1)(x),
        ),
        "a PyTorch": (forward, lambda x: df.npu_model(networks.ResNet18, device="cpu")()(x)),
    }
    for name, (bare, wire) in rows.items():
        with df.graph(wire).start() as run:
            timers = (
                drained(functools.partial(each, images), len(images))
                for each in (functools.partial(map, bare), run.map)
            )
            at_most(f"{name} node at {side}x{side}", "the bare model", 1.05, *timers, rounds=15)
    torch.set_num_threads(CORES)


def decode(jpeg: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(jpeg)))


def prepare(jpeg: bytes) -> np.ndarray:
    """As one would with Pillow."""
    image = Image.open(io.BytesIO(jpeg))
    half = min(image.size) * 0.95 / 2
    x, y = image.width / 2, image.height / 2
    middle = image.resize((224, 224), Image.Resampling.BILINEAR, (x - half, y - half, x + half, y + half))
    return np.ascontiguousarray(((np.asarray(middle, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1))


class Photos(torch.utils.data.Dataset):
    def __init__(self, jpegs: list[bytes]) -> None:
        self.jpegs = jpegs

    def __len__(self) -> int:
        return len(self.jpegs)

    def __getitem__(self, index: int) -> np.ndarray:
        return prepare(self.jpegs[index])


def jpeg_to_label(folder: Path) -> None:
    jpegs = []
    for name in ("chelsea", "coffee"):
        Image.fromarray(getattr(skimage.data, name)()).resize((1280, 854)).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        jpegs += [file.getvalue()] * 48
    model = df.Model(make_archives.make("resnet18", folder), replicas=CORES)
    session, network = onnxruntime.InferenceSession(folder / "resnet18.onnx"), networks.ResNet18().eval()
    loader = torch.utils.data.DataLoader(
        Photos(jpegs), batch_size=8, num_workers=CORES, persistent_workers=True
    )

    def on_onnx(batches: Iterable[Any]) -> list[int]:
        return [
            at for batch in batches for at in session.run(None, {"image": np.asarray(batch)})[0].argmax(1)
        ]

    def on_torch() -> list[int]:
        with torch.inference_mode():
            return [at for batch in loader for at in network(batch).argmax(1).tolist()]

    peers = {
        "a loop of Pillow and ONNX Runtime": lambda: on_onnx(prepare(jpeg)[None] for jpeg in jpegs),
        "a DataLoader and ONNX Runtime": lambda: on_onnx(loader),
        "a DataLoader and PyTorch": on_torch,
    }
    # Its workers fork, so they start before our threads do.
    answers = [peer() for peer in peers.values()]
    with df.graph(lambda jpeg: model.graph(df.pyflow(decode)(jpeg))).start() as run:
        for answer in answers:
            assert all(
                at in [each["index"] for each in found]
                for at, found in zip(answer, run.map(jpegs), strict=True)
            )
        ours = drained(lambda: run.map(jpegs), len(jpegs))
        for name, peer in peers.items():
            at_least("JPEG to label", name, 1, drained(peer, len(jpegs)), ours)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jpeg_to_label(Path(folder))
        for side in (16, 224):
            overhead(Path(folder, f"{side}.onnx"), side)


if __name__ == "__main__":
    main()
