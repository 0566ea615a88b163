"""The examples of real models."""

import importlib
import json
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage
from docs.test_docs import PAGES
from support.cli import json_results
from support.commands import dflowc, execute, started
from support.helpers import ROOT
from support.servers import transcript_of
from support.udfs import PATIENCE
from support.video import ffmpeg, free_port

import dflowc as df

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

EXAMPLES, PHOTOS = ROOT / "examples/models", Path(skimage.data.__path__[0])


@pytest.fixture(scope="module")
def make_archive():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module("make_archives").make


@pytest.fixture(scope="module")
def archive(make_archive, tmp_path_factory):
    return make_archive("resnet18", tmp_path_factory.mktemp("resnet18"))


def test_resnet18_names_the_cat_and_the_coffee_with_the_logits_of_pytorch(archive, tmp_path):
    result = dflowc(
        "run", archive, "-i", PHOTOS / "chelsea.png", PHOTOS / "coffee.png", "-o", tmp_path / "out"
    )
    assert result.returncode == 0, result.stderr
    cat, coffee = (labels[0]["label"] for labels in json_results(tmp_path / "out"))
    assert "cat" in cat and coffee == "espresso"

    model = df.Model(archive)
    network = df.npu_model(importlib.import_module("networks").ResNet18, device="cpu")
    both = df.graph(lambda image: (model.inference(tensor := model.preprocess(image)), network()(tensor)))
    np.testing.assert_allclose(*both.run(skimage.data.chelsea()), atol=1e-4)


def test_the_readme_s_server_names_the_cat(archive):
    skimage.io.imsave(archive.parent / "cat.jpg", skimage.data.chelsea())
    [(shown, printed)] = transcript_of(PAGES["README.md"]["console"][0], archive.parent)
    assert shown.startswith(printed[: printed.index('"score"')]) and "cat" in json.loads(printed)[0]["label"]


def test_detr_draws_its_boxes(make_archive, tmp_path):
    archive = make_archive("detr", tmp_path)
    photos = [PHOTOS / f"{name}.png" for name in ("chelsea", "coffee", "astronaut")]
    result = execute(sys.executable, EXAMPLES / "draw_detections.py", archive, tmp_path, *photos)
    assert result.returncode == 0, result.stderr
    for line, label in zip(result.stdout.splitlines(), ("cat", "cup", "person"), strict=True):
        assert label in line.partition(":")[2]
    assert (skimage.io.imread(tmp_path / "coffee.png") == [0, 255, 0]).all(axis=2).sum() > 1000


def test_two_cameras_are_labelled_and_served_again(archive, tmp_path):
    command = [sys.executable, EXAMPLES / "watch_cameras.py", archive, "--port", str(free_port())]
    with started(command, stderr=None) as watcher:
        labels = {}
        while len(labels) < 2:
            url, label = watcher.stdout.readline().split(" shows ")
            labels.setdefault(url, label)
        cat, cup = sorted(labels)
        assert "cat" in labels[cat] and labels[cup].strip() in ("espresso", "cup")
        ffmpeg("-rtsp_transport", "tcp", "-i", cup, "-frames", 1, tmp_path / "cup.png")
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(PATIENCE) == 0
    picture = skimage.io.imread(tmp_path / "cup.png")
    red, green, _ = picture[10:26, 9:11].mean(axis=(0, 1))
    assert picture.shape == (300, 400, 3) and green > red + 50


def test_photos_are_classified_on_two_ray_nodes_of_which_one_is_killed(archive):
    result = execute(
        ROOT / "tests/isolated", sys.executable, EXAMPLES / "classify_on_ray.py", archive, timeout=300
    )
    assert result.returncode == 0 and "was lost with its host" in result.stderr, result.stderr
    assert re.search(
        r"^100 x chelsea.png: .*cat.*\n100 x coffee.png: espresso\n1 actor", result.stdout, re.MULTILINE
    )
