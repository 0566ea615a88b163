"""Embeds a query, awaits a vector database over HTTP, and reranks. One slow reply delays no other query.

python examples/retrieval.py

It needs httpx. The database is a stand-in on loopback, which takes a second over its first request.
"""

import asyncio
import contextlib
import itertools
import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import dflowc as df

PASSAGES = [
    "a replica is one instance of a node",
    "a generator is held back while nobody reads its items",
    "an executor that dies is started again",
    "a bundle runs without its source tree",
    "an array that a node receives is read only",
    "a join pairs each item with the item that it came from",
]
QUERIES = ["what if an executor dies", "is my array read only", "what runs a bundle", "what is a replica"]


@df.pyflow
def embed(text: str) -> np.ndarray:
    """Stands in for a text encoder: counts of hashed words, scaled to length 1."""
    counts = np.bincount([zlib.crc32(word.encode()) % 256 for word in text.split()], minlength=256)
    return counts / np.linalg.norm(counts)


@df.pyflow(concurrency=32, call_timeout=30)
class Search:
    def __init__(self, url: str) -> None:
        import httpx

        self.client = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False)

    async def __call__(self, vector: np.ndarray) -> list[str]:
        reply = await self.client.post("/search", json={"vector": vector.tolist(), "count": 3})
        return list(reply.raise_for_status().json())

    async def close(self) -> None:
        await self.client.aclose()


@df.pyflow
def rerank(query: str, passages: list[str]) -> str:
    """Stands in for a cross-encoder: the passage that has most of the query's words, long ones counting more."""
    return max(passages, key=lambda passage: sum(map(len, set(query.split()) & set(passage.split()))))


@df.graph(order="none")
def retrieve(query: df.Stream, *, url: str = "http://127.0.0.1:6333") -> df.Stream:
    return rerank(query, Search(url)(embed(query)))


@contextlib.contextmanager
def vector_database(delay: Callable[[], object]) -> Iterator[str]:
    """Gives the URL of a server that calls `delay` before its first reply."""
    vectors, requests = np.stack([embed(passage) for passage in PASSAGES]), itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if next(requests) == 0:
                delay()
            nearest = np.argsort(-vectors @ request["vector"])[: request["count"]]
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps([PASSAGES[index] for index in nearest]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


async def ask(run: df.Run, query: str) -> None:
    start = time.perf_counter()
    answer = await run.submit(query)
    print(f"{(time.perf_counter() - start) * 1000:5.0f} ms  {query}: {answer}")


async def main() -> None:
    with vector_database(lambda: time.sleep(1)) as url:
        async with retrieve.bind(url=url).start() as run:
            await asyncio.gather(*(ask(run, query) for query in QUERIES))


if __name__ == "__main__":
    asyncio.run(main())
