"""Attention with a running softmax, a block of keys at a time.

A task is one KV head of one sequence, for a block of queries and a share of the keys. Its rows are
every query head of every query, so that the keys are read once for the whole group.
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
    broadcast,
    compiled,
    exp2,
    if_at_least,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    multiply,
    pointer,
    sigmoid,
    store,
    take_ticket,
    threaded,
)

KEY_BLOCK = 512
NO_WINDOW = 2**40
NEXT_TASK, THREADS_DONE, SHARES, FINISHED = range(4)
LOWEST = -3e38
"""The running maximum before any key. It is finite, so that differences of it are too."""


class Job(NamedTuple):
    """All that the threads are told. Addresses are 0 where there is no such tensor."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    scale: float
    soft_cap: float
    window: int
    causal: bool
    block_queries: int
    width: int
    """The head dim, rounded up to whole panels."""
    scratch: int
    scratch_bytes: int
    states: int
    """For each row: `width` weighted sums, then the largest score in base 2 and the sum of weights."""
    counters: int
    """int64: `NEXT_TASK`, `THREADS_DONE`, `SHARES`, and from `FINISHED` on, each task's finished shares."""
    sequences: int
    query_offsets: int
    kv_lengths: int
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


class _Task(NamedTuple):
    pages: int
    kv_head: int
    query: int
    """The first query's row in q."""
    position: int
    rows: int
    length: int


@compiled
def _shares(job: Job) -> int:
    shares: int = pointer(job.counters, I64)[SHARES]
    return shares


@compiled
def _visible(job: Job, task: _Task, row: int) -> tuple[int, int]:
    position = task.position + row // (job.heads // job.kv_heads)
    return max(0, position + 1 - job.window), position + 1 if job.causal else task.length


@compiled
def _head(job: Job, task: _Task, row: int) -> tuple[int, int]:
    """A row's query and query head."""
    group = job.heads // job.kv_heads
    return task.query + row // group, task.kv_head * group + row % group


@compiled
def _panel(job: Job, task: _Task, cache: Pointer, key: int, slot_stride: int) -> Pointer:
    """Where `key` starts in either cache. A key past the end, which is only prefetched, gives the last."""
    number, slot = divmod(min(key, task.length - 1), job.page_size)
    page = pointer(task.pages, I32)[number]
    return cache + ((page * job.kv_heads + task.kv_head) * job.page_size * job.head_dim + slot * slot_stride)


@compiled
def _coming(job: Job, task: _Task, element: Element, start: int, stop: int, place: int) -> Pointer:
    """The panel at `place`, counted along a block's keys, then its values, then the next block's keys."""
    if stop <= place < 2 * stop - start:
        return _panel(job, task, pointer(job.v_cache, element), place - stop + start, job.head_dim)
    return _panel(
        job, task, pointer(job.k_cache, element), place if place < stop else place - stop + start, 1
    )


@compiled
def _prefetched(
    job: Job, task: _Task, element: Element, start: int, stop: int, place: int
) -> tuple[Pointer, Pointer]:
    """The second half of the next panel, and the first half of the one after."""
    ahead = _coming(job, task, element, start, stop, place + PANEL) + LANES * job.head_dim
    return ahead, _coming(job, task, element, start, stop, place + 2 * PANEL)


