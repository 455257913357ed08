"""Sampling with no sort: top-k and top-p each find their least weight by bisection."""

import numpy as np

from mortice.ops.reference import CONTROLS, FORBIDDEN, MIN_P, NOT_FINITE, TEMPERATURE, TOP_K, TOP_P, UNIFORM
from mortice.plugin.simd import (
    F32,
    I32,
    LANES,
    LOG2_E,
    Pointer,
    broadcast,
    compiled,
    exp2,
    if_at_least,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    pointer,
    store,
    threaded,
)

_BITS_OF_ONE = 0x3F800000
_STRETCH = 16 * LANES


@compiled
def _sum_from(weights: Pointer, size: int, floor: float, count: bool) -> float:
    """The sum, or the number, of the weights that reach `floor`."""
    total = broadcast(0)
    for i in range(0, size, LANES):
        weight = load(weights + i, size - i)
        total += if_at_least(weight, floor, broadcast(1) if count else weight, 0)
    return float(lane_sum(total))


@compiled
def _highest_floor(weights: Pointer, size: int, needed: float, count: bool) -> float:
    """The highest floor that leaves `needed`. Positive floats are in the order of their bits."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_from(weights, size, float(np.int32(middle).view(np.float32)), count) >= needed:
            low = middle
        else:
            high = middle - 1
    return float(np.int32(low).view(np.float32))


@compiled
def _draw(weights: Pointer, size: int, floor: float, uniform: float) -> int:
    total = 0.0
    for start in range(0, size, _STRETCH):
        total += _sum_from(weights + start, min(_STRETCH, size - start), floor, False)
    left, token = uniform * total, 0
    for start in range(0, size, _STRETCH):
        stretch = _sum_from(weights + start, min(_STRETCH, size - start), floor, False)
        if left < stretch:
            for i in range(start, min(start + _STRETCH, size)):
                if left >= 0 and weights[i] >= floor and weights[i] > 0:
                    left, token = left - weights[i], i
            break
        left -= stretch
    return token


@compiled
def _sample_row(logits: Pointer, size: int, controls: Pointer) -> int:
    largest_so_far, poison = broadcast(logits[0]), broadcast(0)
    for i in range(0, size, LANES):
        x = load(logits + i, size - i)
        largest_so_far = maximum(largest_so_far, if_at_least(lane_numbers(), size - i, logits[0], x))
        poison += x * 0
    if lane_sum(poison) != 0:
        return NOT_FINITE
    largest = lane_max(largest_so_far)
    if controls[TEMPERATURE] == 0:
        token = 0
        while token + _STRETCH < size and _sum_from(logits + token, _STRETCH, largest, True) == 0:
            token += _STRETCH
        while logits[token] != largest:
            token += 1
        return token

    for i in range(0, size, LANES):
        store(
            logits + i,
            exp2((load(logits + i, size - i) - largest) * (LOG2_E / controls[TEMPERATURE])),
            size - i,
        )
    floor = 0.0
    if 0 < controls[TOP_K] < size:
        floor = _highest_floor(logits, size, float(controls[TOP_K]), True)
    if controls[TOP_P] < 1:
        nucleus = controls[TOP_P] * _sum_from(logits, size, floor, False)
        floor = max(floor, _highest_floor(logits, size, nucleus, False))
    return _draw(logits, size, max(floor, controls[MIN_P]), controls[UNIFORM])


@threaded
def sample(thread: int, threads: int, logits: int, rows: int, size: int, controls: int, tokens: int) -> None:
    for row in range(thread, rows, threads):
        token = _sample_row(pointer(logits, F32) + row * size, size, pointer(controls, F32) + row * CONTROLS)
        pointer(tokens, I32)[row] = token


@threaded
def forbid(thread: int, threads: int, logits: int, size: int, rows: int, count: int, allowed: int) -> None:
    words = -(-size // 32)
    for i in range(thread, count, threads):
        row, mask = pointer(logits, F32) + pointer(rows, I32)[i] * size, pointer(allowed, I32) + i * words
        for word in range(words):
            bits, start = mask[word], 32 * word
            if bits == 0:
                store(row + start, broadcast(FORBIDDEN), size - start)
                store(row + (start + LANES), broadcast(FORBIDDEN), size - start - LANES)
            elif bits != -1:
                for bit in range(min(32, size - start)):
                    row[start + bit] = row[start + bit] if bits >> bit & 1 else np.float32(FORBIDDEN)
