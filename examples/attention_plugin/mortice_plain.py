"""A whole attention plugin: one sequence at a time, with or without a sliding window."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from mortice.plugin import (
    ANY,
    AttentionBackend,
    AttentionBatch,
    AttentionLayer,
    AttentionSpec,
    Capabilities,
    Feature,
    KernelLimits,
    Support,
    hookimpl,
)

if TYPE_CHECKING:
    from torch import Tensor  # every `mortice` command imports this module, so torch waits until it is needed

CAPABILITIES = Capabilities(
    supports=(
        Support(
            device_type="cpu",
            dtypes=("float32", "bfloat16"),
            head_dims=ANY,
            group_sizes=ANY,
            page_sizes=ANY,
            features=(Feature.WINDOW,),
        ),
    )
)


class PlainKernel:
    def __init__(self, spec: AttentionSpec, limits: KernelLimits) -> None:
        self.spec = spec

    def plan(self, batch: AttentionBatch) -> None:
        """Once a step: work out what every layer needs."""
        import torch

        self.sequences = []
        spans = pairwise(batch.host_query_offsets.tolist())
        for (start, end), length, table in zip(
            spans, batch.host_kv_lengths.tolist(), batch.page_table, strict=True
        ):
            window = self.spec.window or length
            queries = torch.arange(length - (end - start), length)
            # Slots outside this range may hold NaN, which a mask would not remove.
            keys = torch.arange(max(0, int(queries[0]) + 1 - window), length)
            age = queries[:, None] - keys
            slots = table[keys // self.spec.page_size], keys % self.spec.page_size
            self.sequences.append((slice(start, end), slots, (age >= 0) & (age < window)))

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        layer: AttentionLayer,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Once a layer."""
        from torch.nn.functional import scaled_dot_product_attention

        for rows, slots, visible in self.sequences:
            query, key, value = (x.transpose(0, 1) for x in (q[rows], k_cache[slots], v_cache[slots]))
            result = scaled_dot_product_attention(
                query, key, value, visible, scale=self.spec.scale, enable_gqa=True
            )
            out[rows] = result.transpose(0, 1)


@hookimpl
def mortice_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="plain",
            contract_version=1,
            capabilities=CAPABILITIES,
            priority=lambda device: None,  # serves only when named
            factory=PlainKernel,
        )
    ]
