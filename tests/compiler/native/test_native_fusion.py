"""Neighbouring native nodes, in a run and in a bundle."""

import platform
import shutil
import threading

import numpy as np
import pytest
from support.commands import build_with_cmake, dflowc, execute
from support.helpers import ROOT, deploy_file, raises, unpack, versions_of, write
from support.native import assert_identical, numbers, spec
from support.udfs import PROCESS, Row, relay

import dflowc as df


@df.pyflow(native=True)
def spread(x: Row) -> tuple[spec("float32", "n 64"), Row]:
    return x[:, None] * np.arange(64, dtype=np.float32), x + 1


@df.pyflow(native=True)
def combine(x: Row, table: spec("float32", "n k")) -> Row:
    return table[:, 2] + table[:, -1] + x


@df.pyflow(native=True)
def third(x: Row) -> tuple[Row, np.ndarray]:
    return -x, x[2]


@df.graph
def chain(x):
    table, shifted = spread(x)
    return third(combine(shifted, table))


X = numbers("float32", 100_000)


def by_hand(x):
    return third(combine(*spread(x)[::-1]))


def fused(graph):
    return [line.split("(")[0].strip() for line in graph.describe().splitlines() if "fused into" in line]


def start_small(graph):
    """There is room for the result, and none for the table."""
    return graph.start(memory_limit=X.nbytes * 8)


def test_a_chain_makes_nothing_in_between_and_every_node_counts():
    assert fused(chain) == ["combine", "third"]
    with start_small(chain) as run:
        for _ in range(3):
            assert_identical(found := run(X), by_hand(X))
        assert found[0].flags.writeable
        assert [node["calls"] for node in run.stats()["nodes"].values()] == [3, 3, 3]


def test_metadata_passes_down_a_chain():
    with chain.start() as run:
        run.push(X[:5], trans_id=7, attributes={"camera": "left"})
        assert [(each.trans_id, each.attributes) for each in (run.pull(), run.pull())] == [
            (7, {"camera": "left"})
        ] * 2


def test_a_failure_is_that_of_the_node_whose_line_it_is():
    with chain.start() as run:
        for value, code, node in (
            (X[:2], "runtime.udf_failed", "third"),
            ("text", "misconfig.type", "spread"),
        ):
            with raises(code) as caught:
                run(value)
            assert caught.value.node == node
        assert_identical(run(X[:3]), by_hand(X[:3]))
        assert [node["errors"] for node in run.stats()["nodes"].values()] == [1, 0, 1]


@pytest.mark.parametrize("node", ["spread", "combine", "third"])
def test_any_member_can_be_suspended(node):
    with chain.start() as run:
        run.suspend(node)
        with raises("runtime.suspended", node):
            run(X)
        run.resume(node)
        assert_identical(run(X), by_hand(X))


@df.pyflow(native=True)
def step(x: Row, by) -> Row:
    return x + by


@df.graph
def steps(x):
    return step(step(step(x, 1), 10), 100)


@pytest.mark.parametrize(("node", "change"), [("step", 999), ("step_2", 990), ("step_3", 900)])
@pytest.mark.parametrize("is_native", [False, True])
def test_any_member_can_be_replaced_under_load(node, change, is_native):
    has_changed, results = threading.Event(), []

    def feed():
        while not has_changed.is_set():
            yield np.float32([0])
        yield np.float32([0])

    with steps.start() as run:
        reader = threading.Thread(target=lambda: results.extend(each[0] for each in run.map(feed())))
        assert run(np.float32([0]))[0] == 111
        reader.start()
        run.replace(node, step.options(native=is_native), 1000)
        has_changed.set()
        reader.join()
    assert results == sorted(results) and set(results) <= {111, 111 + change} and results[-1] == 111 + change


@pytest.mark.parametrize(
    "wire",
    [
        lambda x: ((y := step(x, 1)), step(y, 10)),
        lambda x: (relay(y := step(x, 1)), step(y, 10)),
        lambda x: step.options(placement="process")(step(x, 1), 10),
        lambda x: step.options(replicas=2)(step(x, 1), 10),
        lambda x: combine(step(x, 1), x),
    ],
)
def test_nodes_stay_apart_if_the_edge_is_read_or_they_run_differently(wire):
    assert fused(df.graph(wire)) == []


def test_one_function_can_begin_several_chains():
    graph = df.graph(lambda x: (step(step(x, 1), 10), step(step(x, 1), 100), step(x, 1)))
    assert fused(graph) == ["step_2", "step_4"]
    assert [each[0] for each in graph.run(np.float32([0]))] == [11, 101, 1]


