"""Prints the median round trip through three dora-rs nodes, in seconds. Usage: python dora_chain.py BYTES COUNT"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
from dora import Node


def relay() -> None:
    node = Node()
    for event in node:
        if event["type"] == "INPUT":
            node.send_output("out", event["value"])


def caller(size: int, count: int) -> None:
    node, item, times = Node(), pyarrow.array(np.ones(size, np.uint8)), []
    for _ in range(count):
        start = time.perf_counter()
        node.send_output("out", item)
        assert len(next(event for event in node if event["type"] == "INPUT")["value"]) == size
        times.append(time.perf_counter() - start)
    Path(os.environ["RESULT"]).write_text(str(statistics.median(times)))


def main(size: str, count: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        names, result = ["caller", "first", "second", "third"], Path(folder, "result")
        nodes = [
            {
                "id": name,
                "path": str(Path(__file__).absolute()),
                "args": f"{size} {count}",
                "env": {"ROLE": name, "RESULT": str(result)},
                "inputs": {"in": f"{names[at - 1]}/out"},
                "outputs": ["out"],
            }
            for at, name in enumerate(names)
        ]
        Path(folder, "flow.yml").write_text(json.dumps({"nodes": nodes}))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        subprocess.run(
            ["dora", "run", "flow.yml"],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdout=sys.stderr,
            check=True,
        )
        print(result.read_text())


if __name__ == "__main__":
    match os.environ.get("ROLE"):
        case None:
            main(*sys.argv[1:])
        case "caller":
            caller(*map(int, sys.argv[1:]))
        case _:
            relay()
