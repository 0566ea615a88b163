"""Searches this project's docs by meaning: a tokeniser, a transformer on ONNX Runtime, and pooling in C++.

python examples/semantic_search.py "why is my array read-only?"

It needs the `examples` extra, and downloads Xenova/all-MiniLM-L6-v2 (90 MB, Apache-2.0) from Hugging Face.
"""

import argparse
import re
import time
from pathlib import Path
from typing import Annotated

import numpy as np

import dflowc as df

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH = df.Batch(32)
DOCS = Path(__file__).parent.parent / "docs"

Ids = Annotated[np.ndarray, df.Spec(np.int64, "tokens")]
Vectors = Annotated[np.ndarray, df.Spec(np.float32, "tokens 384")]
IdBatch = Annotated[np.ndarray, df.Spec(np.int64, "n tokens")]
VectorBatch = Annotated[np.ndarray, df.Spec(np.float32, "n tokens 384")]

MeanPool = df.cpp_udf("mean_pool.cpp", "MeanPool")


def fetch(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


@df.pyflow
class Tokenize:
    def __init__(self, pad_to: int = 1) -> None:
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(pad_to_multiple_of=pad_to), Truncation(MAX_TOKENS)
        self.tokenizer = tokenizer.compile()

    def __call__(self, text: str) -> tuple[Ids, Ids]:
        encoding = self.tokenizer.encode(text)
        return np.array(encoding.ids, np.int64), np.array(encoding.attention_mask, np.int64)


@df.pyflow
class Transformer:
    def __init__(self) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(
            fetch("onnx/model.onnx"), providers=["CPUExecutionProvider"]
        )

    def __call__(self, ids: Ids, mask: Ids) -> Vectors:
        return self.in_batch(ids[None], mask[None])[0]

    def in_batch(self, ids: IdBatch, mask: IdBatch) -> VectorBatch:
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return self.session.run(None, feed)[0]


@df.graph
def embed(text: df.Stream, *, batch: df.Batch | None = BATCH) -> df.Stream:
    # Only equal shapes share a batch, so padding to a few lengths also sorts the texts by length.
    ids, mask = Tokenize(pad_to=4 if batch else 1)(text)
    transformer = Transformer.options(batch=batch)()
    return MeanPool()(transformer.in_batch(ids, mask) if batch else transformer(ids, mask), mask)


def embed_in_a_loop(texts: list[str]) -> np.ndarray:
    """The same without a graph: outside one, the classes are ordinary classes."""
    tokenize, transformer = Tokenize(), Transformer()
    means = np.stack([transformer(*tokenize(text)).mean(axis=0) for text in texts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def read_passages() -> list[tuple[str, str]]:
    """Each paragraph, list item and table row of the docs, with its page."""
    return [
        (page.name, " ".join(passage.split()))
        for page in sorted(DOCS.glob("*.md"))
        for passage in re.split(r"\n\n|\n(?=[-|] )", page.read_text(encoding="utf-8"))
        if len(passage.split()) >= 12
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Search the docs by meaning.")
    parser.add_argument("query", nargs="?", default="why is my array read-only?")
    query = parser.parse_args().query

    passages = read_passages()
    texts = [text for _, text in passages]
    with embed.start() as run:
        start = time.perf_counter()
        vectors = np.stack(list(run.map(texts)))
        elapsed = time.perf_counter() - start
        scores = vectors @ run(query)

    difference = np.abs(vectors - embed_in_a_loop(texts)).max()
    print(f"{len(texts)} passages in {elapsed:.2f} s; largest difference from a plain loop: {difference:.1e}")
    print(f"\n{query}")
    for index in np.argsort(-scores)[:3]:
        page, text = passages[index]
        print(f"  {scores[index]:.2f}  {page}: {text[:150]}")


if __name__ == "__main__":
    main()
