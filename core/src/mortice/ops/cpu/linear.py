"""A linear layer over packed weights, fused with the norm before it and the activation or addition after.

Weights are cut into panels of `PANEL` outputs, each contiguous along the inputs, so that a thread
reads its share of them as one stream. In a gated layer a panel is half gate and half up.
"""

import torch
from torch import Tensor

from mortice.ops.cpu.rows import copy, normalise
from mortice.plugin.simd import (
    F32,
    I32,
    LANES,
    PANEL,
    TILE_ROWS,
    Element,
    Pointer,
    Vector,
    compiled,
    load,
    multiply_packed,
    pointer,
    sigmoid,
    stack_floats,
    store,
    threaded,
)

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}
BLOCK_ELEMENTS = 160 * 1024
"""Inputs that a thread keeps in its L2 cache while the weights stream past."""
MIN_BLOCK_ROWS = 48
PREFETCH_ELEMENTS = 2048
_tile_room = stack_floats(TILE_ROWS * PANEL)


def to_panels(rows: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [panels, PANEL, ...], padded with zeros."""
    width = PANEL // (1 + gated)
    parts = rows.unflatten(0, (1 + gated, -1))
    if short := -parts.shape[1] % width:
        parts = torch.cat([parts, parts.new_zeros(len(parts), short, *parts.shape[2:])], dim=1)
    return torch.unflatten(parts, 1, (-1, width)).transpose(0, 1).flatten(1, 2)


def scratch_elements(inputs: int) -> int:
    """What one thread needs for a block of rows."""
    return max(BLOCK_ELEMENTS, MIN_BLOCK_ROWS * (inputs + 2 * PANEL))


@compiled
def _activate(x: Vector, activation: int) -> Vector:
    if activation == 0:
        return x
    # 0.5 * (1 + tanh(y)) is sigmoid(2 * y).
    return x * sigmoid(x if activation == 1 else x * (x * x * 0.044715 + 1) * 1.5957691216057308)


@compiled
def _finish(
    out: Pointer,
    outputs: int,
    sums: Pointer,
    rows: int,
    panel: int,
    bias: int,
    activation: int,
    gated: bool,
    add: bool,
) -> None:
    column = panel * (LANES if gated else PANEL)
    left = outputs - column
    for row in range(rows):
        first, second = load(sums + row * PANEL, LANES), load(sums + (row * PANEL + LANES), LANES)
        if bias:
            first += load(pointer(bias, F32) + panel * PANEL, LANES)
            second += load(pointer(bias, F32) + (panel * PANEL + LANES), LANES)
        place = out + (row * outputs + column)
        first = _activate(first, activation) * second if gated else _activate(first, activation)
        store(place, first + load(place, left) if add else first, left)
        if not gated:
            second, rest = _activate(second, activation), left - LANES
            store(place + LANES, second + load(place + LANES, rest) if add else second, rest)


@threaded
def linear(
    thread: int, threads: int, element: Element, operand: Element,
    x: int, rows: int, inputs: int, norm_weight: int, norm_bias: int, eps: float,
    weight: int, bias: int, activation: int, gated: bool,
    out: int, outputs: int, wide_out: bool, add: bool, scratch: int, scratch_size: int,
) -> None:  # fmt: skip
    """`x` is float32 if there is a norm, and `out` is if `wide_out`. Otherwise they are of `element`."""
    depth = inputs + inputs % 2
    stride = (inputs // PANEL + 1) * PANEL  # padded, so that rows do not share cache sets
    panels = -(-outputs // (LANES if gated else PANEL))
    blocks = -(-rows // (scratch_size // stride // TILE_ROWS * TILE_ROWS))
    block_rows = -(-rows // (blocks * TILE_ROWS)) * TILE_ROWS
    units = -(-rows // block_rows) * panels
    a, sums, prepared = pointer(scratch, operand) + thread * scratch_size, _tile_room(), -1

    for unit in range(units * thread // threads, units * (thread + 1) // threads):
        block, panel = divmod(unit, panels)
        top = block * block_rows
        count = min(block_rows, rows - top)
        if block != prepared:
            prepared = block
            for row in range(count):
                source = (top + row) * inputs
                if norm_weight:
                    normalise(
                        a + row * stride, pointer(x, F32) + source, inputs, norm_weight, norm_bias, eps, False
                    )
                else:
                    copy(a + row * stride, pointer(x, element) + source, inputs)
                a[row * stride + inputs] = 0

        size, tiles = depth * PANEL, -(-count // TILE_ROWS)
        b = pointer(weight, element) + panel * size
        for tile in range(tiles):
            if tiles == 1:  # it waits on memory, and looks just ahead
                ahead, apart, step = b + PREFETCH_ELEMENTS, PANEL, PANEL
            else:  # they share the fetch of the next panel
                ahead, apart, step = (
                    b + (size + depth * LANES * tile // tiles),
                    depth * LANES,
                    -(-LANES // tiles),
                )
            row = tile * TILE_ROWS
            height = min(TILE_ROWS, count - row)
            multiply_packed(
                height,
                sums,
                PANEL,
                a + row * stride,
                stride,
                b,
                PANEL,
                depth,
                False,
                ahead,
                ahead + apart,
                step,
            )
            start = (top + row) * outputs
            if wide_out:
                _finish(pointer(out, F32) + start, outputs, sums, height, panel, bias, activation, gated, add)
            else:
                _finish(
                    pointer(out, element) + start, outputs, sums, height, panel, bias, activation, gated, add
                )


@threaded
def unpack_rows(
    thread: int,
    threads: int,
    element: Element,
    weight: int,
    inputs: int,
    together: int,
    rows: int,
    count: int,
    scale: float,
    out: int,
) -> None:
    """Copy the listed rows of a packed weight, whose inputs lie `together` at a time, to float32."""
    for i in range(count * thread // threads, count * (thread + 1) // threads):
        panel, column = divmod(pointer(rows, I32)[i], PANEL)
        source = pointer(weight, element) + (panel * (inputs + inputs % 2) * PANEL + column * together)
        for k in range(0, inputs, together):
            width = min(together, inputs - k)
            store(pointer(out, F32) + (i * inputs + k), load(source + k * PANEL, width) * scale, width)
