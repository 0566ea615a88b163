"""Exports a classifier and a detector to ONNX, and packs each with its contract. It downloads about 210 MB.

python examples/models/make_archives.py build/models
dflowc run build/models/resnet18.tar.gz -i FOLDER_OF_IMAGES
"""

import json
import subprocess
import sys
from pathlib import Path

import networks
from huggingface_hub import hf_hub_download

HERE = Path(__file__).parent


def labels_of(repository: str) -> list[str]:
    names = json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))[
        "id2label"
    ]
    return [names[str(index)] for index in range(len(names))]


def make(name: str, folder: Path) -> Path:
    network, outputs, labelled = {
        # timm's repository has no names for ImageNet's classes.
        "resnet18": (networks.ResNet18, ["logits"], "microsoft/resnet-50"),
        "detr": (networks.Detr, ["logits", "boxes"], "facebook/detr-resnet-50"),
    }[name]
    contract, model, labels, archive = (
        HERE / f"{name}.json",
        *(folder / f"{name}.{kind}" for kind in ("onnx", "txt", "tar.gz")),
    )
    batch, *shape = json.loads(contract.read_bytes())["inputs"][0]["shape"]
    folder.mkdir(parents=True, exist_ok=True)
    networks.export(network(), [1, *shape], outputs, model, is_batched=batch is None)
    labels.write_text("\n".join(labels_of(labelled)), encoding="utf-8")
    subprocess.run(
        [sys.executable, "-m", "dflowc", "pack", model, contract, "--labels", labels, "-o", archive],
        check=True,
    )
    return archive


if __name__ == "__main__":
    for each in ("resnet18", "detr"):
        make(each, Path(sys.argv[1]))
