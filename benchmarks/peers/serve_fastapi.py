"""Usage: python serve_fastapi.py --port PORT, with JOB and WORKERS in the environment. FastAPI does not batch."""

import asyncio
import functools
import os
import sys

import msgspec
import served_jobs
import uvicorn
from fastapi import FastAPI, Request, Response

JOB = os.environ["JOB"]
app = FastAPI()
embedder = functools.cache(served_jobs.Embedder)


@app.post("/inference")
async def inference(request: Request) -> Response:
    values = [served_jobs.parse(JOB, await request.body())]
    if JOB == "text":
        [result] = await asyncio.to_thread(served_jobs.compute, JOB, values, embedder())
    else:
        [result] = served_jobs.compute(JOB, values, None)
    return Response(msgspec.json.encode(result), media_type="application/json")


if __name__ == "__main__":
    options = {"port": int(sys.argv[-1]), "workers": int(os.environ["WORKERS"])}
    uvicorn.run("serve_fastapi:app", access_log=False, proxy_headers=False, **options)
