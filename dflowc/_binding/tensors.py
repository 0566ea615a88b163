"""Torch tensors as messages. The bridge calls these only once it has met one, so torch is never imported for less.

A plain tensor on the CPU travels as a tensor message, so it is batched, read by C++ and shared between processes as an
array is. Any other goes by reference.
"""

import functools
import sys
import weakref
from typing import Any

import numpy as np

from dflowc._spec import is_numpys_own

BFLOAT16 = "bfloat16"

# The arrays under the tensors that were made from messages, by address.
_shown: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


@functools.cache
def _references_of_an_unshared_storage() -> int:
    import torch

    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


def _owner(tensor: Any) -> Any:
    """What keeps its memory, if nothing else can write there; else None."""
    import torch

    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    storage = tensor.untyped_storage()
    # The tensor and `storage` are two users. torch has no public count.
    if torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1:
        return None
    if sys.getrefcount(storage) > _references_of_an_unshared_storage():
        return None
    # Memory that torch cannot resize is someone else's: ours, or that of an array that may still be written.
    return tensor if storage.resizable() else _shown.get(storage.data_ptr())


def to_array(tensor: Any, is_given: bool) -> tuple[np.ndarray | None, Any, str | None]:
    """Its bytes as an array, if it is plain; the owner of them, if no copy is needed; and a dtype that NumPy lacks."""
    import torch

    owner = _owner(tensor) if is_given else None
    name = str(tensor.dtype).removeprefix("torch.")
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    is_odd = tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if not is_plain or is_odd or not (name == BFLOAT16 or is_numpys_own(name)):
        return None, owner, None
    return (
        (tensor.view(torch.uint16).numpy(), owner, name)
        if name == BFLOAT16
        else (tensor.numpy(), owner, None)
    )


def from_array(array: np.ndarray, dtype: np.dtype[Any] | str) -> Any:
    """The array is writable, and nothing else has it."""
    import torch

    tensor = torch.from_numpy(array)
    _shown[tensor.untyped_storage().data_ptr()] = array
    return tensor.view(torch.bfloat16) if isinstance(dtype, str) else tensor
