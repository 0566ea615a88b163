"""The Python functions that the C bridge calls, for rare paths and to word its errors."""

import contextlib
import functools
import gc
import inspect
import io
import math
import operator
import pickle
import traceback
from collections.abc import Iterable
from typing import Any

import numpy as np

from dflowc._base.introspection import walk
from dflowc._binding.plain_data import copy_contents, kind_of, list_contents, refill, snapshot_array_like
from dflowc._binding.tensors import clone_on_device, from_array, to_array
from dflowc.compiler.errors import DflowError, summarize
from dflowc.compiler.specs import MAX_RANK, dtype_matches, layout_of

# The bridge looks these up in this module too.
__all__ = [
    "clone_on_device",
    "copy_contents",
    "dtype_matches",
    "from_array",
    "kind_of",
    "list_contents",
    "refill",
    "snapshot_array_like",
    "to_array",
]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_encodings: dict[tuple[Any, ...], bytes] = {}


def array_layout(shape: Any, dtype: Any) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Checks the arguments of alloc(), and gives the dtype, the shape and the bytes."""
    try:
        descr = np.dtype(dtype)
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape])) + descr.shape
    except (TypeError, ValueError) as error:
        raise DflowError("misconfig.type", f"cannot allocate shape {shape!r} of {dtype!r}: {error}") from None
    descr = descr.base
    if len(sizes) > MAX_RANK:
        raise rank_error(len(sizes))
    if descr.hasobject or descr.itemsize == 0 or any(size < 0 for size in sizes):
        raise DflowError(
            "misconfig.type",
            f"cannot allocate shape {sizes} of {descr}",
            hint="sizes must not be negative, and the dtype must have a fixed size and hold no objects",
        )
    if math.prod(size or 1 for size in sizes) * descr.itemsize >= 2**63:
        raise DflowError("resource.memory", f"shape {sizes} of {descr} is more than any machine holds")
    return descr, sizes, math.prod(sizes) * descr.itemsize


def checked_layout(value: Any) -> tuple[np.dtype[Any] | str, tuple[int, ...]]:
    layout = layout_of(value)
    assert layout is not None
    if len(layout[1]) > MAX_RANK:
        raise rank_error(len(layout[1]))
    return layout


def _pickle_dtype(dtype: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    # Without the memo, equal dtypes give equal bytes, which is how the runtime compares them.
    pickler.fast = True
    # A dtype's own pickle would turn long long into long.
    pickler.dump(
        [dtype.char] if isinstance(dtype, np.dtype) and dtype.char in "qQ" and dtype.isnative else dtype
    )
    return file.getvalue()


def encode_dtype(dtype: Any) -> bytes:
    """The dtype as bytes. Empty if its metadata cannot be pickled: such a dtype cannot leave the process."""
    if getattr(dtype, "metadata", None) is None:
        key = (dtype, getattr(dtype, "char", None), getattr(dtype, "isalignedstruct", None))
        if key not in _encodings:
            _encodings[key] = _pickle_dtype(dtype)
        return _encodings[key]
    try:
        return _pickle_dtype(dtype)
    except Exception:
        return b""


@functools.cache
def decode_dtype(encoded: bytes) -> Any:
    if not encoded:
        raise DflowError("build.pickle", "an array's dtype has metadata that cannot be pickled")
    dtype = pickle.loads(encoded)
    return np.dtype(dtype[0]) if isinstance(dtype, list) else dtype


def unpack(parts: list[np.ndarray]) -> Any:
    """Arrays are copied if the bytes have another reader, since those inside other objects must be writable."""
    arrays = [part if part.flags.writeable else part.copy() for part in parts[1:]]
    return pickle.loads(parts[0].data, buffers=arrays)


def unpickling_error(cause: Exception) -> DflowError:
    message = f"an object from another process cannot be unpickled: {summarize(cause)}"
    error = DflowError("build.pickle", message, hint="check that pickle.loads(pickle.dumps(x)) works")
    error.__cause__ = cause
    return error


def _linked_errors(error: BaseException) -> list[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [each for each in (error.__cause__, error.__context__, *members) if each is not None]


def clear_locals(error: BaseException) -> list[Any]:
    """Clears the finished frames in the tracebacks of an error and its causes. Gives the values that they still hold."""
    held = list[Any]()
    for each in walk([error], _linked_errors):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # Clearing would close a generator that has caught the error and is still in use. The collector
            # tracks a generator's frame only once the generator has finished.
            if not frame.f_code.co_flags & _RESUMABLE or gc.is_tracked(frame):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
        held += each.args, vars(each), each.obj if isinstance(each, AttributeError) else None
    return held


def rank_error(rank: int) -> DflowError:
    return DflowError(
        "misconfig.type", f"an array has {rank} axes; the limit is {MAX_RANK}", hint="reshape it"
    )


def memory_error(size: int, used: int, limit: int) -> DflowError:
    cause = f"{used:,} of the memory_limit of {limit:,} are in use"
    return DflowError(
        "resource.memory",
        f"no room for {size:,} bytes: {cause if size + used > limit else 'the system refused them'}",
    )


def unknown_model(name: str, known: Iterable[str] = ()) -> DflowError:
    hint = f'give the node models={{"{name}": df.onnx_model(...)}}; it has {", ".join(known) or "none"}'
    return DflowError("misconfig.option", f"there is no model {name!r} to run here", hint=hint)


def close_generator(generator: Any) -> None:
    # A decorator may have put a plain iterator in its place.
    if hasattr(generator, "close"):
        generator.close()


async def close_async_generator(generator: Any) -> None:
    if hasattr(generator, "aclose"):
        await generator.aclose()


def no_transaction_error() -> DflowError:
    return DflowError(
        "misconfig.graph_shape",
        "cancel_earlier() needs a call that is under way for a transaction",
        hint="a source or a Queue function has none: call it in the next node, before that call returns",
    )


def outside_call_error() -> DflowError:
    hint = "use a context or a queue only on the thread that called the proc, and before it returns"
    return DflowError("misconfig.graph_shape", "this thread is not in a call of a UDF", hint=hint)
