"""What a node knows about itself, and what its procs can do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dflowc._binding import hooks
from dflowc._binding.low_level.balance import BalanceConfig, OutOptions
from dflowc._binding.low_level.message import (
    FlowBufferFactory,
    FlowMsg,
    MsgType,
    address_of,
    api,
    current_node,
    make_list,
    seal,
    to_message,
)
from dflowc._binding.low_level.statuses import FLOW_FUNC_ERR_PARAM_INVALID, FLOW_FUNC_SUCCESS
from dflowc._binding.native import bridge, ffi, lib
from dflowc._binding.queue import dequeue
from dflowc.compiler.errors import DflowError

_REQUIRED = object()


def current_call() -> Any:
    if (call := lib.dfrt_current_call()) == ffi.NULL:
        raise hooks.outside_call_error()
    return call


def _current_handle() -> "bridge.CallHandle":
    if (handle := bridge.current_handle()) is None:
        raise hooks.outside_call_error()
    return handle


class MetaParams:
    """What a node knows about itself. An init method gets it as `params`."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        params = api.params(current_node())
        self._attributes = attributes
        self._name, self._device = (ffi.string(text).decode() for text in (params.name, params.device))
        self._numbers = (params.replica, params.input_count, params.output_count)

    def get_name(self) -> str:
        """The node's name in the graph."""
        return str(self._name)

    def get_device(self) -> str:
        """The replica's device, such as "cpu" or "cuda:0"."""
        return str(self._device)

    def get_replica(self) -> int:
        """Which of the node's replicas this is, from 0."""
        return int(self._numbers[0])

    def get_input_num(self) -> int:
        """The node's number of inputs."""
        return int(self._numbers[1])

    def get_output_num(self) -> int:
        """The node's number of outputs."""
        return int(self._numbers[2])

    def get_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """The keyword argument `name` that the node was constructed with; else `default`, or a KeyError."""
        if name not in self._attributes and default is _REQUIRED:
            raise KeyError(f"{self._name} was given no attribute {name}")
        return self._attributes.get(name, default)


class MetaRunContext(MetaParams):
    """What a proc gets as `context`: it allocates messages, sends them and reports exceptions."""

    def alloc_tensor_msg(self, shape: Sequence[int], dtype: Any) -> FlowMsg:
        """A message with an uninitialised tensor of this `shape` and NumPy `dtype`."""
        return to_message(FlowBufferFactory.alloc_tensor(shape, dtype))

    def alloc_raw_data_msg(self, size: int, msg_type: int = MsgType.RAW) -> FlowMsg:
        """A message of `size` uninitialised bytes. `msg_type` is RAW, or a number from USER_DEFINED up."""
        if size < 0 or not (msg_type == MsgType.RAW or msg_type >= MsgType.USER_DEFINED):
            raise DflowError(
                "misconfig.type", f"there can be no raw message of size {size} and type {msg_type}"
            )
        return FlowMsg(api.alloc_raw(current_node(), msg_type, size))

    def alloc_tensor_list_msg(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[Any]) -> FlowMsg:
        """A message with one uninitialised tensor for each pair from `shapes` and `dtypes`."""
        return make_list([FlowBufferFactory.alloc_tensor(*pair) for pair in zip(shapes, dtypes, strict=True)])

    def to_flow_msg(self, value: Any) -> FlowMsg:
        """Makes a message of `value`: a Tensor or a list of them, which are shared, or any value, which is copied."""
        return to_message(value)

    def set_output(self, index: int, msg: Any, options: OutOptions | BalanceConfig | None = None) -> int:
        """Like `set_multi_outputs(index, [msg], options)`."""
        return self.set_multi_outputs(index, [msg], options)

    def set_multi_outputs(
        self, index: int, messages: Sequence[Any], options: OutOptions | BalanceConfig | None = None
    ) -> int:
        """Sends `messages`, or values that `to_flow_msg` takes, on output `index`, and gives a status.

        In a scatter or gather node, `options` gives their positions in the grid.
        """
        config = options.balance_config if isinstance(options, OutOptions) else options
        balance, weights = ffi.NULL, ffi.NULL
        if config is not None:
            weight = config.balance_weight
            if weight.matrix is not None:
                weights = ffi.new("int32_t[]", np.ravel(weight.matrix).tolist())
            if len(config.data_pos) != len(messages) or (
                weights and len(weights) != weight.rows * weight.columns
            ):
                raise DflowError(
                    "misconfig.option", "each message needs one position, and each cell one weight"
                )
            balance = ffi.new(
                "dflow_balance*", (config.affinity_policy, weight.rows, weight.columns, weights)
            )
        for at, msg in enumerate(map(to_message, messages)):
            if config is not None:
                balance.row, balance.column = config.data_pos[at]
            seal(msg)
            if not bridge.set_output(index, address_of(msg), int(ffi.cast("uintptr_t", balance))):
                return FLOW_FUNC_ERR_PARAM_INVALID
        return FLOW_FUNC_SUCCESS

    def run_flow_model(self, name: str, inputs: Sequence[FlowMsg]) -> list[FlowMsg]:
        """Runs the model `name` of the node's `models=`. `inputs` has a tensor message for each of its inputs."""
        if (models := bridge.current_models()) is None:
            raise hooks.unknown_model(name)
        arrays = [bridge.to_value(address_of(msg)) for msg in map(to_message, inputs)]
        return list(map(to_message, models.run(name, *arrays)))

    def get_user_data(self) -> bytes:
        """The `user_data` of the current transaction."""
        size = ffi.new("uint32_t*")
        data = api.user_data(current_call(), size)
        return bytes(ffi.buffer(data, size[0])) if size[0] else b""

    def is_cancelled(self) -> bool:
        """Whether nobody waits for this call any more; see `df.context().cancelled`."""
        return _current_handle().is_cancelled()

    def get_deadline(self) -> float | None:
        """When this call times out, by `time.monotonic()`; or None. See `df.context().deadline`."""
        return _current_handle().deadline()

    def cancel_earlier(self) -> None:
        """Cancels the unfinished transactions of this stream that were admitted before the current one."""
        if not _current_handle().cancel_earlier(None):
            raise hooks.no_transaction_error()

    def raise_exception(self, code: int, context_id: int = 0) -> None:
        """Fails the current transaction. A node that catches exceptions gets `code` and `context_id`."""
        api.raise_exception(current_call(), code, context_id)

    def get_exception(self) -> tuple[int, int] | None:
        """In a call that delivers an exception: its code and context id, once. Otherwise None."""
        code, context_id = ffi.new("int32_t*"), ffi.new("uint64_t*")
        return (code[0], context_id[0]) if api.get_exception(current_call(), code, context_id) else None


MetaContext = MetaRunContext


class FlowMsgQueue:
    """One input of a proc that reads its inputs itself. Iterating over it reads until the stream ends."""

    def __init__(self, index: int) -> None:
        self._index = index

    def dequeue(self, timeout: float | None = None) -> FlowMsg:
        """The next message. Raises EOFError at the end of the stream, and TimeoutError after `timeout` seconds."""
        return FlowMsg(dequeue(self._index, timeout, as_value=False))

    def __iter__(self) -> Iterator[FlowMsg]:
        while True:
            try:
                yield self.dequeue()
            except EOFError:
                return
