"""The attention contract as code: slow, obvious and in float64."""

import torch
from torch import Tensor

from mortice.plugin.attention import AttentionLayer, AttentionSpec


def attend(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, layer: AttentionLayer
) -> tuple[Tensor, Tensor]:
    """One sequence's output [queries, heads, head dim] and log-sum-exp [queries, heads].

    q is [queries, heads, head dim]; k and v are [keys, KV heads, head dim].
    """
    k, v = (x.double().repeat_interleave(spec.group_size, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)

    key_position = torch.arange(len(k), device=q.device)
    query_position = torch.arange(len(k) - len(q), len(k), device=q.device)
    age = query_position[:, None] - key_position
    if layer.alibi_slopes is not None:
        scores = scores - layer.alibi_slopes.double()[:, None, None] * age
    if spec.causal:
        scores = scores.masked_fill(age < 0, -torch.inf)
    if spec.window is not None:
        scores = scores.masked_fill(age >= spec.window, -torch.inf)

    lse = scores.logsumexp(dim=-1)
    if layer.sinks is not None:
        lse = torch.logaddexp(lse, layer.sinks.double()[:, None])
    return torch.einsum("hqk,khd->qhd", torch.exp(scores - lse[..., None]), v), lse.T


def alibi_slopes(num_heads: int) -> Tensor:
    """The slopes of a whole model's heads, as in the ALiBi paper. A rank takes its slice of them."""
    power = 1 << (num_heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (num_heads - power), 2)]
    return torch.tensor([2 ** (-4 * step / power) for step in steps], dtype=torch.float32)
