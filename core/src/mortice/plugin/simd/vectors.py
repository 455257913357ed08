"""A vector of `LANES` float32 numbers as a numba value, with `+ - * /` between vectors and scalars."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from mortice.plugin.simd import emit
from mortice.plugin.simd.emit import FLOATS, I32, I64, WORDS, constant
from mortice.plugin.simd.host import BF16_DOT, LANES
from mortice.plugin.simd.pointers import intrinsic

Vector: TypeAlias = Any
LOG2_E = math.log2(math.e)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _lowering(body: Callable[..., Any]) -> Callable[..., Any]:
    """Lower `body(builder, *vectors)`, broadcasting the arguments that are scalars."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = (
            value
            if kind == VECTOR
            else emit.splat(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return body(builder, *vectors)

    return lower


def _define_operator(instruction: str, *functions: Any) -> None:
    def typer(a: Any, b: Any) -> Any:
        return VECTOR if VECTOR in (a, b) else None

    lower = _lowering(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
            lower_builtin(function, *kinds)(lower)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


_EXACT_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7)]
_ROUGH_SERIES = [0.99992522, 0.69583354, 0.22606716, 0.07802452]
"""Within 8e-5 from 0 to 1, which is a fiftieth of bfloat16's rounding."""


def _series(builder: Any, x: Any, terms: list[float]) -> Any:
    total = constant(FLOATS, terms[-1])
    for term in reversed(terms[:-1]):
        total = emit.multiply_add(builder, total, x, constant(FLOATS, term))
    return total


def _exp2(builder: Any, x: Any) -> Any:
    x = _larger(builder, x, constant(FLOATS, -127.0))
    # Adding 1.5 × 2^23 leaves the nearest integer in the low bits, and with 127 it is the exponent field.
    shift = constant(FLOATS, 1.5 * 2**23 + 127)
    shifted = builder.fadd(x, shift)
    fraction = builder.fsub(x, builder.fsub(shifted, shift))
    power = builder.shl(builder.bitcast(shifted, WORDS), constant(WORDS, 23))
    return builder.fmul(_series(builder, fraction, _EXACT_SERIES), builder.bitcast(power, FLOATS))


def _rough_exp2(builder: Any, x: Any) -> Any:
    """In AVX-512. Results that would be subnormal, and so slow, are 0."""
    every_lane, usual_rounding, above_floor = emit.I16(-1), I32(4), I32(0b1001)
    normal = builder.bitcast(builder.fcmp_unordered(">", x, constant(FLOATS, -125.0)), emit.I16)
    fraction = emit.call(
        builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, above_floor, x, every_lane, usual_rounding
    )
    series, zero = _series(builder, fraction, _ROUGH_SERIES), constant(FLOATS, 0.0)
    return emit.call(
        builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, series, x, zero, normal, usual_rounding
    )


def _sigmoid(builder: Any, x: Any) -> Any:
    exponent = builder.fmul(_larger(builder, x, constant(FLOATS, -80.0)), constant(FLOATS, -LOG2_E))
    return builder.fdiv(constant(FLOATS, 1.0), builder.fadd(_exp2(builder, exponent), constant(FLOATS, 1.0)))


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            x = combine(builder, *(emit.shuffle(builder, x, x, [*range(i, i + half)]) for i in (0, half)))
        return builder.extract_element(x, I32(0))

    return _lowering(reduce)


@intrinsic
def broadcast(_: Any, x: Any) -> Any:
    return VECTOR(x), _lowering(lambda builder, x: x)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return VECTOR(), _lowering(lambda builder: ir.Constant(FLOATS, [float(i) for i in range(LANES)]))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Where `b` is NaN, `a`."""
    return VECTOR(a, b), _lowering(_larger)


@intrinsic
def if_at_least(_: Any, x: Any, floor: Any, then: Any, otherwise: Any) -> Any:
    def choose(builder: Any, x: Any, floor: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", x, floor), then, otherwise)

    return VECTOR(x, floor, then, otherwise), _lowering(choose)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """Within 3e-7 for x up to 127. It is exactly 0 from -127 down, and keeps NaN."""
    return VECTOR(x), _lowering(_exp2)


@intrinsic
def exp2_for(_: Any, target: Any, x: Any) -> Any:
    """`exp2_for(pointer, x)` is `exp2(x)`, as exact as it needs to be to be stored there.

    From 127 up, it is huge or infinite.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if target.dtype == emit.BFLOAT16 and BF16_DOT:
            return _rough_exp2(builder, values[1])
        return _exp2(builder, _smaller(builder, values[1], constant(FLOATS, 127.0)))

    return VECTOR(target, VECTOR), lower


@intrinsic
def sigmoid(_: Any, x: Any) -> Any:
    return VECTOR(x), _lowering(_sigmoid)


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    return types.float32(x), _reduction(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    return types.float32(x), _reduction(_larger)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", ir.Constant(WORDS, [*range(LANES)]), emit.splat(builder, builder.trunc(count, I32))
    )


def _masked(verb: str, kind: Any) -> str:
    return f"llvm.masked.{verb}.v{LANES}{'f32' if kind == FLOATS else 'i16'}.p0"


@intrinsic
def load(_: Any, source: Any, count: Any) -> Any:
    """`load(pointer, count)`: lanes from `count` on are zero, and their memory is not touched."""
    kind = emit.stored_type(source.dtype)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count = arguments
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                all_lanes = emit.read(builder, address, kind), builder.block
            with part:
                masked = builder.bitcast(address, kind.as_pointer()), I32(1), _first_lanes(builder, count)
                some_lanes = (
                    emit.call(builder, _masked("load", kind), kind, *masked, kind(None)),
                    builder.block,
                )
        stored = builder.phi(kind)
        stored.add_incoming(*all_lanes)
        stored.add_incoming(*some_lanes)
        return emit.widen(builder, stored, source.dtype)

    return VECTOR(source, types.int64), lower


@intrinsic
def load_everywhere(_: Any, source: Any) -> Any:
    """`load_everywhere(pointer)`: one number, in every lane."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit.widen(builder, emit.splat(builder, builder.load(arguments[0])), source.dtype)

    return VECTOR(source), lower


@intrinsic
def store(_: Any, target: Any, vector: Any, count: Any) -> Any:
    """`store(pointer, vector, count)` writes the first `count` lanes, or all if there are fewer."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, vector, count = arguments
        stored = emit.narrow(builder, vector, target.dtype)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                emit.write(builder, address, stored)
            with part:
                masked = (
                    builder.bitcast(address, stored.type.as_pointer()),
                    I32(1),
                    _first_lanes(builder, count),
                )
                emit.call(builder, _masked("store", stored.type), ir.VoidType(), stored, *masked)

    return types.void(target, VECTOR, types.int64), lower


@intrinsic
def store_both(_: Any, target: Any, low: Any, high: Any) -> Any:
    """`store_both(pointer, low, high)` writes two whole vectors, one after the other."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, low, high = arguments
        emit.write(builder, address, emit.narrow_both(builder, low, high, target.dtype))

    return types.void(target, VECTOR, VECTOR), lower
