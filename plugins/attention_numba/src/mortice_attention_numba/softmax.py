"""A row's running softmax. Its state is `width` weighted sums, a vector of partial sums of the weights,
and in every lane the reference: the score, in base 2, that has a weight of 1.
"""

import math

from mortice.plugin.simd import (
    LANES,
    PANEL,
    TILE_ROWS,
    Pointer,
    Vector,
    broadcast,
    exp2,
    exp2_for,
    if_at_least,
    inlined,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    sigmoid,
    stack_floats,
    store,
    store_both,
)

STATE_EXTRA = 2 * LANES
HEAVIEST = 2.0**24
"""Weights up to this lose nothing, and leave their sums far from overflow."""
_room_for_totals = stack_floats(TILE_ROWS * LANES)
LOWEST = -3e38
"""The reference before any key. It is finite, so that differences of it are too."""


@inlined
def begin(state: Pointer, width: int, sink: float) -> None:
    """A sink, in base 2, is a first key with no value. `LOWEST` stands for none."""
    for i in range(0, width, LANES):
        store(state + i, broadcast(0), LANES)
    store(state + width, broadcast((sink > LOWEST) / LANES), LANES)
    store(state + (width + LANES), broadcast(sink), LANES)


@inlined
def bend(scores: Pointer, count: int, scale: float, soft_cap: float, slope: float, distance: int) -> None:
    """Scale and cap the scores, and add ALiBi for a first key that lies `distance` after the query."""
    for i in range(0, count, LANES):
        x = load(scores + i, LANES) * scale
        if soft_cap:
            x = (sigmoid(x * (2 / soft_cap)) * 2 - 1) * soft_cap
        store(scores + i, x + (lane_numbers() + (distance + i)) * slope, LANES)


@inlined
def mask(scores: Pointer, count: int, first: int, end: int) -> None:
    for i in range(0, min(first, count), LANES):
        store(scores + i, if_at_least(lane_numbers(), first - i, load(scores + i, LANES), -math.inf), LANES)
    for i in range(max(end, 0) & -LANES, count, LANES):
        store(scores + i, if_at_least(lane_numbers(), end - i, -math.inf, load(scores + i, LANES)), LANES)


@inlined
def _raise_reference(state: Pointer, width: int, scores: Pointer, count: int, factor: float) -> None:
    """Make room in a state for these scores times `factor`, which is positive."""
    low = high = broadcast(-math.inf)
    for i in range(0, count, PANEL):
        low, high = maximum(low, load(scores + i, LANES)), maximum(high, load(scores + (i + LANES), LANES))
    before = load(state + (width + LANES), LANES)
    largest = maximum(before, broadcast(lane_max(maximum(low, high))) * factor)
    store(state + (width + LANES), largest, LANES)
    fade = exp2(before - largest)
    for i in range(0, width + LANES, LANES):
        store(state + i, load(state + i, LANES) * fade, LANES)


@inlined
def _exponentiate(scores: Pointer, count: int, factor: float, reference: Vector, weights: Pointer) -> Vector:
    total = broadcast(0)
    for i in range(0, count, PANEL):
        low = exp2_for(weights, load(scores + i, LANES) * factor - reference)
        high = exp2_for(weights, load(scores + (i + LANES), LANES) * factor - reference)
        store_both(weights + i, low, high)
        total += low + high
    return total


@inlined
def weigh(
    states: Pointer, width: int, scores: Pointer, weights: Pointer, stride: int,
    rows: int, count: int, factor: float, first: bool,
) -> None:  # fmt: skip
    """Turn a tile's scores, times `factor`, into weights. A loop's rows overlap in the processor.

    Later keys seldom score far above the `first`, so the references stay until they prove too low.
    """
    size, totals, stale = width + STATE_EXTRA, _room_for_totals(), first
    while True:
        for row in range(rows if stale else 0):
            _raise_reference(states + row * size, width, scores + row * stride, count, factor)
        heaviest = broadcast(0)
        for row in range(rows):
            sums, at = states + (row * size + width), row * stride
            total = _exponentiate(scores + at, count, factor, load(sums + LANES, LANES), weights + at)
            store(totals + row * LANES, total + load(sums, LANES), LANES)
            heaviest = maximum(heaviest, total)
        if stale or lane_max(heaviest) <= HEAVIEST:
            break
        stale = True
    for row in range(rows):
        store(states + (row * size + width), load(totals + row * LANES, LANES), LANES)


@inlined
def absorb(state: Pointer, other: Pointer, width: int) -> None:
    own, theirs = load(state + (width + LANES), LANES), load(other + (width + LANES), LANES)
    largest = maximum(own, theirs)
    store(state + (width + LANES), largest, LANES)
    own, theirs = exp2(own - largest), exp2(theirs - largest)
    for i in range(0, width + LANES, LANES):
        store(state + i, load(state + i, LANES) * own + load(other + i, LANES) * theirs, LANES)


@inlined
def conclude(state: Pointer, width: int, out: Pointer, size: int) -> float:
    """Write the row out, and give the sum of its weights."""
    total: float = lane_sum(load(state + width, LANES))
    inverse = 1 / broadcast(total)
    for i in range(0, size, LANES):
        store(out + i, load(state + i, LANES) * inverse, size - i)
    return total
