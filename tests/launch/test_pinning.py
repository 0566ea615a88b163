"""A run keeps the code and weights that it started with, and leaves no copy of them behind."""

import os
import shutil
import signal
import tempfile

import numpy as np
import pytest
from support.commands import run_script, succeed
from support.helpers import raises, write
from support.models import scaling
from support.udfs import eventually, same, through

import dflowc as df
from dflowc._binding.native import ffi
from dflowc._remote import private_copies

ROW = np.ones((1, 4), np.float32)
PLACEMENTS = ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)]
UDF = r"""
#include <dlfcn.h>
#include <flow_func/meta_flow_func.h>
extern "C" int Linked();
struct Sum : dflow::MetaFlowFunc {
  int32_t Init() override { return 0; }
  int32_t Proc(const std::vector<dflow::FlowMsg>&) override {
    void* plugin = dlopen("libplugin.so", RTLD_NOW);
    if (plugin == nullptr) return 1;
    auto out = context_->AllocTensorMsg({1}, dflow::DataType::kInt32);
    out.GetTensor().GetMutableData<int32_t>()[0] = Linked() + ((int (*)())dlsym(plugin, "Plugin"))();
    dlclose(plugin);
    return context_->SetOutput(0, out);
  }
};
REGISTER_FLOW_FUNC("Sum", Sum);
"""


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Lists the folders of copies."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.glob("dflowc-pinned-*"))


@pytest.fixture(scope="module")
def prebuilt(tmp_path_factory):
    """bin/udf.so needs lib/liblinked.so, which needs lib/deep/libdeep.so. It opens lib/libplugin.so in each call."""
    root = tmp_path_factory.mktemp("prebuilt")

    def build(target, source, *flags):
        source_file = write((root / target).with_suffix(".cpp"), source)
        succeed("c++", "-shared", "-fPIC", source_file, "-o", root / target, *flags)

    build("lib/deep/libdeep.so", 'extern "C" int Deep() { return 100; }')
    linked = 'extern "C" int Deep(); extern "C" int Linked() { return Deep() + 20; }'
    build("lib/liblinked.so", linked, f"-L{root}/lib/deep", "-ldeep", "-Wl,-rpath,${ORIGIN}/deep")
    build("lib/libplugin.so", 'extern "C" int Plugin() { return 3; }')
    flags = [f"-I{df.get_include()}", "-fvisibility=hidden", f"-L{root}/lib", "-llinked", "-ldl"]
    build("bin/udf.so", UDF, *flags, "-Wl,-rpath,$ORIGIN/../lib")
    return root


def restart(run, placement):
    if placement != "thread":
        [(name, stats)] = run.stats()["nodes"].items()
        os.kill(stats["pids"][0], signal.SIGKILL)
        eventually(lambda: run.stats()["nodes"][name]["restarts"] == 1)


def placed(placement):
    return {"placement": placement, "restarts": int(placement != "thread")}


def overwrite_in_place(folder):
    for file in filter(os.path.isfile, folder.rglob("*")):
        file.write_bytes(bytes(file.stat().st_size))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_library_and_those_that_it_finds_through_origin_are_kept(prebuilt, tmp_path, copies, placement):
    root = shutil.copytree(prebuilt, tmp_path / "my files")
    udf = df.cpp_udf(root / "bin/udf.so", "Sum", **placed(placement))
    with df.graph(lambda x: udf()(x)).start() as run:
        overwrite_in_place(root)
        assert run(ROW) == 123
        shutil.rmtree(root)
        restart(run, placement)
        assert run(ROW) == 123 and copies()
    assert not copies()


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_model_and_its_external_weights_are_kept(tmp_path, copies, placement, is_bundled):
    (folder := tmp_path / "model").mkdir()
    path = scaling(folder / "m.onnx", 3, save_as_external_data=True, size_threshold=0, location="weights")
    model = df.onnx_model(path, **placed(placement))
    graph = df.graph(lambda x: model(x))
    if is_bundled:
        graph.save(folder := tmp_path / "bundle")
        graph = df.load(folder)
    with graph.start() as run:
        overwrite_in_place(folder)
        assert run(ROW).tolist() == [[3] * 4]
        shutil.rmtree(folder)
        restart(run, placement)
        assert run(ROW).tolist() == [[3] * 4]
    assert not copies()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_model_that_a_udf_calls_is_kept_before_its_first_call(tmp_path, copies, placement):
    model = df.onnx_model(scaling(tmp_path / "m.onnx", 3))
    with through(lambda x: model(x), **placed(placement)).start() as run:
        scaling(tmp_path / "m.onnx", 5)
        assert run(ROW).tolist() == [[3] * 4]
        restart(run, placement)
        assert run(ROW).tolist() == [[3] * 4]
    assert not copies()


