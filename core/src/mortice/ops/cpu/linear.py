"""A linear layer over packed weights, fused with the norm before it and the activation or addition after.

Weights are cut into panels of `PANEL` outputs, each contiguous along the inputs, so that a thread
reads its share of them as one stream. In a gated layer a panel is half gate and half up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mortice.ops.cpu.rows import copy, normalise
from mortice.planning.quantization import GROUP_SIZES
from mortice.plugin.simd import (
    BYTE,
    F32,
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
    pasted,
    pointer,
    prefetch_to_write,
    sigmoid,
    size_of,
    stack_floats,
    store,
)

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}
BLOCK_ELEMENTS = 160 * 1024
"""Inputs that a thread keeps in its L2 cache while the weights stream past."""
MIN_BLOCK_ROWS = 48
NEAR_BYTES = 6144
LINE = 64
SLAB, SLAB_MULTIPLE = 2048, max(GROUP_SIZES)
"""The most inputs that all tiles go through before any goes further, so that their weights stay in L2."""
_block_room = stack_floats(max(BLOCK_ELEMENTS // SLAB, MIN_BLOCK_ROWS) * PANEL)


class Job(NamedTuple):
    """All that the threads are told. Addresses are 0 where there is no such tensor."""

    x: int
    """float32 if there is a norm, and otherwise of the model's dtype."""
    rows: int
    inputs: int
    norm_weight: int
    norm_bias: int
    eps: float
    depth: int
    """The inputs, and their padding."""
    weight: int
    panel_bytes: int
    next_weight: int
    """Of the layer that most likely follows."""
    next_panels: int
    next_panel_bytes: int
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
    """What one thread needs for a block of rows, and a spare panel."""
    return max(BLOCK_ELEMENTS, MIN_BLOCK_ROWS * row_stride(depth)) + depth * PANEL


@compiled
def blocking(job: Job, depth: int) -> tuple[int, int, int]:
    """The rows in a block, their stride, and the number of panels. A unit of work is a block's panel."""
    stride = _row_stride(depth)
    blocks = -(-job.rows // (max(BLOCK_ELEMENTS // stride, MIN_BLOCK_ROWS) // TILE_ROWS * TILE_ROWS))
    panels = -(-job.outputs // (LANES if job.gated else PANEL))
    return -(-job.rows // (blocks * TILE_ROWS)) * TILE_ROWS, stride, panels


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
        first = _activate(first, job.activation)
        first = first * second if job.gated else first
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


class Block(NamedTuple):
    """The rows that a thread has made ready, as operands."""

    rows: Pointer
    stride: int
    slab: int
    slab_bytes: int
    top: int
    tiles: int
    least: int
    """The height of a tile, or one less. A low tile would wait on its own sums."""
    taller: int
    spare: Pointer
    """Room for one panel of operands."""


class Tile(NamedTuple):
    """Some rows of a block, over one slab of the inputs."""

    number: int
    height: int
    rows: Pointer
    stride: int
    first: int
    depth: int
    sums: Pointer
    ahead: Pointer
    step: int
    """The bytes from `ahead` on that it prefetches for each input."""


@inlined
def place_row(job: Job, _: Any, element: Element, row: int, out: Pointer, depth: int, __: Pointer) -> None:
    read_row(job, element, row, out)
    for place in range(job.inputs, depth):
        out[place] = 0


@pasted
def multiply_tile(tile: Tile, b: Pointer, further: Pointer | None) -> None:
    """`b` is the slab, as `multiply_packed` reads it."""
    _, height, a, stride, first, depth, sums, ahead, step = tile
    multiply_packed(height, sums, PANEL, a, stride, b, PANEL, depth, first > 0, ahead, further, step)


def over_panels(place: Callable[..., None], multiply: Callable[..., None]) -> Callable[..., None]:
    """Make a thread's share of a layer, for one format of weights. `form` is that format's own.

    `place` makes a row ready, and `multiply(form, block, tile, address)` adds up a tile of a panel.
    """

    @pasted
    def multiply_panel(
        job: Job, form: Any, element: Element, block: Block, panel: int, following: tuple[int, int]
    ) -> None:
        """`following` is the address and the bytes of the slab that this thread takes after this panel."""
        address, sums = job.weight + panel * job.panel_bytes, _block_room()
        for first in range(0, job.depth, block.slab):
            depth, last = min(block.slab, job.depth - first), first + block.slab >= job.depth
            # The tiles share the fetch of the next slab. One alone waits on memory, and looks just ahead.
            coming, size = following
            if block.tiles == 1:
                coming, size = address + NEAR_BYTES, job.panel_bytes
            elif not last:
                coming, size = address + (first + depth) * job.panel_bytes // job.depth, block.slab_bytes
            share = size // block.tiles
            step = -(-share // depth)
            for number in range(block.tiles):
                row = number * block.least + min(number, block.taller)
                height, own = block.least + (number < block.taller), sums + row * PANEL * (depth < job.depth)
                if last:
                    expect(job, element, block.top + row, height, panel)
                a, ahead = block.rows + (row * block.stride + first), pointer(coming + number * share, BYTE)
                tile = Tile(number, height, a, block.stride, first, depth, own, ahead, step)
                multiply(form, block, tile, address)
                if last:
                    finish(job, element, own, block.top + row, height, panel)

    @pasted
    def work(thread: int, threads: int, job: Job, form: Any, element: Element, operand: Element) -> None:
        depth = job.depth
        block_rows, stride, panels = blocking(job, depth)
        units = -(-job.rows // block_rows) * panels
        first, end = units * thread // threads, units * (thread + 1) // threads
        spare = pointer(job.scratch + thread * job.scratch_bytes, operand)
        rows = spare + depth * PANEL
        slab = min(-(-depth // (-(-depth // SLAB) * SLAB_MULTIPLE)) * SLAB_MULTIPLE, depth)
        slab_bytes = slab * job.panel_bytes // depth
        next_layer = (
            job.next_weight + job.next_panels * thread // threads * job.next_panel_bytes,
            min(job.next_panel_bytes, SLAB * job.panel_bytes // depth),
        )
        for number in range(first // panels, -(-end // panels)):
            top = number * block_rows
            count = min(block_rows, job.rows - top)
            for row in range(count):
                place(job, form, element, top + row, rows + row * stride, depth, spare)
            tiles, left = -(-count // TILE_ROWS), end - number * panels
            own_slab, least, taller = slab if tiles > 1 else depth, count // tiles, count % tiles
            block = Block(rows, stride, own_slab, slab_bytes, top, tiles, least, taller, spare)
            for panel in range(max(first - number * panels, 0), min(left, panels)):
                following = job.weight + (panel + 1) % panels * job.panel_bytes, slab_bytes
                multiply_panel(
                    job, form, element, block, panel, next_layer if panel + 1 == left else following
                )

    return work
