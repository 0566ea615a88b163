"""A build depends on no stray variable, flag or path, and its failure names the real cause."""

import platform
import shlex
import shutil
import subprocess
import tempfile
from typing import Annotated

import numpy as np
import pytest
from support.builds import BUILD, CONSTANT, answer, constant
from support.commands import CMAKE, execute, run_script, script_command, succeed
from support.helpers import raises, write

import dflowc as df
from dflowc._bundle.saving import save
from dflowc.compiler.build import cmake, toolchain
from dflowc.compiler.build.libraries import no_progress

ODD = "a b;\"$x#\\[,:é'"


pytestmark = pytest.mark.usefixtures("empty_cache")


def program(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return str(path)


def test_only_listed_variables_reach_the_compiler_and_each_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", program(tmp_path / "cxx", 'exec c++ -DSEEN="${STRAY:-1}" "$@"'))
    for name, value in {
        "STRAY": "2",
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_COMPILER_LAUNCHER": "false",
        "CMAKE_GENERATOR_PLATFORM": "x64",
        "GCC_EXEC_PREFIX": "/nowhere/",
    }.items():
        monkeypatch.setenv(name, value)
    graph = constant(write(tmp_path / "udf.cpp", f"#define ANSWER (SEEN * __OPTIMIZE__)\n{CONSTANT}"))
    assert answer(graph) == 1
    monkeypatch.setenv("DFLOWC_BUILD_ENV", "STRAY")
    assert answer(graph) == 2
    monkeypatch.setenv("STRAY", "3")
    assert answer(graph) == 3


def test_the_user_s_flags_reach_only_the_user_s_code_under_plain_cmake(tmp_path):
    source = write(tmp_path / "udf.cpp", CONSTANT)

    @df.pyflow(native=True)
    def kernel(x: Annotated[np.ndarray, df.Spec(np.float32, "n")]):
        return x + 1

    graph = df.graph(lambda x: constant(source)(df.pyflow(abs)(kernel(x))))
    save(graph._program(), tmp_path / "bundle", no_progress, emit_only=True)
    write(tmp_path / "more", "-ffast-math")
    harmful = [
        "-Ofast",
        "-ffp-contract=fast",
        "-fshort-enums",
        "-funsafe-math-optimizations",
        f"@{tmp_path}/more",
    ]
    harmful += ["-march=native", "-mavx2"] if platform.machine() == "x86_64" else []
    flags = {
        "CXX": "nice -n 1 c++ -ffinite-math-only",
        "CXXFLAGS": f"{shlex.join(harmful)} -include stdio.h -isystem '/an odd/folder' -std=c++20",
        "LDFLAGS": "-ffast-math -Wl,-z,now",
        "CMAKE_BUILD_TYPE": "Debug",
    }
    ninja = f"-DCMAKE_MAKE_PROGRAM={toolchain.find_ninja()}"
    succeed(CMAKE, "-S", tmp_path / "bundle", "-B", tmp_path / "out", "-GNinja", ninja, env=flags)
    harmful += ["-ffinite-math-only", "-ffast-math", "stdio.h"]

    def words(target):
        return shlex.split(
            execute(toolchain.find_ninja(), "-C", tmp_path / "out", "-t", "commands", target).stdout
        )

    assert set(harmful) <= set(words("udf_Constant"))
    for ours in map(words, ("udf_kernel", "udf_abs")):
        assert not set(harmful) & set(ours)
        assert {"-O3", "/an odd/folder", "-Wl,-z,now"} <= set(ours) and ours[1:4] == ["-n", "1", "c++"]


def test_a_library_cannot_change_the_floating_point_mode(tmp_path):
    head = """
        #include <fenv.h>
        static int changed = fesetround(FE_UPWARD);
        #define ANSWER changed
    """
    source, library = write(tmp_path / "udf.cpp", head + CONSTANT), tmp_path / "udf.so"
    execute("c++", "-shared", "-fPIC", "-ffast-math", f"-I{df.get_include()}", source, "-o", library)
    script = f"""
        compute = df.pyflow(lambda _, tiny, one: (tiny * 1e-10, one + tiny))
        print(df.graph(lambda x: compute(df.cpp_udf({str(library)!r}, "Constant")()(x), 1e-300, 1.0)).run(None))
    """
    assert run_script(script).stdout == "(1e-310, 1.0)\n"


def test_odd_paths_everywhere(tmp_path, monkeypatch):
    odd = tmp_path / ODD
    (odd / "bin").mkdir(parents=True)
    (odd / "bin/c++").symlink_to(shutil.which("c++"))
    (odd / "bin/ninja").symlink_to(toolchain.find_ninja())
    (odd / "cmake").symlink_to(toolchain.find_cmake().parent.parent)
    monkeypatch.setattr(cmake, "find_ninja", lambda: odd / "bin/ninja")
    monkeypatch.setattr(cmake, "find_cmake", lambda: odd / "cmake/bin/cmake")
    monkeypatch.setattr(tempfile, "tempdir", str(odd))
    for name, path in {"TMPDIR": odd, "DFLOWC_CACHE_DIR": odd / "cache", "CXX": odd / "bin/c++"}.items():
        monkeypatch.setenv(name, str(path))
    far = write(tmp_path / "a\\ b$x#\\y/far.h", "#define FAR 6\n")
    monkeypatch.setenv("CPATH", str(far.parent))
    write(odd / "answer.h", "#include <far.h>\n#define ANSWER FAR\n")
    source = write(odd / ODD / "udf.cpp", f'#include "../answer.h"\n{CONSTANT}')
    constant(source).save(odd / "bundle")
    monkeypatch.delattr(subprocess, "Popen")
    assert answer(df.load(odd / "bundle")) == answer(constant(source)) == 6


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("kill -KILL $$", "build.toolchain", "the compiler was killed"),
        ("echo 'virtual memory exhausted'; exit 1", "resource.memory", "ran out of memory"),
        ("echo x > /dev/full || env printf x > /dev/full; exit 1", "resource.memory", "TMPDIR"),
    ],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_code(tmp_path, monkeypatch, fault, code, words):
    script = f'case "$*" in *udf0.cpp*) {fault};; esac\nexec c++ "$@"'
    monkeypatch.setenv("CXX", program(tmp_path / "cxx", script))
    with raises(code, words):
        constant(write(tmp_path / "udf.cpp", CONSTANT)).start()


