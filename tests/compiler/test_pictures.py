"""`graph.to_dot()`, `dflowc show` and the picture in a notebook."""

import html
import re
from typing import Annotated
from xml.etree import ElementTree

import audio_windows
import detect_crop_classify
import numpy as np
import photo_stats
import prepare_photos
import pytest
from support.cli import dflowc_here
from support.commands import dflowc
from support.helpers import CPP, FIXTURES, ROOT, raises, write
from support.udfs import relay

import dflowc as df

NAMES = ['a "b" \\', "\\N \\G \\l", "<b>&amp;</b>", "größe", "graph", "node", "]", "a -> b; }"]
TWO_GRAPHS = """
    import dflowc as df

    @df.pyflow
    def relay(x):
        return x

    first = df.graph(lambda x: relay(x))
    second = df.graph(lambda y: df.gather(relay(y)))
"""


def labels(dot):
    return [html.unescape(text) for text in re.findall(r">([^<>\n]+)(?=</|>,)", dot)]


def svg_texts(svg, tag="text"):
    return [each.text for each in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


def arrows(dot):
    """The lines on each, by the names of its two ends."""
    names = {shape: labels(rest)[0] for shape, rest in re.findall(r"^ +(g\d\w+) \[(.*)", dot, re.MULTILINE)}
    found = re.findall(r"(\w+) -> (\w+)(.*)", dot)
    return [(names[tail], names[head], *labels(rest)) for tail, head, rest in found]


def boxes(dot):
    """The names in each, by its title."""
    found = re.findall(r"_box\d+ \{\n.*?label=<(.*?)>, (.*?)\n    \}", dot, re.DOTALL)
    return {title: re.findall(r"<b>(.*?)</b>", body) for title, body in found}


@df.graph
def oddly_named(x):
    for name in NAMES:
        x = relay.options(name=name, placement="process", group=name, env={"TOKEN": "hunter2"})(x)
    return {"two\nlines\0\udc80": x, "": x}


def test_arrows_have_specs_and_name_the_ports_where_there_are_several():
    dot = photo_stats.photo_stats.to_dot()
    assert arrows(dot) == [
        ("image", "to_grey", "uint8[h w 3]"),
        ("to_grey", "Sobel", "float32[h w]"),
        ("image", "mean_colour", "uint8[h w 3]"),
        ("mean_colour", "Report", "→ colour"),
        ("Sobel", "Report", "[0] → edges", "float32[h w]"),
        ("Sobel", "Report", "[1] → edge_share"),
        ("Report", "output"),
    ]
    assert {"native", "C++", "Python", "Python class"} <= set(labels(dot))


def test_an_arrow_has_the_spec_of_one_message_with_the_sizes_that_are_known():
    rows = Annotated[np.ndarray, df.Spec(np.int8, "batch n")]

    @df.pyflow(batch=df.Batch(4))
    def double(x: rows) -> rows:
        return 2 * x

    @df.graph
    def graph(x: Annotated[np.ndarray, df.Spec(np.int8, "5")]):
        return double(x), x

    assert [each[1:] for each in arrows(graph.to_dot())] == [
        (head, "int8[5]") for head in ("double", "output 0", "output 1")
    ]


def test_generators_items_batches_windows_and_fused_chains_show():
    coins = detect_crop_classify.count_coins.to_dot()
    assert {"Python, generator", "batches of up to 16, waits 5 ms", "built-in"} <= set(labels(coins))
    assert [each[0] for each in arrows(coins) if "items" in each] == ["detect", "crop", "classify"]
    assert boxes(coins) == {"2 replicas": ["crop"]}
    assert {"Python, source", "batch_size=3"} <= set(labels(audio_windows.track_pitch.to_dot()))
    assert boxes(prepare_photos.prepare.to_dot()) == {"fused into one kernel": ["fit", "normalize"]}


def test_executors_are_boxes():
    @df.graph
    def graph(x):
        kit = df.cpp_udf(CPP / "kit.cpp", "Kit")()
        x = relay.options(name="alone", placement="process")(kit.Add(kit.Relay(x)))
        for name in "ab":
            x = relay.options(name=name, placement="process", group="pair", replicas=3)(x)
        return relay(x)

    assert boxes(graph.to_dot()) == {
        "one object": ["Kit.Relay", "Kit.Add"],
        "process": ["alone"],
        "group pair, 3 processes": ["a", "b"],
    }


def test_the_values_of_env_never_show():
    assert "env=TOKEN" in oddly_named.to_dot() and "hunter2" not in oddly_named.to_dot()


@pytest.mark.heavy
def test_names_stay_text_in_a_notebooks_picture():
    texts = svg_texts(oddly_named._repr_mimebundle_()["image/svg+xml"])
    assert {*NAMES, *(f"group {name}, process" for name in NAMES), r"two\nlines\x00\udc80", "''"} <= set(
        texts
    )


def test_a_notebook_without_graphviz_shows_the_text_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    [(kind, text)] = oddly_named._repr_mimebundle_().items()
    assert kind == "text/plain" and text.startswith(oddly_named.describe()) and "install Graphviz" in text
    write(tmp_path / "dot", "#!/bin/sh\necho no fonts >&2; exit 3").chmod(0o755)
    assert "status 3\n  no fonts" in oddly_named._repr_mimebundle_()["text/plain"]


def test_a_graph_that_cannot_be_wired_has_no_picture():
    graph = df.graph(lambda x, *, size: relay(x))
    with raises("misconfig.option", "setting size"):
        graph.to_dot()
    assert "setting size" in graph._repr_mimebundle_()["text/plain"]


def test_show_and_check_take_a_file_or_a_bundle_and_all_its_graphs_or_one(tmp_path):
    file, bundle = write(tmp_path / "two-graphs.py", TWO_GRAPHS), tmp_path / "bundle"
    dflowc_here("build", file, "-o", bundle)
    dot = dflowc_here("show", file, "--format", "dot").stdout
    assert dot.count("digraph") == 1 and {"first", "second"} <= set(labels(dot))
    assert dflowc_here("show", bundle, "--format", "dot").stdout == dot
    for source in (file, bundle):
        assert dflowc_here("show", source, "--graph", "first").stdout.startswith("graph first(x)\n  relay(x)")
    assert dflowc_here("check", bundle).stdout == f"{bundle}: no issues\n"
    assert "has nothing called 'third'" in dflowc_here("check", file, "--graph", "third").stderr


def test_show_takes_a_model_archive():
    dot = dflowc_here("show", FIXTURES / "model-1.tar.gz", "--format", "dot").stdout
    assert "ONNX model" in labels(dot)


def test_show_says_why_it_cannot_draw(tmp_path):
    file, no_graphviz = write(tmp_path / "two-graphs.py", TWO_GRAPHS), {"PATH": str(tmp_path)}
    result = dflowc("show", file, "--format", "svg", env=no_graphviz)
    assert (result.returncode, result.stdout) == (1, "") and result.stderr.startswith("build.plugin_missing")
    assert "absent  graphviz optional" in dflowc("doctor", env=no_graphviz).stdout
    write(file, TWO_GRAPHS.partition("first =")[0])
    assert "--graph" in dflowc_here("show", file, "--format", "dot").stderr
    assert "relay" in labels(dflowc_here("show", file, "--format", "dot", "--graph", "relay").stdout)


@pytest.mark.heavy
def test_several_graphs_are_one_svg(tmp_path):
    result = dflowc_here("show", write(tmp_path / "two-graphs.py", TWO_GRAPHS), "--format", "svg")
    assert result.stderr == "" and {"first", "second", "gather"} <= set(svg_texts(result.stdout))


def test_the_picture_in_the_readme_is_true():
    """`make pictures` draws it again. Its words and arrows are compared, since layout varies with Graphviz."""
    dot, svg = photo_stats.photo_stats.to_dot(), (ROOT / "docs/photo_stats.svg").read_text()
    assert sorted(svg_texts(svg)) == sorted(labels(dot))
    drawn = sorted(title for title in svg_texts(svg, "title") if "->" in title)
    assert drawn == sorted(map("->".join, re.findall(r"(\w+) -> (\w+)", dot)))
