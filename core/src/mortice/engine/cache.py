"""The KV cache, and the attention that a model calls on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mortice.engine.backing import HUGE_PAGE, Backing
from mortice.engine.batch import Batch
from mortice.engine.packing import Words
from mortice.models.positions import rope_table
from mortice.models.shard import Shard
from mortice.ops.layers import Norm
from mortice.ops.reference import TorchOps
from mortice.planning.groups import depth_of
from mortice.planning.plan import Plan
from mortice.plugin import DTYPE_BYTES, AttentionKernel, AttentionLayer, AttentionSpec, Capabilities
from mortice.plugin.memory import cache_shape, in_order, lazy_zeros, torch_dtype
from mortice.plugin.reference import alibi_slopes


@dataclass(frozen=True)
class ProvedKernel:
    """What attends for the layers of one cache group that have one spec."""

    plugin: str
    group: int
    spec: AttentionSpec
    capabilities: Capabilities
    kernel: AttentionKernel
    halves: tuple[AttentionKernel, AttentionKernel] | None = None
    """For a sequence's own keys and for a shared prefix. Both give their log-sum-exp."""


@dataclass
class _Layer:
    proved: ProvedKernel
    depth: int
    """Its place in its group's pages."""
    rope: Tensor | None
    head_norms: tuple[Norm, Norm] | None
    caches: tuple[Tensor, ...] = ()


class CachedAttention:
    """With a planned step, `attend` is a `PagedAttention`."""

    def __init__(
        self,
        plan: Plan,
        kernels: list[ProvedKernel],
        head_norms: list[tuple[Norm, Norm] | None],
        ops: TorchOps,
        shard: Shard,
    ) -> None:
        model, self._plan, self._kernels, self._ops = plan.facts.description, plan, kernels, ops
        proved = {(one.group, one.spec.window): one for one in kernels}
        ropes = [
            model.window_rope if window and model.window_rope else model.rope for window in model.windows
        ]
        length = plan.context.wanted_length
        tables = {rope: rope_table(rope, model.head_dim, length, ops.device) for rope in set(ropes) if rope}
        self._layers = {
            layer: _Layer(
                proved[number, model.windows[layer]],
                depth,
                tables[rope] if (rope := ropes[layer]) else None,
                head_norms[layer],
            )
            for number, group in enumerate(plan.context.groups)
            for depth, layer in enumerate(group.layers)
        }
        slopes = alibi_slopes(model.num_heads)[shard.heads].to(ops.device, copy=True) if model.alibi else None
        self._parameters = AttentionLayer(alibi_slopes=slopes)
        self._heads, self._head_dim = kernels[0].spec.num_heads, model.head_dim

    def allocate(self, pages: int) -> None:
        """Make room for this many pages besides the null page, in place of what was there."""
        for layer in self._layers.values():
            layer.caches = ()
        spec, depth = self._kernels[0].spec, depth_of(self._plan.context.groups)
        self.backing, device = None, self._ops.device
        self._page_bytes = spec.page_size * spec.num_kv_heads * spec.head_dim * DTYPE_BYTES[spec.kv_dtype]
        size = (pages + 1) * self._page_bytes
        shape = 2 * depth, -(-size // HUGE_PAGE) * HUGE_PAGE
        if device == "cpu":
            self.backing = Backing(*shape)
        rows = self.backing.rows if self.backing else lazy_zeros(shape, torch.uint8, device)
        for layer in self._layers.values():
            pair = rows[2 * layer.depth : 2 * layer.depth + 2, :size].view(torch_dtype(spec.kv_dtype))
            layer.caches = in_order(
                [one.view(cache_shape(spec, pages + 1)) for one in pair], layer.proved.capabilities
            )

    def note_slots(self, slots: Words) -> None:
        """A step is about to write these."""
        if self.backing:
            self.backing.use((int(slots.max()) // self._plan.context.page_size + 1) * self._page_bytes)

    def wipe(self, pages: list[int]) -> None:
        index = torch.tensor(pages, dtype=torch.int64, device=self._ops.device)
        for layer in {layer.depth: layer for layer in self._layers.values()}.values():
            for cache in layer.caches:
                (cache.view(torch.uint8) if cache.dtype.itemsize == 1 else cache).index_fill_(0, index, 0)

    def plan(self, batch: Batch) -> None:
        for proved in self._kernels:
            group = batch.groups[proved.group]
            if proved.halves and group.prefixes:
                proved.halves[0].plan(group.attention)
                proved.halves[1].plan(group.prefixes)
            else:
                proved.kernel.plan(group.attention)

    def attend(self, batch: Batch, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        own = self._layers[layer]
        proved, (k_cache, v_cache), group = own.proved, own.caches, batch.groups[own.proved.group]
        self._ops.rope_and_cache(
            qkv, batch.positions, own.rope, own.head_norms, group.slots, k_cache, v_cache
        )
        (tokens, width), heads, head_dim = qkv.shape, self._heads, self._head_dim
        q = qkv.as_strided((tokens, heads, head_dim), (width, head_dim, 1))
        out = qkv.new_empty(tokens, heads, head_dim)
        parameters = self._parameters if sinks is None else AttentionLayer(sinks=sinks)
        if proved.halves and group.prefixes:
            sharing = batch.sharing
            shared = qkv.new_empty(sharing, heads, head_dim)
            lse, shared_lse = (qkv.new_empty(rows, heads, dtype=torch.float32) for rows in (tokens, sharing))
            proved.halves[0].run(q, k_cache, v_cache, parameters, out, lse)
            proved.halves[1].run(q[:sharing], k_cache, v_cache, self._parameters, shared, shared_lse)
            self._ops.merge(out[:sharing], lse[:sharing], shared, shared_lse)
        else:
            proved.kernel.run(q, k_cache, v_cache, parameters, out)
        return out.view(tokens, -1)
