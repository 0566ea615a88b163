"""The deploy file."""

import os

import pytest
from support.helpers import FIXTURES, deploy_file, raises
from support.udfs import through

import dflowc as df
from dflowc._launch.deploy import read_deploy

FIXTURE = FIXTURES / "deploy-1.json"


def look(_):
    names = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "MODEL")
    return df.context().replica, df.context().device, *map(os.environ.get, names)


@pytest.fixture(autouse=True)
def no_devices(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_device_gets_a_replica_that_sees_it_however_the_file_was_saved(encoding, tmp_path):
    path = tmp_path / "mon déploiement.JSON"
    path.write_text(FIXTURE.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    with through(look, replicas=8).start(deploy=path) as run:
        assert set(run.map(range(30))) == {(at, *[device] * 3, "größe") for at, device in enumerate("341")}
        assert run.stats()["nodes"]["look"]["device"] == "3,4,1"


def test_a_file_of_format_2_gives_a_batch_its_retry():
    graph = through(look)._program().module.graphs[0]
    overrides = read_deploy(FIXTURE.with_name("deploy-2.json"), graph)
    assert overrides == {"look": {**read_deploy(FIXTURE, graph)["look"], "batch": df.Batch(4, retry=False)}}


def test_devices_are_counted_among_those_that_the_driver_may_use(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    with through(look).start(
        deploy=deploy_file(tmp_path, 1, look={"placement": "process", "devices": 1})
    ) as run:
        assert run(0)[1:3] == ("1", "7")
    with raises("misconfig.option", "device 2", "6,7"):
        through(look).start(deploy=deploy_file(tmp_path, 1, look={"placement": "process", "devices": "2"}))


def test_cpus_bind_the_executor_and_not_the_driver(tmp_path):
    allowed = os.sched_getaffinity(0)
    file = deploy_file(tmp_path, 1, **{"lambda": {"placement": "process", "cpus": str(max(allowed))}})
    with through(lambda _: os.sched_getaffinity(0)).start(deploy=file) as run:
        assert (run(0), os.sched_getaffinity(0)) == ({max(allowed)}, allowed)


def test_a_file_may_bring_a_node_back_to_a_thread_and_give_it_a_batch(tmp_path):
    graph = through(lambda batch: [os.getpid()] * len(batch), placement="process", env={"A": "b"})
    with graph.start(
        deploy=deploy_file(tmp_path, 1, **{"lambda": {"placement": "thread", "batch": {"max_size": 2}}})
    ) as run:
        assert run(run.alloc(1, "u1")) == os.getpid()


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ({"loko": {}}, "at nodes: there is no node 'loko'"),
        ({"look": {"device": "0"}}, "did you mean devices?"),
        ({"look": []}, "at nodes.look: expected an object"),
        ({"look": {"devices": "3-1"}}, "at nodes.look.devices: the range 3-1 is reversed"),
        ({"look": {"devices": "0,,1"}}, "neither a number nor a range"),
        ({"look": {"devices": "0-2,1"}}, "1 is named twice"),
        ({"look": {"devices": "0-999999999"}}, "beyond the limit"),
        ({"look": {"devices": [0]}}, "must be text"),
        ({"look": {"devices": "0-1", "replicas": 3}}, "2 devices cannot have 3 replicas"),
        ({"look": {"placement": "process", "cpus": "60000"}}, "CPU 60000 is not among"),
        ({"look": {"cpus": str(min(os.sched_getaffinity(0)))}}, 'needs placement="process"'),
        ({"look": {"replicas": "2"}}, "at nodes.look.replicas: replicas must be an int"),
        ({"look": {"batch": {"size": 2}}}, "at nodes.look.batch: there is no key 'size'"),
        ({"look": {"batch": {}}}, "max_size"),
    ],
)
def test_a_bad_entry_is_refused_and_its_place_is_named(tmp_path, nodes, words):
    with raises("misconfig.option", words):
        through(look).start(deploy=deploy_file(tmp_path, 1, **nodes))


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ('{"format_version": 1,\n "nodes": {,}}', "io.parse", "line 2 column 12"),
        ('{"format_version": 1, "nodes": {"look": {}, "look": {}}}', "io.parse", "'look' is given twice"),
        ('{"format_version": 1, "node": {}}', "misconfig.option", "did you mean nodes?"),
        ('{"nodes": {}}', "io.parse", "format_version"),
        ('{"format_version": 3}', "misconfig.version", "reads up to 2"),
        ("", "io.parse", "line 1"),
        pytest.param("[" * 100_000, "io.parse", "nested too deeply", id="deep"),
        pytest.param(" " * (2**20 + 1), "io.parse", "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, code, words):
    (tmp_path / "deploy.json").write_text(text)
    with raises(code, words):
        through(look).start(deploy=tmp_path / "deploy.json")


def test_a_missing_file_is_refused(tmp_path):
    with raises("io.file_not_found", "nowhere.json"):
        through(look).start(deploy=tmp_path / "nowhere.json")
