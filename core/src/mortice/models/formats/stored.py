"""The checked tensors of one quantised matrix, and the unpacking that formats share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mortice.errors import MorticeError
from mortice.models.weights import StoredWeights

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class StoredMatrix:
    weights: StoredWeights
    name: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice
    """With `rows`, the block to read."""

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.weights

    def fault(self, part: str, what: str) -> MorticeError:
        return MorticeError(f"The weight {self.name}.{part} {what}.")

    def part(self, part: str, dtypes: Sequence[torch.dtype], *shape: int) -> Tensor:
        """The mapped tensor. With no `shape`, checking that is left to the caller."""
        tensor = self.weights.raw(f"{self.name}.{part}")
        if tensor.dtype not in dtypes:
            raise self.fault(part, f"is stored as {tensor.dtype}, but its format has {dtypes[0]}")
        return self.shaped(part, tensor, *shape) if shape else tensor

    def shaped(self, part: str, tensor: Tensor, *shape: int) -> Tensor:
        if tensor.shape != shape:
            raise self.fault(part, f"is {list(tensor.shape)}, but the config implies {list(shape)}")
        return tensor

    def finite(self, part: str, values: Tensor) -> Tensor:
        """A float32 copy."""
        values = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if not values.isfinite().all():
            raise self.fault(part, "holds a value that is not finite")
        return values


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def covering(span: slice, size: int) -> tuple[slice, slice]:
    """The units of `size` that hold `span`, and where it lies in them."""
    first = span.start // size
    return slice(first, ceil_div(span.stop, size)), slice(span.start - first * size, span.stop - first * size)


def split_nibbles(pairs: Tensor, high_first: bool) -> Tensor:
    """uint8 [rows, n] as [rows, 2n]."""
    wide = pairs.to(torch.int16)
    spread = (wide >> 4).bitwise_or_(wide << 8) if high_first else wide.bitwise_or_(wide << 4)
    return spread.bitwise_and_(0x0F0F).contiguous().view(torch.uint8)


def split_outputs(words: Tensor, rows: slice, places: Sequence[int]) -> Tensor:
    """int32 [n, words of outputs] as uint8 [rows, n]. A word's i-th output is its field `places[i]`."""
    bits, (held, cut) = 32 // len(places), covering(rows, len(places))
    turned = words[:, held].T.contiguous()
    fields = torch.empty(len(turned), len(places), len(words), dtype=torch.uint8)
    for output, place in enumerate(places):
        fields[:, output] = (turned >> place * bits).bitwise_and_(2**bits - 1)
    return fields.flatten(0, 1)[cut]


def read_scales(matrix: StoredMatrix, zeros: Tensor, group: int, bits: int) -> Tensor:
    """GPTQ's or AWQ's, as [rows, groups]. Their packed zero points are checked with them."""
    scales, count = matrix.part("scales", FLOATS), ceil_div(matrix.inputs, group) if group > 0 else 1
    if scales.dim() == zeros.dim() == 2 and len(scales) == len(zeros) > 0:
        count = len(scales)  # the config's `dynamic` may give this matrix groups of its own
    matrix.shaped("scales", scales, count, matrix.outputs)
    matrix.shaped("qzeros", zeros, count, ceil_div(matrix.outputs * bits, 32))
    return matrix.finite("scales", scales[:, matrix.rows].T)
