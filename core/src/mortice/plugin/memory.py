"""Allocation of large tensors, and of the paged cache in the order that a backend asks for."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from mortice.plugin.attention import AttentionSpec, KVDType
from mortice.plugin.capabilities import Capabilities, StrideOrder
from mortice.plugin.device import Device


def torch_dtype(name: KVDType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def reserve(size: int) -> mmap.mmap:
    """Zero bytes, which take up memory only once they are written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def prefer_huge_pages(memory: mmap.mmap, start: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    """Zeros which, on a CPU, take up memory only once they are written."""
    if device != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = reserve(math.prod(shape) * dtype.itemsize)
    prefer_huge_pages(memory, 0, len(memory))
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def cache_shape(spec: AttentionSpec, pages: int) -> tuple[int, ...]:
    return pages, spec.page_size, spec.num_kv_heads, spec.head_dim


def in_order(memory: list[Tensor], capabilities: Capabilities) -> tuple[Tensor, Tensor]:
    """Contiguous keys and values of `cache_shape`, given the strides that a backend asks for."""

    def view(tensor: Tensor, order: StrideOrder) -> Tensor:
        stored = tensor.view([tensor.shape[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(4)])

    return view(memory[0], capabilities.key_order), view(memory[1], capabilities.value_order)


def allocate_cache(
    spec: AttentionSpec, capabilities: Capabilities, pages: int, device: Device
) -> tuple[Tensor, Tensor]:
    """One layer's zeroed keys and values."""
    shape, dtype = cache_shape(spec, pages), torch_dtype(spec.kv_dtype)
    return in_order([lazy_zeros(shape, dtype, device.torch_name) for _ in "kv"], capabilities)
