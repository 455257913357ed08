"""Typed pointers for numba. Kernels take addresses, which cost far less to pass than arrays."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import models, overload, register_model

from mortice.plugin.simd import emit as ir
from mortice.plugin.simd.compiling import inlined
from mortice.plugin.simd.host import BF16_DOT

Pointer: TypeAlias = Any
"""Supports `p[i]` and `p + n`. An element of 16 bits reads as its bit pattern."""
Element: TypeAlias = Any
"""A scalar whose type tells a kernel what an address holds, so that it is compiled for that."""

BYTE, F32, I32, I64 = np.uint8(0), np.float32(0), np.int32(0), np.int64(0)
ELEMENTS = {torch.float32: F32, torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}

intrinsic: Callable[[Callable[..., Any]], Any] = numba_intrinsic


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a tile's left operand must be when its right one is `dtype`."""
    return dtype if dtype == torch.bfloat16 and BF16_DOT else torch.float32


class PointerType(types.CPointer):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        super().__init__(element)
        self.name = f"Pointer({element})"


register_model(PointerType)(models.PointerModel)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`pointer(address, element)`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return PointerType(element)(types.int64, element), emit


@intrinsic
def size_of(_: Any, element: Any) -> Any:
    """In bytes."""
    return types.int64(element), lambda *_: ir.I64(element.bitwidth // 8)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching a line into the L2 cache."""
    return types.void(address), lambda context, builder, signature, values: ir.prefetch(builder, values[0], 2)


@intrinsic
def prefetch_to_write(_: Any, address: Any) -> Any:
    return types.void(address), lambda context, builder, signature, values: ir.prefetch(
        builder, values[0], 1, True
    )


def stack_floats(count: int) -> Any:
    """Make a function that gives its caller room for `count` float32 numbers, until the caller returns."""

    @intrinsic
    def allocate(_: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            room = cgutils.alloca_once(builder, context.get_value_type(types.float32), size=count)
            room.align = 64
            return room

        return PointerType(types.float32)(), emit

    return allocate


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.I64.as_pointer())


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(operation, _counter(builder, arguments[0]), arguments[1], "acq_rel")

        return types.int64(types.int64, types.int64), emit

    return change


add_atomically, raise_atomically, write_atomically = map(_atomic, ("add", "max", "xchg"))
"""`(address, value)`. They change an int64 that threads share, and give what it was."""


@intrinsic
def read_atomically(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_counter(builder, arguments[0]), "acquire", 8)

    return types.int64(types.int64), emit


@inlined
def take_ticket(address: int) -> int:
    """Count up the int64 at an address that threads share, and give its value before."""
    before: int = add_atomically(address, 1)
    return before


@intrinsic
def _advance(_: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return start(start, types.int64), emit


def _add(start: Any, count: Any) -> Any:
    def add(start: Any, count: Any) -> Any:
        return _advance(start, count)

    return add if isinstance(start, PointerType) else None


overload(operator.add)(_add)
