"""What every server of serving.py computes. MODEL_FOLDER has MiniLM's files."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

IMAGE_SHAPE = (224, 224, 3)


def double(numbers: np.ndarray) -> np.ndarray:
    return numbers * 2


def brightness(image: np.ndarray) -> int:
    return int(image[::16, ::16].sum())


class Embedder:
    def __init__(self) -> None:
        import onnxruntime
        from tokenizers import Padding, Tokenizer

        folder = Path(os.environ["MODEL_FOLDER"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.padding = Padding()
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])

    def __call__(self, texts: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(texts)
        ids, mask = (np.array([getattr(each, name) for each in encodings]) for name in ("ids", "attention_mask"))
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = np.einsum("ntd,nt->nd", self.session.run(None, feed)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def parse(job: str, body: bytes) -> Any:
    """For the peers: dflowc reads its own bodies."""
    if job == "tensor":
        return np.frombuffer(body, np.uint8).reshape(IMAGE_SHAPE)
    value = msgspec.json.decode(body)
    return np.array(value, np.float32) if job == "numbers" else value


def compute(job: str, values: list[Any], embed: Embedder | None) -> list[Any]:
    """For the peers: a result for each value, in a form that JSON holds."""
    if embed is not None:
        return embed(values).tolist()
    return [double(value).tolist() if job == "numbers" else brightness(value) for value in values]
