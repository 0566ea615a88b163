"""Runs a `@df.npu_model` class: on its device, in inference mode."""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from dflowc._base.extras import require_extra
from dflowc._udf.context import context
from dflowc.compiler.errors import DflowError

# In the order of preference.
DEVICES = ("npu", "cuda", "cpu")


def _is_present(kind: str) -> bool:
    """A vendor's package adds `torch.npu` when torch is imported."""
    backend = getattr(require_extra("torch", "torch", "df.npu_model"), kind, None)
    return backend is not None and bool(backend.is_available())


def choose_device(wanted: str, node: str) -> str:
    if wanted == "auto":
        return next(filter(_is_present, DEVICES))
    if not _is_present(wanted):
        message = f"{node} is to run on {wanted}, which PyTorch does not find in process {os.getpid()}"
        raise DflowError(
            "misconfig.option", message, node=node, hint='install its drivers, or write device="cpu"'
        )
    return wanted


def _training_operator(program: Any) -> str | None:
    """The first dropout or normalisation in an exported program that was recorded in training mode."""
    for node in program.graph.nodes:
        if (schema := getattr(node.target, "_schema", None)) is None:
            continue
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
        # Without running statistics, a normalisation uses those of its input in either mode.
        has_effect = given.get("p") or given.get("dropout") or given.get("running_mean") is not None
        if has_effect and any(given.get(flag) is True for flag in ("train", "training", "use_input_stats")):
            return str(schema.name)
    return None


def _set_eval_mode(module: Any) -> None:
    """`module.eval()`, but for the programs from `torch.export` in it, whose mode is fixed and whose train() raises."""
    import torch

    with contextlib.ExitStack() as restore:
        for name, part in module.named_modules():
            if not (isinstance(part, torch.fx.GraphModule) and "train" in vars(part)):
                continue
            if operator := _training_operator(part):
                raise DflowError(
                    "misconfig.option",
                    f"{type(module).__name__}.{name} was exported in training mode, which its {operator} cannot leave",
                    hint="call eval() on the model, and export it again",
                )
            # Without the instance's own train(), that of its class applies, which only sets a flag.
            restore.callback(setattr, part, "train", vars(part).pop("train"))
        module.eval()


class TorchHost:
    """Stands in for the module. It calls the module's methods with every array moved to the module's device."""

    def __init__(
        self, cls: type, kind: str, is_remote: bool, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        choose_device(kind, cls.__name__)
        import torch

        # An executor sees only its own device.
        number = context().device.rpartition(":")[2]
        index = None if kind == "cpu" else int(number) if number.isdigit() and not is_remote else 0
        self._device = torch.device(kind, index)
        # The current device is per thread, and the node has this thread to itself.
        if index is not None:
            getattr(torch, kind).set_device(index)
        with self._device:
            self._module = cls(*args, **kwargs)
            # A module's own to() or train() may return nothing.
            self._module.to(self._device)
            _set_eval_mode(self._module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self.__dict__["_module"], name))

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch

        with torch.inference_mode():
            result = method(
                *map(self._here, args), **{name: self._here(value) for name, value in kwargs.items()}
            )
        return self._items(result) if inspect.isgenerator(result) else result

    def _items(self, generator: Generator[Any, Any, Any]) -> Iterator[Any]:
        """Leaves inference mode at each yield, since other procs may run on this thread meanwhile."""
        import torch

        with contextlib.closing(generator):
            # No variable holds an item, because an item with a second reference is copied when it is sent.
            yield from map(torch.inference_mode()(next), itertools.repeat(generator))

    def _here(self, value: Any) -> Any:
        import torch

        if type(value) in (list, tuple):
            return type(value)(map(self._here, value))
        if type(value) is dict:
            return {key: self._here(each) for key, each in value.items()}
        if isinstance(value, np.ndarray):
            if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
                return value
            # Copied, because it is a constant or a part of an object, which other readers may share.
            value = torch.from_numpy(value.copy())
        elif not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__"):
            value = torch.from_dlpack(value)
        if not isinstance(value, torch.Tensor) or value.device == self._device:
            return value
        if not value.is_cpu:
            message = f"it is on {self._device}, and is given a tensor on {value.device}"
            raise DflowError(
                "misconfig.type", message, hint="move it yourself in the node above, with .cpu() or .to(...)"
            )
        return value.to(self._device)
