"""Vectors from the small integers that are packed in 32-bit words, one word for each lane."""

from typing import Any

from llvmlite import ir
from numba import types

from mortice.plugin.simd import emit
from mortice.plugin.simd.emit import FLOATS, I32, I64, WORDS
from mortice.plugin.simd.host import LANES, PERMUTE_LANES
from mortice.plugin.simd.pointers import intrinsic
from mortice.plugin.simd.vectors import VECTOR

_BYTE = ir.IntType(8)


def _words(builder: Any, number: Any) -> Any:
    return emit.splat(builder, builder.trunc(number, I32))


def _shifted(builder: Any, address: Any, shift: Any) -> Any:
    return builder.lshr(emit.read(builder, address, WORDS), _words(builder, shift))


@intrinsic
def load_field(_: Any, words: Any, shift: Any, mask: Any) -> Any:
    """`load_field(words, shift, mask)`: the numbers `(word >> shift) & mask`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, shift, mask = arguments
        return builder.sitofp(builder.and_(_shifted(builder, address, shift), _words(builder, mask)), FLOATS)

    return VECTOR(words, types.int64, types.int64), lower


@intrinsic
def load_masked_floats(_: Any, words: Any, mask: Any) -> Any:
    """`load_masked_floats(words, mask)`: the float32 numbers whose bits are `word & mask`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, mask = arguments
        return builder.bitcast(
            builder.and_(emit.read(builder, address, WORDS), _words(builder, mask)), FLOATS
        )

    return VECTOR(words, types.int64), lower


@intrinsic
def look_up(_: Any, table: Any, words: Any, shift: Any) -> Any:
    """`look_up(table, words, shift)`: the lanes of the vector `table` at `(word >> shift) & 15`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, codes = arguments[0], _shifted(builder, *arguments[1:])
        if PERMUTE_LANES == LANES:
            return emit.call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
        if PERMUTE_LANES:
            return _look_up_by_halves(builder, table, codes)
        codes, found = builder.and_(codes, emit.constant(WORDS, LANES - 1)), ir.Constant(FLOATS, ir.Undefined)
        for lane in map(I32, range(LANES)):
            value = builder.extract_element(table, builder.extract_element(codes, lane))
            found = builder.insert_element(found, value, lane)
        return found

    return VECTOR(VECTOR, words, types.int64), lower


def _halves(builder: Any, vector: Any) -> list[Any]:
    return [emit.shuffle(builder, vector, vector, [*range(i, i + 8)]) for i in (0, 8)]


def _look_up_by_halves(builder: Any, table: Any, codes: Any) -> Any:
    def among(half: Any) -> Any:
        found = (
            emit.call(builder, "llvm.x86.avx2.permps", half.type, half, part)
            for part in _halves(builder, codes)
        )
        return emit.shuffle(builder, next(found), next(found), [*range(LANES)])

    low, high = map(among, _halves(builder, table))
    is_high = builder.icmp_signed("<", builder.shl(codes, emit.constant(WORDS, 28)), emit.constant(WORDS, 0))
    return builder.select(is_high, high, low)


@intrinsic
def look_up_bytes(_: Any, table: Any, words: Any, shift: Any) -> Any:
    """`look_up` times 2 ** 24, in AVX2, for a table of signed bytes. A word's codes share the work."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, address, shift = arguments
        table = builder.trunc(builder.fptosi(table, WORDS), ir.VectorType(_BYTE, LANES))
        table = emit.shuffle(builder, table, table, [*range(LANES)] * 2)
        nibbles = _shifted(builder, address, builder.and_(shift, I64(4)))
        codes = builder.and_(nibbles, emit.constant(WORDS, 0x0F0F_0F0F))
        found = (
            emit.call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, builder.bitcast(part, table.type))
            for part in _halves(builder, codes)
        )
        both = builder.bitcast(emit.shuffle(builder, next(found), next(found), [*range(4 * LANES)]), WORDS)
        on_top = builder.shl(both, _words(builder, builder.and_(builder.not_(shift), I64(24))))
        return builder.sitofp(builder.and_(on_top, emit.constant(WORDS, 0xFF00_0000)), FLOATS)

    return VECTOR(VECTOR, words, types.int64), lower
