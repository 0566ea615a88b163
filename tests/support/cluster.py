"""A Ray cluster of the tests' own. Its hosts have a cache each, and cannot import the tests."""

import collections
import contextlib
import os
import socket

import pytest


class Cluster:
    def __init__(self, folders):
        self._folders = folders
        self.caches = {}

    def __enter__(self):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.exit("Ray is tested in a network namespace: run pytest through tests/isolated")
        import ray.cluster_utils

        self._cluster = ray.cluster_utils.Cluster()
        # So that a lost host is noticed in a second.
        checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 200,
            "health_check_failure_threshold": 3,
        }
        self.head = self.add_host("head", include_dashboard=False, _system_config=checks)
        ray.init(self._cluster.address, log_to_driver=False)
        return self

    def __exit__(self, *_):
        import ray

        ray.shutdown()
        self._cluster.shutdown()

    @property
    def address(self):
        return self._cluster.address

    def add_host(self, name, *others, **options):
        """The new host has one unit of each custom resource in `name` and `others`."""
        self.caches[name] = self._folders.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DFLOWC_CACHE_DIR", str(self.caches[name]))
            patch.setenv("HOST_NAME", name)
            patch.setenv("CXX", "/no/compiler")
            resources = dict.fromkeys((name, *others), 1)
            return self._cluster.add_node(
                object_store_memory=1 << 30, resources=resources, **{"num_cpus": 2, **options}
            )

    def kill(self, host):
        self._cluster.remove_node(host, allow_graceful=False)

    @contextlib.contextmanager
    def host(self, name, *others, **options):
        host = self.add_host(name, *others, **options)
        try:
            yield host
        finally:
            if host.any_processes_alive():
                self.kill(host)


def host_name(_=None):
    return os.environ["HOST_NAME"]


def living_actors():
    import ray._private.state

    return [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]


def count_message_batches(monkeypatch):
    """Counts, for each actor, the message batches with calls in them that the driver sends."""
    from dflowc._remote.ray.message_batches import Mailbox

    counts, take = collections.Counter(), Mailbox.take

    def counting(mailbox, heard):
        if (outgoing := take(mailbox, heard)) and outgoing.batch and len(outgoing.batch.records) > 100:
            counts[mailbox] += 1
        return outgoing

    monkeypatch.setattr(Mailbox, "take", counting)
    return counts
