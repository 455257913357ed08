"""The ops for CPUs, in numba."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.ops.cpu import linear, rows, sampling
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import Quantized
from mortice.ops.reference import TorchOps
from mortice.plugin import Activation
from mortice.plugin.memory import lazy_zeros
from mortice.plugin.simd import ELEMENTS, PANEL, operand_dtype, thread_count

ARENA_ELEMENTS = 2**27
THREADED_TOKENS = 16
"""Fewer rows than this are done faster than a second thread wakes."""


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _norm_arguments(norm: Norm | None) -> tuple[int, int, float]:
    return (0, 0, 0.0) if norm is None else (norm.weight.data_ptr(), _address(norm.bias), norm.eps)


class CpuOps(TorchOps):
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        super().__init__(dtype, device)
        self._threads = thread_count()
        self._operand_dtype = operand_dtype(dtype)
        self._element, self._operand = ELEMENTS[dtype], ELEMENTS[self._operand_dtype]
        self._arena = self._scratch = torch.empty(0)
        self._scratch_size = 0

    def _allocate(self, count: int) -> Tensor:
        """Weights lie end to end on huge pages, so that a prefetch past one layer starts on the next."""
        if count > len(self._arena):
            self._arena = lazy_zeros((max(count, ARENA_ELEMENTS),), self.dtype, self.device)
        taken, self._arena = self._arena[:count], self._arena[count:]
        return taken

    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        outputs, inputs = weight.shape[0] // (1 + gated), weight.shape[1]
        if (needed := linear.scratch_elements(inputs)) > self._scratch_size:
            self._scratch = lazy_zeros((self._threads, needed), self._operand_dtype, self.device)
            self._scratch_size = needed
        panels = linear.to_panels(F.pad(weight, (0, 1)) if inputs % 2 else weight, gated).to(self.dtype)
        packed = self._allocate(panels.numel())
        # The bfloat16 dot product takes two neighbouring inputs in one 32-bit word.
        word = torch.int32 if self._operand_dtype == torch.bfloat16 else self.dtype
        packed.view(word).view(len(panels), -1, PANEL).copy_(panels.contiguous().view(word).mT)
        packed = packed.view(len(panels), -1, PANEL, word.itemsize // self.dtype.itemsize)
        bias = (
            None if bias is None else linear.to_panels(bias.to(torch.float32, copy=True), gated).contiguous()
        )
        return Linear(packed, bias, inputs, outputs, activation, gated)

    def _threads_for(self, tokens: int) -> int:
        return self._threads if tokens >= THREADED_TOKENS else 1

    def embed(self, tokens: Tensor, table: Linear, scale: float = 1.0) -> Tensor:
        count, out = len(tokens), torch.empty(len(tokens), table.inputs)
        packed = table.weight.data_ptr(), table.inputs, table.weight.shape[3]
        listed = tokens.data_ptr(), count, float(scale)
        linear.unpack_rows(self._threads_for(count), self._element, *packed, *listed, out.data_ptr())
        return out

    def _norm(self, x: Tensor, norm: Norm, out: Tensor, add: bool) -> Tensor:
        (count, size), normed = x.shape, _norm_arguments(norm)
        rows.norm(
            self._threads_for(count),
            ELEMENTS[x.dtype],
            x.data_ptr(),
            count,
            size,
            *normed,
            out.data_ptr(),
            add,
        )
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm, torch.empty(*x.shape), add=False)

    def norm_add(self, x: Tensor, norm: Norm, residual: Tensor) -> None:
        self._norm(x, norm, residual, add=True)

    def _linear(
        self, x: Tensor, layer: Linear, norm: Norm | None, out: Tensor, wide: bool, add: bool
    ) -> Tensor:
        normed = _norm_arguments(norm)
        linear.linear(
            self._threads, self._element, self._operand, x.data_ptr(), x.shape[0], layer.inputs, *normed,
            layer.weight.data_ptr(), _address(layer.bias), linear.ACTIVATIONS[layer.activation], layer.gated,
            out.data_ptr(), layer.outputs, wide, add, self._scratch.data_ptr(), self._scratch_size,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None) -> Tensor:
        return self._linear(
            x, layer, norm, torch.empty(x.shape[0], layer.outputs, dtype=self.dtype), False, False
        )

    def linear_add(self, x: Tensor, layer: Linear, residual: Tensor) -> None:
        self._linear(x, layer, None, residual, True, True)

    def logits(self, residual: Tensor, head: Linear, norm: Norm) -> Tensor:
        return self._linear(residual, head, norm, torch.empty(residual.shape[0], head.outputs), True, False)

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
        _, page_size, kv_heads, head_dim = k_cache.shape
        if k_cache.dtype != self.dtype or head_dim > rows.MAX_HEAD_DIM:
            return super().rope_and_cache(qkv, positions, rope, head_norms, slots, k_cache, v_cache)
        tokens, width = qkv.shape
        norms = (0, 0, 0.0)
        if head_norms is not None:
            norms = head_norms[0].weight.data_ptr(), head_norms[1].weight.data_ptr(), head_norms[0].eps
        return rows.rope_and_cache(
            self._threads_for(tokens), self._element,
            qkv.data_ptr(), tokens, width // head_dim - 2 * kv_heads, kv_heads, head_dim,
            positions.data_ptr(), _address(rope), *norms,
            slots.data_ptr(), page_size, k_cache.data_ptr(), v_cache.data_ptr(),
            *k_cache.stride(), *v_cache.stride(),
        )  # fmt: skip

    def sample(self, logits: Tensor, controls: Tensor, all_greedy: bool) -> Tensor:
        count, size = logits.shape
        tokens = torch.empty(count, dtype=torch.int32)
        sampling.sample(
            min(count, self._threads), logits.data_ptr(), count, size, controls.data_ptr(), tokens.data_ptr()
        )
        return tokens
