"""What a UDF can ask about the call that it is in."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dflowc._binding import hooks
from dflowc._binding.native import bridge
from dflowc._run import meta
from dflowc._values import Flag

log = logging.getLogger("dflowc")

_NO_META = (0, b"", b"", 0.0, 0.0, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Context:
    """The metadata of the current transaction, and where the node runs. `log` is the node's logger."""

    trans_id: int
    user_data: bytes
    attributes: dict[str, str]
    start_time: float
    end_time: float
    flags: Flag
    stream_id: int
    data_label: int
    route_label: int
    replica: int
    device: str
    log: logging.Logger
    _models: Any = field(default=None, repr=False, compare=False)

    def alloc(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """An uninitialised array that is sent without a copy, if the UDF returns it and keeps no reference."""
        array = bridge.alloc(shape, dtype)
        if array is None:
            descr, sizes, _ = hooks.array_layout(shape, dtype)
            return np.empty(sizes, descr)
        return array

    def run_model(self, name: str, /, *arrays: Any, **by_input_name: Any) -> tuple[Any, ...]:
        """Runs one of the node's `models=`, and gives all its outputs."""
        if self._models is None:
            raise hooks.unknown_model(name)
        results: tuple[Any, ...] = self._models.run(name, *arrays, **by_input_name)
        return results


def context() -> Context:
    """The context of the UDF that this thread is running. Outside a run, it has defaults."""
    node, replica, device, raw = bridge.current() or (None, 0, "cpu", None)
    return Context(
        *meta.unpack(raw or _NO_META),
        replica,
        device,
        log.getChild(node) if node else log,
        bridge.current_models(),
    )


Context.__module__ = context.__module__ = "dflowc"