def test_sizes_that_become_fixed_by_fusing():
    @df.pyflow(native=True)
    def shrink(x: spec("uint8", "h w 3")):
        return df.vision.resize(x, (48, 64))

    @df.pyflow(native=True)
    def frame(x: spec("uint8", "h w 3")):
        return df.vision.letterbox(x, 16), np.pad(x[:3, :3], int(2.0 ** (len(x) / 48)))

    image = numbers("uint8", 9, 9, 3)
    assert_identical(df.graph(lambda x: frame.options(outputs=2)(shrink(x))).run(image), frame(shrink(image)))


def test_a_deploy_file_can_part_a_chain(tmp_path):
    with steps.start(deploy=deploy_file(tmp_path, 1, step_2=PROCESS)) as run:
        assert run(np.float32([0]))[0] == 111


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("native") / "a bundle"
    chain.save(directory)
    return directory


@pytest.mark.parametrize("level", ["baseline", "x86-64-v3", ""])
def test_a_bundle_stays_fused_and_needs_no_compiler(bundle, level, monkeypatch):
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setenv("DFLOWC_CPU", level)
    with start_small(df.load(bundle)) as run:
        assert_identical(run(X), by_hand(X))


def test_a_stored_udf_runs_alone_and_is_saved_again(bundle, tmp_path):
    df.load(bundle, "spread").save(tmp_path / "again")
    assert_identical(df.load(tmp_path / "again").run(X[:9]), spread(X[:9]))


def run_without_python(program, bundle, tmp_path, *inputs):
    for number, value in enumerate(inputs):
        np.save(tmp_path / f"{number}.npy", value)
    return execute(program, bundle, "-i", *sorted(tmp_path.glob("*.npy")), "-o", tmp_path / "out")


def test_dflow_exec_runs_it(bundle, tmp_path):
    assert not (bundle / "build/objects.pickle").exists()
    result = run_without_python(bundle / "build/dflow-exec", bundle, tmp_path, X, X[:2])
    assert result.returncode == 1 and "third" in result.stderr and "index 2 is out of bounds" in result.stderr
    assert_identical(np.load(tmp_path / "out/000001.0.npy"), by_hand(X)[0])


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_generated_code_is_clean_under_warnings_and_sanitizers(tmp_path):
    import prepare_photos

    bundle, photo = tmp_path / "bundle", numbers("uint8", 333, 517, 3)
    prepare_photos.prepare.save(bundle)
    shutil.rmtree(bundle / "build")
    flags = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    settings = [f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags} -Wextra -Wshadow -Werror"]
    build_with_cmake(bundle, *settings, timeout=500)
    result = run_without_python(bundle / "build/dflow-exec", bundle, tmp_path, photo, photo[:1, :1])
    assert result.returncode == 0, result.stderr
    assert_identical(np.load(tmp_path / "out/000001.npy"), prepare_photos.in_numpy(photo))


def test_show_prints_the_ir():
    result = dflowc("show", ROOT / "examples/my_udf.py", "--format", "ir")
    assert result.stdout.endswith(
        "kernel to_planes(image: uint8[h w 3]) -> (float32[3 h w])\n"
        "  %0: float32[h w 3] = cast(image)\n"
        "  %1: float32[h w 3] = divide(%0, 255.0)\n"
        "  %2: float32[3 h w] = %1[i1, i2, i0]   # stored in out0\n"
        "  return %2\n"
    )
    assert result.stdout.startswith(dflowc("show", ROOT / "examples/my_udf.py").stdout + "\nkernel")


def test_a_file_s_native_function_is_built_and_run_without_a_graph(tmp_path):
    source = """
        from typing import Annotated
        import numpy as np, dflowc as df

        @df.pyflow(native=True)
        def scale(x: Annotated[np.ndarray, df.Spec(np.int32, "n")], factor=3):
            return x * factor
    """
    np.save(tmp_path / "x.npy", np.int32([1, 2]))
    file = write(tmp_path / "lone.py", source)
    assert dflowc("run", file, "-i", "x.npy", "-o", "out", "--set", "factor=5", cwd=tmp_path).returncode == 0
    assert dflowc("build", file, cwd=tmp_path).returncode == 0
    assert np.load(tmp_path / "out/000001.npy").tolist() == [5, 10]
    assert df.load(tmp_path / "generated/lone").run(np.int32([1, 2])).tolist() == [3, 6]


@pytest.mark.parametrize("fixture", versions_of("native"))
def test_a_native_bundle_of_each_format_version_still_runs(fixture, tmp_path):
    """Each was built on x86-64 from `chain`, and must never be made again."""
    unpack(fixture, tmp_path)
    if platform.machine() != "x86_64":
        build_with_cmake(tmp_path / "bundle")
    with start_small(df.load(tmp_path / "bundle")) as run:
        assert_identical(run(X), by_hand(X))
