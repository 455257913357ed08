"""Attention with a running softmax, a block of keys at a time.

A task with few rows waits on memory, and multiplies the pages where they lie. One with many waits on
arithmetic, and first copies each block into the order that the tiles read fastest.
"""

import math
from typing import Any, NamedTuple

from mortice.plugin.simd import (
    F32,
    I32,
    I64,
    LANES,
    LOG2_E,
    PANEL,
    TILE_ROWS,
    Element,
    Pointer,
    claim,
    copy_steps,
    inlined,
    load,
    multiply,
    multiply_packed,
    offer,
    pasted,
    pointer,
    prefetch,
    size_of,
    store,
    store_steps,
    take_ticket,
    threaded,
)
from mortice_attention_numba.softmax import (
    LOWEST,
    STATE_EXTRA,
    absorb,
    begin,
    bend,
    conclude,
    mask,
    weigh,
)
from mortice_attention_numba.tasks import FINISHED, SHARES, Task, task_at

KEY_BLOCK = 512
ROW_STRIDE = KEY_BLOCK + PANEL
"""Of scores and weights. Padded, so that rows do not share cache sets."""
FEW_ROWS = 2 * TILE_ROWS
LISTED_PANELS = 4 * KEY_BLOCK // PANEL + 8


class Job(NamedTuple):
    """All that the threads are told. Addresses are 0 where there is no such tensor."""

    heads: int
    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    scale: float
    soft_cap: float
    window: int
    causal: bool
    block_rows: int
    width: int
    """The head dim, rounded up to whole panels."""
    scratch: int
    scratch_bytes: int
    states: int
    tasks: int
    ends: int
    counters: int
    claims: int
    page_table: int
    table_stride: int
    q: int
    q_stride: int
    k_cache: int
    v_cache: int
    slopes: int
    sinks: int
    out: int
    lse: int


class _Room(NamedTuple):
    """One thread's scratch."""

    panels: Pointer
    """The addresses of a block's keys, then of its values, and then likewise of the block that comes next."""
    positions: Pointer
    scores: Pointer
    weights: Pointer
    queries: Pointer
    keys: Pointer
    values: Pointer


def scratch_bytes(rows: int, width: int) -> int:
    return 8 * (LISTED_PANELS + rows) + 4 * (2 * TILE_ROWS * ROW_STRIDE + (rows + 2 * KEY_BLOCK) * width)


@inlined
def _room(job: Job, thread: int, operand: Element) -> _Room:
    start = job.scratch + thread * job.scratch_bytes
    scores = start + 8 * (LISTED_PANELS + job.block_rows)
    weights = pointer(scores + 4 * TILE_ROWS * ROW_STRIDE, operand)
    queries, panels = weights + TILE_ROWS * ROW_STRIDE, pointer(start, I64)
    keys = queries + job.block_rows * job.width
    values = keys + KEY_BLOCK * job.width
    return _Room(panels, panels + LISTED_PANELS, pointer(scores, F32), weights, queries, keys, values)


@inlined
def _list_panels(job: Job, task: Task, start: int, count: int, element: Element, out: Pointer) -> None:
    pages, size = pointer(job.page_table, I32) + task.sequence * job.table_stride, size_of(element)
    number, slot = divmod(start, job.page_size)
    for panel in range(count):
        head = (pages[number] * job.kv_heads + task.kv_head) * job.page_size * job.head_dim
        out[panel] = job.k_cache + (head + slot) * size
        out[count + panel] = job.v_cache + (head + slot * job.head_dim) * size
        number, slot = (number + 1, 0) if slot + PANEL == job.page_size else (number, slot + PANEL)


@inlined
def _visible(job: Job, task: Task, position: int) -> tuple[int, int]:
    return max(0, position + 1 - job.window), position + 1 if job.causal else task.length


@inlined
def _begin(job: Job, task: Task, room: _Room, states: Pointer, element: Element) -> None:
    row = 0
    for query in range(task.queries):
        for head in range(task.kv_head * job.group, (task.kv_head + 1) * job.group):
            source = pointer(job.q, element) + ((task.query + query) * job.q_stride + head * job.head_dim)
            for i in range(0, job.width, LANES):
                prefetch(source + (i + 8 * job.q_stride))
                store(room.queries + (row * job.width + i), load(source + i, job.head_dim - i), LANES)
            sink = pointer(job.sinks, F32)[head] * LOG2_E if job.sinks and not task.share else LOWEST
            begin(states + row * (job.width + STATE_EXTRA), job.width, max(sink, LOWEST))
            room.positions[row], row = task.position + query, row + 1


