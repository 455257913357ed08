"""Vector code for bfloat16 numbers that are stored in 12 bits.

A code is a number whose exponent counts from its column's floor. It must be below 16, which leaves the
exponent's top four bits spare. Three vectors of codes carry a fourth in those bits, so three cache lines hold
`STEPS` inputs of a panel. A word is two neighbouring inputs of one column.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import repeat
from typing import Any

from numba import types

from mortice.plugin.simd import LANES, WIDE_ROWS, emit
from mortice.plugin.simd.emit import FLOATS, I16, I32, I64, WORDS
from mortice.plugin.simd.pointers import intrinsic
from mortice.plugin.simd.tiles import PackedTile, multiplier

STEPS = 4
LINES = 3
GROUP_WORDS = LINES * LANES
EXPONENTS = 16
MANTISSA_BITS = 7
_SPARE = 0x7800_7800
_TURNS = 4, 8, 12
"""Turned right by these, the spare bits of three words are the twelve others of one."""
_HALVES = type(WORDS)(I16, 2 * LANES)


def _read(builder: Any, words: Any, count: int) -> list[Any]:
    start = builder.bitcast(words, WORDS.as_pointer())
    return [emit.read(builder, builder.gep(start, [I64(i)]), WORDS) for i in range(count)]


def _write(builder: Any, target: Any, vectors: list[Any]) -> None:
    start = builder.bitcast(target, WORDS.as_pointer())
    for i, vector in enumerate(vectors):
        emit.write(builder, builder.gep(start, [I64(i)]), vector)


def _only(builder: Any, words: Any, mask: int) -> Any:
    return builder.and_(words, emit.constant(WORDS, mask & 0xFFFF_FFFF))


def _turn_right(builder: Any, words: Any, bits: int) -> Any:
    return emit.call(builder, f"llvm.fshr.v{LANES}i32", WORDS, words, words, emit.constant(WORDS, bits))


def _decode(builder: Any, lines: Any, floors: list[Any]) -> list[list[Any]]:
    """The two halves of two pairs of steps."""
    stored = _read(builder, lines, LINES)
    parts = (_turn_right(builder, _only(builder, x, _SPARE), n) for x, n in zip(stored, _TURNS, strict=True))
    codes = [*(_only(builder, x, ~_SPARE) for x in stored), reduce(builder.or_, parts)]
    pairs = [builder.add(code, floor) for code, floor in zip(codes, floors * 2, strict=True)]
    return [pairs[:2], pairs[2:]]


class _PairsTile(PackedTile):
    """`b` is words, `[depth / 2, PANEL]`, whatever the operands are."""

    cache_level = emit.READ_ONCE

    def add_products(self, sums: list[Any]) -> None:
        # Each step reads the words for itself, or narrow registers would not hold them.
        starts = self.b, emit.opaque(self.builder, self.b)
        with self.turns(2) as k:
            reads = (_read(self.builder, self.at(start, k, I64(LANES), I64(0)), 2) for start in starts)
            self.pair(sums, k, reads)

    def pair(self, sums: list[Any], k: Any, reads: Iterator[list[Any]]) -> None:
        """Steps `k` and `k + 1`. `reads` gives the halves of their words, once for each."""
        builder = self.builder
        if self.in_pairs:
            self.step(sums, k, next(reads))
            return
        low = [builder.shl(half, emit.constant(WORDS, 16)) for half in next(reads)]
        self.step(sums, k, [builder.bitcast(half, FLOATS) for half in low])
        high = [_only(builder, half, 0xFFFF_0000) for half in next(reads)]
        self.step(sums, builder.add(k, I64(1)), [builder.bitcast(half, FLOATS) for half in high])


class _CodesTile(_PairsTile):
    most_rows = WIDE_ROWS  # a half is decoded from the lines of both

    def add_products(self, sums: list[Any]) -> None:
        builder = self.builder
        floors, lines, out = (builder.extract_value(self.b, i) for i in range(3))
        floors = _read(builder, floors, 2)
        near, far = (builder.ptrtoint(stream, I64) for stream in self.streams[:2])
        self.streams[2:] = [builder.gep(self.streams[1], [builder.sub(far, near)])]
        with self.turns(STEPS) as k:
            pairs = _decode(builder, self.at(lines, k, I64(GROUP_WORDS // STEPS), I64(0)), floors)
            for i, halves in enumerate(pairs):
                step = builder.add(k, I64(2 * i))
                _write(builder, self.at(out, step, self.b_stride, I64(0)), halves)
                self.pair(sums, step, repeat(halves))


multiply_pairs = multiplier(_PairsTile)
"""`multiply_packed` for a decoded slab."""
multiply_codes = multiplier(_CodesTile)
"""`multiply_packed` for `b = floors, lines, out`, which also decodes the slab to `out`, at `b_stride`.

It prefetches a third stream of bytes, as far again beyond the second.
"""


@intrinsic
def decode(_: Any, out: Any, lines: Any, floors: Any) -> Any:
    """`decode(b, lines, floors)` writes `STEPS` steps of a panel, in pairs."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pairs = _decode(builder, arguments[1], _read(builder, arguments[2], 2))
        _write(builder, arguments[0], [half for halves in pairs for half in halves])

    return types.void(out, lines, floors), lower


@intrinsic
def encode(_: Any, lines: Any, pairs: Any, floors: Any) -> Any:
    """`encode(lines, pairs, floors)` is true if all fit. A number that does not is stored as its floor."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, numbers, floors = (
            arguments[0],
            _read(builder, arguments[1], STEPS),
            _read(builder, arguments[2], 2),
        )
        codes, misfits = [], []
        for number, floor in zip(numbers, floors * 2, strict=True):
            code, size = (
                builder.sub(builder.bitcast(x, _HALVES), builder.bitcast(floor, _HALVES))
                for x in (number, _only(builder, number, 0x7FFF_7FFF))
            )
            misfit = builder.icmp_unsigned(">=", size, emit.constant(_HALVES, EXPONENTS << MANTISSA_BITS))
            codes.append(builder.bitcast(builder.select(misfit, _HALVES(None), code), WORDS))
            misfits.append(builder.bitcast(misfit, I32))
        spread = (_only(builder, _turn_right(builder, codes[-1], 32 - n), _SPARE) for n in _TURNS)
        _write(builder, address, [builder.or_(x, part) for x, part in zip(codes, spread, strict=False)])
        return builder.icmp_unsigned("==", reduce(builder.or_, misfits), I32(0))

    return types.boolean(lines, pairs, floors), lower
