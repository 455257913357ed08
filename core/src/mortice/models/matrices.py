"""Reads a block of one of the layers' matrices, in whichever form the checkpoint keeps it."""

from torch import Tensor

from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.quantized import Quantized
from mortice.planning.quantization import Quantization


def read_matrix(
    weights: StoredWeights | RandomWeights,
    quantization: Quantization | None,
    name: str,
    shape: tuple[int, int],
    block: tuple[slice, slice],
    transposed: bool = False,
) -> Tensor | Quantized:
    """`shape` is the whole matrix's [outputs, inputs], and `block` has the starts and stops to read.

    `transposed` means that the matrix, where it is not quantised, is stored as [inputs, outputs].
    """
    if transposed:
        return weights.read(f"{name}.weight", *reversed(shape)).T[block]
    return weights.read(f"{name}.weight", *shape)[block]