@inlined
def _pack_steps(out: Pointer, first: Pointer, second: Pointer, sizes: tuple[int, int]) -> None:
    """Two steps of a panel, of which only `sizes` elements are read."""
    if min(sizes) >= PANEL:
        copy_steps(out, first, second)
    else:
        for i in range(0, PANEL, LANES):
            store_steps(out, i, load(first + i, sizes[0] - i), load(second + i, sizes[1] - i))


@inlined
def _pack(job: Job, task: Task, room: _Room, block: int, count: int, element: Element) -> None:
    """Values that no row sees become zeros: they may be NaN."""
    dim, first = job.head_dim, _visible(job, task, task.position)[0]
    end = _visible(job, task, task.position + task.queries - 1)[1]
    for panel in range(count):
        keys, coming = pointer(room.panels[panel], element), pointer(room.panels[panel + 1], element)
        for i in range(0, dim, 2):
            prefetch(coming + i * PANEL)
            prefetch(coming + (i + 1) * PANEL)
            source, out = keys + i * job.page_size, room.keys + (panel * job.width + i) * PANEL
            _pack_steps(out, source, source + job.page_size, (PANEL, PANEL * (i + 1 < dim)))
    for panel in range(count):
        values = pointer(room.panels[count + panel], element)
        coming = pointer(room.panels[count + panel + 1], element)
        for slot in range(0, PANEL, 2):
            key = block + panel * PANEL + slot
            for column in range(0, dim, PANEL):
                prefetch(coming + (slot * dim + column))
                prefetch(coming + ((slot + 1) * dim + column))
                sizes = (dim - column) * (first <= key < end), (dim - column) * (first <= key + 1 < end)
                source = values + (slot * dim + column)
                _pack_steps(
                    room.values + (column * KEY_BLOCK + (key - block) * PANEL),
                    source,
                    source + dim,
                    sizes,
                )


@inlined
def _soften(
    job: Job, task: Task, room: _Room, states: Pointer, top: int, rows: int, keys: tuple[int, int]
) -> None:
    """Turn a tile's scores into weights."""
    start, count = keys[0], keys[1] - keys[0]
    bent = job.soft_cap != 0 or job.slopes != 0 or job.scale <= 0
    factor = LOG2_E if bent else job.scale * LOG2_E
    hidden = start < _visible(job, task, room.positions[top + rows - 1])[0]
    if bent or hidden or keys[1] > _visible(job, task, room.positions[top])[1]:
        for row in range(rows):
            scores, position = room.scores + row * ROW_STRIDE, room.positions[top + row]
            if bent:
                head = task.kv_head * job.group + (top + row) % job.group
                slope = pointer(job.slopes, F32)[head] if job.slopes else 0.0
                bend(scores, count, job.scale, job.soft_cap, slope, start - position)
            first, end = _visible(job, task, position)
            mask(scores, count, first - start, end - start)
    weigh(
        states,
        job.width,
        room.scores,
        room.weights,
        ROW_STRIDE,
        rows,
        count,
        factor,
        start < task.start + KEY_BLOCK,
    )


@inlined
def _span(job: Job, task: Task, room: _Room, top: int, rows: int, block: int, count: int) -> tuple[int, int]:
    """The keys of a block that some row of a tile sees."""
    first = max(0, _visible(job, task, room.positions[top])[0] - block)
    return first, min(count * PANEL, _visible(job, task, room.positions[top + rows - 1])[1] - block)


