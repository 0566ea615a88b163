"""Three stages beside Ray Compiled Graphs, dora-rs, Holoscan and GStreamer.

dora-rs and Holoscan are run by the Python that PEER_PYTHON names, since they bring their own CUDA and Arrow.
"""

import collections
import os
import resource
import statistics
import subprocess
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


def peer(script: str, *arguments: object, **variables: str) -> Callable[[], float]:
    python = Path(os.environ["PEER_PYTHON"]).absolute()
    # Holoscan needs CUDA's runtime even without a GPU.
    [cuda] = python.parent.parent.glob("lib/*/site-packages/nvidia/cuda_runtime/lib")
    command = [python, PEERS / script, *map(str, arguments)]
    variables = {**os.environ, "LD_LIBRARY_PATH": str(cuda), **variables}
    return lambda: float(
        subprocess.check_output(command, stderr=subprocess.DEVNULL, env=variables).split()[-1]
    )


def against_dora(name: str, item: np.ndarray, count: int, target: float | None) -> None:
    # Each node locks its own pool of shared memory and its sender's. Where it may not, dora uses sockets.
    pool = max(2**20, 2 ** (4 * item.nbytes).bit_length())
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    fits = limit == resource.RLIM_INFINITY or 4 * pool <= limit
    theirs = peer(
        "dora_chain.py", item.nbytes, count, **({"DORA_NODE_SHM_POOL_SIZE": str(pool)} if fits else {})
    )
    against = "dora-rs" if fits else "dora-rs, without shared memory"
    with stages("process").start() as run:
        at_least(f"processes, round trip of {name}", against, target, theirs, round_trip(run, item, count))


def against_compiled_graphs(name: str, item: np.ndarray, count: int, target: float) -> None:
    first, second, third = (Stage.remote() for _ in range(3))
    with InputNode() as x:
        graph = third.relay.bind(second.relay.bind(first.relay.bind(x)))
    compiled = graph.experimental_compile(_buffer_size_bytes=item.nbytes + 4096)
    with stages("process").start() as run:
        theirs = round_trip(lambda x: ray.get(compiled.execute(x)).shape, item, count)
        at_least(
            f"processes, round trip of {name}",
            "Ray Compiled Graphs",
            target,
            theirs,
            round_trip(run, item, count),
        )
    compiled.teardown(kill_actors=True)


def against_holoscan() -> None:
    items = [SMALL] * 100_000
    with stages("thread").start() as run:
        ours = timed(lambda: collections.deque(run.map(items), 0), len(items))
        at_least("threads, stream of 64 B", "Holoscan", 25, peer("holoscan_chain.py", 10_000), ours)


def against_gstreamer(name: str, sinks: int, target: float | None) -> None:
    # Many short rounds, since a core's speed can halve from one second to the next.
    count, rounds = 300_000, 21
    end = "fakesink enable-last-sample=false async=false"
    ending = end if sinks == 1 else "tee name=t" + f" t. ! {end}" * sinks
    line = f"fakesrc num-buffers={count} sizetype=fixed sizemax=64 ! {'identity ! ' * 3}{ending}"
    source, sink, stage = (
        df.cpp_udf(PEERS / "identity.cpp", each, outputs=int(each != "Sink"))
        for each in ("Source", "Sink", "Identity")
    )

    @df.graph
    def graph() -> None:
        passed = stage()(stage()(stage()(source(count=count)())))
        for _ in range(sinks):
            sink()(passed)

    def ours() -> float:
        """As with gst-launch, by its own clock, which leaves out its start."""
        with graph.start() as run:
            run.wait()
            return run.stats()["elapsed"] / count

    at_least(
        name,
        "GStreamer",
        target,
        lambda: launch_seconds(line.split()) / count,
        ours,
        rounds,
    )


if __name__ == "__main__":
    for trip in TRIPS:
        against_dora(*trip)
    # About the largest whose pools fit the usual limit of 8 MiB.
    against_dora("400x400x3", np.ascontiguousarray(FRAME[:400, :400]), 300, None)
    against_holoscan()
    against_gstreamer("C++, from a source to a sink", 1, 2)
    against_gstreamer("C++, from a source to two sinks", 2, 2)
    ray.init("local", include_dashboard=False, logging_level="ERROR")
    for trip in TRIPS:
        against_compiled_graphs(*trip)
