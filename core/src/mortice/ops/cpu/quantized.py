"""A linear layer over quantised weights, in the layout of `ops.quantized`.

A few rows are multiplied by the codes as they are read. For more, each slab is first unpacked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mortice.ops.cpu.linear import Job, blocking, finish, job_of, read_row
from mortice.ops.cpu.panels import Block, Tile, multiply_tile, over_panels, place_row
from mortice.ops.quantized import ZERO_MASK
from mortice.plugin.simd import (
    F32,
    I32,
    LANES,
    PANEL,
    PICKS_BYTES_FASTER,
    TILE_ROWS,
    WIDE_ROWS,
    Element,
    Pointer,
    Vector,
    broadcast,
    compiled,
    lane_sum,
    load,
    load_field,
    load_masked_floats,
    look_up,
    look_up_bytes,
    pasted,
    pointer,
    prefetch,
    stack_floats,
    store,
    store_steps,
    threaded,
)

FEW_ROWS = 3
PREFETCH_WORDS = 1024
BYTE_STEPS = 128
"""Times this, the table of `int4` is signed bytes."""
_panel_room = stack_floats(PANEL)


class Codes(NamedTuple):
    bits: int
    group: int
    groups: int
    table: int
    order: int


def _decoders(
    bits: int, tabled: bool, in_bytes: bool = False
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two loops over a panel, with the width of a code as a constant."""
    per_word, unit = 32 // bits, 2.0**-24 / BYTE_STEPS if in_bytes else 1.0

    @compiled
    def value(table: Vector, words: Pointer, place: int) -> Vector:
        if in_bytes:
            return look_up_bytes(table * BYTE_STEPS, words, place * bits)
        if tabled:
            return look_up(table, words, place * bits)
        return load_field(words, place * bits, 2**bits - 1)

    @compiled
    def multiply(
        codes: Codes, table: Vector, words: Pointer, x: Pointer, totals: Pointer, out: Pointer
    ) -> None:
        """`totals` has each group's sum of `x`, by which the zero points count."""
        left = right = broadcast(0)
        for group in range(codes.groups):
            head = words
            a = b = c = d = broadcast(0)  # four sums, so that no product waits for the last
            for _ in range(codes.group // per_word):
                words = words + PANEL
                prefetch(words + PREFETCH_WORDS)
                prefetch(words + (PREFETCH_WORDS + LANES))
                for place in range(0, per_word, 2):
                    a += value(table, words, place) * x[place]
                    b += value(table, words + LANES, place) * x[place]
                    if WIDE_ROWS < TILE_ROWS:  # in narrow registers, four sums would spill
                        a += value(table, words, place + 1) * x[place + 1]
                        b += value(table, words + LANES, place + 1) * x[place + 1]
                    else:
                        c += value(table, words, place + 1) * x[place + 1]
                        d += value(table, words + LANES, place + 1) * x[place + 1]
                x = x + per_word
            left += (a + c - _zero(head) * totals[group]) * _scale(head)
            right += (b + d - _zero(head + LANES) * totals[group]) * _scale(head + LANES)
            words = words + PANEL
        store(out, left * unit, LANES)
        store(out + LANES, right * unit, LANES)

    @compiled
    def unpack(codes: Codes, table: Vector, words: Pointer, groups: int, out: Pointer) -> None:
        lines = codes.group // per_word
        for _ in range(groups):
            for column in range(0, PANEL, LANES):
                scale = _scale(words + column) * unit
                offset = _zero(words + column) * scale
                for line in range(lines):
                    own = words + ((line + 1) * PANEL + column)
                    prefetch(own + PREFETCH_WORDS)
                    for place in range(0, per_word, 2):
                        first, second = value(table, own, place), value(table, own, place + 1)
                        steps = out + (line * per_word + place) * PANEL
                        store_steps(steps, column, first * scale - offset, second * scale - offset)
            words, out = words + (lines + 1) * PANEL, out + codes.group * PANEL

    return multiply, unpack


@compiled
def _scale(head: Pointer) -> Vector:
    return load_masked_floats(head, ~ZERO_MASK)


@compiled
def _zero(head: Pointer) -> Vector:
    return load_field(head, 0, ZERO_MASK)


_multiply_4, _unpack_4 = _decoders(4, tabled=False)
_multiply_8, _unpack_8 = _decoders(8, tabled=False)
_multiply_table, _unpack_table = _decoders(4, tabled=True)
_multiply_bytes, _unpack_bytes = _decoders(4, tabled=True, in_bytes=True)


@compiled
def _place_row(
    job: Job, codes: Codes, element: Element, row: int, out: Pointer, depth: int, spare: Pointer
) -> None:
    """A row of inputs in the order of the codes. `spare` has room for another."""
    if codes.order:
        read_row(job, element, row, spare + 1)
        spare[0] = 0
        for place in range(depth):
            out[place] = spare[pointer(codes.order, I32)[place] + 1]
    else:
        place_row(job, codes, element, row, out, depth, spare)


@compiled
def _table(codes: Codes) -> Vector:
    return load(pointer(codes.table, F32), LANES if codes.table else 0)


@compiled
def _is_bytes(codes: Codes) -> bool:
    if not codes.table:
        return False
    fits = True
    for i in range(LANES):
        level = pointer(codes.table, F32)[i] * BYTE_STEPS
        fits &= (level == np.floor(level)) & (-128 <= level < 128)
    return fits


@compiled
def _few_rows(thread: int, threads: int, job: Job, codes: Codes, element: Element) -> None:
    depth, table, sums = job.place.depth, _table(codes), _panel_room()
    _, stride, panels = blocking(job, depth + codes.groups)
    rows = pointer(job.scratch + thread * job.scratch_bytes, F32)
    for row in range(job.rows):
        x = rows + row * stride
        _place_row(job, codes, element, row, x, depth, x + stride)
        for group in range(codes.groups):
            total = broadcast(0)
            for place in range(group * codes.group, (group + 1) * codes.group, LANES):
                total += load(x + place, LANES)
            x[depth + group] = lane_sum(total)

    for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
        words = pointer(job.place.weight + panel * job.place.panel_bytes, I32)
        for row in range(job.rows):
            x = rows + row * stride
            if PICKS_BYTES_FASTER and _is_bytes(codes):
                _multiply_bytes(codes, table, words, x, x + depth, sums)
            elif codes.table:
                _multiply_table(codes, table, words, x, x + depth, sums)
            elif codes.bits == 4:
                _multiply_4(codes, table, words, x, x + depth, sums)
            else:
                _multiply_8(codes, table, words, x, x + depth, sums)
            finish(job, element, sums, row, 1, panel)


@pasted
def _unpack_and_multiply(codes: Codes, block: Block, tile: Tile, address: int) -> None:
    if not tile.number:
        words = (
            pointer(address, I32) + tile.first // codes.group * (1 + codes.group * codes.bits // 32) * PANEL
        )
        table, groups = _table(codes), tile.depth // codes.group
        if PICKS_BYTES_FASTER and _is_bytes(codes):
            _unpack_bytes(codes, table, words, groups, block.spare)
        elif codes.table:
            _unpack_table(codes, table, words, groups, block.spare)
        elif codes.bits == 4:
            _unpack_4(codes, table, words, groups, block.spare)
        else:
            _unpack_8(codes, table, words, groups, block.spare)
    multiply_tile(tile, block.spare, None)


_work = over_panels(_place_row, _unpack_and_multiply)


@threaded
def linear(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    """`fields` are those of `Codes`, and then a `Job`'s."""
    codes, job = Codes(*fields[:5]), job_of(fields[5:])
    if job.rows <= FEW_ROWS:
        _few_rows(thread, threads, job, codes, element)
    else:
        _work(thread, threads, job, codes, element, operand)
