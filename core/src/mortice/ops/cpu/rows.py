"""Kernels that work along one row at a time: norms, rotary positions and the cache write."""

import math

from mortice.plugin.simd import (
    F32,
    I32,
    LANES,
    PANEL,
    Element,
    Pointer,
    broadcast,
    compiled,
    if_at_least,
    lane_numbers,
    lane_sum,
    load,
    pointer,
    sigmoid,
    stack_floats,
    store,
    store_both,
    threaded,
)

MAX_HEAD_DIM = 1024
_head_room = stack_floats(MAX_HEAD_DIM)


@compiled
def normalise(out: Pointer, x: Pointer, size: int, weight: int, bias: int, eps: float, add: bool) -> None:
    """RMS norm, or layer norm if the address `bias` is not 0."""
    mean, whole, sums, squares, more = 0.0, size & -PANEL, broadcast(0), broadcast(0), broadcast(0)
    # The usual case goes by whole panels, with no checks. The general loops do what that leaves.
    usual = 0 if bias or add else whole
    if bias:
        for i in range(0, size, LANES):
            sums += load(x + i, size - i)
        mean = lane_sum(sums) / size
    for i in range(0, usual, PANEL):
        low, high = load(x + i, LANES), load(x + (i + LANES), LANES)
        squares, more = squares + low * low, more + high * high
    for i in range(usual, size, LANES):
        centred = if_at_least(lane_numbers(), size - i, 0, load(x + i, size - i) - mean)
        squares += centred * centred
    scale, weights = 1 / math.sqrt(lane_sum(squares + more) / size + eps), pointer(weight, F32)
    for i in range(0, usual, PANEL):
        low = load(x + i, LANES) * scale * load(weights + i, LANES)
        store_both(out + i, low, load(x + (i + LANES), LANES) * scale * load(weights + (i + LANES), LANES))
    for i in range(usual, size, LANES):
        y = (load(x + i, size - i) - mean) * scale * load(weights + i, size - i)
        if bias:
            y += load(pointer(bias, F32) + i, size - i)
        store(out + i, y + load(out + i, size - i) if add else y, size - i)


@threaded
def norm(
    thread: int, threads: int, element: Element, x: int, rows: int, size: int,
    weight: int, bias: int, eps: float, out: int, add: bool,
) -> None:  # fmt: skip
    for row in range(rows * thread // threads, rows * (thread + 1) // threads):
        normalise(
            pointer(out, F32) + row * size, pointer(x, element) + row * size, size, weight, bias, eps, add
        )


@compiled
def copy(out: Pointer, x: Pointer, size: int) -> None:
    for i in range(0, size & -PANEL, PANEL):
        store_both(out + i, load(x + i, LANES), load(x + (i + LANES), LANES))
    for i in range(size & -PANEL, size, LANES):
        store(out + i, load(x + i, size - i), size - i)


@compiled
def _rotate(out: Pointer, x: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        left = half - i
        first, second = load(x + i, left), load(x + (half + i), left)
        cos, sin = load(angles + i, left), load(angles + (half + i), left)
        store(out + i, first * cos - second * sin, left)
        store(out + (half + i), second * cos + first * sin, left)


@compiled
def _scatter(out: Pointer, stride: int, x: Pointer, size: int) -> None:
    if stride == 1:
        copy(out, x, size)
    else:
        for i in range(size):
            out[i * stride] = x[i]


@threaded
def rope_and_cache(
    thread: int, threads: int, element: Element,
    qkv: int, tokens: int, heads: int, kv_heads: int, head_dim: int,
    positions: int, rope: int, query_norm: int, key_norm: int, eps: float,
    slots: int, page_size: int, k_cache: int, v_cache: int, *cache_strides: int,
) -> None:  # fmt: skip
    wide, k_strides, v_strides = _head_room(), cache_strides[:4], cache_strides[4:]
    for token in range(tokens * thread // threads, tokens * (thread + 1) // threads):
        row = pointer(qkv, element) + token * (heads + 2 * kv_heads) * head_dim
        for head in range(heads + kv_heads):
            x = row + head * head_dim
            if query_norm:
                normalise(wide, x, head_dim, query_norm if head < heads else key_norm, 0, eps, False)
            else:
                copy(wide, x, head_dim)
            if rope:
                _rotate(
                    x, wide, pointer(rope, F32) + pointer(positions, I32)[token] * head_dim, head_dim // 2
                )
            else:
                copy(x, wide, head_dim)
        page, slot = divmod(pointer(slots, I32)[token], page_size)
        for cache, strides, first in (k_cache, k_strides, heads), (v_cache, v_strides, heads + kv_heads):
            for head in range(kv_heads):
                place = pointer(cache, element) + (page * strides[0] + slot * strides[1] + head * strides[2])
                _scatter(place, strides[3], row + (first + head) * head_dim, head_dim)


@threaded
def merge(
    thread: int, threads: int, element: Element,
    out: int, lse: int, other: int, other_lse: int, tokens: int, heads: int, size: int,
) -> None:  # fmt: skip
    rows = tokens * heads
    for row in range(rows * thread // threads, rows * (thread + 1) // threads):
        share = sigmoid(broadcast(pointer(lse, F32)[row] - pointer(other_lse, F32)[row]))
        own, theirs = pointer(out, element) + row * size, pointer(other, element) + row * size
        for i in range(0, size, LANES):
            base = load(theirs + i, size - i)
            store(own + i, base + (load(own + i, size - i) - base) * share, size - i)
