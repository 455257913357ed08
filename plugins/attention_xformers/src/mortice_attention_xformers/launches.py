"""Divides a step into launches of an operator that knows neither pages nor GQA.

A launch gathers the visible keys of some sequences, one KV head after another. To the operator,
each KV head of each sequence is then a sequence of its own: one block of a block-diagonal mask.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xformers.ops.fmha import attn_bias

from mortice.plugin import DTYPE_BYTES, AttentionBatch, AttentionSpec

Ints = NDArray[np.integer]
GATHER_BYTES = 256 * 2**20
"""Keys and values of one launch. Only a single KV head of a single sequence can exceed it."""
MAX_BLOCKS = 65535
"""CUDA's limit on the grid axis along which the operator lays its sequences."""


@dataclass(frozen=True)
class Launch:
    kv_heads: slice
    rows: Tensor  # [queries]: rows of q
    slots: Tensor  # [keys]: page × page size + slot
    mask: attn_bias.BlockDiagonalMask
    folded: bool
    """A group's query heads lie along the query axis, where they share each read of a key."""


def divide(spec: AttentionSpec, batch: AttentionBatch) -> Iterator[Launch]:
    counts = np.diff(batch.host_query_offsets)
    spans = batch.host_kv_lengths
    if spec.window is not None:
        spans = np.minimum(spans, counts + (min(spec.window, 2**30) - 1))
    # Folding hides the queries' positions, so it suits only those that see every gathered key.
    foldable = (counts == 1) | (not spec.causal)
    budget = GATHER_BYTES // (2 * spec.head_dim * DTYPE_BYTES[spec.kv_dtype])
    for folded in (True, False):
        for members in _fitting(np.flatnonzero(foldable == folded), spans, budget, spec.num_kv_heads):
            rows, slots = _locate(spec, batch, members, counts[members], spans[members])
            queries = counts[members] * (spec.group_size if folded else 1)
            at_once = max(1, budget // len(slots))
            for first in range(0, spec.num_kv_heads, at_once):
                heads = min(at_once, spec.num_kv_heads - first)
                blocks = (_blocks(np.tile(sizes, heads), rows.device) for sizes in (queries, spans[members]))
                yield Launch(slice(first, first + heads), rows, slots, _mask(spec, folded, *blocks), folded)


def _fitting(members: Ints, spans: Ints, budget: int, kv_heads: int) -> Iterator[Ints]:
    """Runs of `members` that fit one launch with all their KV heads, or else single ones."""
    while len(members):
        totals = np.cumsum(spans[members[: MAX_BLOCKS // kv_heads]])
        count = max(1, int(np.searchsorted(totals, budget // kv_heads, side="right")))
        yield members[:count]
        members = members[count:]


def _locate(
    spec: AttentionSpec, batch: AttentionBatch, members: Ints, counts: Ints, spans: Ints
) -> tuple[Tensor, Tensor]:
    """Where the members' queries and visible keys are. Keys are many, so the device lists them."""
    device, keys = batch.page_table.device, int(spans.sum())
    row_shifts = batch.host_query_offsets[members + 1] - np.cumsum(counts)
    rows = np.arange(counts.sum()) + np.repeat(row_shifts, counts)

    key_shifts = batch.host_kv_lengths[members] - np.cumsum(spans)
    described = _upload(np.stack([members, key_shifts, spans]), device)
    sequences, shifts = described[:2].repeat_interleave(described[2], dim=1, output_size=keys)
    positions = torch.arange(keys, device=device) + shifts
    pages = batch.page_table[sequences, positions // spec.page_size]
    return _upload(rows, device), pages * spec.page_size + (positions % spec.page_size).int()


def _blocks(sizes: Ints, device: torch.device) -> attn_bias._SeqLenInfo:
    """As xFormers' `from_seqlens`, without its Python loop."""
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    return attn_bias._SeqLenInfo(
        seqstart=_upload(starts, device),
        max_seqlen=int(sizes.max()),
        min_seqlen=int(sizes.min()),
        seqstart_py=starts.tolist(),
    )


def _mask(
    spec: AttentionSpec, folded: bool, queries: attn_bias._SeqLenInfo, keys: attn_bias._SeqLenInfo
) -> attn_bias.BlockDiagonalMask:
    if folded:
        return attn_bias.BlockDiagonalMask(queries, keys)
    if spec.window is None or spec.window >= keys.max_seqlen:
        return attn_bias.BlockDiagonalCausalFromBottomRightMask(queries, keys)
    return attn_bias.BlockDiagonalCausalLocalAttentionFromBottomRightMask(
        queries, keys, _window_size=spec.window
    )


def _upload(array: Ints, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the step that the device is still running."""
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
