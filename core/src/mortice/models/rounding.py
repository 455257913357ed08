"""Quantises a matrix as it loads, with no calibration: each group searches for the scale that suits it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from mortice.errors import MorticeError
from mortice.models.formats.stored import ceil_div, covering
from mortice.ops.quantized import Quantized
from mortice.plugin.simd.compiling import cached

CHUNK = 2**18
"""Weights that a thread holds in float32 at a time."""
_STRETCHES = np.linspace(-1, 1, 7, dtype=np.float32)
"""The 8-bit steps to try, as how many more of them a group's range spans than the codes do."""
_LEVELS = np.array([-105, -81, -63, -48, -34, -22, -11, 0, 11, 22, 34, 46, 60, 77, 98, 127], np.float32) / 128
"""What 4-bit codes stand for: Lloyd's algorithm on groups of 64 normal values, each with a signed scale."""
_EDGES = (_LEVELS[1:] + _LEVELS[:-1]) / 2
_REACHES = np.array([0.92, 0.96, 1, 1.04, 1.08, -0.78, -0.84, -0.9], np.float32)
"""Where to try a group's largest weight among those levels."""


def quantize(name: str, weight: Tensor, block: tuple[slice, slice], bits: int, size: int) -> Quantized:
    """A block of `weight`. Groups lie on the whole matrix's grid, so any block gives the same values."""
    held, cut = covering(block[1], size)
    source = weight[block[0], held.start * size : held.stop * size]
    (rows, width), count = source.shape, held.stop - held.start
    codes = torch.empty(rows, count * size, dtype=torch.uint8)
    scales, zeros = torch.empty(rows, count, dtype=torch.float32), torch.empty(rows, count, dtype=torch.uint8)
    step, search = ceil_div(CHUNK, count * size), _compiled(_search_levels if bits == 4 else _search_steps)
    table = torch.tensor(_LEVELS) if bits == 4 else None

    def work(start: int) -> None:
        chunk = slice(start, start + step)
        values = torch.zeros(codes[chunk].shape, dtype=torch.float32)  # a zero in the padding costs no error
        values[:, :width] = source[chunk]
        if not np.isfinite(values.numpy()).all():
            raise MorticeError(f"The weight {name} holds a value that is not finite.")
        results = codes[chunk].view(-1, size), scales[chunk].view(-1), zeros[chunk].view(-1)
        search(values.view(-1, size).numpy(), *(one.numpy() for one in results))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(work, range(0, rows, step)))
    groups = torch.arange(count * size)[cut] // size
    return Quantized(bits, codes[:, cut].contiguous(), scales, zeros, groups, table)


@cache
def _compiled(search: Callable[..., None]) -> Callable[..., None]:
    compiler = partial(numba.njit, nogil=True, error_model="numpy", fastmath=True)
    compiled: Callable[..., None] = cached(compiler, search, search.__name__)
    return compiled


def _search_steps(values: Any, codes: Any, scales: Any, zeros: Any) -> None:
    """For each row of `values`, the step and zero point whose least-squares fit leaves the least error."""
    top, nought, half = np.float32(255), np.float32(0), np.float32(0.5)
    for group in range(len(values)):
        weights, low, high = values[group], nought, nought
        for i in range(len(weights)):
            low, high = min(low, weights[i]), max(high, weights[i])
        span = max(high - low, np.float32(1e-30))
        best_fit, best_inverse, best_zero, best_scale = nought, nought, nought, nought
        for stretch in _STRETCHES:
            inverse = (top + stretch) / span
            centred = np.floor(half * (top - (high + low) * inverse))
            for shift in range(2):
                zero = min(max(centred + np.float32(shift), nought), top)
                product, square = nought, np.float32(1e-30)
                for i in range(len(weights)):
                    code = min(max(np.rint(weights[i] * inverse), -zero), top - zero)
                    product += code * weights[i]
                    square += code * code
                scale = product / square
                if scale * product > best_fit:
                    best_fit, best_scale = scale * product, scale
                    best_inverse, best_zero = inverse, zero
        for i in range(len(weights)):
            codes[group, i] = np.int32(min(max(np.rint(weights[i] * best_inverse) + best_zero, nought), top))
        scales[group], zeros[group] = best_scale, np.int32(best_zero)


def _search_levels(values: Any, codes: Any, scales: Any, zeros: Any) -> None:
    """For each row of `values`, the signed scale of `_LEVELS` whose fit leaves the least error."""
    nought = np.float32(0)
    for group in range(len(values)):
        weights, low, high = values[group], nought, np.float32(1e-30)
        for i in range(len(weights)):
            low, high = min(low, weights[i]), max(high, weights[i])
        best_fit, best_inverse, best_scale = nought, nought, nought
        for reach in _REACHES:
            inverse = reach / (high if high >= -low else low)
            product, square = nought, np.float32(1e-30)
            for i in range(len(weights)):
                place, level = weights[i] * inverse, _LEVELS[0]
                for edge in range(15):  # comparisons vectorise, and a search does not
                    level = _LEVELS[edge + 1] if place > _EDGES[edge] else level
                product += level * weights[i]
                square += level * level
            scale = product / square
            if scale * product > best_fit:
                best_fit, best_inverse, best_scale = scale * product, inverse, scale
        for i in range(len(weights)):
            place, code = weights[i] * best_inverse, np.int32(0)
            for edge in range(15):
                code = np.int32(edge + 1) if place > _EDGES[edge] else code
            codes[group, i] = code
        scales[group], zeros[group] = best_scale, 0
