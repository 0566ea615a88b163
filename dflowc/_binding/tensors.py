"""Torch tensors as messages. The bridge calls these only once it has met a tensor, so torch is imported by then.

A plain tensor on the CPU travels as a tensor message, so it is batched, read by C++ and shared between processes as an
array is. Any other travels as an object.
"""

import copy
import functools
import sys
import weakref
from typing import Any

import numpy as np

from dflowc.compiler.specs import is_numpys_own

BFLOAT16 = "bfloat16"

# By the identity of a tensor's storage: the message's array that the tensor was made from.
_shown: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


@functools.cache
def _references_of_an_unshared_storage() -> int:
    import torch

    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    import torch

    return tensor.layout == torch.strided and not tensor.is_nested


def clone(tensor: Any) -> Any:
    import torch

    # A Parameter's clone() is a plain tensor.
    return copy.deepcopy(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


def clone_on_device(value: Any) -> Any:
    """Copies a tensor on an accelerator, which a snapshot would leave as it is."""
    return clone(value) if is_tensor(value) and not value.is_cpu else value


def owner_of(tensor: Any) -> Any:
    """The object that keeps the tensor's memory alive, or None if something else could still write to that memory."""
    import torch

    if not is_dense(tensor):
        return None
    storage = tensor.untyped_storage()
    # The tensor and `storage` are two users. torch has no public count.
    if torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1:
        return None
    if sys.getrefcount(storage) > _references_of_an_unshared_storage():
        return None
    # Memory that torch cannot resize is someone else's: ours, or that of an array that may still be written.
    return tensor if storage.resizable() else _shown.get(storage._cdata)


def to_array(tensor: Any, is_given: bool) -> tuple[np.ndarray | None, Any, str | None]:
    """Its bytes as an array, if it is plain; the owner of them, if no copy is needed; and a dtype that NumPy lacks."""
    import torch

    owner = owner_of(tensor) if is_given else None
    name = str(tensor.dtype).removeprefix("torch.")
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    is_odd = tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if not is_plain or is_odd or not (name == BFLOAT16 or is_numpys_own(name)):
        return None, owner, None
    plain = tensor.view(torch.uint16) if name == BFLOAT16 else tensor
    # numpy() is quicker, but makes the storage unresizable for good, which a sender who keeps it would notice.
    array = np.from_dlpack(plain) if owner is None else plain.numpy()
    return array, owner, name if name == BFLOAT16 else None


def from_array(array: np.ndarray, dtype: np.dtype[Any] | str) -> Any:
    """A tensor on the array's memory. The array must be writable, and have no other user."""
    import torch

    # A message may come to hold the array, but never this view, so the entry ends with the storage.
    view = array.view()
    tensor = torch.from_numpy(view)
    _shown[tensor.untyped_storage()._cdata] = view
    return tensor.view(torch.bfloat16) if isinstance(dtype, str) else tensor
