"""ONNX models as nodes, and as what other nodes run."""

import os
import shutil

import numpy as np
import pytest
from support.commands import run_script
from support.helpers import CPP, deploy_file, raises
from support.models import names_a_private_module, save_model, scaling
from support.udfs import apply, one_node

import dflowc as df
from dflowc import flow_func as ff

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx models")
    scaling(path / "double.onnx", 2)
    scaling(path / "triple.onnx", 3, save_as_external_data=True, location="triple.data", size_threshold=0)
    nodes = [("Sub", ["input.1", "b"], "gap"), ("ReduceSum", ["b"], "total", ("keepdims", 0))]
    inputs = [("input.1", "int64", ["n"]), ("b", "int64", ["n"])]
    save_model(path / "pair.onnx", nodes, inputs, [("gap", "int64", ["n"]), ("total", "int64", [])])
    return path


@pytest.mark.any_placement
def test_ports_go_by_position_or_by_name(folder):
    pair = df.onnx_model(folder / "pair.onnx")

    @df.graph
    def wired(a, b):
        outputs = pair(b=b, **{"input.1": a})
        gap, _ = pair(b, np.int64([1]))
        return outputs["gap"], outputs.total, gap

    a, b = np.int64([5, 7]), np.int64([1, 2])
    assert [each.tolist() for each in wired.run(a, b)] == [[4, 5], 3, [0, 1]]
    assert pair(a, b).gap.tolist() == [4, 5]


def test_mismatches_are_found_by_validate(folder):
    double, pair = df.onnx_model(folder / "double.onnx"), df.onnx_model(folder / "pair.onnx")
    [issue] = df.graph(lambda x: double(pair(x, x)[0])).validate().issues
    assert (issue.code, issue.node) == ("misconfig.type", "double")
    assert "float32[batch_size 4]" in issue.detail
    for wire, problem in (
        (lambda x: pair(x), "takes (input.1, b)"),
        (lambda x: pair(x, x)["sum"], "no output 'sum'"),
    ):
        with raises("misconfig.graph_shape", problem):
            df.graph(wire).start()


@pytest.mark.any_placement
def test_a_bad_input_fails_its_transaction_and_is_not_converted(folder):
    pair = df.onnx_model(folder / "pair.onnx")
    with df.graph(lambda a, b: pair(a, b)[0]).start() as run:
        with raises("misconfig.type", "int32[1]"):
            run(np.int32([1]), np.int64([1]))
        with raises("runtime.udf_failed", "broadcast"):
            run(np.int64([1, 2]), np.int64([1, 2, 3]))
        assert run(np.int64([3]), np.int64([1])).tolist() == [2]


@pytest.mark.any_placement
def test_batches_replicas_and_replacement(folder):
    rows = np.arange(400, dtype=np.float32).reshape(100, 4)
    with one_node(df.onnx_model(folder / "double.onnx", batch=df.Batch(8, 0.01), replicas=2)).start() as run:
        np.testing.assert_array_equal(list(run.map(rows)), rows * 2)
        assert run.stats()["nodes"]["double"]["calls"] < 100
        run.replace("double", df.onnx_model(folder / "triple.onnx"))
        np.testing.assert_array_equal(list(run.map(rows)), rows * 3)
        assert run.stats()["nodes"]["double"]["device"] == "cpu"


def test_a_replacement_cannot_move_a_port_or_be_a_graph(folder, tmp_path):
    row = ("int64", ["n"])
    nodes = [("Sub", ["input.1", "b"], "gap"), ("Neg", ["b"], "index")]
    swapped = df.onnx_model(
        save_model(
            tmp_path / "s.onnx", nodes, [("b", *row), ("input.1", *row)], [("gap", *row), ("index", *row)]
        )
    )
    assert swapped(np.int64([1]), np.int64([5])).index.tolist() == [-1]
    pair = df.onnx_model(folder / "pair.onnx")
    with (graph := df.graph(lambda a, b: pair(a, b).gap)).start() as run:
        for new, problem in ((swapped, "input.1 in another place"), (graph, "is a graph")):
            with raises("misconfig.graph_shape", problem):
                run.replace("pair", new)
        assert run(np.int64([5]), np.int64([1])).tolist() == [4]


def test_a_file_that_has_changed_is_not_run(tmp_path):
    graph = one_node(df.onnx_model(scaling(tmp_path / "m.onnx", 2)))
    scaling(tmp_path / "m.onnx", 3)
    os.utime(tmp_path / "m.onnx", (0, 0))
    with raises("runtime.init_failed", "has changed"):
        graph.start()
    with raises("io.parse", "has changed"):
        graph.save(tmp_path / "bundle")


def test_a_batch_needs_an_open_first_axis(folder):
    [issue] = (
        df.graph(lambda x: df.onnx_model(folder / "pair.onnx", batch=df.Batch(4))(x, x)).validate().issues
    )
    assert issue.code == "misconfig.option" and "total is int64[]" in issue.message
    deploy = deploy_file(folder, pair={"batch": {"max_size": 4}})
    with raises("misconfig.option", "total is int64[]"):
        df.graph(lambda x: df.onnx_model(folder / "pair.onnx")(x, x)).start(deploy=deploy)


