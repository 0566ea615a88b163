"""dflow-exec."""

import io
import os
import random
import shutil

import numpy as np
import pytest
from support.commands import build_with_cmake, execute
from support.helpers import CPP
from support.udfs import relay

import dflowc as df
from dflowc.compiler.specs import DTYPES

Scale = df.cpp_udf(CPP / "scale.cpp", "Scale")
Kit = df.cpp_udf(CPP / "kit.cpp", "Kit")


def saved(function, folder):
    df.graph(function).save(folder / "saved")
    return (folder / "saved").rename(folder / "mövéd bundle")


def dflow_exec(bundle, *arguments):
    # With no PATH and no other variable, nothing of Python's can be found.
    return execute(
        shutil.which("env"), "-i", bundle / "build" / "dflow-exec", bundle, *arguments, errors="replace"
    )


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return saved(lambda x: Kit().Relay(x), tmp_path_factory.mktemp("identity"))


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


def test_it_gives_the_results_of_python_and_links_none(tmp_path):
    def graph(x, y):
        x = Kit.options(name='a "kit"*/')(odd=[-(2**63), [float("-inf"), "é?"], np.int8, True, []]).Relay(x)
        return {
            "scaled": Scale.options(replicas=2, placement="process")(factor=0.1)(x),
            "all": df.gather(df.merge(x, y)),
        }

    bundle, arrays = saved(graph, tmp_path), [np.arange(6, dtype=np.float32) + number for number in range(12)]
    (tmp_path / "in").mkdir()
    for number, array in enumerate(arrays):
        (tmp_path / "in" / f"{number}.NPY").write_bytes(npy(array))
    result = dflow_exec(bundle, "-i", tmp_path / "in", "-o", tmp_path / "out" / "deep")
    assert result.returncode == 0 and "every node runs on a thread" in result.stderr, result.stderr
    with df.load(bundle).start() as run:
        for number, expected in enumerate(run.map(arrays[::2], arrays[1::2]), 1):
            names = ("scaled", "all.0", "all.1")
            written = [np.load(tmp_path / "out" / "deep" / f"{number:06}.{name}.npy") for name in names]
            np.testing.assert_array_equal(written, [expected["scaled"], *expected["all"]])
    assert "python" not in execute("ldd", bundle / "build" / "dflow-exec").stdout


def test_every_dtype_rank_order_and_version_of_npy_arrives_equal(identity, tmp_path):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [
        *(grid.astype(dtype) for dtype in DTYPES),
        grid.T,
        np.array(2.5),
        np.zeros((3, 0)),
        np.ones((1,) * 32),
    ]
    for number, array in enumerate(arrays):
        (tmp_path / f"{number}.npy").write_bytes(npy(array, version=(number % 3 + 1, 0)))
    assert dflow_exec(identity, "-i", tmp_path, "-o", tmp_path / "out").returncode == 0
    for number, array in enumerate(arrays, 1):
        np.testing.assert_array_equal(np.load(tmp_path / "out" / f"{number:06}.npy"), array, strict=True)


def test_a_bad_file_is_named_and_the_others_go_on(identity, tmp_path):
    good = npy(np.arange(4))
    bad = {
        "not a .npy": b"PK\3\4 a zip file",
        "cut short": good[:-1],
        "big-endian": npy(np.arange(4, dtype=">i4")),
        "its dtype": npy(np.array(["text"])),
        "4,096 bytes": b"\x93NUMPY\1\0\1\x10" + bytes(4097),
        "32 axes": npy(np.ones((1,) * 33)),
    }
    for number, content in enumerate([*bad.values(), good]):
        (tmp_path / f"{number}.npy").write_bytes(content)
    result = dflow_exec(identity, "-i", tmp_path)
    assert (result.returncode, result.stdout) == (1, "000007: int64[4]\n")
    for number, (line, words) in enumerate(zip(result.stderr.splitlines(), bad, strict=True)):
        assert line.startswith("io.parse") and f"{number}.npy" in line and words in line


def test_an_array_past_the_memory_of_a_run_is_refused_before_it_is_read(identity, tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with (tmp_path / "large.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (memory,)}
        )
        file.truncate(file.tell() + memory)
    result = dflow_exec(identity, "-i", tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("resource.memory: cannot read")


def test_results_may_not_overwrite_inputs(identity, tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number:06}.npy", number)
    result = dflow_exec(identity, "-i", tmp_path, "-o", tmp_path)
    assert result.returncode == 1 and "misconfig.option: -o would overwrite the input" in result.stderr
    assert np.load(tmp_path / "000001.npy") == 1
    assert dflow_exec(identity, "-i", tmp_path, "-o", tmp_path / "out").returncode == 0


def test_damaged_headers_never_crash_it(identity, tmp_path):
    rng = random.Random(0)
    for number in range(2000):
        content = bytearray(npy(np.zeros((2, 3), "f4").T))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(6, 80)
            content[at : at + rng.randint(0, 2)] = rng.choice(
                [b"9" * 20, b"(", b")", b"'", b"\0", b"\xff", b"", b"0,"]
            )
        (tmp_path / f"{number}.npy").write_bytes(content)
    result = dflow_exec(identity, "-i", tmp_path)
    assert result.returncode == 1 and len((result.stdout + result.stderr).splitlines()) == 2000


def test_windows_are_numbered_as_they_come_and_a_failure_names_its_file(tmp_path):
    bundle = saved(lambda x: df.count_batch(Scale(factor=2.0)(x), 2), tmp_path)
    for number, dtype in enumerate(["f4", "i4", "f4", "f4"]):
        np.save(tmp_path / f"{number}.npy", np.full(1, number, dtype))
    result = dflow_exec(bundle, "-i", *sorted(tmp_path.glob("*.npy")), "-o", tmp_path / "out")
    assert result.returncode == 1 and result.stderr.startswith(
        f"misconfig.type: Scale failed on {tmp_path}/1.npy"
    )
    assert [np.load(path).tolist() for path in sorted((tmp_path / "out").glob("0*"))] == [[[0], [4]], [[6]]]


def test_wrong_usage_and_a_bundle_that_needs_python(identity, tmp_path):
    for argument, status in {"--what": 2, "-o": 2, "more": 2, "-h": 0}.items():
        assert dflow_exec(identity, argument).returncode == status
    for arguments, code in [
        ([], "misconfig.graph_shape"),
        (["-i", tmp_path / "none.npy"], "io.file_not_found"),
        (["--graph", "other"], "misconfig.option"),
    ]:
        result = dflow_exec(identity, *arguments)
        assert result.returncode == 1 and result.stderr.startswith(code)
    python = saved(lambda x: relay(x), tmp_path)
    assert not (python / "build" / "dflow-exec").exists()
    assert "`dflowc run`" in execute(identity / "build" / "dflow-exec", python).stderr


def test_plain_cmake_builds_it(identity, tmp_path):
    bundle = shutil.copytree(identity, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("build"))
    build_with_cmake(bundle)
    np.save(tmp_path / "x.npy", np.zeros(3))
    assert dflow_exec(bundle, "-i", tmp_path / "x.npy").stdout == "000001: float64[3]\n"
