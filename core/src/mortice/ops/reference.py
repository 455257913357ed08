"""The ops in plain torch. They define the meaning, and serve wherever no tuned op does.

The residual stream and the logits are float32. Everything else is in the model's dtype.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.ops import quantized
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import Quantized
from mortice.plugin import Activation

TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = range(5)
"""The columns of `sample`'s controls."""
CONTROLS = UNIFORM + 1
NOT_FINITE = -1
FORBIDDEN = -1e30
"""The logit of a token that may not be drawn. It is finite, since one that is not means an overflow."""
FP8_MAX = 448.0


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)
    return F.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps)


class TorchOps:
    """Tuned ops subclass this and replace what they do better. Tensors are contiguous, unless caches."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype = dtype
        self.device = device

    def flops_per_byte(self) -> float:
        """About how much of a linear layer's arithmetic takes as long as one byte of its weights."""
        return 3 if self.device == "cpu" else 15 if self.dtype == torch.float32 else 100

    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        """Take a weight [outputs, inputs] of any dtype and device. A gated one has the gate's rows first."""
        shape = weight.shape[1], weight.shape[0] // (1 + gated), activation, gated
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, Tensor):
            return Linear(weight.to(self.device, self.dtype, copy=True).contiguous(), bias, *shape)
        words, packing = quantized.pack(weight, gated, self.device)
        return Linear(words.contiguous().to(self.device), bias, *shape, packing)

    def matrix(self, layer: Linear) -> Tensor:
        """[rows, inputs] in the model's dtype. A quantised weight is unpacked for each use."""
        if layer.packing is None:
            return layer.weight
        shape = layer.inputs, layer.outputs, layer.gated
        return quantized.unpack(layer.weight, layer.packing, *shape).to(self.dtype)

    def embed(self, tokens: Tensor, table: Linear, scale: float = 1.0) -> Tensor:
        """Rows of a packed weight, as float32. So an output head serves as its tied embedding."""
        rows = F.embedding(tokens, table.weight).float()
        return rows if scale == 1 else rows.mul_(scale)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalise each row, giving float32."""
        return _normalise(x, norm)

    def norm_add(self, x: Tensor, norm: Norm, residual: Tensor) -> None:
        """Add a normalised activation to the residual stream."""
        residual += self.norm(x, norm)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None) -> Tensor:
        """`layer(norm(x))` of the residual stream or, with no norm, `layer(x)` of an activation."""
        x = x if norm is None else self.norm(x, norm).to(self.dtype)
        y = F.linear(x, self.matrix(layer), layer.bias)
        if layer.activation is None:
            return y
        gate = y[:, : layer.outputs]
        active = F.silu(gate) if layer.activation == "silu" else F.gelu(gate, approximate="tanh")
        return active * y[:, layer.outputs :] if layer.gated else active

    def linear_add(self, x: Tensor, layer: Linear, residual: Tensor) -> None:
        residual += self.linear(x, layer)

    def logits(self, residual: Tensor, head: Linear, norm: Norm) -> Tensor:
        return self.linear(residual, head, norm).float()

    def rope_and_cache(
        self,
        qkv: Tensor,
        positions: Tensor,
        rope: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
        slots: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
    ) -> None:
        """Norm and rotate the queries in place, and the keys on their way into the cache with the values.

        qkv: [tokens, (heads + 2 × KV heads) × head dim]. Only its queries mean anything afterwards.
        rope: float32 [positions, head dim], the cosines and then the sines.
        head_norms: RMS norms for each query head and each key head.
        positions, slots: int32 [tokens]. A slot is `page * page size + offset`.
        k_cache, v_cache: [pages, page size, KV heads, head dim] with any strides. fp8 saturates.
        """
        _, page_size, kv_heads, head_dim = k_cache.shape
        heads = qkv.view(len(qkv), -1, head_dim)
        qk = heads[:, :-kv_heads].float()
        if head_norms is not None:
            q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
            qk = torch.cat([_normalise(q, head_norms[0]), _normalise(k, head_norms[1])], dim=1)
        if rope is not None:
            cos, sin = rope[positions, None].chunk(2, dim=-1)
            first, second = qk.chunk(2, dim=-1)
            qk = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        heads[:, :-kv_heads] = qk
        where = slots // page_size, slots % page_size
        for cache, new in (k_cache, heads[:, -2 * kv_heads : -kv_heads]), (v_cache, heads[:, -kv_heads:]):
            if cache.dtype == self.dtype:
                cache[where] = new
            else:
                cache.view(torch.uint8)[where] = (
                    new.clamp(-FP8_MAX, FP8_MAX).to(cache.dtype).view(torch.uint8)
                )

    def merge(self, out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
        """Make `out` the attention over two sets of keys, from that over each.

        out, other: [tokens, heads, head dim]. lse, other_lse: float32 [tokens, heads].
        """
        out.copy_(other.float().lerp_(out.float(), (lse - other_lse).sigmoid_()[..., None]))

    def penalise(self, logits: Tensor, pairs: Tensor, seen: Tensor, bias: Tensor, penalties: Tensor) -> None:
        """For each int32 pair of a row of the logits and a request, apply its penalties and then its biases.

        seen, bias: float32 [requests, vocabulary]. `seen` is twice a token's count in the output, plus one
        if it is in the prompt. penalties: float32 [requests, 3], for repetition, frequency and presence.
        """
        places, requests = pairs.long().T
        repetition, frequency, presence = penalties[requests].T[:, :, None]
        x, twice = logits[places], seen[requests]
        x = torch.where(twice > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        counts = twice.mul_(0.5).floor_()
        logits[places] = (
            x.addcmul_(counts, -frequency).addcmul_(counts.clamp_(max=1), -presence).add_(bias[requests])
        )

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """In the int32 `rows` of the logits, make `FORBIDDEN` each token whose bit is clear.

        allowed: int32 [len(rows), vocabulary / 32, rounded up], with token `t` at bit `t % 32`.
        """
        bits = (allowed[..., None] >> torch.arange(32, device=logits.device, dtype=torch.int32)) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, FORBIDDEN)

    def in_python(self, work: Callable[..., object], *tensors: Tensor) -> None:
        """Do in place, on tensors of rows, what these ops cannot. Recorded ops record the call too."""
        work(*tensors)

    def sample(self, logits: Tensor, controls: Tensor, all_greedy: bool) -> Tensor:
        """Draw an int32 token for each row of float32 logits, which may be overwritten.

        controls: float32 [rows, 5]. A temperature of 0 takes the first largest logit. Otherwise top-k
        (0 for all), top-p and min-p apply in that order, each keeping ties, and the token is the first
        at which the kept weights, summed in vocabulary order, pass `uniform` times their total.
        A row with any logit that is not finite gives `NOT_FINITE`.
        """
        finite = logits.isfinite().all(dim=1)
        largest, tokens = logits.max(dim=1, keepdim=True)
        if not all_greedy:
            temperature, top_k, top_p, min_p, uniform = controls.T[:, :, None]
            weights = ((logits - largest) / temperature).exp().nan_to_num(0)
            ranked = weights.sort(dim=1, descending=True).values
            floor = ranked.gather(1, (top_k.long().clamp(max=logits.shape[1]) - 1) % logits.shape[1])
            mass = (ranked * (ranked >= floor)).cumsum(dim=1, dtype=torch.float64)
            nucleus_end = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
            floor = floor.maximum(ranked.gather(1, nucleus_end) * (top_p < 1)).maximum(min_p)
            mass = (weights * (weights >= floor)).cumsum(dim=1, dtype=torch.float64)
            drawn = (mass <= uniform * mass[:, -1:]).sum(dim=1, keepdim=True)
            tokens = torch.where(temperature > 0, drawn, tokens)
        return torch.where(finite, tokens[:, 0], NOT_FINITE).int()