def test_runs_of_different_models_start_and_close_independently(folder):
    first, second = (
        one_node(df.onnx_model(folder / f"{name}.onnx")).start() for name in ("double", "triple")
    )
    with second:
        with first:
            assert (first(X)[0, 0], second(X)[0, 0]) == (2, 3)
        assert second(X)[0, 0] == 3


@df.pyflow
def choose(x):
    [y] = df.context().run_model(df.context().user_data.decode(), x=x)
    return y


@df.pyflow
class LowLevelChoose:
    @ff.proc_wrapper(outputs=1)
    def __call__(self, context, inputs):
        return context.set_output(0, context.run_flow_model(context.get_user_data().decode(), inputs)[0])


def chooser(kind, folder):
    models = {name: df.onnx_model(folder / f"{name}.onnx") for name in ("double", "triple")}
    udf = {"python": choose, "low": LowLevelChoose, "cpp": df.cpp_udf(CPP / "models.cpp", "Choose")}[
        kind
    ].options(models=models)
    return df.graph(lambda x: (udf if kind == "python" else udf())(x))


@pytest.mark.any_placement
@pytest.mark.parametrize("kind", ["python", "low", "cpp"])
def test_a_node_chooses_a_model_for_each_message(folder, kind):
    with chooser(kind, folder).start() as run:
        for name, value, problem in (
            (b"half", X, "no model 'half'"),
            (b"double", X.astype(">f4"), "not >f4[1 4]"),
        ):
            with raises("runtime.udf_failed", problem):
                run(value, user_data=name)
        assert [run(X, user_data=name)[0, 1] for name in (b"double", b"triple") * 3] == [4, 6] * 3


def test_a_node_without_models_is_told_to_have_some():
    for wire in (lambda x: choose(x), lambda x: df.cpp_udf(CPP / "models.cpp", "Choose")()(x)):
        with raises("runtime.udf_failed", "models="):
            df.graph(wire).run(X, user_data=b"double")


@pytest.mark.parametrize("kind", ["node", "python", "cpp"])
def test_model_files_go_into_the_bundle(folder, tmp_path, kind):
    own = shutil.copytree(folder, tmp_path / "own")
    graph = (
        one_node(df.onnx_model(own / "triple.onnx", placement="process"))
        if kind == "node"
        else chooser(kind, own)
    )
    graph.save(tmp_path / "bundle")
    shutil.rmtree(own)
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    assert not names_a_private_module(moved)
    df.load(moved).save(tmp_path / "again")
    for bundle in (moved, tmp_path / "again"):
        assert df.load(bundle).run(X, user_data=b"triple")[0, 0] == 3
    next(moved.rglob("triple.data")).write_bytes(bytes(16))
    with raises("io.parse", "triple.data"):
        df.load(moved)


def test_a_stored_model_is_a_graph_by_itself(folder, tmp_path):
    double = df.onnx_model(folder / "double.onnx")
    df.graph(lambda x: apply(double(x), abs)).save(tmp_path)
    assert df.load(tmp_path, "double").run(-X)[0, 0] == -2


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "not an ONNX model"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"triple.data", b"../ple.data"), "outside its folder"),
    ],
)
def test_a_damaged_model_is_refused_at_once(folder, tmp_path, damage, problem):
    (tmp_path / "bad.onnx").write_bytes(damage((folder / "triple.onnx").read_bytes()))
    with raises("io.parse", problem):
        df.onnx_model(tmp_path / "bad.onnx")


def test_what_is_missing_is_named(folder, tmp_path):
    with raises("io.file_not_found", "none.onnx"):
        df.onnx_model(tmp_path / "none.onnx")
    with raises("io.file_not_found", "triple.data"):
        df.onnx_model(shutil.copy(folder / "triple.onnx", tmp_path))
    with raises("build.plugin_missing", "CUDAExecutionProvider", "CPUExecutionProvider"):
        df.onnx_model(folder / "double.onnx", providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    row = ("float32", [1])
    odd = save_model(tmp_path / "odd.onnx", [("Nonsense", ["x"], "y")], [("x", *row)], [("y", *row)])
    with raises("runtime.init_failed", "Nonsense"):
        one_node(df.onnx_model(odd)).start()
    with raises("misconfig.option", "df.onnx_model"):
        choose.options(models={"a": "a.onnx"})


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [("onnx", "df.onnx_model('a')", "onnx"), ("torch", "df.npu_model(int)", "torch")],
)
def test_a_missing_extra_says_what_to_install(module, call, extra):
    result = run_script(f"sys.modules[{module!r}] = None\n{call}")
    assert "build.plugin_missing" in result.stderr and f'".[{extra}]"' in result.stderr
