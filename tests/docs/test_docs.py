"""Every block of every page is run or read here, by its language. A block of no known language fails.

A page's blocks of one language are one program, which runs in a new folder with the files that `SCENES` puts there.
"""

import ast
import collections
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from support.commands import execute, succeed
from support.helpers import ROOT, write
from support.models import save_model

import dflowc as df
from dflowc._launch.deploy import read_deploy
from dflowc.compiler import ir

# These blocks need PyTorch or models, GStreamer, or gdb.
HEAVY = {("models.md", "python"), ("models.md", "sh"), ("video.md", "python"), ("cpp-api.md", "sh")}
# They need a cluster or a server, or print timings. Each of those tests takes the blocks from the page.
ELSEWHERE = {
    ("ray.md", "python"): "remote/on_ray/test_ray.py",
    ("debugging.md", "console"): "observe/test_explain.py",
    ("serving.md", "console"): "serving/test_manual.py",
    ("README.md", "console"): "docs/test_model_examples.py",
}
# Nothing is installed, and a target of make need only exist.
SHELL_PRELUDE = """
    pip() { test "$1" = install; }
    apt() { test "$1" = install; }
    make() { command make --directory "$CLONE" --dry-run "$@"; }
"""


def blocks_of(page):
    """The page's code blocks, by language."""
    found = collections.defaultdict(list)
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type in ("fence", "code_block"):
            found[token.info.strip()].append(token.content)
    return found


PAGES = {page.name: blocks_of(page) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}


def shell(script):
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CLONE": str(ROOT)}
    return execute("bash", "-ec", SHELL_PRELUDE + script, env=environment, input="", timeout=110)


def check_python(blocks):
    """A list in a comment after `print` is what it prints."""
    script = "\n".join(blocks)
    printed = succeed(sys.executable, write(Path("page.py"), script)).splitlines()
    assert set(re.findall(r"print\(.*\)  # (\[.*\])$", script, re.MULTILINE)) <= set(printed)


def check_cpp(blocks):
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-I", df.get_include())
    succeed("c++", *flags, write(Path("page.cpp"), "\n".join(blocks)))


def check_json(blocks):
    """So far, each is a deploy file."""
    for block in blocks:
        names = list(json.loads(block)["nodes"])
        graph = ir.Graph("page", (), tuple(ir.Node(name, "") for name in names), (), (), "nothing", ())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
            assert list(read_deploy(write(Path("deploy.json"), block), graph)) == names


def check_sh(blocks):
    result = shell("\n".join(blocks))
    assert result.returncode == 0, result.stdout + result.stderr


def check_console(blocks):
    """Each command prints what follows it."""
    before, *parts = re.split(r"^\$ (.*)\n", "".join(blocks), flags=re.MULTILINE)
    assert parts and not before
    for command, shown in zip(parts[::2], parts[1::2], strict=True):
        assert shell(f"{command} 2>&1").stdout == shown


def check_text(blocks):
    """A diagram, a layout or a message, and not code that lacks its language."""
    for block in blocks:
        assert not re.match(r"\$ |dflowc |dflow-exec |pip |make |#include|\{", block), block
        with pytest.raises(SyntaxError):
            ast.parse(block)


CHECKS = {
    "python": check_python,
    "cpp": check_cpp,
    "json": check_json,
    "sh": check_sh,
    "console": check_console,
    "text": check_text,
    "": check_text,
}


def scale_project():
    write(Path("scale.cpp"), PAGES["cpp-api.md"]["cpp"][0])
    source = """
        import dflowc as df
        Scale = df.cpp_udf("scale.cpp", "Scale", outputs=1)
        pipeline = df.graph(lambda x: Scale(factor=2.0)(x))
    """
    write(Path("pipeline.py"), source)
    np.save("x.npy", np.ones(3, np.float32))


def embedding_model():
    ports = [(name, "int64", ["n", "length"]) for name in ("input_ids", "attention_mask")]
    nodes = [
        ("Mul", ["input_ids", "attention_mask"], "hidden"),
        ("ReduceMax", ["hidden"], "pooled", ("axes", [1])),
    ]
    save_model(
        "embed.onnx", nodes, ports, [("hidden", "int64", ["n", "length"]), ("pooled", "int64", ["n", 1])]
    )


def classifier_to_pack():
    nodes = [("ReduceMean", ["image"], "scores", ("axes", [2, 3]), ("keepdims", 0))]
    save_model(
        "resnet18.onnx", nodes, [("image", "float32", ["n", 3, 224, 224])], [("scores", "float32", ["n", 3])]
    )
    shutil.copy(ROOT / "examples/models/resnet18.json", "contract.json")
    write(Path("labels.txt"), "cat\ndog\nbird\n")
    Image.new("RGB", (32, 24)).save("cat.jpg")


def dump_and_samples():
    boxes = """
        import dataclasses
        import dflowc as df

        @dataclasses.dataclass
        class Box:
            size: int

        @df.pyflow
        def share(size):
            return Box(12 // size)

        shares = df.graph(lambda size: share(size))
        if __name__ == "__main__":
            with shares.start(dump="dump") as run:
                list(run.map([1, 0, 5], return_exceptions=True))
    """
    succeed(sys.executable, write(Path("broken.py"), boxes))
    write(Path("fixed.py"), boxes.replace("12 // size", "12 // (size % 5 or 1)"))
    pipeline = """
        import numpy as np
        import dflowc as df

        @df.pyflow
        def ramp(start, step):
            return np.arange(20) * step + start

        @df.pyflow
        def rows(x):
            yield from x.reshape(2, 10)

        @df.pyflow
        def check(row):
            return row.sum()

        @df.graph
        def pipeline(start, *, step=1.0):
            return df.gather(check(rows(ramp(start, step))))
    """
    write(Path("pipeline.py"), pipeline)
    write(Path("samples/starts.jsonl"), "1\n2\n3\n")


SCENES = {
    ("cpp-api.md", "sh"): scale_project,
    ("models.md", "python"): embedding_model,
    ("models.md", "sh"): classifier_to_pack,
    ("testing.md", "console"): dump_and_samples,
}
CASES = [(page, language) for page, blocks in PAGES.items() for language in blocks]


@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(*case, marks=[pytest.mark.heavy] * (case in HEAVY))
        for case in CASES
        if case not in ELSEWHERE
    ],
)
def test_the_blocks_of_a_page_work(page, language, tmp_path, monkeypatch):
    assert language in CHECKS, f"{page} has a block of {language}, which nothing checks"
    monkeypatch.chdir(tmp_path)
    if scene := SCENES.get((page, language)):
        scene()
    CHECKS[language](PAGES[page][language])


def test_what_is_set_apart_exists_and_is_tested():
    assert {*HEAVY, *ELSEWHERE, *SCENES} <= set(CASES)
    # The one that test_ray.py runs.
    assert len(PAGES["ray.md"]["python"]) == 1
    for (page, _), test in ELSEWHERE.items():
        source = (ROOT / "tests" / test).read_text(encoding="utf-8")
        commands = re.findall(r"^\$ (.*)", "".join(PAGES[page].get("console", ())), re.MULTILINE)
        assert f'transcript_of(PAGES["{page}"]' in source or (
            page in source
            and all(f'"{each.removeprefix("python examples/")}"' in source for each in commands)
        )
