# mypy: allow-untyped-decorators
"""Linear layers on the packed words of `mortice.ops.quantized`, which are decoded in registers.

A product's grid is (tokens, blocks of panels, parts of the inputs). Tokens come first, so that programs
which read the same words run together and share them in L2.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from mortice.ops import quantized
from mortice.ops.gpu.linear import INTERPRETED, finish, weight_rows
from mortice.ops.gpu.overlap import await_inputs
from mortice.planning.quantization import GROUP_SIZES
from mortice.plugin import Activation

PANEL, ZERO_MASK = tl.constexpr(quantized.PANEL), tl.constexpr(quantized.ZERO_MASK)
DEPTH = tl.constexpr(max(GROUP_SIZES))
"""Places that are decoded at a time for tensor cores or cuBLAS."""
PIECES, PIECE_WORDS = tl.constexpr(16), tl.constexpr(4)
"""Without tensor cores, a step takes this many pieces of groups, of at most this many words."""
MAX_PARTS = tl.constexpr(8)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a kernel is compiled for, of a layer."""

    inputs: int
    outputs: int
    activation: Activation | None
    gated: bool
    bits: int
    group: int
    panels: int
    groups: int
    words: int
    """Of codes, for one output in one group."""


@triton.jit
def _look_up(entry: tl.tensor) -> tl.tensor:
    """A load that stays in registers. Triton would pipeline its own through shared memory."""
    if INTERPRETED:
        value = tl.load(entry)
    else:
        address = entry.to(tl.int64, bitcast=True)
        value = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1
        )
    return value


