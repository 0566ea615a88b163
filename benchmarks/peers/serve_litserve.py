"""Usage: python serve_litserve.py --port PORT, with JOB, WORKERS and BATCH in the environment."""

import base64
import os
import sys
from typing import Any

import litserve
import numpy as np
import served_jobs

JOB, WORKERS, BATCH = os.environ["JOB"], int(os.environ["WORKERS"]), int(os.environ["BATCH"])


class Job(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.embed = served_jobs.Embedder() if JOB == "text" else None

    def decode_request(self, request) -> Any:  # noqa: ANN001
        """LitServe reads JSON and forms, so the tensor comes as base64."""
        if JOB == "tensor":
            return served_jobs.parse(JOB, base64.b64decode(request))
        return np.array(request, np.float32) if JOB == "numbers" else request

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, x: Any) -> Any:
        results = served_jobs.compute(JOB, x if BATCH > 1 else [x], self.embed)
        return results if BATCH > 1 else results[0]


if __name__ == "__main__":
    job = Job(max_batch_size=BATCH, batch_timeout=0.001 * (BATCH > 1), api_path="/inference")
    server = litserve.LitServer(job, accelerator="cpu", workers_per_device=WORKERS, fast_queue=True)
    server.run("127.0.0.1", int(sys.argv[-1]), log_level="warning", generate_client_file=False)
