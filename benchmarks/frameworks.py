"""Three stages beside Ray Compiled Graphs, dora-rs, Holoscan and GStreamer. Run it with tests/isolated.

dora-rs and Holoscan are run by the Python that PEER_PYTHON names, since they bring their own CUDA and Arrow.
"""

import collections
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
from _measure import at_least, launch_seconds, timed
from ray.dag import InputNode

import dflowc as df

PEERS = Path(__file__).parent / "peers"
SMALL = np.arange(16, dtype=np.float32)
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
# Each with its name, how often it is sent, and the target.
TRIPS = [("64 B", SMALL, 1000, 15), ("1080p", FRAME, 50, 10)]


@df.pyflow
def relay(x: np.ndarray) -> np.ndarray:
    return x


@ray.remote(num_cpus=0)
class Stage:
    def relay(self, x: np.ndarray) -> np.ndarray:
        return x


def stages(placement: str) -> df.Graph:
    stage = relay.options(placement=placement)
    return df.graph(lambda x: stage(stage(stage(x))))


def round_trip(call: Callable[[Any], Any], item: np.ndarray, count: int) -> Callable[[], float]:
    once = timed(lambda: call(item))
    return lambda: statistics.median(once() for _ in range(count))


def peer(script: str, *arguments: object) -> Callable[[], float]:
    python = Path(os.environ["PEER_PYTHON"]).absolute()
    # Holoscan needs CUDA's runtime even without a GPU.
    [cuda] = python.parent.parent.glob("lib/*/site-packages/nvidia/cuda_runtime/lib")
    command, variables = (
        [python, PEERS / script, *map(str, arguments)],
        {**os.environ, "LD_LIBRARY_PATH": str(cuda)},
    )
    return lambda: float(
        subprocess.check_output(command, stderr=subprocess.DEVNULL, env=variables).split()[-1]
    )


def against_dora() -> list[bool]:
    with stages("process").start() as run:
        return [
            at_least(
                f"{name} trip, dora-rs",
                target,
                peer("dora_chain.py", item.nbytes, count),
                round_trip(run, item, count),
            )
            for name, item, count, target in TRIPS
        ]


def against_compiled_graphs(name: str, item: np.ndarray, count: int, target: float) -> bool:
    first, second, third = (Stage.remote() for _ in range(3))
    with InputNode() as x:
        graph = third.relay.bind(second.relay.bind(first.relay.bind(x)))
    compiled = graph.experimental_compile(_buffer_size_bytes=item.nbytes + 4096)
    with stages("process").start() as run:
        theirs = round_trip(lambda x: ray.get(compiled.execute(x)).shape, item, count)
        is_met = at_least(f"{name} trip, Compiled Graphs", target, theirs, round_trip(run, item, count))
    compiled.teardown(kill_actors=True)
    return is_met


def against_holoscan() -> bool:
    items = [SMALL] * 100_000
    with stages("thread").start() as run:
        ours = timed(lambda: collections.deque(run.map(items), 0), len(items))
        return at_least("stream, Holoscan", 25, peer("holoscan_chain.py", 10_000), ours)


def against_gstreamer() -> bool:
    count = 1_000_000
    line = f"fakesrc num-buffers={count} sizetype=fixed sizemax=64 ! {'identity ! ' * 3}fakesink enable-last-sample=false"
    source, sink, stage = (
        df.cpp_udf(PEERS / "identity.cpp", name, outputs=int(name != "Sink"))
        for name in ("Source", "Sink", "Identity")
    )
    graph = df.graph(lambda: sink()(stage()(stage()(stage()(source(count=count)())))))
    graph.run()
    return at_least(
        "C++ stream, GStreamer", 3, lambda: launch_seconds(line.split()) / count, timed(graph.run, count)
    )


if __name__ == "__main__":
    met = [*against_dora(), against_holoscan(), against_gstreamer()]
    ray.init("local", include_dashboard=False, logging_level="ERROR")
    met += [against_compiled_graphs(*trip) for trip in TRIPS]
    sys.exit(not all(met))
