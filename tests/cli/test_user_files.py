"""Files as people save them, files past a limit, and inputs that a result would overwrite."""

import io
import json
import os
import random
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli import dflowc_here, fails
from support.helpers import FIXTURES, raises, write
from support.models import write_archive
from support.udfs import same, through

import dflowc as df
from dflowc._binding import resources
from dflowc._cli import feeding, inputs
from dflowc._dump import sealed
from dflowc._testing import goldens
from dflowc._testing.dumps import find_dump
from dflowc.compiler.bundle import codec

MIB = 2**20
RELAY = "import dflowc as df\n\n@df.pyflow\ndef relay(x):\n    return x\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a-relay.py", RELAY)


def sparse(path, size):
    with Path(path).open("ab") as file:
        file.truncate(size)
    return path


def run_on(*paths):
    result = dflowc_here("run", "a-relay.py", "-i", *paths, "-o", "out")
    return result, [json.loads(path.read_bytes()) for path in sorted(Path("out").glob("*.json"))]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_lines_read_the_same_however_they_were_saved(ending, encoding):
    Path("mes données.JSONL").write_text('"é\u2028"\n\n \t\n{"a": 1.5}', encoding, newline=ending)
    result, values = run_on("mes données.JSONL")
    assert (result.returncode, values) == (0, ["é\u2028", {"a": 1.5}])


@pytest.mark.parametrize(("encoding", "line", "before"), [("cp1252", 3, [1, 2]), ("utf-16", 1, [])])
def test_json_lines_in_another_encoding_run_up_to_the_line_that_is_named(encoding, line, before):
    Path("a.jsonl").write_text('1\n2\n"é"\n4\n', encoding)
    result, values = run_on("a.jsonl")
    fails(result, f"io.parse: cannot read a.jsonl:{line}: it is not UTF-8")
    assert values == before


def test_a_json_line_that_is_cut_short_has_the_column_of_its_end():
    fails(run_on(write(Path("a.jsonl"), "[1, 2,\n"))[0], "a.jsonl:1: Expecting value at column 7")


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_python_file_is_built_however_it_was_saved(encoding, ending):
    Path("mon étape.py").write_text(RELAY.replace("return x", "return x + 'é'"), encoding, newline=ending)
    assert dflowc_here("build", "mon étape.py", "-o", "là bas").returncode == 0
    assert df.load("là bas").run("a") == "aé"


@pytest.mark.parametrize(
    ("name", "encoding", "words"),
    [
        ("a.py", "utf-16", "saved as UTF-8"),
        ("a.py", "cp1252", "saved as UTF-8"),
        ("A.PY", "utf-8", "ends in .py"),
    ],
)
def test_a_python_file_that_python_would_not_import_is_refused(name, encoding, words):
    Path(name).write_text(f"{RELAY}word = 'é'\n", encoding)
    fails(dflowc_here("build", name), name, words)


def test_a_cpp_header_in_utf_16_is_named():
    Path("größe.H").write_text("int size;\n", "utf-16")
    udf = df.cpp_udf(write(Path("a b.CPP").absolute(), '#include "größe.H"\n'), "Size")
    with raises("build.compile", "größe.H has null bytes", "save it as UTF-8"):
        df.graph(lambda x: udf()(x)).start()


def test_check_says_when_only_the_line_ends_of_a_bundle_differ():
    dflowc_here("build", "a-relay.py", "--emit-only", "-o", "out")
    Path("out/graph.json").write_text(Path("out/graph.json").read_text(), newline="\r\n")
    result = dflowc_here("build", "a-relay.py", "--check", "-o", "out")
    assert (result.returncode, result.stdout) == (1, "out/graph.json differs only in its line ends\n")


def test_a_deploy_file_in_a_windows_code_page_has_its_line_named():
    Path("d.json").write_text((FIXTURES / "deploy-1.json").read_text("utf-8"), "cp1252")
    with raises("io.parse", "line 8 is not UTF-8"):
        through(same).start(deploy="d.json")


@pytest.fixture
def contract():
    """Without its labels, beside model.onnx."""
    with tarfile.open(FIXTURES / "model-1.tar.gz") as tar:
        Path("model.onnx").write_bytes(tar.extractfile("model.onnx").read())
        content = json.load(tar.extractfile("contract.json"))
    del content["labels"]
    Path("c.json").write_text(json.dumps(content))
    return content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_contract_reads_the_same_however_it_was_saved(contract, encoding):
    text = json.dumps(contract | {"labels": ["r", "g", "blü"]}, indent=2, ensure_ascii=False)
    Path("le contrat é.JSON").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert dflowc_here("pack", "model.onnx", "le contrat é.JSON", "-o", "À.TAR.GZ").returncode == 0
    assert df.Model(Path("À.TAR.GZ").absolute()).contract["labels"] == ["r", "g", "blü"]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"red\n\ngreen\nblue\n", "labels.txt:2 has no label"), ("r\ng\nb".encode("utf-16"), "it is not UTF-8")],
)
def test_labels_that_would_be_misread_are_refused(contract, content, words):
    Path("labels.txt").write_bytes(content)
    fails(dflowc_here("pack", "model.onnx", "c.json", "--labels", "labels.txt"), "io.parse", words)


