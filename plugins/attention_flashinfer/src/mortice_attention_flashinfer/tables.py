"""A step's page table in FlashInfer's form, and its way to the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mortice.plugin import AttentionSpec, KernelLimits

Ints = NDArray[np.int32]


def window_left(spec: AttentionSpec) -> int:
    """FlashInfer's window leaves out the query's own key, is -1 for none, and is summed in 32 bits."""
    return -1 if spec.window is None else min(spec.window, 2**30) - 1


class Tables(NamedTuple):
    """Views of one int32 buffer, and the bytes in which FlashInfer's planner shares out the work."""

    query_offsets: Tensor  # [sequences + 1]
    page_offsets: Tensor  # [sequences + 1]: each sequence's part of `pages`
    last_page_lengths: Tensor  # [sequences]
    kv_lengths: Tensor  # [sequences]
    pages: Tensor
    schedule: Tensor


class _Buffer:
    """Every table starts at a fixed address, whatever the batch, as a CUDA graph needs."""

    def __init__(self, spec: AttentionSpec, limits: KernelLimits, device: str, pinned: bool) -> None:
        self.row = limits.max_sequences + 1
        size = 4 * self.row + limits.max_sequences * limits.max_pages
        self.ints = torch.empty(size, dtype=torch.int32, device=device, pin_memory=pinned)
        # A planner writes at most seven numbers for each head of each tile of 16 or more queries.
        tiles = limits.max_tokens // 16 + limits.max_sequences
        size = 2**18 + 7 * 4 * spec.num_heads * tiles
        self.schedule = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)

    def tables(self, sequences: int) -> Tables:
        row, ints = self.row, self.ints
        return Tables(
            ints[: sequences + 1],
            ints[row : row + sequences + 1],
            ints[2 * row : 2 * row + sequences],
            ints[3 * row : 3 * row + sequences],
            ints[4 * row :],
            self.schedule,
        )


class Stager:
    """Fills two pinned buffers in turn: the device may not yet have fetched the last step's."""

    def __init__(self, spec: AttentionSpec, limits: KernelLimits) -> None:
        self.spec = spec
        self.device = _Buffer(spec, limits, limits.device.torch_name, pinned=False)
        pinned = self.device.ints.is_cuda
        self.turns = cycle([(_Buffer(spec, limits, "cpu", pinned), torch.cuda.Event()) for _ in range(2)])

    @contextmanager
    def stage(
        self, query_offsets: Ints, kv_lengths: Ints, page_table: Ints
    ) -> Iterator[tuple[Tables, Tables]]:
        """The tables on the host and on the device. Copies from the host's must start within the block."""
        buffer, fetched = next(self.turns)
        fetched.synchronize()
        host = buffer.tables(len(kv_lengths))
        used = 4 * buffer.row + self._fill(host, query_offsets, kv_lengths, page_table)
        self.device.ints[:used].copy_(buffer.ints[:used], non_blocking=True)
        try:
            yield host, self.device.tables(len(kv_lengths))
        finally:
            fetched.record(torch.cuda.current_stream(self.device.ints.device))

    def _fill(self, host: Tables, query_offsets: Ints, kv_lengths: Ints, page_table: Ints) -> int:
        """Returns the number of pages listed."""
        page_size = self.spec.page_size
        ends = (kv_lengths + (page_size - 1)) // page_size
        columns = np.arange(ends.max(), dtype=np.int32)
        listed = columns < ends[:, None]
        starts = np.zeros_like(ends)
        if self.spec.window is not None:
            # Masks count back from the last key, so pages behind the window can simply be left out.
            first_keys = kv_lengths - np.diff(query_offsets) - window_left(self.spec)
            starts = np.maximum(first_keys, 0) // page_size
            listed &= columns >= starts[:, None]
        pages = page_table[:, : len(columns)][listed]

        host.query_offsets.numpy()[:] = query_offsets - query_offsets[0]
        page_offsets = host.page_offsets.numpy()
        page_offsets[0] = 0
        np.cumsum(ends - starts, out=page_offsets[1:])
        host.last_page_lengths.numpy()[:] = kv_lengths - (ends - 1) * page_size
        host.kv_lengths.numpy()[:] = kv_lengths - starts * page_size
        host.pages.numpy()[: len(pages)] = pages
        return len(pages)
