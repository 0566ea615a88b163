"""Classifies photographs on two Ray nodes, and kills one of them half-way. Only a deploy file says where the graph runs.

python examples/models/classify_on_ray.py build/models/resnet18.tar.gz [PHOTO ...]

The nodes are its own, on this machine. By default it takes photographs that come with scikit-image.
"""

import collections
import os
import sys
from pathlib import Path

import numpy as np
import skimage.data

import dflowc as df

DEPLOY = Path(__file__).with_name("two_hosts.json")


@df.pyflow
def decode(file: bytes) -> np.ndarray:
    return df.vision.read_image(file)


@df.graph
def classify(file: df.Stream, *, model: df.Model) -> df.Stream:
    return model.graph(decode(file))


def main(archive: Path, photos: list[Path]) -> None:
    # Before Ray is imported: no usage reports, and loopback only.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray.cluster_utils

    cluster = ray.cluster_utils.Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    # Each has room for both replicas, and Ray spreads them.
    _, doomed = (cluster.add_node(num_cpus=2) for _ in range(2))
    ray.init(cluster.address)

    labels, repeated = collections.Counter(), 0
    with classify.bind(model=df.Model(archive)).start(deploy=DEPLOY) as run:
        results = run.map(map(Path.read_bytes, photos), return_exceptions=True)
        for index, (photo, result) in enumerate(zip(photos, results, strict=True)):
            if index == len(photos) // 2:
                cluster.remove_node(doomed, allow_graceful=False)
            # What the lost host had been handed is not retried for us, since it may be what killed it.
            if isinstance(result, df.DflowError) and result.code == "runtime.executor_died":
                repeated += 1
                [result] = run.map([photo.read_bytes()], return_exceptions=True)
            label = result.report["message"] if isinstance(result, df.DflowError) else result[0]["label"]
            labels[photo.name, label] += 1
    for (name, label), count in sorted(labels.items()):
        print(f"{count} x {name}: {label}")
    print(f"{run.stats()['nodes']['decode']['restarts']} actor(s) restarted, {repeated} photo(s) sent again")


if __name__ == "__main__":
    samples = [Path(skimage.data.__path__[0], name) for name in ("chelsea.png", "coffee.png")] * 100
    main(Path(sys.argv[1]), list(map(Path, sys.argv[2:])) or samples)
