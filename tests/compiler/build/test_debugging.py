"""`dflowc build --debug` and `--sanitize`, and the compile commands for clangd."""

import json
import shutil
import sys

import numpy as np
import pytest
from support.commands import dflowc, execute
from support.helpers import CPP, raises, write

import dflowc as df

PIPELINE = """
    import dflowc as df

    Faulty = df.cpp_udf({source!r}, "Faulty")
    plain = df.graph(lambda x: Faulty()(x))
    apart = df.graph(lambda x: Faulty.options(placement="process")()(x))
"""
PROJECT = """
    cmake_minimum_required(VERSION 3.20)
    project(mine CXX)
    set(CMAKE_BUILD_TYPE Release)
    add_library(mine SHARED faulty.cpp)
    target_compile_definitions(mine PRIVATE "GREETING=\\"a b\\"")
"""
MISTAKES = {"none": 0, "heap": 1, "tensor": 2, "overflow": 3, "throw": 4}


def make_project(folder, source="src/faulty.cpp"):
    write(folder / "src/faulty.cpp", (CPP / "faulty.cpp").read_text())
    write(folder / "src/CMakeLists.txt", PROJECT)
    write(folder / "pipeline.py", PIPELINE.format(source=source))
    for name, number in MISTAKES.items():
        np.save(folder / f"{name}.npy", np.int32(number))
    return folder


def build(project, bundle, *flags):
    result = dflowc("build", "pipeline.py", "-o", bundle, *flags, cwd=project)
    assert (result.returncode, result.stderr) == (0, "")
    return project / bundle


def place_of(project, mark):
    lines = (project / "src/faulty.cpp").read_text().splitlines()
    [number] = (number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}"))
    return f"{project}/src/faulty.cpp:{number}"


def command(runner, bundle, mistake, graph="plain"):
    program = [bundle / "build/dflow-exec"] if runner == "exec" else [sys.executable, "-m", "dflowc", "run"]
    return [*program, bundle, "--graph", graph, "-i", bundle.parent / f"{mistake}.npy"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("debugging") / "my größe=1")


@pytest.fixture(scope="module")
def sanitized(project):
    return build(project, "sanitized", "--sanitize")


@pytest.mark.parametrize("runner", ["exec", "python"])
def test_the_sanitizers_name_the_users_line(project, sanitized, runner):
    for mistake, words in [
        ("heap", "AddressSanitizer: heap-buffer-overflow"),
        ("tensor", "AddressSanitizer: "),
        ("overflow", "signed integer overflow"),
    ]:
        result = execute(*command(runner, sanitized, mistake))
        assert result.returncode == 1 and words in result.stderr, result.stderr
        assert place_of(project, mistake) in result.stderr


@pytest.mark.parametrize("runner", ["exec", "python"])
def test_sound_code_runs_under_the_sanitizers_and_may_throw(sanitized, runner):
    result = execute(*command(runner, sanitized, "none"))
    assert result.returncode == 0 and "int32[10]" in result.stdout, result.stderr
    thrown = execute(*command(runner, sanitized, "throw")).stderr
    assert "threw std::runtime_error" in thrown and "Sanitizer" not in thrown


def test_a_report_comes_out_of_an_executor(project, sanitized):
    result = execute(*command("python", sanitized, "heap", "apart"))
    assert result.returncode == 1 and place_of(project, "heap") in result.stderr
    assert "runtime.executor_died" in result.stderr


def test_python_refuses_a_sanitized_bundle_and_gives_a_command_that_works(project, sanitized):
    with raises("build.load", "AddressSanitizer", "LD_PRELOAD=libasan"):
        df.load(sanitized, "plain").start()
    script = write(
        project / "script.py",
        """
        import dflowc as df, numpy as np
        try:
            print(df.load("sanitized", "plain").run(np.int32(0)).sum())
        except df.DflowError as error:
            print(error.report["hint"].partition("start Python as: ")[2])
        """,
    )
    advised = execute(sys.executable, script, cwd=project).stdout
    assert execute("sh", "-c", advised, cwd=project).stdout == "70\n"


def test_variants_differ_only_in_their_libraries(project, sanitized):
    bundles = [build(project, "release"), build(project, "debug", "--debug"), sanitized]
    assert len({(each / "build/Faulty/Faulty.so").read_bytes() for each in bundles}) == 3
    assert df.load(bundles[1], "plain").run(np.int32(0)).sum() == 70
    assert dflowc("build", "pipeline.py", "-o", sanitized, "--check", cwd=project).returncode == 0


def test_a_variant_that_would_do_nothing_says_so(tmp_path):
    file = write(tmp_path / "plain.py", "import dflowc as df\ngraph = df.graph(lambda x: df.gather(x))")
    assert dflowc("build", file, "--debug", "--emit-only", cwd=tmp_path).returncode == 2
    assert "--debug changes nothing" in dflowc("build", file, "--debug", cwd=tmp_path).stderr
    assert not (tmp_path / "build").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("runner", ["exec", "python"])
@pytest.mark.parametrize("source", ["src/faulty.cpp", "src"])
def test_gdb_stops_at_the_users_line(tmp_path, source, runner):
    project = make_project(tmp_path / "my project", source)
    file, _, line = place_of(project, "heap").rpartition(":")
    steps = ["set breakpoint pending on", f"break '{file}':{line}", "run", "print mistake", "print heap"]
    options = [word for step in steps for word in ("-ex", step)]
    bundle = build(project, "debug", "--debug")
    shown = execute("gdb", "-nx", "-batch", *options, "--args", *command(runner, bundle, "none")).stdout
    assert f"{file}:{line}" in shown and "// heap" in shown and "$1 = 0" in shown, shown


@pytest.mark.heavy
def test_a_cmake_project_is_sanitized_too(tmp_path):
    project = make_project(tmp_path, "src")
    result = execute(*command("exec", build(project, "sanitized", "--sanitize"), "heap"))
    assert place_of(project, "heap") in result.stderr


def compiles(entry):
    return execute(*entry["arguments"], "-fsyntax-only", cwd=entry["directory"]).returncode == 0


def test_the_compile_command_is_for_the_users_file_and_spares_other_entries(project):
    other = {"directory": "/elsewhere", "file": "a.c", "command": "cc -c a.c"}
    database = write(project / "build/compile_commands.json", json.dumps([other]))
    for _ in range(2):
        build(project, "release")
    ours, kept = json.loads(database.read_text())
    assert kept == other and ours["file"] == str(project / "src/faulty.cpp") and compiles(ours)

    database.write_text("mine")
    result = dflowc("build", "pipeline.py", "-o", "release", cwd=project)
    assert result.returncode == 0 and "no compilation database" in result.stderr
    assert database.read_text() == "mine"
    shutil.rmtree(database.parent)


def test_a_cmake_project_gets_its_own_flags_even_while_it_does_not_compile(tmp_path):
    project = make_project(tmp_path / "my project", "src")
    source = write(project / "src/faulty.cpp", "#error unfinished\n")
    assert "build.compile" in dflowc("build", "pipeline.py", cwd=project).stderr
    [entry] = json.loads((project / "build/compile_commands.json").read_text())
    write(source, "#include <dflow/udf.h>\nstatic_assert(sizeof GREETING == 4);\n")
    assert entry["file"] == str(source) and compiles(entry)
