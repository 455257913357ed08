# mypy: allow-untyped-decorators
"""Linear layers for a few rows, which wait on memory, fused with what comes before and after them."""

import triton
import triton.language as tl

from mortice.ops.gpu.overlap import await_inputs

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(
            1.5957691216057308 * x * (1 + 0.044715 * x * x)
        )  # 0.5 * (1 + tanh(y)) is sigmoid(2 * y)
    return x


@triton.jit
def weight_rows(
    block: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A block's rows of the weight: if gated, a gate's and its up's in turn. The last one repeats."""
    number = block * WIDTH + tl.arange(0, WIDTH)
    if GATED:
        rows = tl.minimum(number // 2, OUTPUTS - 1) + number % 2 * OUTPUTS
    else:
        rows = tl.minimum(number, OUTPUTS - 1)
    return rows.to(tl.int64)


@triton.jit
def _load_inputs(x: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr, weight: tl.tensor) -> tl.tensor:
    """float32 [1, DEPTH], dealt to threads as the weights are, or those would go through shared memory."""
    if x.dtype == weight.dtype:
        k = tl.arange(0, DEPTH)[None, :]
        row = tl.load(x + k, k < INPUTS, 0.0).to(tl.float32)
    else:
        k = tl.arange(0, DEPTH // 8)[:, None] * 8 + tl.arange(0, 4)[None, :]
        halves = tl.join(tl.load(x + k, k < INPUTS, 0.0), tl.load(x + k + 4, k + 4 < INPUTS, 0.0))
        row = tl.reshape(tl.permute(halves, (0, 2, 1)), [1, DEPTH])
    return row


@triton.jit
def finish(
    sums: tl.tensor,
    block: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        y = _activate(gate, ACTIVATION) * up
    else:
        y = _activate(sums, ACTIVATION)
    token, column = tl.arange(0, y.shape[0])[:, None], block * y.shape[1] + tl.arange(0, y.shape[1])
    place, inside = out + token * OUTPUTS + column, (token < count) & (column < OUTPUTS)
    if ADD:
        # No other program has these places. Unlike a load and a store, this waits for nothing.
        tl.atomic_add(place, y, inside, sem="relaxed")
    else:
        tl.store(place, y.to(out.dtype.element_ty), inside)


@triton.jit
def one_row(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program holds `WIDTH` whole rows of the weight in registers before `x` is even ready."""
    rows, k = weight_rows(tl.program_id(0), OUTPUTS, GATED, WIDTH), tl.arange(0, DEPTH)[None, :]
    held = tl.load(weight + rows[:, None] * INPUTS + k, k < INPUTS, 0.0, eviction_policy="evict_first")
    offsets = 0.0 if bias is None else tl.load(bias + rows).to(tl.float32)
    if norm_weight is not None:
        gains = _load_inputs(norm_weight, INPUTS, DEPTH, weight)
    await_inputs(OVERLAP)
    inputs = _load_inputs(x, INPUTS, DEPTH, weight)
    if norm_weight is None:
        sums = tl.sum(held.to(tl.float32) * inputs, axis=1)
    else:
        sums = tl.sum(held.to(tl.float32) * (inputs * gains), axis=1)
        sums *= tl.rsqrt(tl.sum(inputs * inputs) / INPUTS + eps)
    finish((sums + offsets)[None, :], tl.program_id(0), out, 1, OUTPUTS, ACTIVATION, GATED, ADD)


@triton.jit(do_not_specialize=["count"])
def few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, token = (
        weight_rows(tl.program_id(0), OUTPUTS, GATED, WIDTH),
        tl.minimum(tl.arange(0, HEIGHT), count - 1),
    )
    offsets = 0.0 if bias is None else tl.load(bias + rows).to(tl.float32)[None, :]
    await_inputs(OVERLAP)
    sums = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + token[:, None] * INPUTS + k, k < INPUTS, 0.0)
        b = tl.load(weight + rows[:, None] * INPUTS + k, k < INPUTS, 0.0, eviction_policy="evict_first")
        if INTERPRETED:  # the interpreter multiplies bfloat16 as integers
            a, b = a.to(tl.float32), b.to(tl.float32)
        sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    finish(sums + offsets, tl.program_id(0), out, count, OUTPUTS, ACTIVATION, GATED, ADD)


@triton.jit
def activate(
    y: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """What `finish` does, for a product that cuBLAS made."""
    blocks: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    token, column = (
        (tl.program_id(0) // blocks).to(tl.int64),
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK),
    )
    y += token * (OUTPUTS * (1 + GATED)) + column
    await_inputs(OVERLAP)
    result = _activate(tl.load(y, column < OUTPUTS).to(tl.float32), ACTIVATION)
    if GATED:
        result *= tl.load(y + OUTPUTS, column < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + column, result.to(out.dtype.element_ty), column < OUTPUTS)