@pasted
def _attend_packed(
    job: Job, task: Task, room: _Room, states: Pointer, block: int, counts: tuple[int, int], element: Element
) -> None:
    """The tiles share the fetch of the next block. `counts` has this one's panels and that one's."""
    dim, width, stride, all_rows = job.head_dim, job.width, job.width + STATE_EXTRA, task.queries * job.group
    (count, coming), depth = counts, dim + dim % 2
    step = -(-PANEL // -(-all_rows // TILE_ROWS))
    _pack(job, task, room, block, count, element)
    for top in range(0, all_rows, TILE_ROWS):
        rows = min(TILE_ROWS, all_rows - top)
        first, end = _span(job, task, room, top, rows, block, count)
        if first >= end:
            continue
        low, high, fetched = first // PANEL, (end + PANEL - 1) // PANEL, top // TILE_ROWS * step * dim
        q, own = room.queries + top * width, states + top * stride
        for panel in range(low, high):
            c, b = room.scores + (panel - low) * PANEL, room.keys + panel * width * PANEL
            listed = room.panels + (2 * count + panel)
            keys, values = pointer(listed[0], element) + fetched, pointer(listed[coming], element) + fetched
            multiply_packed(rows, c, ROW_STRIDE, q, width, b, PANEL, depth, False, keys, values, step)
        _soften(job, task, room, own, top, rows, (block + low * PANEL, block + high * PANEL))
        a, seen = room.weights, end + end % 2 - low * PANEL
        for column in range(0, dim, PANEL):
            b = room.values + (column * KEY_BLOCK + low * PANEL * PANEL)
            multiply_packed(rows, own + column, stride, a, ROW_STRIDE, b, PANEL, seen, True, None, None, 0)


@pasted
def _attend_in_place(
    job: Job, task: Task, room: _Room, states: Pointer, block: int, count: int, element: Element
) -> None:
    """Short runs of memory come fastest in twos: half of the next panel, and half of the one after."""
    dim, stride, all_rows = job.head_dim, job.width + STATE_EXTRA, task.queries * job.group
    for top in range(0, all_rows, TILE_ROWS):
        rows = min(TILE_ROWS, all_rows - top)
        first, end = _span(job, task, room, top, rows, block, count)
        if first >= end:
            continue
        low, high = first // PANEL, (end + PANEL - 1) // PANEL
        q, own = room.queries + top * dim, states + top * stride
        for panel in range(low, high):
            c, listed = room.scores + (panel - low) * PANEL, room.panels + panel
            ahead, further = pointer(listed[1], element) + LANES * dim, pointer(listed[2], element)
            b = pointer(listed[0], element)
            multiply(rows, c, ROW_STRIDE, q, dim, b, job.page_size, dim, False, ahead, further, LANES)
        _soften(job, task, room, own, top, rows, (block + low * PANEL, block + high * PANEL))
        for panel in range(low, high):  # only keys that some row sees: any other value may be NaN
            skip, listed = max(first - panel * PANEL, 0), room.panels + (count + panel)
            a, seen = room.weights + ((panel - low) * PANEL + skip), min(end - panel * PANEL, PANEL) - skip
            for column in range(0, dim, PANEL):
                b = pointer(listed[0], element) + (skip * dim + column)
                ahead = pointer(listed[1], element) + LANES * (dim + column)
                further = pointer(listed[2], element) + LANES * column
                multiply(rows, own + column, stride, a, ROW_STRIDE, b, dim, seen, True, ahead, further, LANES)
                for line in range(seen * LANES, PANEL * LANES, PANEL):  # what a last, short panel leaves
                    prefetch(ahead + line)
                    prefetch(further + line)


@pasted
def _attend(job: Job, task: Task, following: Task, room: _Room, states: Pointer, element: Element) -> None:
    _begin(job, task, room, states, element)
    packed = task.queries * job.group > FEW_ROWS or job.head_dim != job.width
    for block in range(task.start, task.stop, KEY_BLOCK):
        end = min(block + KEY_BLOCK, task.stop)
        after, start = (task, end) if end < task.stop else (following, following.start)
        count, coming = (
            (end - block) // PANEL,
            min(KEY_BLOCK if packed else 2 * PANEL, after.stop - start) // PANEL,
        )
        _list_panels(job, task, block, count, element, room.panels)
        _list_panels(job, after, start, coming, element, room.panels + 2 * count)
        if packed:
            _attend_packed(job, task, room, states, block, (count, coming), element)
        else:
            _attend_in_place(job, task, room, states, block, count, element)


@inlined
def _finish(job: Job, task: Task, states: Pointer, shares: int, element: Element) -> None:
    stride = job.width + STATE_EXTRA
    for query in range(task.query, task.query + task.queries):
        first = query * job.heads + task.kv_head * job.group
        for row in range(first, first + job.group):
            for share in range(1, shares):
                absorb(states, states + share * job.block_rows * stride, job.width)
            total = conclude(states, job.width, pointer(job.out, element) + row * job.head_dim, job.head_dim)
            if job.lse:
                pointer(job.lse, F32)[row] = states[job.width + LANES] / LOG2_E + math.log(total)
            states = states + stride


@threaded
def attend(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    """`fields` are a `Job`'s."""
    job = Job(*fields)
    room, counters, ends = _room(job, thread, operand), pointer(job.counters, I64), pointer(job.ends, I64)
    shares, state_size = counters[SHARES], job.block_rows * (job.width + STATE_EXTRA)
    offer(job.claims, thread, ends[thread + 1] - ends[thread])
    owner = thread
    while True:
        owner, left = claim(job.claims, thread, threads, owner)
        if not left:
            return
        index = ends[owner + 1] - left
        task, following = task_at(job.tasks, index), task_at(job.tasks, index + (left > 1))
        states = pointer(job.states, F32) + (thread if shares == 1 else task.number * shares) * state_size
        _attend(job, task, following, room, states + task.share * state_size, element)
        if shares > 1:
            if take_ticket(job.counters + 8 * (FINISHED + task.number)) < shares - 1:
                continue
            counters[FINISHED + task.number] = 0
        _finish(job, task, states, shares, element)
