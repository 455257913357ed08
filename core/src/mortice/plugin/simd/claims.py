"""Each thread does its own units of work in order, and then helps the others with what they have left.

`counters` is the address of `CLAIM_BYTES` for each thread, zeroed once.
"""

from mortice.plugin.simd.compiling import inlined
from mortice.plugin.simd.pointers import add_atomically, read_atomically, write_atomically

CLAIM_BYTES = 4096
"""A page, beyond which no prefetcher reaches."""


@inlined
def offer(counters: int, thread: int, units: int) -> None:
    """Until it does so, a thread seems to have finished, since its last count ran out."""
    write_atomically(counters + thread * CLAIM_BYTES, units)


@inlined
def claim(counters: int, thread: int, threads: int, owner: int) -> tuple[int, int]:
    """Whose unit to do next, and how many were left with it, or 0 for none. `owner` is the last one's."""
    while True:
        counter = counters + owner * CLAIM_BYTES
        left = add_atomically(counter, -1) if owner == thread or read_atomically(counter) > 0 else 0
        if left > 0:
            return owner, left
        owner = owner + 1 if owner + 1 < threads else 0
        if owner == thread:
            return owner, 0
