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


class Tokenize:
    def __init__(self, pad_to: int = 1) -> None:
        from tokenizers import Padding, Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(os.environ["MODEL_FOLDER"], "tokenizer.json")))
        tokenizer.padding = Padding(pad_to_multiple_of=pad_to)
        self.tokenizer = tokenizer.compile()

    def __call__(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text).ids)


class Transformer:
    def __init__(self, workers: int) -> None:
        """The workers share the cores."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(len(os.sched_getaffinity(0)) // workers, 1)
        self.session = onnxruntime.InferenceSession(
            Path(os.environ["MODEL_FOLDER"], "onnx/model.onnx"), options
        )

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        # The id of padding is 0.
        mask = np.minimum(ids, 1)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = np.einsum("ntd,nt->nd", self.session.run(None, feed)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Embedder:
    """For the peers, whose batches take texts as they come, and so are padded to the longest."""

    def __init__(self) -> None:
        self.tokenizer, self.transform = Tokenize().tokenizer, Transformer(int(os.environ["WORKERS"]))

    def __call__(self, texts: list[str]) -> np.ndarray:
        return self.transform(np.array([each.ids for each in self.tokenizer.encode_batch(texts)]))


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
