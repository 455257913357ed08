# mypy: allow-untyped-decorators
"""Kernels that work along one row at a time: norms, merged attention, RoPE and the cache write."""

import triton
import triton.language as tl

from mortice.ops.gpu.overlap import await_inputs
from mortice.ops.reference import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """RMS norm, or layer norm if there is a bias."""
    start, column = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    inside = column < SIZE
    scale = tl.load(weight + column, inside)
    await_inputs(OVERLAP)
    row = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / SIZE, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps) * scale
    if bias is not None:
        row += tl.load(bias + column, inside)
    tl.store(out + start + column, row.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["lse", "other_lse"])
def merge(
    out: tl.tensor,
    lse: tl.tensor,
    other: tl.tensor,
    other_lse: tl.tensor,
    count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a block of the elements of `count` heads."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head = place // HEAD_DIM
    inside = head < count
    await_inputs(OVERLAP)
    share = tl.sigmoid(tl.load(lse + head, inside, 0.0) - tl.load(other_lse + head, inside, 0.0))
    ours, theirs = tl.load(out + place, inside).to(tl.float32), tl.load(other + place, inside).to(tl.float32)
    tl.store(out + place, (ours * share + theirs * (1 - share)).to(out.dtype.element_ty), inside)


@triton.jit
def _write(
    cache: tl.tensor,
    strides: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    value: tl.tensor,
    inside: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    place = (
        (slot // PAGE).to(tl.int64) * strides[0] + slot % PAGE * strides[1] + head.to(tl.int64) * strides[2]
    )
    if cache.dtype.element_ty.is_fp8():
        value = tl.clamp(value, -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
    tl.store(cache + place + dim * strides[3], value.to(cache.dtype.element_ty), inside)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    positions: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a few of one token's heads, of whichever kind: query, key or value."""
    half: tl.constexpr = HEAD_DIM // 2
    token, dim = tl.program_id(0), tl.arange(0, BLOCK_HALF)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < half)
    # Positions and slots are uploaded before the step's first kernel, so they need not wait.
    slot = tl.load(slots + token)
    if rope is not None:
        angles = rope + tl.load(positions + token).to(tl.int64) * HEAD_DIM + dim
        cos, sin = tl.load(angles, dim < half), tl.load(angles + half, dim < half)
    if query_norm is not None:
        low_weight = tl.where(
            is_query, tl.load(query_norm + dim, dim < half), tl.load(key_norm + dim, dim < half)
        )
        high_weight = tl.where(
            is_query, tl.load(query_norm + half + dim, dim < half), tl.load(key_norm + half + dim, dim < half)
        )
    await_inputs(OVERLAP)

    source = qkv + (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dim
    raw_low, raw_high = (
        tl.load(source, inside, 0.0).to(tl.float32),
        tl.load(source + half, inside, 0.0).to(tl.float32),
    )
    low, high = raw_low, raw_high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low, high = low * scale * low_weight, high * scale * high_weight
    if rope is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    is_key = inside & ~is_query & ~is_value
    tl.store(source, low.to(qkv.dtype.element_ty), inside & is_query)
    tl.store(source + half, high.to(qkv.dtype.element_ty), inside & is_query)
    _write(k_cache, k_strides, slot, head - HEADS, dim, low, is_key, PAGE)
    _write(k_cache, k_strides, slot, head - HEADS, dim + half, high, is_key, PAGE)
    _write(v_cache, v_strides, slot, head - HEADS - KV_HEADS, dim, raw_low, inside & is_value, PAGE)
    _write(v_cache, v_strides, slot, head - HEADS - KV_HEADS, dim + half, raw_high, inside & is_value, PAGE)
