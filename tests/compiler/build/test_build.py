"""Compiling, and the cache."""

import os
import signal
import subprocess

import numpy as np
import pytest
from support.builds import BUILD, CONSTANT, answer, constant
from support.commands import CMAKE, execute, script_command, succeed
from support.helpers import CPP, raises, write
from support.udfs import PATIENCE, eventually

import dflowc as df


def test_a_warm_start_runs_no_program_even_after_an_edit_to_a_function_s_body(monkeypatch):
    def version(offset):
        @df.pyflow
        def edited(x):
            return np.float32(x + offset)

        return df.graph(lambda x: df.cpp_udf(CPP / "scale.cpp", "Scale")(factor=2)(edited(x)))

    assert version(1).run(1) == 4
    monkeypatch.delattr(subprocess, "Popen")
    assert version(2).run(1) == 6


def test_an_edit_to_a_source_or_any_header_shows_in_the_same_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", str(tmp_path / "system"))
    outside = write(tmp_path / "system/far.h", "#define FAR 1\n")
    inside = write(tmp_path / "common stuff/near.h", "#include <far.h>\n#define NEAR 10\n")
    head = '#include "../common stuff/near.h"\n#define ANSWER (NEAR + FAR + 0)\n'
    source = write(tmp_path / "my $udfs/größe;1.CPP", head + CONSTANT)
    graph = constant(source)
    with graph.start() as first:
        for path, old, new, expected in [
            (inside, "10", "20", 21),
            (outside, "1", "2", 22),
            (source, "+ 0", "+ 5", 27),
        ]:
            path.write_text(path.read_text().replace(old, new))
            assert answer(graph) == expected
        assert first(None)[0] == 11


def test_a_source_with_a_bom_and_crlf_builds(tmp_path):
    write(tmp_path / "answer.h", "#define ANSWER 4\n")
    source = tmp_path / "windows.cpp"
    source.write_bytes(f'\ufeff#include "answer.h"\n{CONSTANT}'.replace("\n", "\r\n").encode())
    assert answer(constant(source)) == 4


def test_two_libraries_may_define_the_same_class(tmp_path):
    negating = write(tmp_path / "scale.cpp", (CPP / "scale.cpp").read_text().replace("= x[i]", "= -x[i]"))
    udfs = [df.cpp_udf(source, "Scale") for source in (CPP / "scale.cpp", negating)]
    assert df.graph(lambda x: tuple(udf(factor=2)(x) for udf in udfs)).run(np.float32(1)) == (2, -2)


def test_cmake_projects_are_built_apart_from_each_other(tmp_path):
    for number in (1, 2):
        write(
            tmp_path / f"project {number}/src/udf.cpp", f"int Helper();\n#define ANSWER Helper()\n{CONSTANT}"
        )
        write(tmp_path / f"project {number}/src/helper.cpp", f"int Helper() {{ return {number}; }}\n")
        write(
            tmp_path / f"project {number}/CMakeLists.txt",
            """
            cmake_minimum_required(VERSION 3.20)
            project(mine CXX)
            add_library(helper STATIC "${CMAKE_SOURCE_DIR}/src/helper.cpp")
            add_library(mine SHARED src/udf.cpp)
            set_target_properties(mine PROPERTIES VERSION 1.2)
            target_link_libraries(mine helper)
            """,
        )
    graph = df.graph(lambda x: tuple(constant(tmp_path / f"project {number}")(x) for number in (1, 2)))
    assert graph.run(None) == (b"\1", b"\2")

    write(tmp_path / "project 1/src/helper.cpp", "int Helper() { return; }\n")
    with raises("build.compile", f"{tmp_path}/project 1/src/helper.cpp:1"):
        graph.start()


def test_a_built_library_is_loaded_anew_when_it_is_built_again(tmp_path):
    source, library = write(tmp_path / "udf.cpp", CONSTANT), tmp_path / "libudf.so"
    for number in (1, 2):
        flags = ["-shared", "-fPIC", "-Wl,-z,nodelete", f"-DANSWER={number}", f"-I{df.get_include()}"]
        succeed("c++", *flags, source, "-o", library)
        assert answer(constant(library)) == number

    for content, words in [(library.read_bytes()[:5000], "cut short"), (b"text", "not a shared library")]:
        (tmp_path / "damaged.so").write_bytes(content)
        with raises("build.load", words):
            constant(tmp_path / "damaged.so").start()