def test_models_are_found_wherever_a_udf_keeps_them(tmp_path):
    files = [scaling(tmp_path / f"{factor}.onnx", factor) for factor in (2, 3, 5)]
    first, second, third = map(df.onnx_model, files)

    class Holder:
        def __init__(self):
            self.models = {"best": [first]}

    holder = Holder()

    @df.pyflow
    class Ensemble:
        def __init__(self, model):
            self.model = model

        def __call__(self, x):
            return self.last(self.model(holder.models["best"][0](x)))

        @staticmethod
        def last(x, model=third):
            return model(x)

    with df.graph(lambda x: Ensemble(second)(x)).start() as run:
        for file in files:
            file.unlink()
        assert run(ROW).tolist() == [[30] * 4]


def test_an_executor_restarts_after_the_cache_is_deleted(empty_cache, copies):
    with through(same, **placed("process")).start() as run:
        shutil.rmtree(empty_cache)
        restart(run, "process")
        assert run(7) == 7


def test_a_node_is_replaced_after_the_bundle_is_deleted(tmp_path):
    through(same, abs).save(tmp_path / "bundle")
    with df.load(tmp_path / "bundle").start() as run:
        shutil.rmtree(tmp_path / "bundle")
        run.replace("same", lambda x, _: x * 2)
        assert run(-2) == 4


def test_runs_share_copies_until_the_last_has_closed(copies):
    with through(same, **placed("process")).start() as run:
        assert through(same).run(1) == 1
        restart(run, "process")
        assert run(2) == 2 and len(list(copies()[0].iterdir())) == 1
    assert not copies()


def test_a_copy_that_is_being_removed_is_not_handed_out(tmp_path, copies, monkeypatch):
    file, remove, taken = write(tmp_path / "weights", "1"), shutil.rmtree, []

    def take_and_remove(*args, **kwargs):
        """As another thread might."""
        if not taken:
            taken.append(private_copies.private_copy([file]))
        remove(*args, **kwargs)

    monkeypatch.setattr(shutil, "rmtree", take_and_remove)
    private_copies.private_copy([file])
    assert taken[0].path_of(file).read_text() == "1"
    taken[0] = None
    assert not copies()


def test_a_library_has_the_same_name_in_every_run(tmp_path, copies):
    names = set()
    for number in range(3):
        with through(same).start() as run:
            names.add(name := ffi.string(run._machine.description.graph.nodes[0].library))
            # The next copy then cannot get this one's inode.
            os.link(name, tmp_path / str(number))
    assert len(names) == 1


def test_a_start_that_fails_leaves_no_copy(copies):
    with tempfile.TemporaryFile("w") as file, raises("build.pickle") as kept:
        through(lambda x: file.write(x), placement="process").start()
    assert kept.value and not copies()


def test_the_copies_of_a_killed_program_are_removed_by_the_next(tmp_path, copies, monkeypatch):
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())
    run_script(
        "import os\nrun = df.graph(lambda x: df.pyflow(lambda x: x)(x)).start()\nos.kill(os.getpid(), 9)"
    )
    assert len(copies()) == 1
    assert through(same).run(1) == 1 and not copies()


def test_with_no_room_for_copies_a_run_warns_and_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(private_copies, "_places", lambda: [tmp_path / "missing"])
    assert through(same).run(1) == 1
    assert "cannot be copied" in caplog.text and "TMPDIR" in caplog.text


def test_what_a_library_writes_beside_itself_outlasts_its_copy(tmp_path, copies):
    library, table = write(tmp_path / "lib/udf.so", "code"), write(tmp_path / "lib/table", "old")
    copy = private_copies.private_copy([library], [library.parent, tmp_path])
    beside = copy.path_of(library.parent)
    write(beside / "log", "new"), write(beside / "../cache/entry", "deep")
    write(beside / "table.tmp", "replaced").replace(beside / "table")
    library.unlink()
    del copy
    found = [each.read_text() for each in (tmp_path / "lib/log", tmp_path / "cache/entry", table)]
    assert found == ["new", "deep", "replaced"] and not library.exists() and copies() == []
