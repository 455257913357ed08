"""Gathers pages into dense keys and values, then attends a block of queries at a time.

Sequences with equally many queries are attended together, aligned on their last key. Blocks are
sized so that no step holds more than `BLOCK_ELEMENTS` scores, however long the context.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec

BLOCK_ELEMENTS = 2**24
MAX_BLOCK_QUERIES = 256
# cuDNN's kernel is left out because it compiles anew for every length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class _Group:
    queries: Tensor  # [sequences, queries]: rows of q
    pages: Tensor  # [sequences, keys]
    slots: Tensor  # [sequences, keys]
    real: Tensor | None  # [sequences, keys]: false for the padding before a shorter sequence


class SdpaKernel:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.groups: list[_Group] = []
        # torch's fused kernels have no soft cap, sinks or log-sum-exp, and round a bias to 16 bits.
        self.fused = not (spec.soft_cap is not None or spec.alibi or spec.sinks or spec.lse)

    def plan(self, batch: AttentionBatch) -> None:
        spec, lengths = self.spec, batch.host_kv_lengths
        counts = np.diff(batch.host_query_offsets)
        spans = (
            lengths if spec.window is None else np.minimum(lengths, counts + (min(spec.window, 2**30) - 1))
        )

        def upload(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(batch.kv_lengths.device, non_blocking=True)

        self.groups = []
        for members in self._similar(counts.tolist(), spans.tolist()):
            ends = lengths[members, None]
            positions, first = ends + np.arange(-spans[members[0]], 0), ends - spans[members, None]
            real = positions >= first
            # Padding repeats a visible key, so that nothing unseen, which may be NaN, is ever read.
            pages, slots = np.divmod(np.maximum(positions, first), spec.page_size)
            self.groups.append(
                _Group(
                    upload(batch.host_query_offsets[members, None] + np.arange(counts[members[0]])),
                    upload(np.take_along_axis(batch.host_page_table[members], pages, axis=1)),
                    upload(slots),
                    None if real.all() else upload(real),
                )
            )

    def _similar(self, counts: list[int], spans: list[int]) -> Iterator[list[int]]:
        """Sets of sequences, longest first, that pad each other by at most half and fit the budget."""
        spec = self.spec
        members: list[int] = []
        for i in sorted(range(len(counts)), key=lambda i: (counts[i], -spans[i])):
            if members:
                lead = members[0]
                per_key = max(spec.num_kv_heads * spec.head_dim, spec.num_heads * counts[lead])
                full = (len(members) + 1) * spans[lead] * per_key > BLOCK_ELEMENTS
                if full or counts[i] != counts[lead] or 2 * spans[i] < spans[lead]:
                    yield members
                    members = []
            members.append(i)
        yield members

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        spec = self.spec
        dtype = q.dtype if self.fused else torch.float32
        for group in self.groups:
            k = _gather(k_cache, group, layer.key_scale, dtype)
            v = _gather(v_cache, group, layer.value_scale, dtype)
            (sequences, queries), keys = group.queries.shape, k.shape[2]
            block = max(1, min(MAX_BLOCK_QUERIES, BLOCK_ELEMENTS // (sequences * spec.num_heads * keys)))
            for start in range(0, queries, block):
                rows = group.queries[:, start : start + block]
                position, count = keys - queries + start, rows.shape[1]
                first = 0 if spec.window is None else max(0, position + 1 - spec.window)
                seen = slice(first, position + count if spec.causal else keys)
                # A KV head's query heads join the query axis: [sequences, KV heads, queries × group, dim].
                folded = q[rows].unflatten(2, (spec.num_kv_heads, -1)).transpose(1, 2).flatten(2, 3).to(dtype)
                age, visible = self._mask(group, position, count, seen)
                if self.fused:
                    with sdpa_kernel(BACKENDS):
                        result = F.scaled_dot_product_attention(
                            folded, k[:, :, seen], v[:, :, seen], visible, scale=spec.scale
                        )
                else:
                    result, total = self._unfused(folded, k[:, :, seen], v[:, :, seen], age, visible, layer)
                    if lse is not None:
                        lse[rows] = _unfold(total, count)[..., 0]
                out[rows] = _unfold(result, count).to(out.dtype)

    def _mask(
        self, group: _Group, position: int, count: int, seen: slice
    ) -> tuple[Tensor | None, Tensor | None]:
        """How far each key lies behind each folded query, and which are visible. `None` where not needed."""
        spec, device = self.spec, group.pages.device
        age = None
        visible = None if group.real is None else group.real[:, None, None, seen]
        if spec.alibi or (spec.causal and count > 1):
            query = position + torch.arange(count * spec.group_size, device=device) // spec.group_size
            age = query.int()[:, None] - torch.arange(seen.start, seen.stop, device=device, dtype=torch.int32)
            in_reach = age >= 0 if spec.window is None else (age >= 0) & (age < spec.window)
            visible = in_reach if visible is None else visible & in_reach
        return age, visible

    def _unfused(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        age: Tensor | None,
        visible: Tensor | None,
        layer: AttentionLayer,
    ) -> tuple[Tensor, Tensor]:
        spec = self.spec

        def for_each_row(per_head: Tensor) -> Tensor:
            return per_head.view(spec.num_kv_heads, -1).repeat(1, q.shape[2] // spec.group_size)[..., None]

        scores = (q @ k.mT).mul_(spec.scale)
        if spec.soft_cap is not None:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if layer.alibi_slopes is not None and age is not None:
            scores.addcmul_(for_each_row(layer.alibi_slopes), age, value=-1)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        largest = scores.amax(dim=-1, keepdim=True)
        total = scores.sub_(largest).exp_().sum(dim=-1, keepdim=True)
        lse = largest + total.log()
        if layer.sinks is not None:
            sinks = for_each_row(layer.sinks)
            total, lse = total + (sinks - largest).exp(), torch.logaddexp(lse, sinks)
        return scores @ v / total, lse


def _gather(cache: Tensor, group: _Group, scale: float, dtype: torch.dtype) -> Tensor:
    """[sequences, KV heads, keys, head dim]."""
    if cache.dtype.itemsize > 1:
        return cache[group.pages, group.slots].to(dtype).transpose(1, 2)
    stored = cache.view(torch.uint8)[group.pages, group.slots].view(cache.dtype)
    return (stored.to(dtype) * scale).transpose(1, 2)


def _unfold(x: Tensor, queries: int) -> Tensor:
    """[sequences, KV heads, queries × group, dim] to [sequences, queries, heads, dim]."""
    return torch.unflatten(x, 2, (queries, -1)).transpose(1, 2).flatten(2, 3)