@pytest.mark.heavy
def test_pkg_config(tmp_path, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_PATH", str(tmp_path))
    write(tmp_path / "answer-1.0.pc", "Name: a\nDescription: a\nVersion: 1\nCflags: -DANSWER=9\nLibs: -lm\n")
    source = write(tmp_path / "udf.cpp", CONSTANT)
    assert answer(constant(source, pkg_config=["answer-1.0"])) == 9
    with raises("build.plugin_missing", "absent-package"):
        constant(source, pkg_config=["absent-package"]).start()
    with raises("misconfig.option"):
        df.cpp_udf(source, "Constant", pkg_config=["--define-prefix"])


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ("#define ANSWER 1\nint broken = nothing;\n", "my udf.cpp:2:"),
        ("int Absent();\n#define ANSWER Absent()\n", "Absent"),
    ],
)
def test_a_compiler_error_points_at_the_user_s_file_and_caches_nothing(tmp_path, empty_cache, head, words):
    with raises("build.compile", words) as caught:
        constant(write(tmp_path / "my udf.cpp", head + CONSTANT)).start()
    assert caught.value.node == "Constant"
    assert words in execute("sh", "-c", caught.value.report["command"]).stderr
    assert not empty_cache.exists()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with raises("build.toolchain", compiler):
        constant(write(tmp_path / "udf.cpp", CONSTANT)).start()


def test_cxx_may_have_arguments(tmp_path, monkeypatch):
    source = write(tmp_path / "udf.cpp", CONSTANT)
    for number in (1, 2):
        monkeypatch.setenv("CXX", f"c++ -DANSWER={number}")
        assert answer(constant(source)) == number


def test_any_name_stays_text(tmp_path):
    names = ["register", "main", "größe", "名前", "build", "Main", '"*/ ??/ ${x} \\']

    def named(name):
        def function(x):
            """Quotes " and */ and a backslash \\"""
            return x + 1

        function.__name__ = name
        return df.pyflow(function)

    @df.graph
    def graph(x):
        for name in names:
            x = named(name)(x)
        return x

    graph.save(tmp_path / "a bundle")
    with df.load(tmp_path / "a bundle").start() as run:
        assert run(0) == len(names) and list(run.stats()["nodes"]) == names
    succeed(CMAKE, "-S", tmp_path / "a bundle", "-B", tmp_path / "plain")


def test_builds_at_once_into_one_cache(empty_cache):
    builds = [subprocess.Popen(script_command(BUILD), stdout=subprocess.PIPE) for _ in range(3)]
    assert [build.communicate(timeout=PATIENCE)[0] for build in builds] == [b"7\n"] * 3


def test_a_build_that_was_killed_half_way_leaves_nothing_in_the_way(tmp_path, empty_cache, monkeypatch):
    compiler = write(
        tmp_path / "stalling",
        f"""
        #!/bin/sh
        case "$*" in *udf0.so*) [ -e "{tmp_path}/stalled" ] || {{ echo $$ > "{tmp_path}/stalled"; exec sleep 60; }};; esac
        exec c++ "$@"
        """,
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    stalled = tmp_path / "stalled"
    with subprocess.Popen(script_command(BUILD), start_new_session=True) as build:
        eventually(lambda: stalled.exists() and stalled.read_text())
        os.killpg(build.pid, signal.SIGKILL)
    os.kill(int(stalled.read_text()), signal.SIGKILL)
    assert not empty_cache.exists()
    assert execute(*script_command(BUILD)).stdout == "7\n"


def test_a_damaged_cache_entry_is_built_again(empty_cache):
    for pattern in (None, "*.so", "*.json"):
        for path in empty_cache.rglob(pattern) if pattern else ():
            path.write_bytes(path.read_bytes()[:40])
        assert execute(*script_command(BUILD)).stdout == "7\n"


def test_a_wrapper_needs_no_symbol_of_ours_or_of_python_s(tmp_path):
    df.graph(lambda x: df.pyflow(abs)(x)).save(tmp_path)
    symbols = execute("nm", "--dynamic", tmp_path / "build/abs/abs.so").stdout
    assert [line.split()[-1] for line in symbols.splitlines() if " w " not in line] == ["dflow_library_entry"]


def test_two_built_libraries_that_would_share_a_static_get_a_warning(tmp_path, caplog):
    head = "inline char& Shared() { static char value = 1; return value; }\n#define ANSWER Shared()\n"
    source = write(tmp_path / "udf.cpp", head + CONSTANT)
    for name in ("first.so", "second.so"):
        execute("g++", "-shared", "-fPIC", f"-I{df.get_include()}", source, "-o", tmp_path / name)
        assert caplog.text == "" and answer(constant(tmp_path / name)) == 1
    assert "-fvisibility=hidden" in caplog.text
