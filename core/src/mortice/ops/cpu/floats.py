"""Linear layers and embeddings over weights that are not quantised, be they plain or `compact`.

Both kernels take `head`, which is `compact.head_words`, or 0 for plain weights, and `together`, the inputs of
an output that lie side by side among operands.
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
    store,
    threaded,
)


@pasted
def _multiply(form: tuple[Element, int, int], block: Block, tile: Tile, address: int) -> None:
    """Of compact weights, the first tile decodes the slab beside its own arithmetic, for the others."""
    element, head, together = form
    if not head:
        multiply_tile(tile, pointer(address, element) + tile.first * PANEL, tile.ahead + LINE)
    elif tile.number:
        multiply_tile(tile, block.spare, None)
    else:
        compact.multiply_and_decode(tile, pointer(address, I32), head, block.spare, together, block.tiles > 1)


_work = over_panels(place_row, _multiply)


@threaded
def linear(
    thread: int, threads: int, element: Element, operand: Element, head: int, together: int, *fields: Any
) -> None:
    _work(thread, threads, Job(*fields), (element, head, together), element, operand)


@compiled
def _copy_column(out: Pointer, panel: Pointer, column: int, inputs: int, together: int, scale: float) -> None:
    for k in range(0, inputs, together):
        width = min(together, inputs - k)
        store(out + k, load(panel + (k * PANEL + column * together), width) * scale, width)


@threaded
def embed(
    thread: int, threads: int, element: Element, operand: Element, head: int, together: int,
    scale: float, *fields: Any,
) -> None:  # fmt: skip
    """Write to `out` the weights of the outputs that `x` lists."""
    job = Job(*fields)
    spare = pointer(job.scratch + thread * job.scratch_bytes, operand)
    for i in range(job.rows * thread // threads, job.rows * (thread + 1) // threads):
        number, column = divmod(pointer(job.x, I32)[i], PANEL)
        address, out = job.weight + number * job.panel_bytes, pointer(job.out, F32) + i * job.inputs
        if head:
            compact.decode_panel(pointer(address, I32), head, job.depth, spare, together)
            _copy_column(out, spare, column, job.inputs, together, scale)
        else:
            _copy_column(out, pointer(address, element), column, job.inputs, together, scale)
