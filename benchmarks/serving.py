"""`dflowc serve` beside mosec, FastAPI and LitServe, under wrk with 32 connections on loopback.

It downloads MiniLM, and then runs itself in a network namespace. Each peer is tried in each of its configurations,
and the quickest counts. PEER_PYTHON has the peers. Arguments choose among the jobs.
"""

import base64
import contextlib
import json
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
from _measure import resident_bytes, show
from _rows import Row, report

HERE = Path(__file__).absolute().parent
PEERS = HERE / "peers"
PORT = 8000
ROUNDS, SECONDS, OVERLOAD_SECONDS = 3, 3, 30
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
JOBS = {"numbers": "16 numbers as JSON", "tensor": "a binary 224x224x3 tensor", "text": "MiniLM embeddings"}
# For each peer, its counts of workers, with the size of its batches.
CONFIGURATIONS = {
    "mosec without batches": [(1, 1), (2, 1)],
    "mosec": [(2, 4), (1, 16), (2, 16), (1, 32)],
    "FastAPI": [(1, 1), (2, 1)],
    "LitServe": [(1, 1), (2, 1), (2, 4), (1, 16), (2, 16)],
}
SCRIPT = """
local requests, turn = {}, 0
function init(arguments)
  for _, path in ipairs(arguments) do
    table.insert(requests, wrk.format("POST", nil, nil, io.open(path, "rb"):read("*a")))
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local errors = summary.errors
  print("figures", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1e6,
    errors.status, errors.read + errors.write + errors.connect + errors.timeout)
end
"""


class Figures(NamedTuple):
    rate: float
    p99: float
    refused: float


class Load(NamedTuple):
    path: str
    bodies: list[bytes]
    headers: dict[str, str]


def load_for(job: str, server: str) -> Load:
    path, headers = (
        f"/run/{job}" if server == "dflowc" else "/inference",
        {"Content-Type": "application/json"},
    )
    if job == "numbers":
        return Load(path, [json.dumps([index / 4 for index in range(16)]).encode()], headers)
    if job == "text":
        # Queries of 4 to 35 words.
        words = re.findall("[A-Za-z]+", (HERE.parent / "README.md").read_text(encoding="utf-8"))
        texts = [" ".join(words[7 * index :][: 4 + index * 13 % 32]) for index in range(61)]
        return Load(path, [json.dumps(text).encode() for text in texts], headers)
    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8).tobytes()
    if server == "LitServe":
        return Load(path, [json.dumps(base64.b64encode(pixels).decode()).encode()], headers)
    if server != "dflowc":
        return Load(path, [pixels], {"Content-Type": "application/octet-stream"})
    tensor = {
        "name": "x",
        "shape": [224, 224, 3],
        "datatype": "UINT8",
        "parameters": {"binary_data_size": len(pixels)},
    }
    header = json.dumps({"inputs": [tensor]}).encode()
    return Load(
        "/v2/models/tensor/infer", [header + pixels], {"Inference-Header-Content-Length": str(len(header))}
    )


def first_result(load: Load, process: subprocess.Popen[bytes]) -> np.ndarray:
    """Waits until the server answers."""
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}{load.path}", load.bodies[0], load.headers)
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), OPENER.open(request) as reply:
            result = json.load(reply)
            return np.ravel(result["outputs"][0]["data"] if isinstance(result, dict) else result)
        time.sleep(0.2)
    raise RuntimeError(f"{process.args} does not answer")


@contextlib.contextmanager
def running(server: str, job: str, workers: int, batch: int) -> Iterator[subprocess.Popen[bytes]]:
    if server == "dflowc":
        command = [sys.executable, "-m", "dflowc", "serve", "serve_dflowc.py"]
    else:
        command = [os.path.abspath(os.environ["PEER_PYTHON"]), f"serve_{server.split()[0].lower()}.py"]  # noqa: PTH100
    settings = {"JOB": job, "WORKERS": str(workers), "BATCH": str(batch), "MOSEC_LOG_LEVEL": "error"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [*command, "--port", str(PORT)], cwd=PEERS, env=os.environ | settings, start_new_session=True, **quiet
    ) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def under_wrk(load: Load, seconds: int, connections: int = 32) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(load.bodies))]
        for file, body in zip(files, load.bodies, strict=True):
            file.write_bytes(body)
        Path(folder, "post.lua").write_text(SCRIPT, encoding="utf-8")
        headers = [f"-H{name}: {value}" for name, value in load.headers.items()]
        options = [
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout=30s",
            f"-s{folder}/post.lua",
            *headers,
        ]
        printed = subprocess.check_output(
            ["wrk", *options, f"http://127.0.0.1:{PORT}{load.path}", "--", *files]
        )
    *figures, errors = map(float, printed.rpartition(b"figures")[2].split())
    assert errors == 0, printed.decode()
    return Figures(*figures)


