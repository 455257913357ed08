"""Reads a block of one of the layers' matrices, in whichever form the checkpoint keeps it."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mortice.errors import MorticeError
from mortice.models.formats import awq, bitsandbytes, gptq
from mortice.models.formats.stored import StoredMatrix, ceil_div
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.quantized import Quantized
from mortice.planning.quantization import GROUP_SIZES, ON_LOAD, Quantization

_PACKED_READERS = {"gptq": gptq.read, "awq": awq.read}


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
    rows, columns = (slice(*span.indices(size)[:2]) for span, size in zip(block, shape, strict=True))

    def whole() -> Tensor:
        weight = f"{name}.weight"
        return weights.read(weight, *reversed(shape)).T if transposed else weights.read(weight, *shape)

    if quantization is None:
        return whole()[block]
    if isinstance(weights, RandomWeights):
        own = quantization.of(name)
        return _random(own, name, shape, block) if own else whole()[block]
    if quantization.method in ON_LOAD:
        from mortice.models.rounding import quantize  # numba is slow to import

        return quantize(
            f"{name}.weight", whole(), (rows, columns), quantization.code_bits, quantization.group
        )
    matrix = StoredMatrix(weights, name, *shape, rows, columns)
    if quantization.method == "bitsandbytes":
        return bitsandbytes.read(matrix) or whole()[block]
    # Where neither form is there, the error names the one that the config leads to expect.
    if "qweight" in matrix or ("weight" not in matrix and quantization.of(name)):
        return _PACKED_READERS[quantization.method](matrix, quantization)
    return whole()[block]


def is_stored(weights: StoredWeights | RandomWeights, name: str) -> bool:
    return f"{name}.weight" in weights or f"{name}.qweight" in weights


def check_no_bias(
    weights: StoredWeights | RandomWeights, quantization: Quantization | None, name: str
) -> None:
    """For a matrix that has no bias. Old GPTQ tools store one of zeros all the same."""
    bias = f"{name}.bias"
    if quantization and isinstance(weights, StoredWeights) and bias in weights and weights.raw(bias).any():
        raise MorticeError(f"The checkpoint has the weight {bias}, for which its config has no place.")


def merge(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """One matrix with the rows of all, in the narrowest form that holds each of their values."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) == len(parts) and (alike := _made_alike(quantized)):
        fields = ([getattr(part, field) for part in alike] for field in ("codes", "scales", "zeros"))
        codes, scales, zeros = map(torch.cat, fields)
        return replace(alike[0], codes=codes, scales=scales, zeros=zeros)
    dense = [part.dense() if isinstance(part, Quantized) else part for part in parts]
    device = next((part.device for part in dense if not part.is_cpu), "cpu")  # random weights may be on a GPU
    return torch.cat([part.to(device) for part in dense])


def _made_alike(parts: list[Quantized]) -> list[Quantized] | None:
    """With the same bits and groups, if that can be done and is worth doing."""
    if len({None if part.table is None else tuple(part.table.tolist()) for part in parts}) > 1:
        return None
    bits = max(part.bits for part in parts)
    if all(torch.equal(part.groups, parts[0].groups) for part in parts):
        return [replace(part, bits=bits) for part in parts]
    # A new group is the inputs that share a group in every part.
    sources, groups = torch.stack([part.groups for part in parts]).unique(dim=1, return_inverse=True)
    if sources.shape[1] * (min(GROUP_SIZES) * bits + 32) > 16 * len(groups):
        return None
    return [
        replace(part, bits=bits, scales=part.scales[:, source], zeros=part.zeros[:, source], groups=groups)
        for part, source in zip(parts, sources, strict=True)
    ]


def _random(
    quantization: Quantization, name: str, shape: tuple[int, int], block: tuple[slice, slice]
) -> Quantized:
    (outputs, inputs), bits = shape, quantization.code_bits
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    noise = generator.bit_generator.random_raw((outputs, ceil_div(inputs, 8))).view(np.uint8)
    codes = torch.from_numpy(noise)[:, :inputs][block] & (2**bits - 1)
    groups = np.arange(inputs) // (quantization.group if quantization.group > 0 else inputs)
    spread = generator.uniform(0.02, 0.04, (outputs, groups[-1] + 1))
    scales = torch.from_numpy(spread[block[0]]).float()
    if quantization.act_order:
        np.random.default_rng(inputs).shuffle(groups)  # matrices that share an input share its order
    columns = torch.from_numpy(groups[block[1]])
    zeros = torch.zeros(scales.shape, dtype=torch.uint8)
    if quantization.method in ("bitsandbytes", "int4") and bits == 4:
        return Quantized(bits, codes, scales, zeros, columns, torch.linspace(-1, 1, 16))
    # Either middle code, so that the weights' mean is zero.
    zeros += torch.from_numpy(generator.integers(2, size=spread.shape, dtype=np.uint8)[block[0]])
    return Quantized(bits, codes, scales / 2 ** (bits - 1), zeros + (2 ** (bits - 1) - 1), columns)