@compiled
def _soften(
    job: Job, task: _Task, row: int, scores: Pointer, weights: Pointer, state: Pointer, start: int, count: int
) -> None:
    """Turn one row's scores for `count` keys from `start` into weights, and update its running state."""
    factor = job.scale * LOG2_E
    if job.soft_cap or job.slopes or job.scale <= 0:
        factor = LOG2_E
        slope = pointer(job.slopes, F32)[_head(job, task, row)[1]] if job.slopes else 0.0
        distance = start - task.position - row // (job.heads // job.kv_heads)
        for i in range(0, count, LANES):
            x = load(scores + i, LANES) * job.scale
            if job.soft_cap:
                x = (sigmoid(x * (2 / job.soft_cap)) * 2 - 1) * job.soft_cap
            store(scores + i, x + (lane_numbers() + (distance + i)) * slope, LANES)

    first, end = _visible(job, task, row)
    for i in range(0, min(first - start, count), LANES):
        store(scores + i, broadcast(-math.inf), first - start - i)
    for i in range(max(end - start, 0) // LANES * LANES, count, LANES):
        store(
            scores + i,
            if_at_least(lane_numbers(), end - start - i, -math.inf, load(scores + i, LANES)),
            LANES,
        )

    top = broadcast(-math.inf)
    for i in range(0, count, PANEL):
        top = maximum(top, maximum(load(scores + i, LANES), load(scores + (i + LANES), LANES)))
    before = state[job.width]
    state[job.width] = max(before, lane_max(top) * factor)
    largest, total = state[job.width], broadcast(0)
    for i in range(0, count, LANES):
        weight = exp2(load(scores + i, LANES) * factor - largest)
        store(weights + i, weight, LANES)
        total += weight
    if largest != before:
        fade = exp2(broadcast(before - largest))
        for i in range(0, job.width, LANES):
            store(state + i, load(state + i, LANES) * fade, LANES)
        state[job.width + 1] *= lane_max(fade)
    state[job.width + 1] += lane_sum(total)


@compiled
def _attend(
    job: Job, task: _Task, share: int, state: Pointer, scratch: int, element: Element, operand: Element
) -> None:
    dim, width, state_stride = job.head_dim, job.width, job.width + LANES
    k_cache, v_cache = pointer(job.k_cache, element), pointer(job.v_cache, element)
    scores = pointer(scratch, F32)
    weights = pointer(scratch + 4 * TILE_ROWS * KEY_BLOCK, operand)
    ragged = pointer(scratch + 8 * TILE_ROWS * KEY_BLOCK, element)
    queries = pointer(scratch + 8 * TILE_ROWS * KEY_BLOCK + 4 * PANEL * PANEL, operand)
    for row in range(task.rows):
        query, head = _head(job, task, row)
        source = pointer(job.q, element) + (query * job.q_stride + head * dim)
        for i in range(0, width, LANES):
            store(queries + (row * width + i), load(source + i, dim - i), LANES)
            store(state + (row * state_stride + i), broadcast(0), LANES)
        state[row * state_stride + width], state[row * state_stride + width + 1] = LOWEST, 0

    low = _visible(job, task, 0)[0] // PANEL
    panels = -(-_visible(job, task, task.rows - 1)[1] // PANEL) - low
    share_end = (low + panels * (share + 1) // _shares(job)) * PANEL
    for block in range((low + panels * share // _shares(job)) * PANEL, share_end, KEY_BLOCK):
        for top in range(0, task.rows, TILE_ROWS):
            rows = min(TILE_ROWS, task.rows - top)
            first = max(block, _visible(job, task, top)[0])
            end = min(block + KEY_BLOCK, share_end, _visible(job, task, top + rows - 1)[1])
            if first >= end:
                continue
            step = 0 if top else LANES  # later rows find the block in the cache
            start, stop = first // PANEL * PANEL, -(-end // PANEL) * PANEL

            for key in range(start, stop, PANEL):
                keys, a, c = _panel(job, task, k_cache, key, 1), queries + top * width, scores + (key - start)
                ahead, further = (keys, keys) if top else _prefetched(job, task, element, start, stop, key)
                multiply(rows, c, KEY_BLOCK, a, width, keys, job.page_size, dim, False, ahead, further, step)
            for row in range(rows):
                at, own = row * KEY_BLOCK, state + (top + row) * state_stride
                _soften(job, task, top + row, scores + at, weights + at, own, start, stop - start)

            # Only keys that some row sees are multiplied: any other value may be NaN.
            for key in range(start, stop, PANEL):
                panel = _panel(job, task, v_cache, key, dim)
                place = key + stop - start
                ahead, further = (
                    (panel, panel) if top else _prefetched(job, task, element, start, stop, place)
                )
                skip = max(first - key, 0)
                depth, a = min(end - key, PANEL) - skip, weights + (key + skip - start)
                for column in range(0, dim, PANEL):
                    values, stride = panel + (skip * dim + column), dim
                    if column + PANEL > dim:  # a whole panel would read past the row, and perhaps the cache
                        for i in range(0, depth * PANEL, LANES):
                            slot, offset = divmod(i, PANEL)
                            store(
                                ragged + i, load(values + (slot * dim + offset), dim - column - offset), LANES
                            )
                        values, stride = ragged, PANEL
                    c, done = state + (top * state_stride + column), column * LANES
                    multiply(
                        rows,
                        c,
                        state_stride,
                        a,
                        KEY_BLOCK,
                        values,
                        stride,
                        depth,
                        True,
                        ahead + done,
                        further + done,
                        step,
                    )


@compiled
def _finish(job: Job, task: _Task, states: Pointer, share_stride: int, element: Element) -> None:
    """Merge the shares' states and the sink, and write the rows out."""
    dim, width = job.head_dim, job.width
    for row in range(task.rows):
        state = states + row * (width + LANES)
        query, head = _head(job, task, row)
        sink = pointer(job.sinks, F32)[head] * LOG2_E if job.sinks else -math.inf
        largest = sink
        for share in range(_shares(job)):
            largest = max(largest, state[share * share_stride + width])
        total = exp2(broadcast(sink - largest))
        for share in range(_shares(job)):
            own = state + share * share_stride
            total += exp2(broadcast(own[width] - largest)) * own[width + 1]
        for i in range(0, dim, LANES):
            merged = broadcast(0)
            for share in range(_shares(job)):
                own = state + share * share_stride
                merged += load(own + i, LANES) * exp2(broadcast(own[width] - largest))
            store(pointer(job.out, element) + ((query * job.heads + head) * dim + i), merged / total, dim - i)
        if job.lse:
            pointer(job.lse, F32)[query * job.heads + head] = largest / LOG2_E + math.log(lane_max(total))


@threaded
def attend(thread: int, threads: int, element: Element, operand: Element, *fields: Any) -> None:
    """`fields` are a `Job`'s. Threads take tasks in turn, each sequence's longest first."""
    job = Job(*fields)
    offsets, counters = pointer(job.query_offsets, I32), pointer(job.counters, I64)
    group, shares, scratch = job.heads // job.kv_heads, _shares(job), job.scratch + thread * job.scratch_bytes
    state_size = job.block_queries * group * (job.width + LANES)
    ticket, passed = take_ticket(job.counters), 0
    for sequence in range(job.sequences):
        count = offsets[sequence + 1] - offsets[sequence]
        length = I64 + pointer(job.kv_lengths, I32)[sequence]
        blocks = -(-count // job.block_queries)
        while ticket // shares < passed + blocks * job.kv_heads:
            number, share = divmod(ticket, shares)
            kv_head, from_end = divmod(number - passed, blocks)
            first = (blocks - 1 - from_end) * job.block_queries
            rows = min(job.block_queries, count - first) * group
            pages = job.page_table + 4 * sequence * job.table_stride
            task = _Task(pages, kv_head, offsets[sequence] + first, length - count + first, rows, length)
            states = pointer(job.states, F32) + (thread if shares == 1 else number * shares) * state_size
            _attend(job, task, share, states + share * state_size, scratch, element, operand)
            if shares == 1:
                _finish(job, task, states, state_size, element)
            elif take_ticket(job.counters + 8 * (FINISHED + number)) == shares - 1:
                counters[FINISHED + number] = 0
                _finish(job, task, states, state_size, element)
            ticket = take_ticket(job.counters)
        passed += blocks * job.kv_heads
    if take_ticket(job.counters + 8 * THREADS_DONE) == threads - 1:
        counters[NEXT_TASK] = counters[THREADS_DONE] = 0
