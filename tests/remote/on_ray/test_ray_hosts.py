"""Ray's hosts differ from the driver's, and connections to them drop."""

import contextlib
import os
import random
import socket
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from support.cluster import host_name
from support.helpers import raises
from support.models import scaling
from support.udfs import Journal, eventually, same, through

import dflowc as df
from dflowc.compiler.build import cache

pytestmark = pytest.mark.ray


def test_env_stays_text():
    env = {"A": "out-${FRAME}.png costs $HOME", "B": "$$ ${HOME} $A ${} \\$ $", "CUDA_VISIBLE_DEVICES": "3"}

    def look(_):
        return {name: os.environ[name] for name in env}

    assert through(look, placement="ray", env=env).run(0) == env


def test_a_kernel_runs_on_a_host_with_an_older_processor(cluster):
    @df.pyflow(native=True, placement="ray", env={"DFLOWC_CPU": "baseline"}, resources={"head": 0.1})
    def affine(x: Annotated[np.ndarray, df.Spec(np.float32, "n")]):
        return x * 2 + 1

    assert df.graph(lambda x: affine(x)).run(np.float32([1, 2])).tolist() == [3, 5]
    libraries = [each.read_bytes() for each in (cluster.caches["head"] / "shipped").rglob("*.so")]
    assert any(b"FactoryOfLevelILi1E" in each for each in libraries)


def test_cleaning_a_hosts_cache_spares_what_a_run_is_using(cluster, tmp_path, monkeypatch):
    model = df.onnx_model(scaling(tmp_path / "m.onnx", 3))
    with through(lambda x: model(x), placement="ray", resources={"head": 0.1}).start() as run:
        monkeypatch.setenv("DFLOWC_CACHE_DIR", str(cluster.caches["head"]))
        cache.clean()
        assert run(np.ones((1, 4), np.float32)).tolist() == [[3] * 4]
    eventually(lambda: cache.clean() and not any(cluster.caches["head"].rglob("*.onnx")))


def test_actors_keep_off_a_host_without_cpus_unless_they_need_it(cluster):
    from dflowc._remote.ray import placement

    with cluster.host("idle", num_cpus=0) as idle:
        # More actors than the cluster has CPUs.
        with through(host_name, placement="ray", replicas=3, balance="stream").start() as run:
            assert "idle" not in {run(0, stream_id=number) for number in range(3)}
        assert through(host_name, placement="ray", resources={"idle": 1}).run(0) == "idle"
        assert placement._hosts_to_avoid({"memory": 1}, None) == {idle.node_id}
        assert placement._hosts_to_avoid({"CPU": 0}, None) == set()


def test_with_no_cpus_anywhere_the_start_says_so(monkeypatch):
    from dflowc._remote.ray import placement

    hosts = {host: {**own, "CPU": 0} for host, own in placement._living_hosts().items()}
    monkeypatch.setattr(placement, "_living_hosts", lambda: hosts)
    monkeypatch.setenv("DFLOWC_RAY_TIMEOUT", "0.5")
    with raises("misconfig.option", "no host has CPUs"):
        through(same, placement="ray").start()


def drop_connections(pids):
    """Shuts down this process's TCP connections to the ports on which those processes listen. Gives their number."""

    def sockets_of(pid):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                yield str(descriptor.readlink()), int(descriptor.name)

    rows = [
        row.split()
        for name in ("tcp", "tcp6")
        for row in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    theirs = {name for pid in pids for name, _ in sockets_of(pid)}
    ports = {row[1][-4:] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in theirs}
    ours, count = dict(sockets_of("self")), 0
    for row in rows:
        if row[2][-4:] in ports and (descriptor := ours.get(f"socket:[{row[9]}]")):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.shutdown(socket.SHUT_RDWR)
                count += 1
    return count


@pytest.mark.parametrize("size", [1, 100_000])
def test_dropped_connections_lose_repeat_and_reorder_no_call(size):
    journals, victims = [Journal() for _ in range(3)], Journal()
    count = 150

    def stage(journal):
        def note(x):
            journal.append(number := int(x[0]))
            time.sleep(0.001)
            # The connections from one actor of the chain to the next.
            if number % 53 == 7:
                drop_connections(list(victims))
            return x + 0

        return note

    with through(*map(stage, journals), placement="ray").start() as run:
        pids = [stats["pids"][0] for stats in run.stats()["nodes"].values()]
        for pid in pids:
            victims.append(pid)
        assert drop_connections(pids) >= 3
        chance, results = random.Random(1), []
        for result in run.map(np.full(size, number) for number in range(count)):
            results.append(int(result[-1]))
            if chance.random() < 0.03:
                drop_connections(chance.sample(pids, 2))
        assert [stats["pids"][0] for stats in run.stats()["nodes"].values()] == pids
    assert results == list(range(count)) and journals == [results] * 3


def test_a_lost_host_is_found_before_rays_health_checks_say_so(cluster, monkeypatch):
    import ray

    with (
        cluster.host("brief") as brief,
        through(same, placement="ray", resources={"brief": 1}).start() as run,
    ):
        from dflowc._remote.ray.placement import has_stopped

        nodes = ray.nodes()
        assert not has_stopped(brief.node_id)
        monkeypatch.setattr(ray, "nodes", lambda: nodes)
        cluster.kill(brief)
        assert has_stopped(brief.node_id)
        with raises("runtime.executor_died"):
            run.wait()
