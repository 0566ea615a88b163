"""Code, the deploy file and bundles take the same options, and refuse the same."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from support.commands import run_script
from support.helpers import deploy_file, raises
from support.mutations import replaced
from support.udfs import relay, same

import dflowc as df
from dflowc._bundle.saving import save
from dflowc.compiler.build.libraries import no_progress


def wired(**options):
    return df.graph(lambda x: df.count_batch(df.merge(relay.options(**options)(x)), 2))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    wired().save(directory := tmp_path_factory.mktemp("options") / "bundle")
    return directory


def load_with(bundle, node, options):
    content = json.loads((bundle / "graph.json").read_bytes())
    [entry] = (each for each in content["graphs"][0]["nodes"] if each["name"] == node)
    entry.update(json.loads(json.dumps(options, default=dataclasses.asdict)))
    with replaced(bundle / "graph.json", content):
        return df.load(bundle)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"replica": 2}, "there is no"),
        ({"replicas": 0}, "replicas must be an int from 1 to 1,024, not 0"),
        ({"replicas": True}, "replicas must be"),
        ({"replicas": 2.0}, "replicas must be"),
        ({"queue_depth": 2**64}, "queue_depth must be"),
        ({"restarts": -1}, "restarts must be"),
        ({"batch": 4}, "batch must be"),
        ({"batch": df.Batch(0)}, "max_size from 1"),
        ({"batch": df.Batch(2, float("nan"))}, "batch must be"),
        ({"batch": df.Batch(2, float("inf"))}, "batch must be"),
        ({"batch": df.Batch(2, retry=1)}, "batch must be"),
        ({"align": df.Align(max_cache=0)}, "align must be"),
        ({"placement": "\ud800"}, "placement must be"),
        ({"group": " "}, "group must be"),
        ({"placement": "process", "env": {"A=B": "c"}}, "env must be"),
        ({"placement": "process", "env": {"A": "\0"}}, "env must be"),
        ({"placement": "ray", "resources": {"GPU": 1, "num_gpus": 1}}, "resources must be"),
        ({"env": {"A": "b"}}, "env is for an executor"),
        ({"resources": {"GPU": 1}}, "resources are Ray's"),
        ({"align": df.Align()}, "align is for a call with several streams"),
        ({"balance": "scatter"}, "is for C++"),
    ],
)
def test_what_one_refuses_all_refuse(options, words, bundle, tmp_path):
    with raises("misconfig.option", "relay", words):
        wired(**options).start()
    with raises("misconfig.option", "relay", words):
        wired().start(deploy=deploy_file(tmp_path, relay=options))
    with raises("io.parse", "graph.json", "relay", words):
        load_with(bundle, "relay", options)


@pytest.mark.parametrize("node", ["count_batch", "merge"])
@pytest.mark.parametrize("options", [{"replicas": 2}, {"batch": df.Batch(2)}, {"devices": "0"}], ids=str)
def test_a_built_in_node_cannot_be_spread(node, options, bundle, tmp_path):
    with raises("misconfig.option", node, f"can have no {next(iter(options))}"):
        wired().start(deploy=deploy_file(tmp_path, **{node: options}))
    with raises("io.parse", node, *options):
        load_with(bundle, node, options)


def test_a_video_sink_cannot_be_given_replicas(tmp_path):
    graph = df.graph(lambda x: df.video.file_sink(x, tmp_path / "a.mp4", 25))
    with raises("misconfig.option", "a video node can have no replicas"):
        graph.start(deploy=deploy_file(tmp_path, file_sink={"replicas": 2}))
    save(graph._program(), tmp_path / "bundle", no_progress, emit_only=True)
    # The description is checked first, so this error shows that it is sound.
    with raises("io.file_not_found", "not built"):
        df.load(tmp_path / "bundle")
    with raises("io.parse", "a video node can have no replicas"):
        load_with(tmp_path / "bundle", "file_sink", {"replicas": 2})


def test_what_one_takes_all_take(bundle, tmp_path):
    options = {"replicas": 2, "queue_depth": 3, "batch": df.Batch(4, 1, retry=False), "balance": "stream"}
    graph = wired(**options | {"replicas": np.int64(2)})
    graph.save(tmp_path / "again")
    assert "retry=False" in graph.describe()
    assert graph.describe() == load_with(bundle, "relay", options).describe()
    assert graph.describe() == df.load(tmp_path / "again").describe()
    with wired().start(deploy=deploy_file(tmp_path, relay=options)) as run:
        run.push(np.float32(1)), run.push(np.float32(2))
        assert run.pull().value.tolist() == [1, 2]


def test_outputs_may_name_only_procs_that_exist():
    class Splitter:
        def split(self, x):
            return x, x

    with raises("misconfig.option", "'splt'", "did you mean split?"):
        df.graph(lambda x: df.pyflow(Splitter, outputs={"splt": 2})().split(x)).start()
    with raises("misconfig.option", "'same'", "__call__"):
        df.graph(lambda x: df.pyflow(same, outputs={"same": 2})(x)).start()
    assert df.graph(lambda x: df.pyflow(Splitter, outputs={"split": 2})().split(x)).run(1) == (1, 1)


def test_a_batch_that_was_pickled_before_retry_existed_has_its_default():
    stored = b"\x80\x02cdflowc\nBatch\n)\x81}(X\x08\x00\x00\x00max_sizeK\x04X\x07\x00\x00\x00timeoutK\x01ub."
    assert wired(batch=pickle.loads(stored)).describe() == wired(batch=df.Batch(4, 1)).describe()


def test_an_executor_starts_without_the_schema():
    assert (
        run_script("import sys, dflowc._remote.local_executor; print('msgspec' in sys.modules)").stdout
        == "False\n"
    )
