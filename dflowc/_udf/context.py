"""What a UDF can ask about the call that it is in."""

import functools
import logging
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from dflowc._binding import hooks, meta
from dflowc._binding.native import bridge
from dflowc._binding.stream_objects import closing_stream
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Flag

log = logging.getLogger("dflowc")

_NO_META = (0, b"", b"", 0.0, 0.0, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Context:
    """What `df.context()` gives: the current transaction's metadata, as in `df.Sample`, and where the node runs.

    `replica` counts from 0, `device` is a name such as "cpu" or "cuda:0", and `log` is the logger `dflowc.<node>`.
    """

    trans_id: int
    user_data: bytes
    attributes: dict[str, str]
    start_time: float
    end_time: float
    flags: Flag
    stream_id: int | str
    data_label: int
    route_label: int
    replica: int
    device: str
    log: logging.Logger
    _models: Any = field(default=None, repr=False, compare=False)
    _call: "bridge.CallHandle | None" = field(default=None, repr=False, compare=False)
    # Its place in a batch.
    _member: int | None = field(default=None, repr=False, compare=False)

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for this call any more, so that a long one may as well return.

        Its transaction was cancelled or has timed out, or the run is closing. In a batch, that must hold for every member.
        """
        return self._call is not None and self._call.is_cancelled()

    @property
    def deadline(self) -> float | None:
        """When the node's `call_timeout` or the caller's `timeout` ends this call, by `time.monotonic()`; or None."""
        return None if self._call is None else self._call.deadline()

    def cancel_earlier(self) -> None:
        """Cancels the unfinished transactions of this `stream_id` that were admitted before this one.

        Their callers get `runtime.cancelled`. On a batch's own context, it does so for every member.
        """
        if self._call is not None and not self._call.cancel_earlier(self._member):
            raise hooks.no_transaction_error()

    @property
    def members(self) -> tuple["Context", ...]:
        """In a batch, the context of each member, in order. Outside a batch, only this one."""
        return (self,)

    def alloc(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """An uninitialised array of this `shape` and `dtype`. Returning it copies nothing, unless the UDF keeps it."""
        array = bridge.alloc(shape, dtype)
        if array is None:
            descr, sizes, _ = hooks.array_layout(shape, dtype)
            return np.empty(sizes, descr)
        return array

    def run_model(self, name: str, /, *arrays: Any, **by_input_name: Any) -> tuple[Any, ...]:
        """Runs the model `name` of the node's `models=`, and gives all its outputs.

        The model's inputs are given in order as `arrays`, or as keywords in `by_input_name`.
        """
        if self._models is None:
            raise hooks.unknown_model(name)
        results: tuple[Any, ...] = self._models.run(name, *arrays, **by_input_name)
        return results


# The fields that come from a message, and those that come from the node.
_METADATA = tuple(each.name for each in fields(Context))[: len(_NO_META)]
_PLACE = tuple(each.name for each in fields(Context))[len(_NO_META) :]


class _BatchContext(Context):
    """Leaves the metadata fields unset, so that reading one comes to `__getattr__`, which asks the members."""

    _metas: list[Any]

    def __init__(self, metas: list[Any], place: tuple[Any, ...]) -> None:
        for name, value in (("_metas", metas), *zip(_PLACE, place, strict=True)):
            object.__setattr__(self, name, value)

    @functools.cached_property
    def members(self) -> tuple[Context, ...]:
        place: dict[str, Any] = {name: getattr(self, name) for name in _PLACE}
        metas = enumerate(map(meta.unpack, self._metas))
        return tuple(Context(*each, **{**place, "_member": index}) for index, each in metas)

    def __getattr__(self, name: str) -> Any:
        if name not in _METADATA:
            raise AttributeError(f"'Context' object has no attribute {name!r}")
        first, *others = (getattr(member, name) for member in self.members)
        if any(other != first for other in others):
            raise DflowError(
                "misconfig.graph_shape",
                f"the members of this batch differ in {name}: read it from each of df.context().members",
            )
        return first

    def __repr__(self) -> str:
        return f"Context(members={self.members!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and self.members == other.members


def context() -> Context:
    """The context of the UDF that this thread is running. Outside a run, it has defaults."""
    node, replica, device, raw = bridge.current() or (None, 0, "cpu", None)
    logger = log.getChild(node) if node else log
    place = (replica, device, logger, bridge.current_models(), bridge.current_handle(), None)
    if (metas := bridge.batch_members()) is not None:
        return _BatchContext(metas, place)
    if raw is None and (stream_id := closing_stream.get()) is not None:
        return replace(Context(*meta.unpack(_NO_META), *place), stream_id=stream_id)
    return Context(*meta.unpack(raw or _NO_META), *place)


Context.__module__ = context.__module__ = "dflowc"
