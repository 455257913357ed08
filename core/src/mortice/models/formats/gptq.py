"""GPTQ: codes packed along the inputs, zero points along the outputs, and each input's group in `g_idx`."""

import torch
from torch import Tensor

from mortice.models.formats.stored import (
    StoredMatrix,
    ceil_div,
    covering,
    read_scales,
    split_nibbles,
    split_outputs,
)
from mortice.ops.quantized import Quantized
from mortice.planning.quantization import Quantization


def read(matrix: StoredMatrix, quantization: Quantization) -> Quantized:
    words, packed_zeros = matrix.part("qweight", [torch.int32]), matrix.part("qzeros", [torch.int32])
    # The config's `dynamic` may give this matrix bits of its own.
    told, lengths = quantization.code_bits, (*words.shape[:1], *packed_zeros.shape[1:])
    bits = next((bits for bits in (told, 4, 8) if _packed_lengths(matrix, bits) == lengths), told)
    matrix.shaped("qweight", words, _packed_lengths(matrix, bits)[0], matrix.outputs)
    scales = read_scales(matrix, packed_zeros, quantization.group, bits)
    groups = _groups(matrix, quantization, len(packed_zeros))

    # A zero point of 0 is stored as all ones. GPTQModel also borrows from the next field for it.
    if quantization.zeros_less_one == "word":
        packed_zeros = packed_zeros + (0x11111111 if bits == 4 else 0x01010101)
    zeros = split_outputs(packed_zeros, matrix.rows, range(32 // bits))
    if quantization.zeros_less_one == "field":
        zeros = (zeros + 1) & (2**bits - 1)

    held, cut = covering(matrix.columns, 32 // bits)
    turned = words[held, matrix.rows].T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    codes = split_nibbles(turned, high_first=False) if bits == 4 else turned
    return Quantized(bits, codes[:, cut].contiguous(), scales, zeros, groups[matrix.columns])


def _packed_lengths(matrix: StoredMatrix, bits: int) -> tuple[int, int]:
    return ceil_div(matrix.inputs * bits, 32), ceil_div(matrix.outputs * bits, 32)


def _groups(matrix: StoredMatrix, quantization: Quantization, count: int) -> Tensor:
    inputs = torch.arange(matrix.inputs)
    if "g_idx" not in matrix and not quantization.act_order:  # the earliest checkpoints have none
        groups = inputs // (quantization.group if quantization.group > 0 else matrix.inputs)
        if groups[-1] != count - 1:
            raise matrix.fault("scales", f"has {count} groups, but the config implies {int(groups[-1]) + 1}")
        return groups
    groups = matrix.part("g_idx", [torch.int32, torch.int64], matrix.inputs).to(torch.int64, copy=True)
    size = max(1, int((groups == 0).sum()))
    if ceil_div(matrix.inputs, size) != count or not torch.equal(groups.sort().values, inputs // size):
        raise matrix.fault("g_idx", f"does not share the inputs evenly among the scales' {count} groups")
    return groups
