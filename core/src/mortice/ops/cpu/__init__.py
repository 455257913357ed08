"""The ops for CPUs, in numba. Each one's launch is right for fewer `Rows` too, so it can be recorded once."""

from collections.abc import Callable

import torch
from torch import Tensor

from mortice.ops.cpu import floats, linear, quantized, rows, sampling
from mortice.ops.cpu.shelf import Shelf
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import Quantized, to_panels
from mortice.ops.reference import TorchOps
from mortice.plugin import Activation
from mortice.plugin.memory import lazy_zeros
from mortice.plugin.simd import ELEMENTS, Rows, operand_dtype, thread_count
from mortice.plugin.simd.host import FLOPS_PER_BYTE
from mortice.plugin.simd.tape import in_python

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
        self._element = ELEMENTS[dtype]
        self._form = self._element, ELEMENTS[operand_dtype(dtype)]
        self._shelf, self._scratch, self._scratch_bytes = Shelf(dtype), torch.empty(0), 0
        self._logits = torch.empty(0)

    def flops_per_byte(self) -> float:
        return FLOPS_PER_BYTE * 4 / operand_dtype(self.dtype).itemsize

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
        bias = None if bias is None else to_panels(bias.to(torch.float32, copy=True), gated).contiguous()
        packed, packing = self._shelf.put(weight, gated)
        self._make_room(linear.block_elements(self._shelf.places[packed.data_ptr()].depth))
        return Linear(
            packed, bias, weight.shape[1], weight.shape[0] // (1 + gated), activation, gated, packing
        )

    def _threads_for(self, tokens: int) -> int:
        return self._threads if tokens >= THREADED_TOKENS else 1

    def embed(self, tokens: Tensor, table: Linear, scale: float = 1.0) -> Tensor:
        out = torch.empty(len(tokens), table.inputs)
        job = self._job(tokens, table, None, out, True, False)
        floats.embed(self._threads_for(len(tokens)), *self._form, float(scale), *job)
        return out

    def _norm(self, x: Tensor, norm: Norm, out: Tensor, add: bool) -> Tensor:
        (count, size), normed = x.shape, _norm_arguments(norm)
        rows.norm(
            self._threads_for(count),
            ELEMENTS[x.dtype],
            x.data_ptr(),
            Rows(count),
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

    def _job(
        self, x: Tensor, layer: Linear, norm: Norm | None, out: Tensor, wide: bool, add: bool
    ) -> tuple[float, ...]:
        return (
            *self._shelf.places[layer.weight.data_ptr()],
            x.data_ptr(), Rows(x.shape[0]), layer.inputs, *_norm_arguments(norm),
            _address(layer.bias), linear.ACTIVATIONS[layer.activation], layer.gated,
            out.data_ptr(), layer.outputs, wide, add, self._scratch.data_ptr(), self._scratch_bytes,
        )  # fmt: skip

    def _linear(
        self, x: Tensor, layer: Linear, norm: Norm | None, out: Tensor, wide: bool, add: bool
    ) -> Tensor:
        job = self._job(x, layer, norm, out, wide, add)
        if (packing := layer.packing) is None:
            floats.linear(self._threads, *self._form, *job)
            return out
        codes = (
            packing.bits,
            packing.group,
            layer.weight.shape[1],
            _address(packing.table),
            _address(packing.order),
        )
        quantized.linear(self._threads, *self._form, *codes, *job)
        return out

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None) -> Tensor:
        return self._linear(
            x, layer, norm, torch.empty(x.shape[0], layer.outputs, dtype=self.dtype), False, False
        )

    def linear_add(self, x: Tensor, layer: Linear, residual: Tensor) -> None:
        self._linear(x, layer, None, residual, True, True)

    def logits(self, residual: Tensor, head: Linear, norm: Norm) -> Tensor:
        """The result is good until the next. The C library would map and fault in a large one each time."""
        if (size := residual.shape[0] * head.outputs) > len(self._logits):
            self._logits = lazy_zeros((2 * size,), torch.float32, self.device)
        return self._linear(residual, head, norm, self._logits[:size].view(-1, head.outputs), True, False)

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
            qkv.data_ptr(), Rows(tokens), width // head_dim - 2 * kv_heads, kv_heads, head_dim,
            positions.data_ptr(), _address(rope), *norms,
            slots.data_ptr(), page_size, k_cache.data_ptr(), v_cache.data_ptr(),
            *k_cache.stride(), *v_cache.stride(),
        )  # fmt: skip

    def merge(self, out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
        tokens, heads, head_dim = out.shape
        addresses = out.data_ptr(), lse.data_ptr(), other.data_ptr(), other_lse.data_ptr()
        rows.merge(self._threads_for(tokens), self._element, *addresses, Rows(tokens), heads, head_dim)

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
