"""The routes of the Open Inference Protocol that say what is served, and whether it is ready."""

import importlib.metadata
from collections.abc import Iterable
from typing import Any

from dflowc.compiler import specs
from dflowc.serving import _tensors
from dflowc.serving._inference import VERSION
from dflowc.serving._model import Model
from dflowc.serving._refusals import not_ready

_PLATFORM = "dflowc"


def server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "generate", "sequence", "sequence(string_id)"]
    return {"name": _PLATFORM, "version": importlib.metadata.version("dflowc"), "extensions": extensions}


def require_ready(models: Iterable[Model]) -> dict[str, bool]:
    """It gives no reason, since a reason may quote an exception, and this route needs no key."""
    if not all(model.run.health().ok for model in models):
        raise not_ready("a model is not ready; the page at / and the server's log say why")
    return {"ready": True}


def model_metadata(model: Model) -> dict[str, Any]:
    inputs = [
        _tensors.describe(port.name, port.spec and port.spec.parts, port.spec.depth if port.spec else 0)
        for port in model.signature.inputs
    ]
    outputs = [
        _tensors.describe(name, (specs.dtype_name(spec), specs.sizes(spec)) if spec else None, has_items)
        for name, spec, has_items in model.signature.outputs
    ]
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


def model_config(model: Model) -> dict[str, Any]:
    """The same in the form of Triton's configuration. A request is one transaction, so it has no batch axis."""

    def configured(tensor: dict[str, Any]) -> dict[str, Any]:
        datatype = "STRING" if tensor["datatype"] == _tensors.BYTES else tensor["datatype"]
        return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}

    found = model_metadata(model)
    tensors = {side: list(map(configured, found[f"{side}s"])) for side in ("input", "output")}
    return {"name": model.name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0, **tensors}


def repository_index(models: Iterable[Model]) -> list[dict[str, str]]:
    return [
        {"name": model.name, "version": VERSION, "state": "READY" if model.run.health().ok else "UNAVAILABLE"}
        for model in models
    ]
