"""The ops for GPUs, in Triton, with cuBLAS for the products that wait on arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from mortice.ops.gpu import linear, quantized, rows, sampling
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import PANEL, Packing
from mortice.ops.reference import TorchOps

FEW_ROWS = 16
FEW_ROWS_WEIGHTS = 2**23
"""Up to these sizes one fused kernel beats cuBLAS with its neighbours. Larger weights cuBLAS reads faster."""
TILE_ELEMENTS = 8192
"""Weights that a program holds at a time."""
MIN_PROGRAMS = 128
MAX_HELD_INPUTS = 32768
ELEMENT_BLOCK = 1024
SAMPLE_BLOCK = 4096
PACKED_TILES = ((FEW_ROWS, 64, 3), (64, 128, 2))
"""Rows, columns and stages for packed weights on tensor cores. For more rows, cuBLAS repays unpacking."""
UNPACKED_WIDTH = 64
RESIDENT_PROGRAMS = 4
"""What a multiprocessor needs at once to keep the memory bus busy."""


def _warps(elements: int, per_thread: int) -> int:
    return max(1, min(16, elements // (32 * per_thread)))


def _shape(layer: Linear, packing: Packing) -> quantized.Shape:
    panels, groups, words, _ = layer.weight.shape
    return quantized.Shape(
        inputs=layer.inputs,
        outputs=layer.outputs,
        activation=layer.activation,
        gated=layer.gated,
        bits=packing.bits,
        group=packing.group,
        panels=panels,
        groups=groups,
        words=words - 1,
    )


class GpuOps(TorchOps):
    def __init__(self, dtype: torch.dtype, device: str, capability: int | None = None) -> None:
        """`capability` is for a card that is not here."""
        super().__init__(dtype, device)
        if capability is None and device != "cpu":
            major, minor = torch.cuda.get_device_capability(device)
            capability = 10 * major + minor
        # Triton's interpreter, on a CPU, runs what an sm89 would.
        self._capability = capability or 89
        self._overlap = (
            {"OVERLAP": True, "launch_pdl": True} if self._capability >= 90 else {"OVERLAP": False}
        )
        # Triton has no tensor cores before sm80, and exact float32 has none at all.
        self._few_rows = FEW_ROWS if self._capability >= 80 and dtype != torch.float32 else 1
        multiprocessors = (
            2 if device == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count
        )
        # A counter for each tile that is split, which happens only to fewer tiles than fill the card.
        self._arrivals = torch.zeros(RESIDENT_PROGRAMS * multiprocessors, dtype=torch.int32, device=device)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self._run(kernel, grid, *arguments, **options, **self._overlap, enable_fp_fusion=True)

    def _run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def _normalise(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        size, out = x.shape[-1], torch.empty_like(x, dtype=dtype)
        block = next_power_of_2(size)
        arguments = x, norm.weight, norm.bias, out, norm.eps, size, block
        self._launch(rows.normalise, (x.numel() // size,), *arguments, num_warps=_warps(block, 8))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalise(x, norm, torch.float32)

    def matrix(self, layer: Linear) -> Tensor:
        if (packing := layer.packing) is None:
            return layer.weight
        shape = _shape(layer, packing)
        out = layer.weight.new_empty(layer.inputs, layer.outputs * (1 + layer.gated), dtype=self.dtype)
        steps = cdiv(shape.groups * shape.group, quantized.DEPTH.value)
        grid = cdiv(shape.panels * PANEL, UNPACKED_WIDTH), steps
        tensors = layer.weight, packing.table, packing.order, out
        self._launch(quantized.unpack, grid, *tensors, shape, UNPACKED_WIDTH)
        return out.T

    def _is_fused(self, x: Tensor, layer: Linear) -> bool:
        if layer.packing is not None:
            return x.shape[0] <= (PACKED_TILES[-1][0] if self._few_rows > 1 else FEW_ROWS)
        if x.shape[0] == 1:
            return layer.inputs <= MAX_HELD_INPUTS
        return x.shape[0] <= self._few_rows and layer.weight.numel() <= FEW_ROWS_WEIGHTS

    def _packed(self, x: Tensor, layer: Linear, packing: Packing, out: Tensor, add: bool) -> None:
        count, shape = x.shape[0], _shape(layer, packing)
        on_tensor_cores = count > 1 and self._few_rows > 1
        if on_tensor_cores:
            height, width, stages = next(tile for tile in PACKED_TILES if count <= tile[0])
            all_steps = cdiv(shape.groups * shape.group, quantized.DEPTH.value)
        else:
            height, width = 1, PANEL
            step_words = quantized.PIECES.value * min(shape.words, quantized.PIECE_WORDS.value)
            all_steps = cdiv(shape.groups * shape.words, step_words)
        tokens, blocks = cdiv(count, height), cdiv(shape.panels * PANEL, width)
        # Too few tiles to fill the card are split along the inputs.
        parts = min(quantized.MAX_PARTS.value, len(self._arrivals) // (tokens * blocks))
        steps = cdiv(all_steps, max(1, parts))
        grid = tokens, blocks, cdiv(all_steps, steps)
        partials = out.new_empty((*grid, height, width) if grid[2] > 1 else 1, dtype=torch.float32)
        tensors = x, layer.weight, packing.table, packing.order, layer.bias, out, partials, self._arrivals
        if on_tensor_cores:
            arguments = *tensors, steps, count, shape, add, height, width
            self._launch(quantized.packed_rows, grid, *arguments, num_warps=width // 16, num_stages=stages)
        else:
            self._launch(quantized.packed_row, grid, *tensors, steps, shape, add)

    def _fused(self, x: Tensor, layer: Linear, norm: Norm | None, out: Tensor, add: bool = False) -> Tensor:
        count, weight_rows = x.shape[0], layer.weight.shape[0]
        if norm is not None and (count > 1 or norm.bias is not None or layer.packing is not None):
            x, norm = self._normalise(x, norm, self.dtype), None
        if layer.packing is not None:
            self._packed(x, layer, layer.packing, out, add)
            return out
        tensors = x, layer.weight, layer.bias, out
        shape = layer.inputs, layer.outputs, layer.activation, layer.gated, add
        if count == 1:
            depth = next_power_of_2(max(8, layer.inputs))
            width = max(1 + layer.gated, TILE_ELEMENTS // depth)
            normed = (None, 0.0) if norm is None else (norm.weight, norm.eps)
            grid, warps = (cdiv(weight_rows, width),), _warps(width * depth, per_thread=64)
            self._launch(linear.one_row, grid, *tensors, *normed, *shape, width, depth, num_warps=warps)
        else:
            width = max(16, min(64, next_power_of_2(weight_rows // MIN_PROGRAMS + 1) // 2))
            tile = FEW_ROWS, width, TILE_ELEMENTS // width
            grid = (cdiv(weight_rows, width),)
            self._launch(linear.few_rows, grid, *tensors, count, *shape, *tile, num_stages=4)
        return out

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None) -> Tensor:
        count = x.shape[0]
        if self._is_fused(x, layer):
            return self._fused(x, layer, norm, x.new_empty(count, layer.outputs, dtype=self.dtype))
        x = x if norm is None else self._normalise(x, norm, self.dtype)
        y = F.linear(x, self.matrix(layer), layer.bias)
        if layer.activation is None:
            return y
        out, block = y.new_empty(count, layer.outputs), ELEMENT_BLOCK
        grid = (count * cdiv(layer.outputs, block),)
        self._launch(linear.activate, grid, y, out, layer.outputs, layer.activation, layer.gated, block)
        return out

    def _wide_product(self, x: Tensor, layer: Linear, out: Tensor, add: bool) -> Tensor:
        """cuBLAS sums in float32, so it can write that, and add to the residual stream on the way."""
        weight = self.matrix(layer)
        if x.is_cuda and x.dtype != out.dtype:
            torch.addmm(out, x, weight.T, out.dtype, beta=int(add), out=out)
        else:
            out.addmm_(x.float(), weight.T.float(), beta=int(add))
        return out if layer.bias is None else out.add_(layer.bias)

    def linear_add(self, x: Tensor, layer: Linear, residual: Tensor) -> None:
        if self._is_fused(x, layer):
            self._fused(x, layer, None, residual, add=True)
        else:
            self._wide_product(x, layer, residual, add=True)

    def logits(self, residual: Tensor, head: Linear, norm: Norm) -> Tensor:
        out = residual.new_empty(residual.shape[0], head.outputs)
        if self._is_fused(residual, head):
            return self._fused(residual, head, norm, out)
        return self._wide_product(self._normalise(residual, norm, self.dtype), head, out, add=False)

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
        if head_dim % 2 or (k_cache.dtype != self.dtype and self._capability < 89):
            return super().rope_and_cache(qkv, positions, rope, head_norms, slots, k_cache, v_cache)
        all_heads, half = qkv.shape[1] // head_dim, next_power_of_2(head_dim // 2)
        block_heads = max(1, 512 // half)
        norms: tuple[Any, ...] = (None, None, 0.0)
        if head_norms is not None:
            norms = head_norms[0].weight, head_norms[1].weight, head_norms[0].eps
        return self._launch(
            rows.rope_and_cache,
            (qkv.shape[0], cdiv(all_heads, block_heads)),
            *(qkv, positions, rope, *norms, slots, k_cache, v_cache, k_cache.stride(), v_cache.stride()),
            *(all_heads - 2 * kv_heads, kv_heads, head_dim, page_size, block_heads, half),
            num_warps=2,
        )

    def merge(self, out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
        arguments = out, lse, other, other_lse, lse.numel(), out.shape[-1], ELEMENT_BLOCK
        self._launch(rows.merge, (cdiv(out.numel(), ELEMENT_BLOCK),), *arguments)

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        size = logits.shape[1]
        grid = len(rows), cdiv(size, ELEMENT_BLOCK)
        self._launch(sampling.forbid, grid, logits, rows, allowed, size, ELEMENT_BLOCK)

    def sample(self, logits: Tensor, controls: Tensor, all_greedy: bool) -> Tensor:
        count, size = logits.shape
        blocks = cdiv(size, SAMPLE_BLOCK)
        summaries = logits.new_empty(count, blocks, sampling.SUMMARY.value)
        tokens = logits.new_empty(count, dtype=torch.int32)
        self._launch(sampling.summarise, (count, blocks), logits, controls, summaries, size, SAMPLE_BLOCK)
        arguments = (
            logits,
            controls,
            summaries,
            tokens,
            size,
            SAMPLE_BLOCK,
            next_power_of_2(blocks),
            2 * SAMPLE_BLOCK,
        )
        self._launch(sampling.draw, (count,), *arguments, num_warps=16)
        return tokens
