"""The order in which a thread multiplies: by blocks of rows, panels, slabs of inputs, and tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mortice.ops.cpu.linear import BLOCK_ELEMENTS, MIN_BLOCK_ROWS, Job, blocking, expect, finish, read_row
from mortice.planning.quantization import GROUP_SIZES
from mortice.plugin.simd import (
    BYTE,
    PANEL,
    TILE_ROWS,
    WIDE_ROWS,
    Element,
    Pointer,
    inlined,
    multiply_packed,
    pasted,
    pointer,
    stack_floats,
)

NEAR_BYTES = 6144
LINE = 64
SLAB, SLAB_MULTIPLE = 2048, max(GROUP_SIZES)
"""The most inputs that all tiles go through before any goes further, so that their weights stay in L2."""
_block_room = stack_floats(max(BLOCK_ELEMENTS // SLAB, MIN_BLOCK_ROWS) * PANEL)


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
        held = job.place
        address, sums = held.weight + panel * held.panel_bytes, _block_room()
        for first in range(0, held.depth, block.slab):
            depth, last = min(block.slab, held.depth - first), first + block.slab >= held.depth
            # The tiles share the fetch of the next slab. One alone waits on memory, and looks just ahead.
            coming, size = following
            if block.tiles == 1:
                coming, size = address + NEAR_BYTES, held.panel_bytes
            elif not last:
                coming, size = address + (first + depth) * held.panel_bytes // held.depth, block.slab_bytes
            share = size // block.tiles
            step = -(-share // depth)
            for number in range(block.tiles):
                row = number * block.least + min(number, block.taller)
                height, own = block.least + (number < block.taller), sums + row * PANEL * (depth < held.depth)
                if last:
                    expect(job, element, block.top + row, height, panel)
                a, ahead = block.rows + (row * block.stride + first), pointer(coming + number * share, BYTE)
                tile = Tile(number, height, a, block.stride, first, depth, own, ahead, step)
                multiply(form, block, tile, address)
                if last:
                    finish(job, element, own, block.top + row, height, panel)

    @pasted
    def work(thread: int, threads: int, job: Job, form: Any, element: Element, operand: Element) -> None:
        held, depth = job.place, job.place.depth
        block_rows, stride, panels = blocking(job, depth)
        units = -(-job.rows // block_rows) * panels
        first, end = units * thread // threads, units * (thread + 1) // threads
        spare = pointer(job.scratch + thread * job.scratch_bytes, operand)
        rows = spare + depth * PANEL
        slab = min(-(-depth // (-(-depth // SLAB) * SLAB_MULTIPLE)) * SLAB_MULTIPLE, depth)
        slab_bytes = slab * held.panel_bytes // depth
        next_layer = (
            held.next_weight + held.next_panels * thread // threads * held.next_panel_bytes,
            min(held.next_panel_bytes, SLAB * held.panel_bytes // depth),
        )
        for number in range(first // panels, -(-end // panels)):
            top = number * block_rows
            count = min(block_rows, job.rows - top)
            for row in range(count):
                place(job, form, element, top + row, rows + row * stride, depth, spare)
            tiles, left = -(-count // TILE_ROWS), end - number * panels
            if WIDE_ROWS < TILE_ROWS and count <= 2 * WIDE_ROWS:
                tiles = -(-count // WIDE_ROWS)  # by halves, so few rows would wait on their own sums
            own_slab, least, taller = slab if tiles > 1 else depth, count // tiles, count % tiles
            block = Block(rows, stride, own_slab, slab_bytes, top, tiles, least, taller, spare)
            for panel in range(max(first - number * panels, 0), min(left, panels)):
                following = held.weight + (panel + 1) % panels * held.panel_bytes, slab_bytes
                multiply_panel(
                    job, form, element, block, panel, next_layer if panel + 1 == left else following
                )

    return work
