# mypy: allow-untyped-decorators
"""Sampling with no sort and no synchronisation: top-k and top-p find their least weight by bisection."""

import triton
import triton.language as tl

from mortice.ops import reference
from mortice.ops.gpu.overlap import await_inputs

TEMPERATURE, TOP_K, TOP_P = (
    tl.constexpr(i) for i in (reference.TEMPERATURE, reference.TOP_K, reference.TOP_P)
)
MIN_P, UNIFORM, NOT_FINITE = (
    tl.constexpr(i) for i in (reference.MIN_P, reference.UNIFORM, reference.NOT_FINITE)
)
CONTROLS, FORBIDDEN = tl.constexpr(reference.CONTROLS), tl.constexpr(reference.FORBIDDEN)
SUMMARY = tl.constexpr(4)
"""For each block of a row: its largest logit (NaN if any is not finite), where that is, and its weight."""


@triton.jit(do_not_specialize_on_alignment=["rows", "allowed"])
def forbid(
    logits: tl.tensor,
    rows: tl.tensor,
    allowed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Only writes the logits, and only the forbidden ones."""
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    word = tl.load(allowed + index * ((SIZE + 31) // 32) + token // 32, token < SIZE, -1)
    logits += tl.load(rows + index).to(tl.int64) * SIZE
    tl.store(logits + token, FORBIDDEN, (word >> token % 32) & 1 == 0)


@triton.jit
def summarise(
    logits: tl.tensor,
    controls: tl.tensor,
    summaries: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Many programs read a row once. Without top-k, top-p or min-p, `draw` then reads only one block."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    x = tl.load(logits + row * SIZE + token, token < SIZE, float("-inf"))
    largest = tl.max(x)
    temperature = tl.load(controls + row * CONTROLS + TEMPERATURE)
    summary = summaries + (row * tl.num_programs(1) + tl.program_id(1)) * SUMMARY
    tl.store(summary, largest + tl.sum(tl.where(token < SIZE, x * 0, 0.0)))
    tl.store(summary + 1, tl.min(tl.where(x == largest, token, SIZE)).to(tl.float32))
    tl.store(summary + 2, tl.sum(tl.exp((x - largest) * (1 / tl.maximum(temperature, 1e-6)))))


@triton.jit
def _weights(
    logits: tl.tensor, token: tl.tensor, largest: tl.tensor, sharpness: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.exp((tl.load(logits + token, token < SIZE, float("-inf")) - largest) * sharpness)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    low: tl.tensor,
    kept: tl.tensor,
    needed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The highest floor from `low` up that leaves `needed` of the weights' number or sum, and their sum."""
    high = tl.full([], 1.0, tl.float32)
    while low < high:
        # Positive floats are in the order of their bits.
        middle = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) // 2
        floor = middle.to(tl.float32, bitcast=True)
        mass, number = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        least_kept, most_dropped = tl.full([BLOCK], 1.0, tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, SIZE, BLOCK):
            weight = _weights(logits, start + tl.arange(0, BLOCK), largest, sharpness, SIZE)
            keeps = weight >= floor
            mass += tl.where(keeps, weight, 0.0)
            number += keeps.to(tl.float32)
            least_kept = tl.minimum(least_kept, tl.where(keeps, weight, 1.0))
            most_dropped = tl.maximum(most_dropped, tl.where(keeps, 0.0, weight))
        # Moving a bound on to the nearest real weight ends the search in about half the passes.
        if tl.sum(number if COUNT else mass) >= needed:
            low, kept = tl.min(least_kept), tl.sum(mass)
        else:
            high = tl.max(most_dropped)
    return low, kept


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first place of some weight at which the running sum passes `target`, and what is left of that."""
    place, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    # The last that starts at or before the target, which rounding cannot carry past the end.
    found = tl.max(tl.where((weights > 0) & (before <= target), place, -1))
    found = tl.maximum(found, tl.min(tl.where(weights > 0, place, weights.shape[0] - 1)))
    return found, target - tl.sum(tl.where(place == found, before, 0.0))


@triton.jit
def draw(
    logits: tl.tensor,
    controls: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    count: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    logits, controls = logits + row * SIZE, controls + row * CONTROLS
    summary = summaries + (row * count + block) * SUMMARY
    await_inputs(OVERLAP)
    tops = tl.load(summary, block < count, float("-inf"))
    largest, temperature = tl.max(tops), tl.load(controls + TEMPERATURE)
    token = tl.min(tl.where(tops == largest, tl.load(summary + 1, block < count, SIZE), SIZE)).to(tl.int32)
    if tl.sum((tops != tops).to(tl.int32)) > 0:
        token = tl.full([], NOT_FINITE, tl.int32)
    elif temperature > 0:
        sharpness, top_k, top_p = 1 / temperature, tl.load(controls + TOP_K), tl.load(controls + TOP_P)
        masses = tl.load(summary + 2, block < count, 0.0) * tl.exp((tops - largest) * sharpness)
        floor, kept = tl.full([], 0.0, tl.float32), tl.sum(masses)
        if (top_k > 0) & (top_k < SIZE):
            floor, kept = _highest_floor(
                logits, largest, sharpness, floor, kept, top_k, SIZE, SEARCH_BLOCK, True
            )
        if top_p < 1:
            # Weights under this cannot add up to what the nucleus leaves out.
            floor = tl.maximum(floor, (1 - top_p) * kept / SIZE)
            floor, kept = _highest_floor(
                logits, largest, sharpness, floor, kept, top_p * kept, SIZE, SEARCH_BLOCK, False
            )
        floor = tl.maximum(floor, tl.load(controls + MIN_P))
        if floor > 0:
            reach = tl.exp((tops - largest) * sharpness) >= floor
            masses = tl.zeros([BLOCKS], tl.float32)
            for i in range(count):
                if tl.sum((reach & (block == i)).to(tl.int32)) > 0:
                    weight = _weights(logits, i * BLOCK + tl.arange(0, BLOCK), largest, sharpness, SIZE)
                    masses = tl.where(block == i, tl.sum(tl.where(weight >= floor, weight, 0.0)), masses)
        chosen, left = _first_past(masses, tl.load(controls + UNIFORM) * tl.sum(masses))
        weight = _weights(logits, chosen * BLOCK + tl.arange(0, BLOCK), largest, sharpness, SIZE)
        offset, _ = _first_past(tl.where(weight >= floor, weight, 0.0), left)
        token = chosen * BLOCK + offset
    tl.store(tokens + row, token)
