"""The KV cache, and the attention that a model calls on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mortice.engine.batch import Batch
from mortice.ops.layers import Norm
from mortice.ops.reference import TorchOps
from mortice.plugin import (
    AttentionKernel,
    AttentionLayer,
    AttentionSpec,
    Capabilities,
    Device,
    ModelDescription,
    Rope,
)
from mortice.plugin.memory import allocate_cache
from mortice.plugin.reference import alibi_slopes


@dataclass(frozen=True)
class ProvedKernel:
    plugin: str
    spec: AttentionSpec
    capabilities: Capabilities
    kernel: AttentionKernel


def _rope_table(rope: Rope, positions: int, device: str) -> Tensor:
    """[positions, head dim]: the cosines, then the sines."""
    angles = (
        torch.arange(positions, device=device).float().outer(torch.tensor(rope.frequencies, device=device))
    )
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude


class CachedAttention:
    """Implements `PagedAttention`. All layers share one page table."""

    def __init__(
        self,
        model: ModelDescription,
        kernels: list[ProvedKernel],
        head_norms: list[tuple[Norm, Norm] | None],
        ops: TorchOps,
        device: Device,
        max_length: int,
    ) -> None:
        by_window = {proved.spec.window: proved for proved in kernels}
        self._kernels, self._ops, self._device, self._head_norms = kernels, ops, device, head_norms
        self._layers = [by_window[window] for window in model.windows]
        self._rope = _rope_table(model.rope, max_length, ops.device) if model.rope else None
        slopes = alibi_slopes(model.num_heads).to(ops.device) if model.alibi else None
        self._parameters = AttentionLayer(alibi_slopes=slopes)
        self._heads, self._head_dim = model.num_heads, model.head_dim
        self._caches: list[tuple[Tensor, Tensor]] = []

    def allocate(self, pages: int) -> None:
        """Make room for this many pages besides the null page, in place of what was there."""
        self._caches = []
        self._caches = [allocate_cache(k.spec, k.capabilities, pages + 1, self._device) for k in self._layers]

    def wipe(self, pages: list[int]) -> None:
        index = torch.tensor(pages, dtype=torch.int64, device=self._ops.device)
        for cache in (cache for pair in self._caches for cache in pair):
            (cache.view(torch.uint8) if cache.dtype.itemsize == 1 else cache).index_fill_(0, index, 0)

    def plan(self, batch: Batch) -> None:
        self._batch = batch
        for proved in self._kernels:
            proved.kernel.plan(batch.attention)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        batch, (k_cache, v_cache) = self._batch, self._caches[layer]
        self._ops.rope_and_cache(
            qkv, batch.positions, self._rope, self._head_norms[layer], batch.slots, k_cache, v_cache
        )
        (tokens, width), heads, head_dim = qkv.shape, self._heads, self._head_dim
        q, out = (
            qkv.as_strided((tokens, heads, head_dim), (width, head_dim, 1)),
            qkv.new_empty(tokens, heads, head_dim),
        )
        self._layers[layer].kernel.run(q, k_cache, v_cache, self._parameters, out)
        return out.view(tokens, -1)