def test_a_flag_that_the_compiler_refuses_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "--no-such-flag")
    with raises("build.toolchain", "CXXFLAGS=--no-such-flag"):
        constant(write(tmp_path / "udf.cpp", CONSTANT)).start()


def test_a_program_that_ignores_sigchld_builds_and_sees_failures(tmp_path):
    good = write(tmp_path / "good.cpp", f"#define ANSWER 5\n{CONSTANT}")
    script = f"""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for source in {[str(good), str(write(tmp_path / "bad.cpp", CONSTANT))]}:
            try:
                print(df.graph(lambda x: df.cpp_udf(source, "Constant")()(x)).run(None)[0])
            except df.DflowError as error:
                print(error.code)
    """
    assert run_script(script).stdout.split() == ["5", "build.compile"]


def test_without_a_home_the_error_says_what_to_set(tmp_path, monkeypatch):
    monkeypatch.setenv("DFLOWC_CACHE_DIR", "~no-such-user/cache")
    with raises("io.file_not_found", "no home folder", "DFLOWC_CACHE_DIR"):
        constant(write(tmp_path / "udf.cpp", CONSTANT)).start()


def test_a_noexec_cache_works_or_is_named(tmp_path):
    if execute("unshare", "-rm", "mount", "-t", "tmpfs", "none", tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    mount = 'mkdir "$DFLOWC_CACHE_DIR" && mount -t tmpfs -o noexec none "$DFLOWC_CACHE_DIR" && exec "$@"'
    done = execute("unshare", "-rm", "sh", "-c", mount, "sh", *script_command(BUILD))
    assert done.stdout == "7\n" or "noexec: set DFLOWC_CACHE_DIR" in done.stderr
