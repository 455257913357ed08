"""Gathers each launch's keys and values, and attends with xFormers' CUTLASS operator."""

import torch
from torch import Tensor
from xformers.ops.fmha import Inputs, cutlass

from mortice.plugin import AttentionBatch, AttentionLayer, AttentionSpec
from mortice_attention_xformers.launches import Launch, divide

SMALLEST_TILE = 32
"""In a tile with one query left, the operator puts heads that share keys in the queries' place, and
overruns its output if they outnumber the tile's rows. Asking for log-sum-exp turns that off."""


class XformersKernel:
    def __init__(self, spec: AttentionSpec) -> None:
        if not cutlass.FwOp.is_available():
            raise RuntimeError(f"xFormers has no CUTLASS operator under torch {torch.__version__}")
        self.spec = spec
        self.launches: list[Launch] = []

    def plan(self, batch: AttentionBatch) -> None:
        self.launches = list(divide(self.spec, batch))

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        for launch in self.launches:
            self._attend(launch, q, k_cache, v_cache, out, lse)

    def _attend(
        self, launch: Launch, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, lse: Tensor | None
    ) -> None:
        spec = self.spec
        heads = 1 if launch.folded else spec.group_size
        queries = self._by_kv_head(q, launch).index_select(1, launch.rows)
        k, v = (_gather(cache, launch).expand(-1, -1, heads, -1) for cache in (k_cache, v_cache))
        inputs = Inputs(queries.view(1, -1, heads, spec.head_dim), k, v, launch.mask, scale=spec.scale)
        # The dispatcher refuses every operator unless xFormers' own extension loads, which needs
        # CUDA 12. This operator lives in torch, and does not use the extension.
        result, context = cutlass.FwOp.apply(inputs, needs_gradient=lse is not None or heads > SMALLEST_TILE)
        self._by_kv_head(out, launch).index_copy_(1, launch.rows, result.view_as(queries))
        if lse is not None:
            totals = _unpad(context.lse, launch.mask.q_seqinfo.seqstart, result.shape[1])
            self._by_kv_head(lse, launch).index_copy_(1, launch.rows, totals.reshape(queries.shape[:3]))

    def _by_kv_head(self, x: Tensor, launch: Launch) -> Tensor:
        """[queries, heads, ...] seen as [the launch's KV heads, queries, group, ...]."""
        return torch.unflatten(x, 1, (self.spec.num_kv_heads, -1)).transpose(0, 1)[launch.kv_heads]


def _gather(cache: Tensor, launch: Launch) -> Tensor:
    """[1, KV heads × keys, 1, head dim]. Copied as int64, since torch indexes element by element."""
    by_head = cache.flatten(0, 1).view(torch.int64).transpose(0, 1)[launch.kv_heads]
    return by_head.index_select(1, launch.slots).view(cache.dtype).view(1, -1, 1, cache.shape[-1])


def _unpad(lse: Tensor, starts: Tensor, queries: int) -> Tensor:
    """[blocks, heads, the longest block or more] to [queries, heads]."""
    rows = torch.arange(queries, device=lse.device, dtype=starts.dtype)
    blocks = torch.bucketize(rows, starts, right=True) - 1
    return lse[blocks, :, rows - starts[blocks]]
