"""Saving and loading."""

import dataclasses
import json
import pickletools
import platform
import shutil
import sys
import threading

import numpy as np
import pytest
from support.commands import build_with_cmake, dflowc, output_of
from support.helpers import CPP, ROOT, contents, raises, unpack, versions_of, write
from support.udfs import relay

import dflowc as df

Scale = df.cpp_udf(CPP / "scale.cpp", "Scale")


@dataclasses.dataclass
class Point:
    x: float


@df.pyflow(name="offset")
class Offset:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, x, times=1):
        return Point(float(x) + self.amount * times)


@df.graph
def pipeline(x, *, factor=2.0):
    scaled = Scale(factor=factor, odd=[float("inf"), np.int8, True])(x)
    return {"scaled": scaled, "point": Offset(np.float32(10))(relay(scaled), times=3)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "bundle"
    pipeline.bind(factor=4.0).save(directory)
    return directory


def test_a_loaded_graph_runs_without_a_compiler_and_leaves_live_classes_alone(bundle, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    before = dict(vars(Offset)), dict(vars(Point))
    loaded = df.load(bundle)
    assert loaded.run(np.float32(1)) == {"scaled": 4, "point": Point(34)}
    assert loaded.describe() == pipeline.describe()
    assert (dict(vars(Offset)), dict(vars(Point))) == before


def test_a_loaded_graph_can_be_inlined_and_saved_again(bundle):
    df.graph(lambda x: df.load(bundle)(relay(x))["point"]).save(bundle)
    assert df.load(bundle).run(np.float32(2)) == Point(38)


@pytest.mark.parametrize("udf", [relay, Offset, Scale], ids=["function", "class", "cpp"])
def test_a_udf_may_hold_the_options_method_of_another(udf, tmp_path):
    configure = udf.options
    describe = df.pyflow(lambda name: repr(configure(name=name)))
    df.graph(lambda name: describe(name)).save(tmp_path)
    assert df.load(tmp_path).run("other") == describe("other")


def test_a_udf_is_a_graph_whose_settings_are_its_arguments(bundle):
    assert df.load(bundle, "relay").run(1) == 1
    assert df.load(bundle, "Scale").bind(factor=3).run(np.float32(2)) == 6
    assert df.load(bundle, "Offset").bind(amount=1).run(2) == Point(3)
    with raises("misconfig.option", "graphs: pipeline", "Scale"):
        df.load(bundle, "absent")


def test_a_bundle_needs_no_source_tree(tmp_path):
    write(tmp_path / "src/tools/__init__.py", "from tools import maths\nBASE = 100\n")
    write(tmp_path / "src/tools/maths.py", "import tools\ndef shift(x):\n    return x + tools.BASE\n")
    write(
        tmp_path / "src/mine.py",
        """
        import dflowc as df
        import tools

        @df.pyflow
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        @df.pyflow(name="shifter")
        class Shift:
            def __call__(self, x):
                return tools.maths.shift(x)

        @df.graph
        def inner(x, *, times):
            return Shift.options(queue_depth=1)()(factorial(x))

        bound = inner.bind(times=1)

        @df.pyflow
        def nested(x):
            with bound.start() as run:
                return run(x), list(run.stats()["nodes"])

        outer = df.graph(lambda x: nested(x))
        """,
    )
    output_of("import mine; mine.outer.save('../bundle')", cwd=tmp_path / "src")
    shutil.rmtree(tmp_path / "src")
    assert output_of("print(df.load('bundle').run(4))", cwd=tmp_path) == "(124, ['factorial', 'shifter'])\n"

    texts = [
        text for _, text, _ in pickletools.genops((tmp_path / "bundle/build/objects.pickle").read_bytes())
    ]
    assert not [text for text in texts if isinstance(text, str) and ("dflowc." in text or "_dflowc" in text)]


def test_sources_are_the_same_bytes_anywhere_and_every_json_file_has_a_version(saved, tmp_path):
    pipeline.bind(factor=4.0).save(tmp_path)
    first, second = (
        {k: v for k, v in contents(each).items() if not k.startswith("build")} for each in (saved, tmp_path)
    )
    assert first == second
    assert not [name for name, content in first.items() if str(ROOT).encode() in content]
    assert {json.loads(path.read_bytes())["format_version"] for path in saved.rglob("*.json")} == {3}


def test_a_moved_bundle_builds_with_plain_cmake(bundle):
    for library in bundle.rglob("*.so"):
        library.unlink()
    build_with_cmake(bundle)
    assert df.load(bundle).run(np.float32(1))["scaled"] == 4


def test_saving_again_replaces_the_bundle_and_keeps_other_files(bundle):
    write(bundle / "notes.txt", "mine")
    (bundle / "graph.json").write_text("damaged")
    df.graph(lambda x: relay(x)).save(bundle)
    names = {path.name for path in bundle.iterdir()}
    assert names == {".gitignore", "CMakeLists.txt", "build", "graph.json", "notes.txt", "relay", "sdk"}


def test_a_folder_of_the_user_s_own_is_not_overwritten(tmp_path):
    write(tmp_path / "CMakeLists.txt", "mine")
    before = contents(tmp_path)
    with raises("misconfig.option", "CMakeLists.txt"):
        pipeline.save(tmp_path)
    assert contents(tmp_path) == before


def test_an_unpicklable_udf_is_named_and_changes_nothing(bundle, tmp_path):
    guard = threading.Lock()

    @df.pyflow
    def guarded(x):
        with guard:
            return x

    before = contents(bundle)
    for graph, words in [
        (df.graph(lambda x: guarded(x)), "guard, which guarded uses,"),
        (df.graph(lambda x: Offset(guard)(x)), "the constructor of offset"),
    ]:
        for directory in (bundle, tmp_path / "new"):
            with raises("build.pickle", words, "test_bundle.py:"):
                graph.save(directory)
    assert contents(bundle) == before and not (tmp_path / "new").exists()


def edit(**changes):
    return lambda data: json.dumps({**json.loads(data), **changes}).encode()


def replace(old, new):
    return lambda data: data.replace(old, new)


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        ("graph.json", edit(format_version=4), "misconfig.version"),
        ("Scale/config.json", edit(format_version=99), "misconfig.version"),
        ("build/manifest.json", edit(python="cpython-39"), "misconfig.version"),
        ("graph.json", lambda data: data[:100], "io.parse"),
        ("graph.json", lambda data: b"[]", "io.parse"),
        ("graph.json", lambda data: b"[" * 100_000, "io.parse"),
        ("graph.json", edit(graphs=5), "io.parse"),
        ("graph.json", edit(main="absent"), "io.parse"),
        ("graph.json", replace(b'"stream": 1', b'"stream": 9'), "io.parse"),
        ("graph.json", replace(b'"folder": "Scale"', b'"folder": "../Scale"'), "io.parse"),
        ("graph.json", replace(b'"udf": "relay"', b'"udf": "other"'), "io.parse"),
        ("relay/config.json", edit(kind="rust"), "io.parse"),
        ("build/objects.pickle", lambda data: data[:-9], "io.parse"),
        ("build/Scale/Scale.so", lambda data: data[:5000], "io.parse"),
        ("build/Scale/Scale.so", None, "io.file_not_found"),
        ("relay/config.json", None, "io.file_not_found"),
        ("graph.json", None, "io.file_not_found"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(bundle, name, damage, code):
    path = bundle / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with raises(code, "moved bundle"):
        df.load(bundle)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again_reads_the_same(bundle, encoding):
    for path in bundle.rglob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert df.load(bundle).describe() == pipeline.describe()


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_the_generated_sources_of_the_examples_are_the_golden_ones(example):
    result = dflowc("build", "--check", example, cwd=ROOT)
    assert result.returncode == 0, (
        f"{result.stdout}{result.stderr}\nIf the change is meant, run `make golden`."
    )


def test_cached_helpers_go_into_the_bundle_and_so_do_late_imports(tmp_path):
    write(tmp_path / "src/helper.py", "import functools\n@functools.cache\ndef model():\n    return [40]\n")
    write(
        tmp_path / "src/mine.py",
        """
        import functools
        import dflowc as df
        from helper import model

        @df.pyflow
        class Add:
            @functools.cached_property
            def amount(self):
                return model()[0] + (model() is model())

            def __call__(self, x):
                return x + self.amount
        """,
    )
    write(
        tmp_path / "src/late.py",
        "import dflowc as df\n@df.pyflow\ndef relay(x):\n    import helper\n    return helper.model()\n",
    )
    assert dflowc("build", "src/mine.py", cwd=tmp_path).returncode == 0
    assert dflowc("build", "src/late.py", cwd=tmp_path).returncode == 0
    shutil.rmtree(tmp_path / "src")
    assert df.load(tmp_path / "generated/mine").run(1) == 42
    assert df.load(tmp_path / "generated/late").run(1) == [40]


@pytest.mark.parametrize("fixture", versions_of("bundle"))
def test_a_bundle_of_each_format_version_still_runs(fixture, tmp_path):
    """Each was built on x86-64 by CPython 3.11, from the pipeline.py in it, and must never be made again."""
    unpack(fixture, tmp_path)
    if sys.implementation.cache_tag != "cpython-311":
        with raises("misconfig.version", "cpython-311"):
            df.load(tmp_path / "bundle")
        return
    if platform.machine() != "x86_64":
        build_with_cmake(tmp_path / "bundle")
    with df.load(tmp_path / "bundle").start() as run:
        for count in (2, 3, 4):
            run.push(np.arange(count, dtype=np.float32))
        run.close_input()
        assert [sample.value.tolist() for sample in run] == [[14, 26], [42]]
