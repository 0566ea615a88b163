"""The nodes that come with the runtime: gather, merge, select and the two windows."""

from collections.abc import Sequence
from typing import Any

from dflowc._binding.meta import pack_stream_id
from dflowc._udf import recorder as recording
from dflowc._udf.code import Code
from dflowc._udf.options import Options, given_to
from dflowc._udf.recorder import LiveArgument, Stream, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.options import window_attributes

_PROC = ir.Proc(ir.CALL, (), (ir.Port(),))


class BuiltinCode(Code):
    def __init__(self, name: str) -> None:
        self.name = self.key = name

    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` are its streams, and `kwargs` its attributes."""
        if (recorder := recording.active.get()) is None:
            raise wiring_error(f"df.{self.name} works only in a graph", "call it in a @df.graph function")
        if not args or not all(isinstance(stream, Stream) for stream in args):
            raise wiring_error(
                f"df.{self.name} takes streams", "pass each as an argument of its own", self.name
            )
        node = recorder.add_node(self, options)
        node.attributes = tuple(sorted(kwargs.items()))
        return recorder.add_call(node, _PROC, [LiveArgument(stream) for stream in args])[0]

    def default_procs(self, options: Options) -> list[ir.Proc]:
        return [_PROC]

    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf:
        return ir.BuiltinUdf(udf_id, self.name, procs)


def _add(name: str, streams: Sequence[Stream], **attributes: Any) -> Stream:
    stream: Stream = BuiltinCode(name).use({}, tuple(streams), attributes)
    return stream


def _add_window(kind: str, stream: Stream, **arguments: Any) -> Stream:
    with given_to(kind):
        attributes = window_attributes(kind, arguments)
    return _add(kind, [stream], **attributes)


def gather(stream: Stream) -> Stream:
    """Gives one list a transaction, of all its messages on `stream`; `[]` if there were none."""
    return _add("gather", [stream])


def merge(*streams: Stream) -> Stream:
    """Gives the messages of all `streams` as one stream, in the order of their transactions."""
    return _add("merge", streams)


def select(stream: Stream, stream_id: int | str) -> Stream:
    """Gives the messages of `stream` that have this `stream_id`, and skips the others."""
    packed = pack_stream_id(stream_id)
    return _add("select", [stream], stream_id=packed.decode() if isinstance(packed, bytes) else packed)


def count_batch(
    stream: Stream,
    batch_size: int,
    timeout: float | None = None,
    padding: bool = False,
    slide_stride: int = 0,
) -> Stream:
    """Stacks tensors of each `stream_id` on a new first axis. EOS, SEG and the stream's end give a short window.

    Args:
        stream: The tensors.
        batch_size: How many make a full window.
        timeout: The seconds after a window's first new member at which it goes out short. None for never.
        padding: Whether a short window is filled up with zeros.
        slide_stride: If not 0, windows overlap: `batch_size - slide_stride` members stay for the next.
    """
    return _add_window(
        "count_batch",
        stream,
        batch_size=batch_size,
        timeout=timeout,
        padding=padding,
        slide_stride=slide_stride,
    )


def time_batch(stream: Stream, window: float, batch_dim: int = -1, drop_remainder: bool = False) -> Stream:
    """Joins tensors of each `stream_id` by their times. EOS, SEG and the stream's end give a short window.

    Args:
        stream: The tensors.
        window: The seconds from the first member's `start_time` to the last one's `end_time`. -1 for no limit.
        batch_dim: The axis to join along. -1 adds a new first axis.
        drop_remainder: Whether a short window is dropped.
    """
    return _add_window(
        "time_batch", stream, window=window, batch_dim=batch_dim, drop_remainder=drop_remainder
    )


gather.__module__ = merge.__module__ = select.__module__ = "dflowc"
count_batch.__module__ = time_batch.__module__ = "dflowc"
