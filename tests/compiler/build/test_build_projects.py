"""A user's C++ is copied faithfully, and the cache never gives old code for it."""

import os
import shutil
import subprocess

import pytest
from support.builds import CONSTANT, answer, constant
from support.commands import succeed
from support.helpers import raises, write

import dflowc as df
from dflowc.compiler.bundle.write import diff_sources

CALLS_VALUE = f"int Value();\n#define ANSWER Value()\n{CONSTANT}"


def project(folder, source, rules):
    write(folder / "udf.cpp", source)
    head = "cmake_minimum_required(VERSION 3.24)\nproject(mine CXX)\nadd_library(mine SHARED udf.cpp)\n"
    write(folder / "CMakeLists.txt", head + rules)
    return folder


def compile_to(path, code, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    succeed("c++", "-fPIC", "-o", path, "-xc++", "-", "-xnone", *flags, input=code)


def archive(path, value):
    compile_to(path.with_suffix(".o"), f"int Value() {{ return {value}; }}", "-c")
    succeed("ar", "rcs", path, path.with_suffix(".o"))


def test_modes_links_and_named_hidden_files_are_kept(tmp_path):
    rules = """
        add_custom_command(OUTPUT made.h COMMAND ${CMAKE_SOURCE_DIR}/run ${CMAKE_SOURCE_DIR}/.number
                           ${CMAKE_BINARY_DIR}/made.h WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/empty)
        target_sources(mine PRIVATE made.h)
        target_include_directories(mine PRIVATE ${CMAKE_BINARY_DIR})
    """
    folder = project(tmp_path / "project", f'#include <made.h>\n#include "outside/far.h"\n{CONSTANT}', rules)
    write(folder / "tools/make.sh", '#!/bin/sh\necho "#define ANSWER (FAR + $(cat $1))" > $2\n').chmod(0o755)
    write(folder / ".number", "3")
    write(folder / ".env", "a secret")
    write(tmp_path / "elsewhere/far.h", "#define FAR 10\n")
    (folder / "empty").mkdir()
    links = {"run": folder / "tools/make.sh", "loop": ".", "dangling": "later", "outside": "../elsewhere"}
    for name, target in links.items():
        (folder / name).symlink_to(target)

    constant(folder).save(tmp_path / "bundle")
    assert answer(df.load(tmp_path / "bundle")) == 13
    copy = tmp_path / "bundle/Constant/src"
    kept = {path.name: str(path.readlink()) for path in copy.iterdir() if path.is_symlink()}
    assert kept == {"run": "tools/make.sh", "loop": ".", "dangling": "later"}
    assert os.access(copy / "run", os.X_OK) and not (copy / ".env").exists()

    module = constant(folder)._program().module
    assert diff_sources(module, tmp_path / "bundle") == ""
    (copy / "tools/make.sh").chmod(0o644)
    assert "make.sh differs only in its mode" in diff_sources(module, tmp_path / "bundle")

    (folder / "tools/make.sh").chmod(0o644)
    with raises("build.compile", "Permission denied"):
        constant(folder).start()


def test_vendored_shared_libraries_follow_edits_and_a_moved_bundle(tmp_path):
    rules = "target_link_libraries(mine PRIVATE ${CMAKE_SOURCE_DIR}/vendor/libouter.so)"
    folder = project(tmp_path / "project", CALLS_VALUE, rules)
    inner, outer = folder / "vendor/deep/libinner.so", folder / "vendor/libouter.so.1.2"

    def make_inner(value):
        compile_to(inner, f"int Inner() {{ return {value}; }}", "-shared")

    make_inner(1)
    flags = ["-shared", "-Wl,-soname,libouter.so.1,-rpath,$ORIGIN/deep", f"-L{inner.parent}", "-linner"]
    compile_to(outer, "int Inner(); int Value() { return Inner(); }", *flags)
    for name in ("libouter.so", "libouter.so.1"):
        outer.with_name(name).symlink_to(outer.name)

    graph = constant(folder)
    with graph.start() as first:
        make_inner(2)
        assert answer(graph) == 2 and first(None)[0] == 1
    graph.save(tmp_path / "bundle")
    shutil.rmtree(folder)
    moved = (tmp_path / "bundle").rename(tmp_path / "moved: $here")
    assert answer(df.load(moved)) == 2

    companion = next((moved / "build/Constant/dflow-libs").iterdir())
    companion.write_bytes(companion.read_bytes()[:2000])
    with raises("io.parse", companion.name):
        df.load(moved)


def test_a_built_library_takes_its_neighbours_into_a_bundle(tmp_path):
    library = tmp_path / "mine/udf.so"
    compile_to(tmp_path / "mine/lib/libvalue.so", "int Value() { return 4; }", "-shared")
    flags = [f"-I{df.get_include()}", f"-L{tmp_path}/mine/lib", "-lvalue", "-Wl,-rpath,$ORIGIN/lib"]
    compile_to(library, CALLS_VALUE, "-shared", *flags)
    constant(library).save(tmp_path / "bundle")
    shutil.rmtree(library.parent)
    assert answer(df.load(tmp_path / "bundle")) == 4


def test_a_static_library_outside_the_project_is_watched(tmp_path, monkeypatch):
    early, late = tmp_path / "early", tmp_path / "late"
    monkeypatch.setenv("LIBRARY_PATH", f"{early}:{late}")
    graph = constant(project(tmp_path / "project", CALLS_VALUE, "target_link_libraries(mine PRIVATE value)"))
    for value, folder in enumerate((late, late, early)):
        archive(folder / "libvalue.a", value)
        assert answer(graph) == value
    monkeypatch.delattr(subprocess, "Popen")
    assert answer(graph) == 2


def test_an_edited_project_does_not_keep_the_statics_of_its_earlier_build(tmp_path):
    rules = "add_library(helper STATIC helper.cpp)\ntarget_link_libraries(mine PRIVATE helper)"
    graph = constant(project(tmp_path, CALLS_VALUE, rules))
    for value in (1, 2):
        write(tmp_path / "helper.cpp", f"inline int shared = {value};\nint Value() {{ return shared; }}")
        assert answer(graph) == value


def test_the_members_of_a_thin_archive_are_watched(tmp_path):
    graph = constant(
        project(tmp_path / "project", CALLS_VALUE, f"target_link_libraries(mine PRIVATE {tmp_path}/thin.a)")
    )
    for value in (1, 2):
        compile_to(tmp_path / "value.o", f"int Value() {{ return {value}; }}", "-c")
        if value == 1:
            succeed("ar", "rcsT", "thin.a", "value.o", cwd=tmp_path)
        assert answer(graph) == value


def test_a_project_gets_the_variables_it_names_and_its_outside_cmake_files_are_watched(tmp_path, monkeypatch):
    rules = f'include({tmp_path}/base.cmake)\ntarget_compile_definitions(mine PRIVATE "ANSWER=${{base}}+$ENV{{MORE}}")'
    graph = constant(project(tmp_path / "project", CONSTANT, rules))
    for base, more in [(10, 1), (10, 2), (20, 2)]:
        write(tmp_path / "base.cmake", f"set(base {base})")
        monkeypatch.setenv("MORE", str(more))
        assert answer(graph) == base + more


def test_headers_are_followed_through_links_and_a_new_one_earlier_on_the_path_is_seen(tmp_path, monkeypatch):
    for value in (1, 2):
        write(tmp_path / f"version {value}/include/sub/answer.h", f"#define ANSWER {value}\n")
        (tmp_path / f"version {value}/lib").mkdir()
    # What "lib/../include" would be if the link were ignored.
    write(tmp_path / "include/sub/answer.h", "#define ANSWER 99\n")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", f"{tmp_path}/early:{tmp_path}/lib/../include")
    graph = constant(write(tmp_path / "udf/udf.cpp", f"#include <sub/answer.h>\n{CONSTANT}"))
    for value in (1, 2):
        (tmp_path / "lib").unlink(missing_ok=True)
        (tmp_path / "lib").symlink_to(f"version {value}/lib")
        assert answer(graph) == value
    write(tmp_path / "early/sub/answer.h", "#define ANSWER 3\n")
    assert answer(graph) == 3


def test_a_header_beside_a_linked_folder_is_the_one_that_the_compiler_would_read(tmp_path):
    write(tmp_path / "real/include/api.h", '#include "../answer.h"\n')
    write(tmp_path / "real/answer.h", "#define ANSWER 8\n")
    write(tmp_path / "udf/answer.h", "#define ANSWER 99\n")
    (tmp_path / "udf/linked").symlink_to("../real/include")
    source = write(tmp_path / "udf/udf.cpp", f'#define API "linked/api.h"\n#include API\n{CONSTANT}')
    assert answer(constant(source)) == 8


def test_a_header_that_is_saved_during_the_build_is_not_taken_for_the_one_compiled(tmp_path, monkeypatch):
    header = write(tmp_path / "include/answer.h", "#define ANSWER 1\n")
    script = f'#!/bin/sh\ncase "$*" in *udf0.so*) echo "#define ANSWER 2" > {header};; esac\nexec c++ "$@"\n'
    write(tmp_path / "cxx", script).chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    monkeypatch.setenv("CPATH", str(header.parent))
    graph = constant(write(tmp_path / "udf.cpp", f"#include <answer.h>\n{CONSTANT}"))
    assert [answer(graph), answer(graph)] == [1, 2]


@pytest.mark.heavy
def test_an_edited_pkg_config_file_is_seen(tmp_path, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_PATH", str(tmp_path))
    write(tmp_path / "outer.pc", "Name: a\nDescription: a\nVersion: 1\nRequires: inner\n")
    graph = constant(write(tmp_path / "udf.cpp", CONSTANT), pkg_config=["outer"])
    for value in (1, 2):
        write(tmp_path / "inner.pc", f"Name: a\nDescription: a\nVersion: 1\nCflags: -DANSWER={value}\n")
        assert answer(graph) == value
