"""The Triton kernel: one program runs one job of `schedule` for one KV head.

Softmax is computed online and in base 2. Its state for each row is `top`, the largest score so far;
`total`, the sum of `2 ** (score - top)`; and `mixed`, the values summed with those weights.
"""
# mypy: disable-error-code="untyped-decorator"

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mortice_attention_triton.schedule import Jobs

JOB_COLUMNS = tl.constexpr(len(Jobs._fields))
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which sees none of a block's keys gets weights of zero and not NaN.
LOWEST = tl.constexpr(-1e30)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """All that is fixed when the kernel is compiled."""

    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    window: int | None
    soft_cap: float | None
    causal: bool
    rows: int
    keys: int
    dims: int
    merged: int
    masks_every_block: bool
    overlapped: bool
    """Launched with programmatic dependent launch, so it may start before the previous kernel ends."""


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table", "slopes", "sinks", "lse"]
)
def attend(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    table: tl.tensor,
    jobs: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    page_stride: tl.constexpr,
    head_stride: tl.constexpr,
    V: tl.constexpr,
) -> None:
    index, kv_head = tl.program_id(0) // V.kv_heads, tl.program_id(0) % V.kv_heads
    job = jobs + index * JOB_COLUMNS
    sequence, first_row, end_row, shift = tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    first_key, end_key = tl.load(job + 4), tl.load(job + 5)
    first_part, parts = tl.load(job + 6), tl.load(job + 7)
    if parts == 0:
        return

    first_block = first_key // V.keys
    blocks = tl.cdiv(end_key, V.keys) - first_block
    start = first_block + blocks * (index - first_part) // parts
    stop = first_block + blocks * (index - first_part + 1) // parts
    table += sequence.to(tl.int64) * table_stride
    k_cache += kv_head.to(tl.int64) * head_stride
    v_cache += kv_head.to(tl.int64) * head_stride

    row, dim = first_row + tl.arange(0, V.rows), tl.arange(0, V.dims)
    query, head, live = row // V.group, kv_head * V.group + row % V.group, row < end_row
    position = query + shift
    # Blocks that lie between these two keys are seen whole by every row.
    clear_from, clear_to = first_key, end_key
    if V.causal:
        clear_to = first_row // V.group + shift + 1
    if V.window is not None:
        clear_from = (end_row - 1) // V.group + shift + 1 - V.window

    pages = _pages(table, start * V.keys + tl.arange(0, V.keys), end_key, V)
    if V.overlapped:  # from here on, the previous kernel's queries, keys and values are needed
        gdc_wait()
        gdc_launch_dependents()

    q += (query.to(tl.int64) * q_stride + head * V.head_dim)[:, None] + dim
    queries = _operand(tl.load(q, _within(live, V), 0.0), out)
    if slopes is not None:
        slope = tl.load(slopes + head) * LOG2_E

    top = tl.full([V.rows], LOWEST, tl.float32)
    total = tl.full([V.rows], 0.0, tl.float32)
    mixed = tl.full([V.rows, V.dims], 0.0, tl.float32)
    for block in range(start, stop):
        key = block * V.keys + tl.arange(0, V.keys)
        k_at, v_at = _addresses(k_cache, v_cache, pages, key, dim, page_stride, V)
        # Read a block ahead, so that the pipeline spends all its stages on keys and values.
        pages = _pages(table, key + V.keys, end_key, V)
        written = key < end_key
        if V.window is not None:
            written &= key >= first_key
        keys = _operand(tl.load(k_at, _within(written, V), 0.0), out)
        values = _operand(tl.load(v_at, _within(written, V), 0.0), out)

        # A score is `scores * factor`. Left apart, the product fuses with the subtraction below.
        scores, factor = tl.dot(queries, tl.trans(keys), input_precision="ieee"), score_scale * LOG2_E
        if V.soft_cap is not None:
            scores, factor = _tanh(scores * (score_scale / V.soft_cap), out), V.soft_cap * LOG2_E
        if slopes is not None:
            scores, factor = scores * factor + slope[:, None] * (key - position[:, None]).to(tl.float32), 1.0
        if V.masks_every_block or (block * V.keys < clear_from) | ((block + 1) * V.keys > clear_to):
            visible = key <= position[:, None] if V.causal else key[None, :] < end_key
            if V.window is not None:
                visible &= key > position[:, None] - V.window
            scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")

    if parts == 1:
        _finish(top, total, mixed, out, lse, sinks, value_scale, query, head, live, V)
    else:
        _save_part(top, total, mixed, partials, live, V)
        # The barrier puts every thread's stores before the one thread that releases them.
        tl.debug_barrier()
        first_program = first_part * V.kv_heads + kv_head
        if tl.atomic_add(arrivals + first_program, 1, sem="acq_rel") == parts - 1:
            tl.store(arrivals + first_program, 0)  # ready for the next launch
            all_top, all_total, all_mixed = _merge_parts(partials, first_program, parts, live, V)
            _finish(all_top, all_total, all_mixed, out, lse, sinks, value_scale, query, head, live, V)