def measure(server: str, job: str, configuration: tuple[int, int], results: list[np.ndarray]) -> Figures:
    """Checks that the server gives what the others gave."""
    load = load_for(job, server)
    with running(server, job, *configuration) as process:
        results.append(first_result(load, process))
        np.testing.assert_allclose(results[-1], results[0], atol=1e-5)
        under_wrk(load, 1)
        figures = under_wrk(load, SECONDS)
    assert figures.refused == 0
    print(server, job, configuration, figures, file=sys.stderr)
    return figures


def compare(job: str) -> None:
    results: list[np.ndarray] = []
    chosen = {"dflowc": (1, 1)} | {
        peer: max(configurations, key=lambda each, peer=peer: measure(peer, job, each, results).rate)
        for peer, configurations in CONFIGURATIONS.items()
    }
    rounds = [
        {server: measure(server, job, chosen[server], results) for server in chosen} for _ in range(ROUNDS)
    ]
    medians = {
        server: Figures(*map(statistics.median, zip(*(each[server] for each in rounds), strict=True)))
        for server in chosen
    }
    ours = medians.pop("dflowc")
    for peer, theirs in medians.items():
        is_headline = job == "numbers" and peer.startswith("mosec")
        ratio, target = ours.rate / theirs.rate, 2 if is_headline else 1
        mine, other = (f"{each.rate:,.0f} a second, p99 {show(each.p99)}" for each in (ours, theirs))
        against = "{}, workers={}, batch={}".format(peer.split()[0], *chosen[peer])
        is_met = ratio >= target and not (is_headline and ours.p99 >= theirs.p99)
        report(Row(f"serving {JOBS[job]}", mine, against, other, ratio, True, target, is_met))


def overload() -> None:
    """2,000 connections send tensors to a model that takes 2 ms for each, and ask again as soon as they are refused."""
    load = load_for("tensor", "dflowc")._replace(path="/v2/models/slow/infer")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with running("dflowc", "slow", 1, 1) as process, ThreadPoolExecutor(1) as pool:
        first_result(load, process)
        loading, sizes = pool.submit(under_wrk, load, OVERLOAD_SECONDS, 2000), []
        while not wait([loading], 0.5).done:
            sizes.append(resident_bytes(process.pid) >> 20)
        with OPENER.open(f"http://127.0.0.1:{PORT}/metrics") as reply:
            statuses = dict(
                re.findall(r'requests_total{model="slow",status="(\d+)"} (.*)', reply.read().decode())
            )
    answered, refused = (float(statuses.pop(status)) / OVERLOAD_SECONDS for status in ("200", "429"))
    early, late = max(sizes[: len(sizes) // 4]), max(sizes)
    found = (
        f"{answered:,.0f} answered and {refused:,.0f} refused a second; "
        f"{early} MiB in the first quarter, {late} MiB in all {OVERLOAD_SECONDS} s"
    )
    # wrk hangs up on the requests that are waiting at its end.
    is_met = statuses.keys() <= {"499"} and refused >= 4 * answered and late <= 1.2 * early
    report(Row("serving under overload", found, is_met=is_met))


if __name__ == "__main__":
    if "MODEL_FOLDER" not in os.environ:
        from huggingface_hub import hf_hub_download

        paths = [
            hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("tokenizer.json", "onnx/model.onnx")
        ]
        command = [HERE.parent / "tests" / "isolated", sys.executable, *sys.argv]
        os.execve(command[0], command, os.environ | {"MODEL_FOLDER": str(Path(paths[0]).parent)})
    for job in sys.argv[1:] or [*JOBS, "overload"]:
        overload() if job == "overload" else compare(job)
