"""A damaged bundle is refused before the runtime sees it."""

import json
import platform
import random
import shutil
import sys

import numpy as np
import pytest
from support.commands import dflowc, execute
from support.helpers import raises, unpack
from support.mutations import mutations, replaced
from support.udfs import relay

import dflowc as df

needs_fixture_machine = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="its libraries are x86-64's"
)


@df.pyflow
def add(a, b, k):
    return a + b + k


@df.pyflow
class Repeat:
    def __call__(self, x, *, times):
        yield from [x] * times


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    graph = df.graph(lambda x: {"all": df.gather(Repeat()(add(x, relay(x), 5), times=2))})
    graph.save(directory := tmp_path_factory.mktemp("damaged") / "bundle")
    return directory


def unpacked(name, folder):
    if name == "bundle-1" and sys.implementation.cache_tag != "cpython-311":
        pytest.skip("its code was pickled by CPython 3.11")
    return unpack(name, folder) / "bundle"


def survivors(bundle, count):
    """Tries so many mutations, and yields each graph that loads, while its mutation is in place."""
    for label, path, content in random.Random(16).sample(mutations(bundle), count):
        with replaced(path, content):
            try:
                graph = df.load(bundle)
            except df.DflowError as error:
                assert error.code in ("io.parse", "misconfig.version"), label
            else:
                yield label, graph


def test_a_mutated_bundle_is_refused_or_gives_the_right_result(bundle):
    results = [(label, graph.run(1)) for label, graph in survivors(bundle, 300)]
    assert len(results) < 20 and all(result == {"all": [7, 7]} for _, result in results), results


@needs_fixture_machine
@pytest.mark.parametrize("name", ["bundle-1", "native-1"])
def test_a_mutated_bundle_of_version_1_is_refused_or_is_another_valid_graph(name, tmp_path):
    """Version 1's manifest has no digest of the JSON, so only the checks of each index and count protect the runtime."""
    results = [(label, graph.validate().ok) for label, graph in survivors(unpacked(name, tmp_path), 200)]
    assert len(results) < 40 and all(is_valid for _, is_valid in results), results


def first_call(content, node):
    return next(call for call in content["graphs"][0]["calls"] if call["node"] == node)


def set_argument(node, at, **fields):
    return lambda content: first_call(content, node)["arguments"][at].update(fields)


def keep_arguments(node, count):
    return lambda content: (call := first_call(content, node)).update(arguments=call["arguments"][:count])


def set_proc(**fields):
    return lambda content: content["procs"][0].update(fields)


@needs_fixture_machine
@pytest.mark.parametrize(
    ("name", "place", "damage", "words"),
    [
        ("bundle-1", "graph.json", set_argument("Total", 0, parameter=-1), "arguments[0].parameter"),
        ("bundle-1", "graph.json", set_argument("Total", 1, parameter=0), "feeds other parameters"),
        ("bundle-1", "graph.json", set_argument("shift", 1, stream=0), "a constant where a stream"),
        ("bundle-1", "graph.json", set_argument("elements", 0, stream=None), "constant for row"),
        ("bundle-1", "graph.json", set_argument("forward", 0, stream=None), "has no stream"),
        ("bundle-1", "graph.json", set_argument("Scale", 0, stream=None), "takes only streams"),
        ("bundle-1", "graph.json", keep_arguments("gather", 0), "0 inputs"),
        ("bundle-1", "elements/config.json", set_proc(generator=False), "its wrapper"),
        ("bundle-1", "forward/config.json", set_proc(queues=False), "its wrapper"),
        ("bundle-1", "Total/config.json", set_proc(outputs=[{}, {}]), "is damaged"),
        ("bundle-1", "Relay/config.json", set_proc(low_level=False), "is damaged"),
        ("bundle-1", "count_batch/config.json", set_proc(outputs=[{}, {}]), "one plain output"),
        (
            "native-1",
            "spread/config.json",
            lambda content: content["fused"].pop(),
            "the chain that was compiled",
        ),
        ("native-1", "graph.json", keep_arguments("combine", -1), "its kernel"),
    ],
)
def test_json_that_disagrees_with_a_library_or_a_pickle_is_refused(name, place, damage, words, tmp_path):
    bundle = unpacked(name, tmp_path)
    damage(content := json.loads((bundle / place).read_bytes()))
    with replaced(bundle / place, content), raises("io.parse", words):
        df.load(bundle)


def test_check_refuses_other_wiring_than_was_built(bundle):
    set_argument("add", 1, stream=0)(content := json.loads((bundle / "graph.json").read_bytes()))
    with replaced(bundle / "graph.json", content):
        result = dflowc("check", bundle)
    assert result.returncode == 1 and "io.parse" in result.stderr and "built from" in result.stderr


def test_a_library_that_cmake_built_again_may_not_be_cut_short(bundle):
    (bundle / "build/CMakeCache.txt").touch()
    library = bundle / "build/add/add.so"
    with replaced(library, library.read_bytes()[:5000]), raises("io.parse", "add.so"):
        df.load(bundle)


def test_a_bundle_that_was_built_again_after_its_load_is_refused(bundle):
    graph = df.load(bundle)
    graph.save(bundle)
    assert graph.run(1) == {"all": [7, 7]}
    shutil.copy(bundle / "build/relay/relay.so", bundle / "build/add/add.so")
    with raises("io.parse", "add.so has changed", "df.load again"):
        graph.start()


@pytest.mark.parametrize("place", ["dflow-graphs/graphs.so", "count_batch/count_batch.so"])
def test_dflow_exec_refuses_a_library_that_is_cut_short(place, tmp_path):
    df.graph(lambda x: df.count_batch(x, 2)).save(bundle := tmp_path / "bundle")
    np.save(tmp_path / "in.npy", np.zeros(1))
    library = bundle / "build" / place
    library.write_bytes(library.read_bytes()[:5000])
    result = execute(bundle / "build/dflow-exec", bundle, "-i", tmp_path / "in.npy")
    assert result.returncode == 1 and "io.parse" in result.stderr and "is cut short" in result.stderr
    with raises("io.parse", place):
        df.load(bundle)
