"""Vector code in numba, for core's CPU ops and for CPU attention plugins.

Everything compiles for any x86-64 or Arm processor, and uses the widest instructions found.
"""

from mortice.plugin.simd.claims import CLAIM_BYTES, claim, offer
from mortice.plugin.simd.codes import load_field, load_masked_floats, look_up, look_up_bytes
from mortice.plugin.simd.compiling import compiled, inlined, pasted
from mortice.plugin.simd.host import LANES, PANEL, PICKS_BYTES_FASTER, TILE_ROWS, WIDE_ROWS
from mortice.plugin.simd.kernels import Rows, threaded
from mortice.plugin.simd.pointers import (
    BYTE,
    ELEMENTS,
    F32,
    I32,
    I64,
    Element,
    Pointer,
    operand_dtype,
    pointer,
    prefetch,
    prefetch_to_write,
    size_of,
    stack_floats,
    take_ticket,
)
from mortice.plugin.simd.threads import thread_count
from mortice.plugin.simd.tiles import copy_steps, multiply, multiply_packed, store_steps
from mortice.plugin.simd.vectors import (
    LOG2_E,
    Vector,
    broadcast,
    exp2,
    exp2_for,
    if_at_least,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_everywhere,
    maximum,
    sigmoid,
    store,
    store_both,
)

__all__ = [
    "BYTE",
    "CLAIM_BYTES",
    "ELEMENTS",
    "F32",
    "I32",
    "I64",
    "LANES",
    "LOG2_E",
    "PANEL",
    "PICKS_BYTES_FASTER",
    "TILE_ROWS",
    "WIDE_ROWS",
    "Element",
    "Pointer",
    "Rows",
    "Vector",
    "broadcast",
    "claim",
    "compiled",
    "copy_steps",
    "exp2",
    "exp2_for",
    "if_at_least",
    "inlined",
    "lane_max",
    "lane_numbers",
    "lane_sum",
    "load",
    "load_everywhere",
    "load_field",
    "load_masked_floats",
    "look_up",
    "look_up_bytes",
    "maximum",
    "multiply",
    "multiply_packed",
    "offer",
    "operand_dtype",
    "pasted",
    "pointer",
    "prefetch",
    "prefetch_to_write",
    "sigmoid",
    "size_of",
    "stack_floats",
    "store",
    "store_both",
    "store_steps",
    "take_ticket",
    "thread_count",
    "threaded",
]