@triton.jit
def _decode(
    words: tl.tensor, heads: tl.tensor, shift: tl.tensor, table: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The float32 weights, before their scale, whose codes lie `shift` bits up in `words`."""
    mask: tl.constexpr = 2**S.bits - 1
    if table is not None:
        values = _look_up(table + ((words >> shift) & mask))
    else:
        # Converting an integer is slow. Under this exponent, a mantissa's bit `low` is worth 1.
        low = shift % 16
        exponent = (150 - low) << 23
        codes = (words >> (shift - low)) & (mask << low) | exponent
        zeros = (heads & ZERO_MASK) << low | exponent
        values = codes.to(tl.float32, bitcast=True) - zeros.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _scales(heads: tl.tensor) -> tl.tensor:
    return (heads & (-1 - ZERO_MASK)).to(tl.float32, bitcast=True)


@triton.jit
def _inputs_at(place: tl.tensor, order: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The input that each place multiplies, and whether it has one."""
    if order is None:
        index, used = place, place < S.inputs
    else:
        index = tl.load(order + place, place < S.groups * S.group, -1)
        used = index >= 0
    return index, used


@triton.jit
def _load(
    weight: tl.tensor, column: tl.tensor, group: tl.tensor, word: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words and their heads. Those of groups from `end` on, or past the last panel, are zero."""
    panel = column // PANEL
    head = weight + (panel.to(tl.int64) * S.groups + group) * ((1 + S.words) * PANEL) + column % PANEL
    inside = (group < end) & (panel < S.panels)
    words = tl.load(head + (1 + word) * PANEL, inside, 0, eviction_policy="evict_first")
    return words, tl.load(head, inside, 0)


@triton.jit
def _load_block(weight: tl.tensor, column: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """[groups, words, columns] for `DEPTH` places."""
    group = step * (DEPTH // S.group) + tl.arange(0, DEPTH // S.group)[:, None, None]
    return _load(weight, column[None, None, :], group, tl.arange(0, S.words)[None, :, None], S.groups, S)


@triton.jit
def _decode_block(words: tl.tensor, heads: tl.tensor, table: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """float32 [DEPTH, columns]."""
    shift, heads = tl.arange(0, 32 // S.bits)[None, None, :, None] * S.bits, heads[:, :, None, :]
    values = _decode(words[:, :, None, :], heads, shift, table, S) * _scales(heads)
    return tl.reshape(values, [DEPTH, words.shape[2]])


@triton.jit
def _conclude(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """The last part to arrive adds up all of them, in their order, so the result is always the same."""
    height: tl.constexpr = sums.shape[0]
    width: tl.constexpr = sums.shape[1]
    activation: tl.constexpr = S.activation  # Triton 3.6 cannot pass a bare string
    block, parts = tl.program_id(1), tl.num_programs(2)
    is_last = parts == 1
    if parts > 1:
        tile, token = tl.program_id(0) * tl.num_programs(1) + block, tl.arange(0, height)[:, None]
        saved = partials + (tile * parts * height + token) * width + tl.arange(0, width)
        tl.store(saved + tl.program_id(2) * (height * width), sums, token < count)
        # The barrier puts every thread's stores before the one thread that releases them.
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == parts - 1
        if is_last:
            tl.store(arrivals + tile, 0)  # ready for the next launch
            sums = tl.zeros_like(sums)
            for part in tl.static_range(MAX_PARTS):
                # Other multiprocessors wrote these, so they are read from L2.
                written = token < tl.where(part < parts, count, 0)
                sums += tl.load(saved + part * (height * width), written, 0.0, cache_modifier=".cg")
    if is_last:
        if S.gated:
            halves = tl.reshape(sums, [height, width // PANEL, 2, PANEL // 2])
            sums = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), [height, width])
        if bias is not None:
            sums += tl.load(bias + weight_rows(block, S.outputs, S.gated, width)).to(tl.float32)[None, :]
        finish(sums, block, out + tl.program_id(0) * S.outputs, count, S.outputs, activation, S.gated, ADD)


@triton.jit(do_not_specialize=["steps"])
def packed_row(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    steps: tl.tensor,
    S: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token and one panel, with no tensor cores. Each step's words are loaded during the step before."""
    length: tl.constexpr = min(S.words, PIECE_WORDS)
    per_group: tl.constexpr = S.words // length
    codes: tl.constexpr = 32 // S.bits
    # [words, pieces, columns]: threads divide the last two, so a thread's words share their heads.
    word, column = tl.arange(0, length)[:, None, None], tl.program_id(1) * PANEL + tl.arange(0, PANEL)
    first = tl.program_id(2) * steps * PIECES
    piece, column = first + tl.arange(0, PIECES)[None, :, None], column[None, None, :]
    end = tl.minimum((first + steps * PIECES) // per_group, S.groups)
    words, heads = _load(weight, column, piece // per_group, piece % per_group * length + word, end, S)
    await_inputs(OVERLAP)
    x += tl.program_id(0) * S.inputs
    sums = tl.zeros([length, PIECES, PANEL], tl.float32)
    for _ in range(steps):
        held, held_heads, place = words, heads, (piece * length + word) * codes
        piece += PIECES
        words, heads = _load(weight, column, piece // per_group, piece % per_group * length + word, end, S)
        unscaled = tl.zeros_like(sums)
        for code in tl.static_range(codes):
            index, used = _inputs_at(place + code, order, S)
            inputs = tl.load(x + index, used, 0.0).to(tl.float32)
            unscaled += _decode(held, held_heads, code * S.bits, table, S) * inputs
        sums += unscaled * _scales(held_heads)
    _conclude(tl.sum(tl.sum(sums, 0), 0)[None, :], bias, out, partials, arrivals, 1, S, ADD)


@triton.jit(do_not_specialize=["steps", "count"])
def packed_rows(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    ADD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """All `count` tokens and `WIDTH` columns, on tensor cores."""
    token, column = tl.arange(0, HEIGHT)[:, None], tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    await_inputs(OVERLAP)
    sums = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for step in range(tl.program_id(2) * steps, (tl.program_id(2) + 1) * steps):
        index, used = _inputs_at(step * DEPTH + tl.arange(0, DEPTH)[None, :], order, S)
        a = tl.load(x + token * S.inputs + index, used & (token < count), 0.0)
        words, heads = _load_block(weight, column, step, S)
        b = _decode_block(words, heads, table, S).to(a.dtype)
        if INTERPRETED:  # the interpreter multiplies bfloat16 as integers
            a, b = a.to(tl.float32), b.to(tl.float32)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    _conclude(sums, bias, out, partials, arrivals, count, S, ADD)


@triton.jit
def unpack(
    weight: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Fills [inputs, rows], in which a panel's columns stay side by side whatever the order of the inputs."""
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    words, heads = _load_block(weight, column, tl.program_id(1), S)
    values = _decode_block(words, heads, table, S).to(out.dtype.element_ty)
    index, used = _inputs_at(tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[:, None], order, S)
    half: tl.constexpr = PANEL // (1 + S.gated)
    output = column // PANEL * half + column % half
    row = output + column // half % (1 + S.gated) * S.outputs
    await_inputs(OVERLAP)
    out += index.to(tl.int64) * (S.outputs * (1 + S.gated)) + row
    tl.store(out, values, used & (output < S.outputs))