def test_a_contract_and_its_labels_have_a_limit(contract):
    large = sparse("large", 64 * MIB + 1)
    fails(dflowc_here("pack", "model.onnx", large), "io.parse", "larger than 64 MiB")
    fails(dflowc_here("pack", "model.onnx", "c.json", "--labels", large), "io.parse", "larger than 64 MiB")
    members = {"contract.json": bytes(64 * MIB + 1), "model.onnx": b""}
    with raises("io.parse", "larger than 64 MiB"):
        df.Model(write_archive(Path("a.tar.gz").absolute(), members))


def test_a_deploy_file_that_has_no_size_is_read_only_up_to_the_limit():
    with raises("io.parse", "larger than 1 MiB"):
        through(same).start(deploy="/dev/zero")


@pytest.mark.parametrize(
    ("name", "limit", "read"),
    [
        ("graph.json", 64, df.load),
        ("dump.json", 256, lambda folder: find_dump(folder, "a")),
        ("dflowc-golden.json", 256, goldens.read_golden),
    ],
)
def test_the_index_of_a_bundle_a_dump_or_goldens_has_a_limit(tmp_path, name, limit, read):
    sparse(name, limit * MIB + 1)
    with raises("io.parse", name, f"larger than {limit} MiB"):
        read(tmp_path)


def test_what_could_not_be_read_again_is_not_written(contract, monkeypatch):
    for limit in ("dflowc._models.contract.MAX_BYTES", f"{sealed.__name__}.MAX_BYTES"):
        monkeypatch.setattr(limit, 400)
    monkeypatch.setattr(codec, "MAX_JSON_BYTES", 100)
    labels, lines = write(Path("labels.txt"), "r\ng\nb"), write(Path("a.jsonl"), "1\n2\n")
    fails(dflowc_here("pack", "model.onnx", "c.json", "--labels", labels, "-o", "out.tgz"), "once packed")
    fails(dflowc_here("test", "a-relay.py", "-i", lines, "--golden", "out", "--update"), "would be larger")
    fails(dflowc_here("build", "a-relay.py", "--emit-only", "-o", "out"), "misconfig.option", "JSON file")
    assert not list(Path().glob("out*"))


def test_a_json_line_has_a_limit():
    result, values = run_on(sparse(write(Path("a.jsonl"), "1\n"), 2**36), write(Path("b.jsonl"), "2\n"))
    fails(result, "io.parse: cannot read a.jsonl:2: the line has more than 67,108,864 characters")
    assert values == [1, 2]


def test_arrays_past_the_memory_of_a_run_are_refused_before_they_are_read(monkeypatch):
    monkeypatch.setattr(resources, "default_memory_limit", lambda: MIB)
    np.savez_compressed("a.npz", np.zeros(MIB))
    result, _ = run_on("a.npz", sparse("b.npy", 2**36))
    fails(result, "resource.memory: a.npz holds 8,388,736 bytes", "resource.memory: b.npy holds")


def test_large_inputs_wait_for_room(monkeypatch):
    monkeypatch.setattr(resources, "default_memory_limit", lambda: 16 * MIB)
    items = (
        inputs.Item(inputs.Origin(str(number)), number, (np.full(MIB, number, np.uint8),))
        for number in range(40)
    )
    # A batch that is not full waits, as a slow node would, so inputs pile up for as long as they are fed.
    graph = through(lambda arrays: [int(each[0]) for each in arrays], batch=df.Batch(64, timeout=0.01))
    with graph.start() as run:
        results = [each.take() for each in feeding._answers(run, items)]
    assert results == list(range(40)) and run.stats()["nodes"]["lambda"]["calls"] >= 20


def test_an_image_has_a_limit():
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "png")
    content = bytearray(file.getvalue())
    content[16:24] = struct.pack(">II", 20_000, 9_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    fails(run_on("a.png")[0], "codec.failed", "178,956,970 pixels")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_a_damaged_array_file_gets_a_coded_error(name, save):
    save(name, np.zeros((2, 3), "f4"))
    good, chance, codes = Path(name).read_bytes(), random.Random(0), set()
    for _ in range(300):
        at = chance.randrange(len(good))
        Path(name).write_bytes(
            good[:at] + chance.choice([b"9" * 20, b"(", b"'", b"\1", b"\xff", b"{"]) + good[at + 1 :]
        )
        [item] = inputs.read_items([Path(name)], ["x"])
        codes |= {item.values.code} if isinstance(item.values, df.DflowError) else set()
    assert codes == {"io.parse"}


def test_results_may_not_overwrite_inputs():
    for number in range(2):
        np.save(f"{number:06}.npy", number)
    fails(
        dflowc_here("run", "a-relay.py", "-i", ".", "-o", "."),
        "misconfig.option",
        "-o would overwrite the input",
    )
    assert np.load("000001.npy") == 1


@pytest.mark.heavy
def test_a_sink_may_not_overwrite_an_input():
    write(
        Path("copy.py"), "import dflowc as df\ncopy = df.graph(lambda x: df.video.file_sink(x, 'a.mp4', 25))"
    )
    os.link(write(Path("a.mp4"), "frames"), "b.mp4")
    assert dflowc_here("build", "copy.py", "-o", "bundle").returncode == 0
    for command in (
        ["run", "copy.py"],
        ["run", "bundle"],
        ["test", "copy.py", "--golden", "gold", "--update"],
    ):
        fails(
            dflowc_here(*command, "-i", "b.mp4"),
            "misconfig.option: file_sink would overwrite the input b.mp4",
        )
    assert Path("a.mp4").read_text() == "frames"
