"""The ops for CPUs, in numba."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.ops.cpu import linear, quantized, rows, sampling
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import Quantized, to_panels
from mortice.ops.quantized import pack as pack_codes
from mortice.ops.reference import TorchOps
from mortice.plugin import Activation
from mortice.plugin.memory import lazy_zeros
from mortice.plugin.simd import ELEMENTS, PANEL, operand_dtype, thread_count
from mortice.plugin.simd.tape import in_python

ARENA_BYTES = 2**28
PANELS_AT_A_TIME = 64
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
        self._arena = self._scratch = torch.empty(0, 0)
        self._scratch_bytes = 0

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Weights lie end to end on huge pages, so that a prefetch past one layer starts on the next."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8, self.device)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken.view(dtype).view(shape)

    def _make_room(self, elements: int) -> None:
        if (needed := 4 * elements) > self._scratch_bytes:
            self._scratch = lazy_zeros((self._threads, needed), torch.uint8, self.device)
            self._scratch_bytes = needed

    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        inputs = weight.shape[1]
        shape = inputs, weight.shape[0] // (1 + gated), activation, gated
        bias = None if bias is None else to_panels(bias.to(torch.float32, copy=True), gated).contiguous()
        if isinstance(weight, Tensor):
            self._make_room(linear.block_elements(inputs + 1))
            return Linear(self._pack_floats(weight, gated), bias, *shape)
        words, packing = pack_codes(weight, gated, self.device)
        depth = words.shape[1] * packing.group
        self._make_room(linear.block_elements(depth) + depth * PANEL)
        return Linear(self._allocate(words.shape, torch.int32).copy_(words), bias, *shape, packing)

    def _pack_floats(self, weight: Tensor, gated: bool) -> Tensor:
        """[panels, inputs / together, PANEL, together]. It goes a few panels at a time, to spare memory."""
        # The bfloat16 dot product takes two neighbouring inputs in one 32-bit word.
        word = torch.int32 if self._operand_dtype == torch.bfloat16 else self.dtype
        together, odd = word.itemsize // self.dtype.itemsize, weight.shape[1] % 2
        parts, width = torch.unflatten(weight, 0, (1 + gated, -1)), PANEL // (1 + gated)
        shape = -(-parts.shape[1] // width), (weight.shape[1] + odd) // together, PANEL, together
        packed = self._allocate(shape, self.dtype)
        pieces = zip(
            packed.split(PANELS_AT_A_TIME), parts.split(PANELS_AT_A_TIME * width, dim=1), strict=True
        )
        for target, piece in pieces:
            panels = to_panels(piece.flatten(0, 1), gated).to(self.dtype)
            target.view(word)[..., 0] = (F.pad(panels, (0, 1)) if odd else panels).contiguous().view(word).mT
        return packed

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
        job = (
            x.data_ptr(), x.shape[0], layer.inputs, *_norm_arguments(norm),
            layer.weight.data_ptr(), _address(layer.bias), linear.ACTIVATIONS[layer.activation], layer.gated,
            out.data_ptr(), layer.outputs, wide, add, self._scratch.data_ptr(), self._scratch_bytes,
        )  # fmt: skip
        if (packing := layer.packing) is None:
            linear.linear(self._threads, self._element, self._operand, *job)
            return out
        codes = (
            packing.bits,
            packing.group,
            layer.weight.shape[1],
            _address(packing.table),
            _address(packing.order),
        )
        if x.shape[0] <= quantized.FEW_ROWS:
            quantized.few_rows(self._threads, self._element, *codes, *job)
        else:
            quantized.many_rows(self._threads, self._element, self._operand, *codes, *job)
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

    def merge(self, out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
        tokens, heads, head_dim = out.shape
        addresses = out.data_ptr(), lse.data_ptr(), other.data_ptr(), other_lse.data_ptr()
        rows.merge(self._threads_for(tokens), self._element, *addresses, tokens * heads, head_dim)

    def penalise(self, logits: Tensor, pairs: Tensor, seen: Tensor, bias: Tensor, penalties: Tensor) -> None:
        tables, count = (seen.data_ptr(), bias.data_ptr(), penalties.data_ptr()), len(pairs)
        sampling.penalise(
            min(count, self._threads), logits.data_ptr(), logits.shape[1], pairs.data_ptr(), count, *tables
        )

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        listed = rows.data_ptr(), len(rows), allowed.data_ptr()
        sampling.forbid(self._threads_for(len(rows)), logits.data_ptr(), logits.shape[1], *listed)

    def in_python(self, work: Callable[..., object], *tensors: Tensor) -> None:
        in_python(work, *tensors)

    def sample(self, logits: Tensor, controls: Tensor, all_greedy: bool) -> Tensor:
        count, size = logits.shape
        tokens = torch.empty(count, dtype=torch.int32)
        sampling.sample(
            min(count, self._threads), logits.data_ptr(), count, size, controls.data_ptr(), tokens.data_ptr()
        )
        return tokens
