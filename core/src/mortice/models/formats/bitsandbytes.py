"""bitsandbytes: NF4 and FP4, whose blocks run through the flattened matrix, and int8 with a scale a row."""

import math
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from mortice.models.formats.stored import FLOATS, StoredMatrix, ceil_div, covering, split_nibbles
from mortice.ops.quantized import Quantized

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_BlockSize = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: _BlockSize
    nested_blocksize: _BlockSize | None = None
    nested_offset: float | None = None


def read(matrix: StoredMatrix) -> Quantized | None:
    """`None` for a matrix that was left unquantised."""
    if "SCB" in matrix or "weight_format" in matrix:
        return _read_int8(matrix)
    if any(part in matrix for part in (*_STATES, "weight.absmax")):
        return _read_4_bits(matrix)
    return None


def _read_int8(matrix: StoredMatrix) -> Quantized:
    if "weight_format" in matrix and matrix.part("weight_format", [torch.uint8]).any():
        raise matrix.fault("weight_format", "names a GPU's tiled layout, and only rows are supported")
    signed = matrix.part("weight", [torch.int8], matrix.outputs, matrix.inputs)[matrix.rows, matrix.columns]
    scales = matrix.finite("SCB", matrix.part("SCB", FLOATS, matrix.outputs)[matrix.rows, None]) / 127
    zeros, groups = torch.full(scales.shape, 128, dtype=torch.uint8), torch.zeros(signed.shape[1]).long()
    return Quantized(8, signed.view(torch.uint8) ^ 128, scales, zeros, groups)


def _read_4_bits(matrix: StoredMatrix) -> Quantized:
    outputs, inputs, state = matrix.outputs, matrix.inputs, _read_state(matrix)
    if inputs % 2:
        raise matrix.fault("weight", "has an odd number of inputs, which is not supported in 4 bits")
    # `bnb_4bit_quant_storage` keeps the same bytes under another dtype.
    stored = matrix.part("weight", [torch.uint8, torch.int8, *FLOATS])
    matrix.shaped("weight", stored, outputs * inputs // 2 // stored.itemsize, 1)
    held, cut = covering(matrix.columns, 2)
    pairs = stored.flatten().view(torch.uint8).view(outputs, -1)[matrix.rows, held]
    codes = split_nibbles(pairs, high_first=True)[:, cut].contiguous()

    # Where blocks straddle rows, this is the largest group that lies within one block in every row.
    size = math.gcd(inputs, state.blocksize)
    starts = torch.arange(outputs)[matrix.rows, None] * inputs + torch.arange(0, inputs, size)
    scales = _read_scales(matrix, state, starts // state.blocksize)
    zeros, groups = torch.zeros_like(scales, dtype=torch.uint8), torch.arange(inputs)[matrix.columns] // size
    return Quantized(4, codes, scales, zeros, groups, _read_floats(matrix, "weight.quant_map", 16))


def _read_state(matrix: StoredMatrix) -> _State:
    part = next((part for part in _STATES if part in matrix), _STATES[0])
    text = matrix.part(part, [torch.uint8])
    try:
        state = msgspec.json.decode(matrix.shaped(part, text, text.numel()).numpy().tobytes(), type=_State)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise matrix.fault(part, f"is damaged ({error})") from None
    if (state.nested_blocksize is None) != (state.nested_offset is None):
        raise matrix.fault(part, "has only one of nested_blocksize and nested_offset")
    if state.shape != (expected := (matrix.outputs, matrix.inputs)):
        raise matrix.fault(part, f"describes {list(state.shape)}, but the config implies {list(expected)}")
    return state


def _read_scales(matrix: StoredMatrix, state: _State, blocks: Tensor) -> Tensor:
    count = ceil_div(matrix.outputs * matrix.inputs, state.blocksize)
    if state.nested_blocksize is None or state.nested_offset is None:
        return matrix.finite("weight.absmax", matrix.part("weight.absmax", FLOATS, count)[blocks])
    # Double quantisation: the scales are 8-bit codes, with a table and scales of their own.
    codes = matrix.part("weight.absmax", [torch.uint8], count)[blocks].int()
    table = _read_floats(matrix, "weight.nested_quant_map", 256)
    outer = _read_floats(matrix, "weight.nested_absmax", ceil_div(count, state.nested_blocksize))
    scales = table[codes] * outer[blocks // state.nested_blocksize] + state.nested_offset
    return matrix.finite("weight.absmax", scales)


def _read_floats(matrix: StoredMatrix, part: str, count: int) -> Tensor:
    return matrix.finite(part, matrix.part(part, FLOATS, count))
