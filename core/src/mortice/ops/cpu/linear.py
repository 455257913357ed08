"""A linear layer over packed weights, fused with the norm before it and the activation or addition after.

Weights are cut into panels of `PANEL` outputs, each contiguous along the inputs, so that a thread
reads its share of them as one stream. In a gated layer a panel is half gate and half up.
"""

from typing import Any, NamedTuple

from mortice.ops.cpu.rows import copy, normalise
from mortice.plugin.simd import (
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
    pointer,
    prefetch_to_write,
    sigmoid,
    size_of,
    store,
)

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}
BLOCK_ELEMENTS = 160 * 1024
"""Inputs that a thread keeps in its L2 cache while the weights stream past."""
MIN_BLOCK_ROWS = 48


class Place(NamedTuple):
    """Where a layer's weights are."""

    depth: int
    """The inputs, and their padding."""
    head: int
    """`compact.head_words`, or 0 for weights that are not compact."""
    weight: int
    panel_bytes: int
    next_weight: int
    """Of the layer that most likely follows."""
    next_panels: int
    next_panel_bytes: int


class Job(NamedTuple):
    """All that the threads are told. Addresses are 0 where there is no such tensor."""

    place: Place
    x: int
    """float32 if there is a norm, and otherwise of the model's dtype."""
    rows: int
    inputs: int
    norm_weight: int
    norm_bias: int
    eps: float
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


PLACE_FIELDS = len(Place._fields)


@inlined
def job_of(fields: tuple[Any, ...]) -> Job:
    """From a launch's arguments, among which the place's come one by one."""
    return Job(Place(*fields[:PLACE_FIELDS]), *fields[PLACE_FIELDS:])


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
