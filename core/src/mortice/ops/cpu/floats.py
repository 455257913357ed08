"""Linear layers and embeddings over weights that are not quantised, be they plain or `compact`."""

from typing import Any

from mortice.ops.cpu import compact
from mortice.ops.cpu.linear import job_of
from mortice.ops.cpu.panels import LINE, Block, Tile, multiply_tile, over_panels, place_row
from mortice.plugin.simd import (
    F32,
    I32,
    PANEL,
    Element,
    Pointer,
    compiled,
    load,
    pasted,
    pointer,
    size_of,
    store,
    threaded,
)


@pasted
def _multiply(form: tuple[Element, int, int], block: Block, tile: Tile, address: int) -> None:
    element, head, spare = form
    if head:
        compact.multiply(tile, pointer(address, I32), head, spare, block.tiles == 1)
    else:
        multiply_tile(tile, pointer(address, element) + tile.first * PANEL, tile.ahead + LINE)


_work = over_panels(place_row, _multiply)


@threaded
def linear(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    job = job_of(fields)
    form = element, job.place.head, job.scratch + thread * job.scratch_bytes
    _work(thread, threads, job, form, element, operand)


@compiled
def _copy_column(out: Pointer, panel: Pointer, column: int, inputs: int, together: int, scale: float) -> None:
    for k in range(0, inputs, together):
        width = min(together, inputs - k)
        store(out + k, load(panel + (k * PANEL + column * together), width) * scale, width)


@threaded
def embed(thread: int, threads: int, element: Element, operand: Element, scale: float, *fields: Any) -> None:
    """Write to `out` the weights of the outputs that `x` lists."""
    job = job_of(fields)
    held, spare = job.place, pointer(job.scratch + thread * job.scratch_bytes, compact.BFLOAT16)
    for i in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        number, column = divmod(pointer(job.x, I32)[i], PANEL)
        address, out = held.weight + number * held.panel_bytes, pointer(job.out, F32) + i * job.inputs
        if held.head:
            compact.decode_slab(pointer(address, I32), held.head, 0, held.depth, spare)
            _copy_column(out, spare, column, job.inputs, 2, scale)
        else:
            _copy_column(out, pointer(address, element), column, job.inputs, 4 // size_of(operand), scale)
