"""A linear layer over packed weights, fused with the norm before it and the activation or addition after.

Weights are cut into panels of `PANEL` outputs, each contiguous along the inputs, so that a thread
reads its share of them as one stream. In a gated layer a panel is half gate and half up.
"""

from typing import Any, NamedTuple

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
    inlined,
    load,
    multiply_packed,
    pointer,
    prefetch_to_write,
    sigmoid,
    size_of,
    stack_floats,
    store,
    threaded,
)

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}
BLOCK_ELEMENTS = 160 * 1024
"""Inputs that a thread keeps in its L2 cache while the weights stream past."""
MIN_BLOCK_ROWS = 48
PREFETCH_ELEMENTS = 2048
tile_room = stack_floats(TILE_ROWS * PANEL)


class Job(NamedTuple):
    """All that the threads are told. Addresses are 0 where there is no such tensor."""

    x: int
    """float32 if there is a norm, and otherwise of the model's dtype."""
    rows: int
    inputs: int
    norm_weight: int
    norm_bias: int
    eps: float
    weight: int
    bias: int
    activation: int
    gated: bool
    out: int
    outputs: int
    wide_out: bool
    """`out` is float32, and not of the model's dtype."""
    add: bool
    scratch: int
    scratch_bytes: int


def row_stride(depth: int) -> int:
    """Padded, so that rows do not share cache sets."""
    return (depth // PANEL + 1) * PANEL


_row_stride = compiled(row_stride)


def block_elements(depth: int) -> int:
    """What one thread needs for a block of rows."""
    return max(BLOCK_ELEMENTS, MIN_BLOCK_ROWS * row_stride(depth))


@compiled
def blocking(job: Job, depth: int) -> tuple[int, int, int]:
    """The rows in a block, their stride, and the number of panels. A unit of work is a block's panel."""
    stride = _row_stride(depth)
    blocks = -(-job.rows // (max(BLOCK_ELEMENTS // stride, MIN_BLOCK_ROWS) // TILE_ROWS * TILE_ROWS))
    panels = -(-job.outputs // (LANES if job.gated else PANEL))
    return -(-job.rows // (blocks * TILE_ROWS)) * TILE_ROWS, stride, panels


@inlined
def tiling(rows: int) -> tuple[int, int, int]:
    """How many tiles, the least height, and how many have a row more. A low tile waits on its own sums."""
    tiles = -(-rows // TILE_ROWS)
    return tiles, rows // tiles, rows % tiles


@inlined
def tile_rows(tile: int, least: int, taller: int) -> tuple[int, int]:
    return tile * least + min(tile, taller), least + (tile < taller)


@inlined
def expect(job: Job, element: Element, top: int, rows: int, panel: int) -> None:
    """Fetch where a tile's results go while they are computed. Another core may have those lines."""
    size = 4 if job.wide_out else size_of(element)
    for row in range(top, top + rows):
        place = pointer(job.out + (row * job.outputs + panel * (LANES if job.gated else PANEL)) * size, F32)
        prefetch_to_write(place)
        if job.wide_out:
            prefetch_to_write(place + LANES)


@compiled
def read_row(job: Job, element: Element, row: int, out: Pointer) -> None:
    if job.norm_weight:
        x = pointer(job.x, F32) + row * job.inputs
        normalise(out, x, job.inputs, job.norm_weight, job.norm_bias, job.eps, False)
    else:
        copy(out, pointer(job.x, element) + row * job.inputs, job.inputs)


@inlined
def _activate(x: Vector, activation: int) -> Vector:
    if activation == 0:
        return x
    # 0.5 * (1 + tanh(y)) is sigmoid(2 * y).
    return x * sigmoid(x if activation == 1 else x * (x * x * 0.044715 + 1) * 1.5957691216057308)


@inlined
def _write(job: Job, out: Pointer, sums: Pointer, top: int, rows: int, panel: int) -> None:
    column = panel * (LANES if job.gated else PANEL)
    left = job.outputs - column
    for row in range(rows):
        first, second = load(sums + row * PANEL, LANES), load(sums + (row * PANEL + LANES), LANES)
        if job.bias:
            first += load(pointer(job.bias, F32) + panel * PANEL, LANES)
            second += load(pointer(job.bias, F32) + (panel * PANEL + LANES), LANES)
        place = out + ((top + row) * job.outputs + column)
        first = _activate(first, job.activation) * second if job.gated else _activate(first, job.activation)
        store(place, first + load(place, left) if job.add else first, left)
        if not job.gated:
            second, rest = _activate(second, job.activation), left - LANES
            store(place + LANES, second + load(place + LANES, rest) if job.add else second, rest)


@inlined
def finish(job: Job, element: Element, sums: Pointer, top: int, rows: int, panel: int) -> None:
    if job.wide_out:
        _write(job, pointer(job.out, F32), sums, top, rows, panel)
    else:
        _write(job, pointer(job.out, element), sums, top, rows, panel)


@threaded
def linear(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    job = Job(*fields)
    depth = job.inputs + job.inputs % 2
    block_rows, stride, panels = blocking(job, depth)
    units = -(-job.rows // block_rows) * panels
    a, sums, prepared = pointer(job.scratch + thread * job.scratch_bytes, operand), tile_room(), -1
    tiles = least = taller = share = fetched = 0

    for unit in range(units * thread // threads, units * (thread + 1) // threads):
        block, panel = divmod(unit, panels)
        top = block * block_rows
        if block != prepared:
            prepared, count = block, min(block_rows, job.rows - top)
            tiles, least, taller = tiling(count)
            share, fetched = depth * LANES // tiles, -(-LANES // tiles)
            for row in range(count):
                read_row(job, element, top + row, a + row * stride)
                a[row * stride + job.inputs] = 0

        size = depth * PANEL
        b = pointer(job.weight, element) + panel * size
        for tile in range(tiles):
            if tiles == 1:  # it waits on memory, and looks just ahead
                ahead, apart, step = b + PREFETCH_ELEMENTS, PANEL, PANEL
            else:  # they share the fetch of the next panel
                ahead, apart, step = b + (size + tile * share), depth * LANES, fetched
            row, height = tile_rows(tile, least, taller)
            expect(job, element, top + row, height, panel)
            rows = a + row * stride
            multiply_packed(
                height, sums, PANEL, rows, stride, b, PANEL, depth, False, ahead, ahead + apart, step
            )
            finish(job, element, sums, top + row, height, panel)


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
