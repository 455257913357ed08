"""A linear layer over bfloat16 weights that take three quarters of the memory, and lose no bit.

All but about one weight in 10,000 lie within 16 powers of two of their output's largest, and are stored as
`twelve_bits`. The others are listed beside them, as patches. A panel is int32 words: each column's floor,
twice in a word; the number of patches, and a place and a float32 value for each; then the codes.
"""

from typing import Any

import numpy as np
import torch

from mortice.ops.cpu.linear import LINE, Block, Job, Tile, copy_column, multiply_tile, over_panels, place_row
from mortice.ops.cpu.twelve_bits import EXPONENTS, LINES, MANTISSA_BITS, STEPS, decode, encode, multiply_codes
from mortice.plugin.simd import (
    ELEMENTS,
    F32,
    I32,
    LANES,
    PANEL,
    Element,
    Pointer,
    broadcast,
    if_at_least,
    inlined,
    lane_numbers,
    load,
    load_everywhere,
    maximum,
    pointer,
    size_of,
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


_head_words = inlined(head_words)


def panel_words(depth: int) -> int:
    return head_words(depth) + depth // STEPS * LINES * LANES


def most_patches(depth: int) -> int:
    return (head_words(depth) - PATCHES) // 2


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
def pack(thread: int, threads: int, source: int, panels: int, inputs: int, depth: int, out: int) -> None:
    """`source` is bfloat16 [panels, depth / 2, PANEL, 2]. Patches that have no room are still counted."""
    head = _head_words(depth)
    for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
        pairs = pointer(source, BFLOAT16) + panel * depth * PANEL
        words = pointer(out, I32) + panel * (head + depth // STEPS * LINES * LANES)
        _choose_floors(words, pairs, depth)
        at = PATCHES
        for first in range(0, depth, STEPS):
            if encode(words + (head + first // STEPS * LINES * LANES), pairs + first * PANEL, words):
                continue
            for place in range(first * PANEL, min(first + STEPS, inputs) * PANEL):
                k, column = divmod(place, PANEL)
                bits = pairs[(k // 2 * PANEL + column) * 2 + k % 2]
                if not 0 <= (bits & 0x7FFF) - (words[column] & 0xFFFF) < EXPONENTS << MANTISSA_BITS:
                    if at < head:
                        words[at], words[at + 1] = place, bits << 16
                    at += 2
        words[COUNT] = (at - PATCHES) // 2


@inlined
def _as_float(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@inlined
def _patch(out: Pointer, words: Pointer, first: int, depth: int, together: int) -> None:
    """Mend a decoded slab, whose inputs lie `together` at a time."""
    for at in range(PATCHES, PATCHES + 2 * words[COUNT], 2):
        k, column = divmod(words[at] - first * PANEL, PANEL)
        if 0 <= k < depth:
            place = (k - k % together) * PANEL + column * together + k % together
            store(out + place, broadcast(_as_float(words[at + 1])), 1)


@inlined
def _patch_sums(tile: Tile, words: Pointer) -> None:
    for at in range(PATCHES, PATCHES + 2 * words[COUNT], 2):
        k, column = divmod(words[at] - tile.first * PANEL, PANEL)
        missing, lane = _as_float(words[at + 1]) - _as_float(words[column] << 16), column % LANES
        alone = if_at_least(lane_numbers(), lane, if_at_least(lane_numbers(), lane + 1, 0, missing), 0)
        for row in range(tile.height if 0 <= k < tile.depth else 0):
            sums, x = tile.sums + (row * PANEL + column - lane), tile.rows + (row * tile.stride + k)
            store(sums, load(sums, LANES) + alone * load_everywhere(x), LANES)


@inlined
def _multiply(form: tuple[int, int], block: Block, tile: Tile, address: int) -> None:
    """The first tile decodes the slab beside its own arithmetic, and keeps it for any others."""
    if tile.number:
        multiply_tile(tile, block.spare, None)
        return
    (head, together), words, kept = form, pointer(address, I32), block.tiles > 1
    _, height, a, stride, first, depth, sums, ahead, step = tile
    b = words, words + (head + first // STEPS * LINES * LANES), block.spare
    multiply_codes(
        height, sums, PANEL, a, stride, b, kept * PANEL, depth, first > 0, ahead, ahead + LINE, step
    )
    _patch_sums(tile, words)
    if kept:
        _patch(block.spare, words, first, depth, together)


_work = over_panels(place_row, _multiply)


@threaded
def linear(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    job = Job(*fields)
    _work(thread, threads, job, (_head_words(job.depth), 4 // size_of(operand)), element, operand)


@threaded
def embed(thread: int, threads: int, operand: Element, tokens: int, scale: float, *fields: Any) -> None:
    """Write the weights of the listed outputs to `out`."""
    job, together = Job(*fields), 4 // size_of(operand)
    spare = pointer(job.scratch + thread * job.scratch_bytes, operand)
    for i in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        number, column = divmod(pointer(tokens, I32)[i], PANEL)
        words = pointer(job.weight + number * job.panel_bytes, I32)
        for k in range(0, job.depth, STEPS):
            decode(spare + k * PANEL, words + (_head_words(job.depth) + k // STEPS * LINES * LANES), words)
        _patch(spare, words, 0, job.depth, together)
        copy_column(pointer(job.out, F32) + i * job.inputs, spare, column, job.inputs, together, scale)