@triton.jit
def _pages(table: tl.tensor, key: tl.tensor, end_key: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each key's page. Keys past the end get the last, since the table may stop there."""
    last = (end_key - 1).to(tl.uint32) // V.page_size
    return tl.load(table + tl.minimum(key.to(tl.uint32) // V.page_size, last).to(tl.int32))


@triton.jit
def _addresses(
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    pages: tl.tensor,
    key: tl.tensor,
    dim: tl.tensor,
    page_stride: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[keys, dims] of each cache. With unsigned keys and a constant stride, most of this leaves the loop."""
    in_page = (key.to(tl.uint32) % V.page_size * V.head_dim).to(tl.int32)[:, None] + dim
    page = pages.to(tl.int64)[:, None] * page_stride
    return k_cache + in_page + page, v_cache + in_page + page


@triton.jit
def _within(wanted: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A mask of the wanted vectors, without the padding of the head dim."""
    mask = wanted[:, None]
    if V.head_dim < V.dims:
        mask = mask & (tl.arange(0, V.dims) < V.head_dim)
    return mask


@triton.jit
def _operand(x: tl.tensor, out: tl.tensor) -> tl.tensor:
    """`x` in the type that is multiplied. The interpreter cannot multiply bfloat16."""
    return x.to(tl.float32 if INTERPRETED else out.dtype.element_ty)


@triton.jit
def _tanh(x: tl.tensor, out: tl.tensor) -> tl.tensor:
    if out.dtype.element_ty == tl.float32 and not INTERPRETED:
        y = libdevice.tanh(x)
    else:  # far cheaper, and off by 1e-7
        y = 1 - 2 / (1 + tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0)))
    return y


@triton.jit
def _part(partials: tl.tensor, program: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a program keeps its `top`, `total` and `mixed`."""
    mixed = partials + program * (V.rows * (V.dims + 4))
    return mixed + V.rows * V.dims, mixed + V.rows * (V.dims + 1), mixed


@triton.jit
def _save_part(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor, partials: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> None:
    row = tl.arange(0, V.rows)
    top_at, total_at, mixed_at = _part(partials, tl.program_id(0), V)
    tl.store(top_at + row, top, live)
    tl.store(total_at + row, total, live)
    tl.store(mixed_at + row[:, None] * V.dims + tl.arange(0, V.dims), mixed, live[:, None])


@triton.jit
def _merge_parts(
    partials: tl.tensor, first_program: tl.tensor, parts: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges in the order of the keys, so the result does not depend on which part came last."""
    row, dim = tl.arange(0, V.rows)[:, None], tl.arange(0, V.dims)
    top = tl.full([V.rows], LOWEST, tl.float32)
    total = tl.full([V.rows], 0.0, tl.float32)
    mixed = tl.full([V.rows, V.dims], 0.0, tl.float32)
    for first in tl.range(0, parts, V.merged, num_stages=1):
        # [rows, parts, dims]: with rows first, warps divide the rows, and sum over parts on their own.
        part = first + tl.arange(0, V.merged)[None, :]
        top_at, total_at, mixed_at = _part(partials, first_program + part * V.kv_heads, V)
        saved = (part < parts) & live[:, None]
        # Other multiprocessors wrote these, so they are read from L2.
        mixeds = tl.load(
            (mixed_at + row * V.dims)[:, :, None] + dim, saved[:, :, None], 0.0, cache_modifier=".cg"
        )
        tops = tl.load(top_at + row, saved, LOWEST, cache_modifier=".cg")
        totals = tl.load(total_at + row, saved, 0.0, cache_modifier=".cg")

        new_top = tl.maximum(top, tl.max(tops, 1))
        weights, decay = tl.exp2(tops - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(totals * weights, 1)
        mixed = mixed * decay[:, None] + tl.sum(mixeds * weights[:, :, None], 1)
    return top, total, mixed


@triton.jit
def _finish(
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    value_scale: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    V: tl.constexpr,
) -> None:
    total = tl.where(live, total, 1.0)
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        new_top = tl.maximum(top, sink)
        decay = tl.exp2(top - new_top)
        top, total, value_scale = new_top, total * decay + tl.exp2(sink - new_top), value_scale * decay
    vector = query.to(tl.int64) * (V.kv_heads * V.group) + head
    result = mixed * (value_scale / total)[:, None]
    tl.store(out + vector[:, None] * V.head_dim + tl.arange(0, V.dims), result, _within(live, V))
    if lse is not None:
        tl.store(lse + vector, (top + tl.log2(total)) / LOG2_E, live)
