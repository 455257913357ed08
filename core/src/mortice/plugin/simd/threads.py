"""Runs a program, which is a list of kernel calls, on all threads with one wake-up.

A call is int64 words: the kernel's address, its number of shares, its number of arguments, and those.
"""

from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types

from mortice.plugin.simd import emit
from mortice.plugin.simd.compiling import cached, compiled
from mortice.plugin.simd.pointers import (
    I64,
    intrinsic,
    pointer,
    raise_atomically,
    read_atomically,
    take_ticket,
)

CALL_HEADER = 3
PATIENCE = 2**16
"""Spins, some tens of microseconds, after which a thread suspects that another has lost its core."""
_LINE = 128
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def _call(_: Any, kernel: Any, share: Any, shares: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [emit.I64] * 3).as_pointer()
        builder.call(builder.inttoptr(values[0], kind), values[1:])

    return types.void(*[types.int64] * 4), lower


@compiled
def _run_share(call: int, share: int, counters: int) -> None:
    """Unless another thread has. A share's counter holds the address of the last call claimed for it."""
    if raise_atomically(counters + _LINE * (1 + share), call) < call:
        _call(pointer(call, I64)[0], share, pointer(call, I64)[1], call + 8 * CALL_HEADER)
        take_ticket(counters)


@compiled
def _work(thread: int, call: int, end: int, counters: int) -> None:
    due = 0
    while call < end:
        shares, spins = pointer(call, I64)[1], 0
        due += shares
        if thread < shares:
            _run_share(call, thread, counters)
        while read_atomically(counters) < due:
            spins += 1
            # Taking over keeps a step moving when a thread is descheduled, or was never started.
            if spins % PATIENCE == 0:
                for share in range(shares):
                    _run_share(call, share, counters)
                _sched_yield()
        call += 8 * (CALL_HEADER + pointer(call, I64)[2])


def _run(threads: int, program: Any, counters: Any) -> None:
    for line in range(threads + 1):
        counters[line, 0] = 0
    start, shared = np.int64(program.ctypes.data), np.int64(counters.ctypes.data)
    end = start + program.size
    if threads == 1:
        _work(0, start, end, shared)  # type: ignore[arg-type]
    else:
        for thread in prange(threads):
            _work(np.int64(thread), start, end, shared)  # type: ignore[arg-type]


_runner = cached(partial(numba.njit, parallel=True, nogil=True), _run, "run")


def run(threads: int, program: bytearray) -> None:
    """Each call ends before the next begins. None may have more shares than `threads`."""
    _runner(threads, np.frombuffer(program, np.uint8), np.empty((threads + 1, _LINE // 8), np.int64))


@cache
def thread_count() -> int:
    """As many threads as torch uses. With OpenMP they are torch's own, and so cheap to hand over."""
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return threads
