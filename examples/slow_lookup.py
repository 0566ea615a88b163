"""A pipeline with one slow node, and the option that `run.explain()` suggests for it."""

import time

import numpy as np

import dflowc as df


@df.pyflow
def embed(text: str) -> np.ndarray:
    return np.bincount(np.frombuffer(text.encode(), np.uint8), minlength=256).astype(np.float32)


@df.pyflow
def look_up(vector: np.ndarray) -> np.ndarray:
    time.sleep(0.01)  # stands for a request to a vector database
    return np.argsort(vector)[-5:].copy()


@df.pyflow
def answer(hits: np.ndarray) -> str:
    return hits.astype(np.uint8).tobytes().decode()


@df.graph
def search(text: df.Stream, *, replicas: int = 1) -> df.Stream:
    return answer(look_up.options(replicas=replicas)(embed(text)))


def measure(graph: df.Graph) -> tuple[float, str]:
    queries = [f"query number {number}" for number in range(100)]
    with graph.start() as run:
        start = time.perf_counter()
        list(run.map(queries))
        return len(queries) / (time.perf_counter() - start), run.explain()


if __name__ == "__main__":
    before, explanation = measure(search)
    after, _ = measure(search.bind(replicas=16))
    print(f"{explanation}\n\n{before:.0f} queries a second; with replicas=16, {after:.0f}")
