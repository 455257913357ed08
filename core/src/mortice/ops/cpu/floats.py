"""Linear layers and embeddings over weights that are not quantised, be they plain or `compact`.

Both kernels take `head`, which is `compact.head_words`, or 0 for plain weights.
"""

from typing import Any

from mortice.ops.cpu import compact
from mortice.ops.cpu.linear import Job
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
def linear(thread: int, threads: int, element: Element, operand: Element, head: int, *fields: Any) -> None:
    job = Job(*fields)
    _work(thread, threads, job, (element, head, job.scratch + thread * job.scratch_bytes), element, operand)


@compiled
def _copy_column(out: Pointer, panel: Pointer, column: int, inputs: int, together: int, scale: float) -> None:
    for k in range(0, inputs, together):
        width = min(together, inputs - k)
        store(out + k, load(panel + (k * PANEL + column * together), width) * scale, width)


@threaded
def embed(
    thread: int, threads: int, element: Element, operand: Element, head: int, scale: float, *fields: Any,
) -> None:  # fmt: skip
    """Write to `out` the weights of the outputs that `x` lists."""
    job = Job(*fields)
    spare = pointer(job.scratch + thread * job.scratch_bytes, compact.BFLOAT16)
    for i in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        number, column = divmod(pointer(job.x, I32)[i], PANEL)
        address, out = job.weight + number * job.panel_bytes, pointer(job.out, F32) + i * job.inputs
        if head:
            compact.decode_panel(pointer(address, I32), head, job.depth, spare)
            _copy_column(out, spare, column, job.inputs, 2, scale)
        else:
            _copy_column(out, pointer(address, element), column, job.inputs, 4 // size_of(operand), scale)
