"""A UDF's options, and what each may be."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dflowc._errors import DflowError
from dflowc._run.limits import MAX_QUEUE_DEPTH
from dflowc._run.torch_host import DEVICES
from dflowc._values import Align, Batch
from dflowc.compiler import ir

# The streams that a call or a graph takes, or gives.
MAX_PORTS = 1024
MAX_REPLICAS = 1024
MAX_BATCH_SIZE = 2**20
MAX_RESTARTS = 2**31 - 1
# As the arguments of ray.remote() have them.
_RESOURCE_NAMES = {"num_cpus": "CPU", "num_gpus": "GPU"}

Options = Mapping[str, Any]


def without_numpy(value: Any) -> Any:
    """A size that was computed with NumPy is as good as one that was typed."""
    if isinstance(value, Batch | Align):
        return type(value)(*map(without_numpy, dataclasses.astuple(value)))
    return value.item() if isinstance(value, np.generic) else value


def is_count(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def is_seconds(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_batch(value: Any) -> bool:
    return (
        isinstance(value, Batch)
        and is_count(value.max_size, 1, MAX_BATCH_SIZE)
        and is_seconds(value.timeout)
        and isinstance(value.retry, bool | None)
    )


def _is_align(value: Any) -> bool:
    return (
        isinstance(value, Align)
        and (value.timeout is None or is_seconds(value.timeout))
        and is_count(value.max_cache, 1, MAX_QUEUE_DEPTH)
        and isinstance(value.drop, bool)
    )


def _is_outputs(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(proc, str) and is_count(count, 0, MAX_PORTS) for proc, count in value.items())
    return is_count(value, 0, MAX_PORTS)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and value.strip() != ""


def _is_env(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str)
        and isinstance(text, str)
        and name
        and "=" not in name
        and "\0" not in name + text
        for name, text in value.items()
    )


def _is_resources(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(_is_name(name) and is_seconds(without_numpy(amount)) for name, amount in value.items())
        and not any(alias in value and name in value for alias, name in _RESOURCE_NAMES.items())
    )


def _is_models(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        _is_name(name) and hasattr(getattr(model, "_code", None), "opener") for name, model in value.items()
    )


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (_is_name, "one line of text"),
    "outputs": (_is_outputs, f"an int from 0 to {MAX_PORTS:,}, or a dict of those by proc"),
    "native": (lambda value: isinstance(value, bool), "True or False"),
    "queue_depth": (
        lambda value: is_count(value, 1, MAX_QUEUE_DEPTH),
        f"an int from 1 to {MAX_QUEUE_DEPTH:,}",
    ),
    "catch_exceptions": (lambda value: isinstance(value, bool), "True or False"),
    "replicas": (lambda value: is_count(value, 1, MAX_REPLICAS), f"an int from 1 to {MAX_REPLICAS:,}"),
    "batch": (_is_batch, f"a df.Batch of 1 to {MAX_BATCH_SIZE:,} messages and a timeout from 0"),
    "align": (_is_align, f"a df.Align with a timeout from 0 and a max_cache from 1 to {MAX_QUEUE_DEPTH:,}"),
    "balance": (
        lambda value: isinstance(value, str) and value in ir.BALANCES,
        '"stream", "scatter" or "gather"',
    ),
    "placement": (
        lambda value: isinstance(value, str) and value in ir.PLACEMENTS,
        '"thread", "process" or "ray"',
    ),
    "group": (_is_name, "one line of text"),
    "restarts": (lambda value: is_count(value, 0, MAX_RESTARTS), f"an int from 0 to {MAX_RESTARTS:,}"),
    "device": (
        lambda value: isinstance(value, str) and value in ("auto", *DEVICES),
        '"npu", "cuda", "cpu" or "auto"',
    ),
    "models": (_is_models, "a dict of names to df.onnx_model(...)"),
    "env": (_is_env, "a dict of names to str"),
    "resources": (_is_resources, 'a dict of names to amounts from 0, such as {"GPU": 1}'),
}


def check_options(given: Options, udf: str) -> dict[str, Any]:
    """The options that make a difference. None stands for the default."""

    def refuse(problem: str, hint: str | None = None) -> DflowError:
        return DflowError("misconfig.option", f"{udf}: {problem}", node=udf, hint=hint)

    given = {name: without_numpy(value) for name, value in given.items()}
    for name, value in given.items():
        if name not in _CHECKS:
            close = difflib.get_close_matches(name, _CHECKS, n=1)
            raise refuse(f"there is no option {name!r}", f"did you mean {close[0]}?" if close else None)
        if value is not None and not _CHECKS[name][0](value):
            raise refuse(f"{name} must be {_CHECKS[name][1]}, not {value!r}")
    return given


def node_fields(options: Options) -> dict[str, Any]:
    """Those that a node of the IR has, as it has them."""
    fields = {name: options[name] for name in ir.NODE_OPTIONS if options.get(name) is not None}
    fields |= {"models": tuple(sorted(options["models"]))} if options.get("models") else {}
    if "resources" in fields:
        amounts = fields["resources"].items()
        fields["resources"] = tuple(
            sorted((_RESOURCE_NAMES.get(name, name), float(amount)) for name, amount in amounts)
        )
    return {**fields, "env": tuple(sorted(fields["env"].items()))} if "env" in fields else fields


def output_count(options: Options, proc: str) -> int | None:
    outputs = options.get("outputs")
    return outputs.get(proc) if isinstance(outputs, Mapping) else outputs
