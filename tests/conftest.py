import dataclasses
import importlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import zlib

import pytest

import dflowc as df
from dflowc._graph import program
from dflowc._udf.builtins import BuiltinCode

# A shell starts a background job with Ctrl-C ignored, nohup ignores SIGHUP, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# For each --placement, the placements that a graph's nodes get in turn.
MIXTURES = {
    "process": ("process",),
    "mixed": ("thread", "process"),
    "ray": ("ray",),
}


def pytest_addoption(parser):
    parser.addoption(
        "--placement",
        choices=("thread", *MIXTURES),
        default="thread",
        help="where the nodes of the tests marked any_placement run, unless they say themselves",
    )
    parser.addoption("--every", type=int, default=1, help="with --placement, run only one test in so many")
    parser.addoption(
        "--sample", type=int, help="which sample --every takes; by default the commit's hash chooses"
    )


def pytest_configure(config):
    if "DFLOWC_CACHE_DIR" not in os.environ:
        # Keeps the tests out of the user's cache. xdist's workers inherit it, so each wrapper is compiled once.
        os.environ["DFLOWC_CACHE_DIR"] = cache = tempfile.mkdtemp(prefix="dflowc-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache))
    option = config.option
    if option.sample is None and option.every > 1:
        # Rotates by commit, so that over time CI runs every test.
        option.sample = int(subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=config.rootpath), 16)
    option.sample = (option.sample or 0) % option.every


def pytest_report_header(config):
    if config.option.every > 1:
        return f"to run this sample again: --every={config.option.every} --sample={config.option.sample}"
    return None


def pytest_collection_modifyitems(config, items):
    if config.option.placement != "thread":
        items[:] = [
            item
            for item in items
            if item.get_closest_marker("any_placement") and not item.get_closest_marker("shares_memory")
        ][config.option.sample :: config.option.every]


@pytest.fixture(autouse=True)
def placement(request, monkeypatch):
    chosen, lower = request.config.getoption("placement"), program._lower_graph

    def place(recording, table):
        graph = lower(recording, table)
        # The test's name decides where a mixture begins.
        turns = itertools.count(zlib.crc32(request.node.name.encode()))
        nodes = tuple(
            dataclasses.replace(node, placement=MIXTURES[chosen][next(turns) % len(MIXTURES[chosen])])
            if not isinstance(live.code, BuiltinCode) and "placement" not in live.options
            else node
            for node, live in ((node, recording.recorder.nodes[node.name]) for node in graph.nodes)
        )
        return dataclasses.replace(graph, nodes=nodes)

    if "ray" in chosen or request.node.get_closest_marker("ray"):
        request.getfixturevalue("cluster")
    if chosen != "thread":
        monkeypatch.setattr(program, "_lower_graph", place)
    return chosen


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    from support.cluster import Cluster

    with Cluster(tmp_path_factory) as started:
        yield started


@pytest.fixture(autouse=True)
def healthy_runs(monkeypatch):
    """Every run of every test must account for its transactions, and lose no wake-up (a "rescue")."""
    closed = []

    def noting(end):
        def end_and_note(run, *args, **kwargs):
            try:
                end(run, *args, **kwargs)
            finally:
                closed.append(run.stats())

        return end_and_note

    for name in ("close", "__exit__"):
        monkeypatch.setattr(df.Run, name, noting(getattr(df.Run, name)))
    yield
    for stats in closed:
        assert stats["debug"]["rescues"] == 0
        assert stats["pushed"] == stats["finished"] + stats["failed"] + stats["dropped"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DFLOWC_CACHE_DIR", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture(scope="session")
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def bundle(saved, tmp_path):
    """A copy, which the test may damage, of the bundle that its module's `saved` fixture gives."""
    return shutil.copytree(saved, tmp_path / "moved bundle")
