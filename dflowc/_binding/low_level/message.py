"""Messages and tensors."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from dflowc._binding import hooks
from dflowc._binding.low_level.statuses import FLOW_FUNC_ERR_PARAM_INVALID, FLOW_FUNC_SUCCESS
from dflowc._binding.meta import pack_stream_id
from dflowc._binding.native import bridge, ffi, lib
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import Flag

api = lib.dfrt_api()

FlowFlag = Flag


class MsgType(enum.IntEnum):
    """The kind of a message's payload."""

    TENSOR = 0
    RAW = 1
    TENSOR_LIST = 2
    OBJECT = 3
    NONE = 4
    # This and every higher number is a raw message of a type that the user defines.
    USER_DEFINED = 1024


class FlowMsg:
    """A reference-counted message, which stays valid for as long as it is kept. Its metadata is as in `df.Sample`."""

    def __init__(self, handle: Any) -> None:
        """Takes over the caller's reference to `handle`."""
        if not handle:
            raise DflowError("resource.memory", "memory_limit leaves no room for a message")
        self._handle = ffi.gc(ffi.cast("dflow_msg*", handle), api.release)
        self._mutable: np.ndarray | None = None

    def get_msg_type(self) -> int:
        """A `MsgType`, or the number of a user-defined type."""
        number: int = api.payload(self._handle).type
        return MsgType(number) if number <= MsgType.USER_DEFINED else number

    def get_value(self) -> Any:
        """The value that an ordinary UDF would get for this message."""
        return bridge.to_value(address_of(self))

    def get_tensor(self) -> "Tensor":
        """The message's tensor. Raises `misconfig.type` if it holds anything else."""
        if self.get_msg_type() != MsgType.TENSOR:
            raise DflowError("misconfig.type", f"it reads a tensor from a {type(self.get_value()).__name__}")
        return Tensor(self)

    def get_tensor_list(self) -> list["Tensor"]:
        """The tensors of a tensor list. A single tensor counts as a list of one."""
        if self.get_msg_type() != MsgType.TENSOR_LIST:
            return [self.get_tensor()]
        items = range(api.list_size(self._handle))
        return [FlowMsg(api.list_item(self._handle, index)).get_tensor() for index in items]

    def get_raw_data(self) -> memoryview:
        """The message's bytes, for reading or writing."""
        if api.payload(self._handle).data == ffi.NULL:
            raise DflowError("misconfig.type", f"it reads raw data from a {type(self.get_value()).__name__}")
        return mutable_data(self).reshape(-1).view(np.uint8).data

    def _get(self, name: str) -> Any:
        return getattr(api.meta(self._handle), name)

    def _set(self, name: str, value: Any) -> None:
        api.set_meta(
            self._handle, getattr(lib, f"DFLOW_META_{name.upper()}"), ffi.new("dflow_meta*", {name: value})
        )

    def get_ret_code(self) -> int:
        """The status that its sender set, or 0."""
        return int(self._get("ret_code"))

    def get_transaction_id(self) -> int:
        """Its `trans_id`."""
        return int(self._get("trans_id"))

    def get_stream_id(self) -> int | str:
        """Its `stream_id`."""
        size = ffi.new("uint64_t*")
        if (name := api.stream_name(self._handle, size)) == ffi.NULL:
            return int(self._get("stream_id"))
        return bytes(ffi.buffer(name, size[0])).decode(errors="surrogateescape")

    def get_flow_flags(self) -> Flag:
        """Its `flags`: EOS, SEG, both or neither."""
        return Flag(self._get("flags"))

    def get_data_label(self) -> int:
        """Its position among the items of its transaction, which joins go by."""
        return int(self._get("data_label"))

    def get_route_label(self) -> int:
        """The label that chooses its replica after a scatter or gather node."""
        return int(self._get("route_label"))

    def get_start_time(self) -> float:
        """Its `start_time`, in seconds."""
        return float(self._get("start_time"))

    def get_end_time(self) -> float:
        """Its `end_time`, in seconds."""
        return float(self._get("end_time"))

    def set_ret_code(self, code: int) -> None:
        """Sending the message with a `code` other than 0 fails its transaction."""
        self._set("ret_code", code)

    def set_transaction_id(self, trans_id: int) -> None:
        """Labels it with `trans_id`, in place of the id that it would inherit from the call's first input."""
        self._set("trans_id", trans_id)

    def set_stream_id(self, stream_id: int | str) -> None:
        """Labels it with `stream_id`, in place of the one that it would inherit."""
        packed = pack_stream_id(stream_id)
        if isinstance(packed, int):
            self._set("stream_id", packed)
        elif api.set_stream_name(self._handle, packed, len(packed)) != lib.DFLOW_OK:
            raise DflowError("resource.memory", "there is no memory for a stream's name")

    def set_flow_flags(self, flags: int) -> None:
        """`flags` is made of `FlowFlag.EOS` and `FlowFlag.SEG`."""
        self._set("flags", flags)

    def set_start_time(self, seconds: float) -> None:
        """Sets its `start_time` to `seconds`."""
        self._set("start_time", seconds)

    def set_end_time(self, seconds: float) -> None:
        """Sets its `end_time` to `seconds`."""
        self._set("end_time", seconds)


