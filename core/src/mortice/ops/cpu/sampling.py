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
    stack_floats,
    store,
    threaded,
)

_BITS_OF_ONE = 0x3F800000
_STRETCH = 16 * LANES
_FIRST_STEP = 4 << 23
"""A factor of 16."""
_CANDIDATES = 8192
_candidate_room = stack_floats(_CANDIDATES)


@compiled
def _from_bits(bits: int) -> float:
    return float(np.int32(bits).view(np.float32))


@compiled
def _sum_from(weights: Pointer, size: int, floor: float, count: bool) -> float:
    """The sum, or the number, of the weights that reach `floor`."""
    total = broadcast(0)
    for i in range(0, size, LANES):
        weight = load(weights + i, size - i)
        total += if_at_least(weight, floor, broadcast(1) if count else weight, 0)
    return float(lane_sum(total))


@compiled
def _gather_from(weights: Pointer, size: int, floor: float, out: Pointer) -> int:
    """Copy the weights that reach `floor`, and give their number, or `_CANDIDATES` if there are too many."""
    found = 0
    for start in range(0, size, _STRETCH):
        end = min(start + _STRETCH, size)
        if found + _STRETCH >= _CANDIDATES:
            return _CANDIDATES
        for i in range(start, end if _sum_from(weights + start, end - start, floor, True) else start):
            out[found] = weights[i]
            found += weights[i] >= floor
    return found


@compiled
def _highest_floor(weights: Pointer, size: int, needed: float, count: bool) -> float:
    """The highest floor that leaves `needed`. Positive floats are in the order of their bits."""
    low, high, few = _BITS_OF_ONE - _FIRST_STEP, _BITS_OF_ONE, _candidate_room()
    while low > 0 and _sum_from(weights, size, _from_bits(low), count) < needed:
        low, high = max(0, low - 2 * (high - low + 1)), low - 1
    found = _gather_from(weights, size, _from_bits(low), few)
    if found < _CANDIDATES:  # the search then reads only what may be kept
        return _bisect(few, found, needed, count, low, high)
    return _bisect(weights, size, needed, count, low, high)


@compiled
def _bisect(weights: Pointer, size: int, needed: float, count: bool, low: int, high: int) -> float:
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_from(weights, size, _from_bits(middle), count) >= needed:
            low = middle
        else:
            high = middle - 1
    return _from_bits(low)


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
def penalise(
    thread: int,
    threads: int,
    logits: int,
    size: int,
    pairs: int,
    count: int,
    seen: int,
    bias: int,
    penalties: int,
) -> None:
    for pair in range(thread, count, threads):
        place, request = pointer(pairs, I32)[2 * pair], pointer(pairs, I32)[2 * pair + 1]
        row, own = pointer(logits, F32) + place * size, pointer(penalties, F32) + 3 * request
        twice, offsets = pointer(seen, F32) + request * size, pointer(bias, F32) + request * size
        for start in range(0, size, _STRETCH):
            end = min(start + _STRETCH, size)
            for token in range(start, end if _sum_from(twice + start, end - start, 1.0, True) else start):
                if twice[token]:
                    x, said = row[token], twice[token] // 2
                    row[token] = (x / own[0] if x > 0 else x * own[0]) - said * own[1] - min(said, 1) * own[2]
        for i in range(0, size, LANES):
            store(row + i, load(row + i, size - i) + load(offsets + i, size - i), size - i)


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
