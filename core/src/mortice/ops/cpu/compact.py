"""bfloat16 weights that take three quarters of the memory, and lose no bit.

All but about one weight in 10,000 lie within 16 powers of two of their output's largest, and are stored as
`twelve_bits`. The others are listed beside them, as patches. A panel is int32 words: each column's floor,
twice in a word; the number of patches, and a place and a float32 value for each; then the codes.
"""

import numpy as np
import torch

from mortice.ops.cpu.panels import LINE, Tile
from mortice.ops.cpu.twelve_bits import (
    EXPONENTS,
    GROUP_WORDS,
    MANTISSA_BITS,
    STEPS,
    decode,
    encode,
    multiply_codes,
    multiply_pairs,
)
from mortice.plugin.simd import (
    ELEMENTS,
    I32,
    LANES,
    PANEL,
    TILE_ROWS,
    WIDE_ROWS,
    Pointer,
    Vector,
    broadcast,
    if_at_least,
    inlined,
    lane_numbers,
    load,
    load_everywhere,
    maximum,
    pasted,
    pointer,
    stack_floats,
    store,
    threaded,
)

INPUTS_PER_PATCH = 16
"""A layer that needs more patches in any panel is not stored so."""
COUNT, PATCHES = PANEL, PANEL + 2
BFLOAT16 = ELEMENTS[torch.bfloat16]
_room_for_largest = stack_floats(2 * PANEL)


def head_words(depth: int) -> int:
    return PANEL + (2 * depth // INPUTS_PER_PATCH // LANES + 1) * LANES


def panel_words(depth: int) -> int:
    return head_words(depth) + depth // STEPS * GROUP_WORDS


def most_patches(depth: int) -> int:
    return (head_words(depth) - PATCHES) // 2


@inlined
def _among_pairs(k: int, column: int) -> int:
    return (k // 2 * PANEL + column) * 2 + k % 2


@inlined
def _choose_floors(words: Pointer, pairs: Pointer, depth: int) -> None:
    largest = _room_for_largest()
    for lane in range(0, 2 * PANEL, LANES):
        high = low = broadcast(0)
        for k in range(0, depth, 2):
            x = load(pairs + (k * PANEL + lane), LANES)
            high, low = maximum(high, x), maximum(low, 0 - x)
        store(largest + lane, maximum(high, low), LANES)
    for column in range(PANEL):
        exponent = int(np.float32(max(largest[2 * column], largest[2 * column + 1])).view(np.int32)) >> 23
        words[column] = (max(exponent + 1 - EXPONENTS, 0) << MANTISSA_BITS) * 0x1_0001


@threaded
def pack(
    thread: int, threads: int, source: int, panels: int, inputs: int, depth: int,
    head: int, stride: int, out: int,
) -> None:  # fmt: skip
    """`source` is bfloat16 [panels, depth / 2, PANEL, 2]. Patches that have no room are still counted."""
    for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
        pairs = pointer(source, BFLOAT16) + panel * depth * PANEL
        words = pointer(out, I32) + panel * stride
        _choose_floors(words, pairs, depth)
        at = PATCHES
        for first in range(0, depth, STEPS):
            if encode(words + (head + first // STEPS * GROUP_WORDS), pairs + first * PANEL, words):
                continue
            for place in range(first * PANEL, min(first + STEPS, inputs) * PANEL):
                k, column = divmod(place, PANEL)
                bits = pairs[_among_pairs(k, column)]
                if not 0 <= (bits & 0x7FFF) - (words[column] & 0xFFFF) < EXPONENTS << MANTISSA_BITS:
                    if at < head:
                        words[at], words[at + 1] = place, bits << 16
                    at += 2
        words[COUNT] = (at - PATCHES) // 2


@inlined
def _as_float(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@inlined
def _patch(out: Pointer, words: Pointer, first: int, depth: int) -> None:
    """Mend a decoded slab."""
    for at in range(PATCHES, PATCHES + 2 * words[COUNT], 2):
        k, column = divmod(words[at] - first * PANEL, PANEL)
        if 0 <= k < depth:
            out[_among_pairs(k, column)] = words[at + 1] >> 16


@inlined
def _in_lane(lane: int, bits: int) -> Vector:
    return if_at_least(lane_numbers(), lane, if_at_least(lane_numbers(), lane + 1, 0, _as_float(bits)), 0)


@inlined
def _patch_sums(tile: Tile, rows: int, words: Pointer) -> None:
    for at in range(PATCHES, PATCHES + 2 * words[COUNT], 2):
        k, column = divmod(words[at] - tile.first * PANEL, PANEL)
        lane = column % LANES
        floor, weight = _in_lane(lane, words[column] << 16), _in_lane(lane, words[at + 1])
        for row in range(rows if 0 <= k < tile.depth else 0):
            sums = tile.sums + (row * PANEL + column - lane)
            x = load_everywhere(tile.rows + (row * tile.stride + k))
            store(sums, load(sums, LANES) - floor * x + weight * x, LANES)


@inlined
def decode_slab(words: Pointer, head: int, first: int, depth: int, out: Pointer) -> None:
    """To bfloat16 [depth / 2, PANEL, 2]."""
    for k in range(0, depth, STEPS):
        decode(out + k * PANEL, words + (head + (first + k) // STEPS * GROUP_WORDS), words)
    _patch(out, words, first, depth)


@pasted
def multiply(tile: Tile, words: Pointer, head: int, spare: int, only_tile: bool) -> None:
    """The first rows decode the slab beside their own arithmetic, and keep that if others follow.

    In narrow registers that is slower than decoding apart, unless memory is what the rows wait on.
    """
    number, height, a, stride, first, depth, sums, ahead, step = tile
    apart = WIDE_ROWS < TILE_ROWS and not only_tile
    if apart and not number:
        decode_slab(words, head, first, depth, pointer(spare, BFLOAT16))
    if number or apart:
        multiply_pairs(
            height, sums, PANEL, a, stride, pointer(spare, I32), 0, depth, first > 0, ahead, None, step
        )
        return
    rows = min(height, WIDE_ROWS) if WIDE_ROWS < TILE_ROWS else height
    alone, pairs = only_tile and rows == height, pointer(spare, I32)
    b, pace = (words, words + (head + first // STEPS * GROUP_WORDS), pairs), 0 if alone else LANES
    multiply_codes(rows, sums, PANEL, a, stride, b, pace, depth, first > 0, ahead, ahead + LINE, step)
    _patch_sums(tile, rows, words)
    if not alone:
        _patch(pointer(spare, BFLOAT16), words, first, depth)
    if rows < height:
        sums, a = sums + rows * PANEL, a + rows * stride
        multiply_pairs(height - rows, sums, PANEL, a, stride, pairs, 0, depth, first > 0, None, None, 0)
