"""Usage: python serve_mosec.py --port PORT, with JOB, WORKERS and BATCH in the environment."""

import os
from typing import Any

import msgspec
import served_jobs
from mosec import Server, Worker

JOB, WORKERS, BATCH = os.environ["JOB"], int(os.environ["WORKERS"]), int(os.environ["BATCH"])


class Job(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.embed = served_jobs.Embedder() if JOB == "text" else None

    def deserialize(self, data: bytes) -> Any:
        return served_jobs.parse(JOB, data)

    def serialize(self, data: Any) -> bytes:
        return msgspec.json.encode(data)

    def forward(self, data: Any) -> Any:
        results = served_jobs.compute(JOB, data if BATCH > 1 else [data], self.embed)
        return results if BATCH > 1 else results[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Job, num=WORKERS, max_batch_size=BATCH, max_wait_time=1)
    server.run()
