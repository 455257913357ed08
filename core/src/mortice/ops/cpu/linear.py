"""A linear layer over packed weights, fused with the norm before it and the activation or addition after.

Weights are cut into panels of `PANEL` outputs, each contiguous along the inputs, so that a thread
reads its share of them as one stream. In a gated layer a panel is half gate and half up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mortice.ops.cpu.rows import copy, normalise
from mortice.plugin.simd import (
    BYTE,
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
NEAR_BYTES = 6144
LINE = 64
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


class Block(NamedTuple):
    """The rows that a thread has made ready, as operands."""

    rows: Pointer
    stride: int
    depth: int
    top: int
    tiles: int
    least: int
    """The height of a tile, or one less. A low tile would wait on its own sums."""
    taller: int
    spare: Pointer
    """Room for one panel of operands."""


class Tile(NamedTuple):
    rows: Pointer
    stride: int
    depth: int
    height: int
    sums: Pointer
    ahead: Pointer
    step: int
    """The bytes from `ahead` on that it prefetches for each input."""


class Panel(NamedTuple):
    number: int
    address: int
    coming: int
    """The address of the panel that this thread takes next, which may be another layer's."""
    coming_bytes: int


@inlined
def place_row(job: Job, _: Any, element: Element, row: int, out: Pointer, depth: int, __: Pointer) -> None:
    read_row(job, element, row, out)
    for place in range(job.inputs, depth):
        out[place] = 0


def over_tiles(multiply: Callable[..., None]) -> Callable[..., None]:
    """Make what multiplies a block by a panel, through `multiply(tile, number, b)`."""

    @inlined
    def multiply_panel(job: Job, element: Element, block: Block, panel: Panel, b: Any) -> None:
        sums = tile_room()
        # The tiles share the fetch of the next panel. One alone waits on memory, and looks just ahead.
        coming, share = panel.coming, panel.coming_bytes // block.tiles
        if block.tiles == 1:
            coming, share = panel.address + NEAR_BYTES, job.panel_bytes
        step = -(-share // block.depth)
        for tile in range(block.tiles):
            row, height = tile * block.least + min(tile, block.taller), block.least + (tile < block.taller)
            expect(job, element, block.top + row, height, panel.number)
            a, ahead = block.rows + row * block.stride, pointer(coming + tile * share, BYTE)
            multiply(Tile(a, block.stride, block.depth, height, sums, ahead, step), tile, b)
            finish(job, element, sums, block.top + row, height, panel.number)

    return multiply_panel


@inlined
def _multiply_tile(tile: Tile, _: int, b: Pointer) -> None:
    a, stride, depth, height, sums, ahead, step = tile
    multiply_packed(height, sums, PANEL, a, stride, b, PANEL, depth, False, ahead, ahead + LINE, step)


multiply_panel = over_tiles(_multiply_tile)


def over_panels(place: Callable[..., None], multiply: Callable[..., None]) -> Callable[..., None]:
    """Make a thread's share of a layer, for one format of weights. `form` is that format's own."""

    @inlined
    def work(thread: int, threads: int, job: Job, form: Any, element: Element, operand: Element) -> None:
        depth, size = job.depth, job.panel_bytes
        block_rows, stride, panels = blocking(job, depth)
        units = -(-job.rows // block_rows) * panels
        first, end = units * thread // threads, units * (thread + 1) // threads
        spare = pointer(job.scratch + thread * job.scratch_bytes, operand)
        rows, following = spare + depth * PANEL, job.next_panels * thread // threads * job.next_panel_bytes
        for number in range(first // panels, -(-end // panels)):
            top = number * block_rows
            count = min(block_rows, job.rows - top)
            for row in range(count):
                place(job, form, element, top + row, rows + row * stride, depth, spare)
            tiles = -(-count // TILE_ROWS)
            block = Block(rows, stride, depth, top, tiles, count // tiles, count % tiles, spare)
            left = end - number * panels
            for panel in range(max(first - number * panels, 0), min(left, panels)):
                coming = job.weight + (panel + 1 if panel + 1 < panels else 0) * size, size
                if panel + 1 == left:
                    coming = job.next_weight + following, job.next_panel_bytes
                multiply(job, form, element, block, Panel(panel, job.weight + panel * size, *coming))

    return work


@inlined
def _multiply(job: Job, _: None, element: Element, block: Block, panel: Panel) -> None:
    multiply_panel(job, element, block, panel, pointer(panel.address, element))


_work = over_panels(place_row, _multiply)


@threaded
def linear(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    _work(thread, threads, Job(*fields), None, element, operand)


@compiled
def copy_column(out: Pointer, panel: Pointer, column: int, inputs: int, together: int, scale: float) -> None:
    """One output's weights as float32, from a panel whose inputs lie `together` at a time."""
    for k in range(0, inputs, together):
        width = min(together, inputs - k)
        store(out + k, load(panel + (k * PANEL + column * together), width) * scale, width)


@threaded
def embed(
    thread: int, threads: int, element: Element, together: int, tokens: int, scale: float, *fields: Any
) -> None:
    """Write the weights of the listed outputs to `out`."""
    job = Job(*fields)
    for i in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        number, column = divmod(pointer(tokens, I32)[i], PANEL)
        panel = pointer(job.weight + number * job.panel_bytes, element)
        copy_column(pointer(job.out, F32) + i * job.inputs, panel, column, job.inputs, together, scale)