def handle_of(msg: FlowMsg) -> Any:
    return msg._handle


def address_of(msg: FlowMsg) -> int:
    return int(ffi.cast("uintptr_t", msg._handle))


def mutable_data(msg: FlowMsg) -> np.ndarray:
    # Kept, since the view is itself a reader of the buffer: asking again would make a copy.
    if msg._mutable is None:
        msg._mutable = bridge.to_mutable(address_of(msg))
    return msg._mutable


def seal(msg: FlowMsg) -> None:
    """Makes the writable view read-only, since a message must not change once it is sent."""
    if msg._mutable is not None:
        msg._mutable.flags.writeable = False
    msg._mutable = None


class Tensor:
    """The array in a tensor message."""

    def __init__(self, msg: FlowMsg) -> None:
        self._msg = msg

    def get_data(self) -> np.ndarray:
        """The array, read-only and not copied."""
        return np.asarray(self._msg.get_value())

    def get_mutable_data(self) -> np.ndarray:
        """The array, writable until the message is sent. A buffer that has another reader is copied first."""
        array, shape = mutable_data(self._msg), self.get_shape()
        return array if array.shape == shape else array.reshape(shape)

    def get_shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        payload = api.payload(handle_of(self._msg))
        return tuple(payload.shape[0 : payload.rank])

    def get_data_type(self) -> np.dtype[Any]:
        """The NumPy dtype."""
        return self.get_data().dtype

    def get_data_size(self) -> int:
        """The size in bytes."""
        return self.get_data().nbytes

    def get_element_cnt(self) -> int:
        """The number of elements."""
        return self.get_data().size

    def reshape(self, shape: Sequence[int]) -> int:
        """Gives the tensor a new `shape` with the same number of elements, and returns a status."""
        fits = api.reshape(handle_of(self._msg), len(shape), list(shape))
        return FLOW_FUNC_SUCCESS if fits else FLOW_FUNC_ERR_PARAM_INVALID


def to_message(value: Any) -> FlowMsg:
    """Shares a FlowMsg, a Tensor or a list of Tensors. Any other value is copied, as if it were pushed."""
    if isinstance(value, FlowMsg | Tensor):
        return value if isinstance(value, FlowMsg) else value._msg
    if not (isinstance(value, list) and value and all(isinstance(item, Tensor) for item in value)):
        return FlowMsg(bridge.to_message(value))
    for item in value:
        seal(item._msg)
    return make_list(value)


def make_list(tensors: Sequence[Tensor]) -> FlowMsg:
    handles = [handle_of(tensor._msg) for tensor in tensors]
    return FlowMsg(api.make_list(current_node(), handles, len(handles)))


def current_node() -> Any:
    if (node := lib.dfrt_current_node()) == ffi.NULL:
        raise hooks.outside_call_error()
    return node


class FlowBufferFactory:
    """Allocates tensors in the run's memory, so that sending them copies nothing."""

    @staticmethod
    def alloc_tensor(shape: Sequence[int], dtype: Any) -> Tensor:
        """An uninitialised tensor of this `shape` and NumPy `dtype`. It can be called only inside a node."""
        current_node()
        return Tensor(FlowMsg(bridge.to_message(bridge.alloc(shape, dtype))))
