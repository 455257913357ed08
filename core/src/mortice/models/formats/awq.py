"""AWQ's GEMM format: codes and zero points packed along the outputs, the even ones first in each word."""

import torch

from mortice.models.formats.stored import StoredMatrix, ceil_div, read_scales, split_outputs
from mortice.ops.quantized import Quantized
from mortice.planning.quantization import Quantization

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read(matrix: StoredMatrix, quantization: Quantization) -> Quantized:
    words = matrix.part("qweight", [torch.int32], matrix.inputs, ceil_div(matrix.outputs, len(_PLACES)))
    zeros = matrix.part("qzeros", [torch.int32])
    scales = read_scales(matrix, zeros, quantization.group, 4)
    size, spare = divmod(matrix.inputs, len(zeros))
    if spare:
        raise matrix.fault("scales", f"has {len(zeros)} groups, which do not divide {matrix.inputs} inputs")
    codes, zeros = (split_outputs(packed, matrix.rows, _PLACES) for packed in (words[matrix.columns], zeros))
    return Quantized(4, codes, scales, zeros, torch.arange(matrix.inputs)[matrix.columns] // size)
