"""LLVM IR for vectors of `LANES` float32 numbers, and for their conversion from and to storage."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mortice.plugin.simd.host import BF16_DOT, HALF_CONVERSIONS, LANES, SPARES_L3

# numba has no 16-bit floats, so two integer types stand for them.
BFLOAT16, FLOAT16, FLOAT32 = types.uint16, types.int16, types.float32
READ_ONCE = 4 if SPARES_L3 else 2
"""The level to prefetch to, for what should not push other data out of the caches."""


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, HALF_WORDS = (ir.VectorType(element, LANES) for element in (ir.FloatType(), I32, I16))
_BFLOAT, _HALVES = _BFloatType(), ir.VectorType(ir.HalfType(), LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def opaque(builder: Any, value: Any) -> Any:
    """The same value, of which the optimiser then knows nothing."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def stored_type(element: Any) -> Any:
    return FLOATS if element == FLOAT32 else HALF_WORDS


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def dot_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `total`, plus the dot product of that lane's two bfloat16 numbers in `a` and `b`."""
    pairs = ir.VectorType(_BFLOAT, 2 * LANES)
    operands = (builder.bitcast(x, pairs) for x in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)


def prefetch(builder: Any, pointer: Any, level: int, to_write: bool = False) -> None:
    """Fetch data into the L1 or L2 cache. Level 4 is non-temporal."""
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(int(to_write)), I32(4 - level), I32(1))


def _words(value: int) -> Any:
    return constant(WORDS, value)


def widen(builder: Any, stored: Any, element: Any) -> Any:
    if element == FLOAT32:
        return stored
    if element == FLOAT16 and HALF_CONVERSIONS:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    bits = builder.zext(stored, WORDS)
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(bits, _words(16)), FLOATS)
    # Without F16C, LLVM would call a runtime function that numba does not link.
    size = builder.and_(bits, _words(0x7FFF))
    shifted = builder.bitcast(builder.shl(size, _words(13)), FLOATS)
    wide = builder.bitcast(builder.fmul(shifted, constant(FLOATS, 2.0**112)), WORDS)
    special = builder.icmp_unsigned(">=", size, _words(0x7C00))
    wide = builder.select(special, builder.or_(wide, _words(0x7F800000)), wide)
    return builder.bitcast(builder.or_(wide, builder.shl(builder.xor(bits, size), _words(16))), FLOATS)


def _shift_to_nearest_even(builder: Any, bits: Any, shift: int) -> Any:
    odd = builder.and_(builder.lshr(bits, _words(shift)), _words(1))
    return builder.lshr(builder.add(builder.add(bits, odd), _words(2 ** (shift - 1) - 1)), _words(shift))


def narrow(builder: Any, vector: Any, element: Any) -> Any:
    """Round to the nearest, ties to even."""
    if element == FLOAT32:
        return vector
    if element == FLOAT16 and HALF_CONVERSIONS:
        return builder.bitcast(builder.fptrunc(vector, _HALVES), HALF_WORDS)
    if element == BFLOAT16 and BF16_DOT:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), vector)
        return builder.bitcast(rounded, HALF_WORDS)
    bits = builder.bitcast(vector, WORDS)
    if element == BFLOAT16:
        rounded = _shift_to_nearest_even(builder, bits, 16)
    else:
        size = builder.and_(bits, _words(0x7FFFFFFF))
        normal = _shift_to_nearest_even(builder, builder.sub(size, _words(112 << 23)), 13)
        # Beside 0.5, float32's last place is a subnormal half's, so the addition does the rounding.
        beside_half = builder.fadd(builder.bitcast(size, FLOATS), constant(FLOATS, 0.5))
        subnormal = builder.sub(builder.bitcast(beside_half, WORDS), _words(126 << 23))
        rounded = builder.select(builder.icmp_unsigned("<", size, _words(113 << 23)), subnormal, normal)
        rounded = builder.select(
            builder.icmp_unsigned(">=", size, _words(143 << 23)), _words(0x7C00), rounded
        )
        rounded = builder.or_(rounded, builder.lshr(builder.xor(bits, size), _words(16)))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.trunc(builder.select(is_nan, _words(0x7FFF), rounded), HALF_WORDS)


def narrow_both(builder: Any, low: Any, high: Any, element: Any) -> Any:
    if element == BFLOAT16 and BF16_DOT:
        both = ir.VectorType(_BFLOAT, 2 * LANES)
        return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", both, high, low)
    return shuffle(
        builder, narrow(builder, low, element), narrow(builder, high, element), [*range(2 * LANES)]
    )
